"""The kernels of linear products, be the weight plain or quantised."""

from __future__ import annotations

import torch

from ...ops.linear import DTYPES, Linear, Scaling
from ...ops.quantised import QuantisedLinear
from ...ops.views import View
from . import product, shallow
from .kernel import KERNELS, SCRATCH, CpuKernel, StageContext
from .program import Stage, kernel


@KERNELS.add(Linear, "products")
def kernel_for(op: Linear, x: View, weight: View, bias: View | None) -> CpuKernel | None:
    if not (_fit(x, weight, bias) and weight.dtype is x.dtype):
        return None
    is_shallow = shallow.serves(weight.shape[1])
    return CpuShallowLinear(x, weight, bias) if is_shallow else CpuLinear(x, weight, bias)


@KERNELS.add(QuantisedLinear, "products")
def quantised_kernel_for(
    op: QuantisedLinear,
    x: View,
    integers: View,
    bias: View | None,
    scales: View,
    zeros: View | None,
) -> CpuKernel | None:
    scaling = Scaling(scales.example(), zeros.example() if zeros else None)
    fits = _fit(x, integers, bias) and product.serves_quantised(integers.example(), scaling)
    return CpuLinear(x, integers, bias, scales, zeros) if fits else None


def _fit(x: View, matrix: View, bias: View | None) -> bool:
    if not (x.has_dense_rows and x.dtype in DTYPES and x.shape[1:] == matrix.shape[1:]):
        return False
    has_right_bias = not bias or (bias.is_dense(matrix.shape[:1]) and bias.dtype is x.dtype)
    return has_right_bias and matrix.is_dense(matrix.shape)


class CpuLinear(CpuKernel):
    """The product with a weight where it lies. Products of one input lay that out once."""

    def __init__(
        self,
        x: View,
        matrix: View,
        bias: View | None,
        scales: View | None = None,
        zeros: View | None = None,
    ) -> None:
        """Note the operands. With `scales`, the matrix holds the integers of a quantised weight."""
        self.x, self.matrix, self.bias, self.scales, self.zeros = x, matrix, bias, scales, zeros
        self.weight = None if scales else matrix
        self.form = product.Form(x.dtype, matrix.dtype, False, scales.dtype if scales else None)
        self.group = "products", self.form.in_pairs

    def stages(self, context: StageContext) -> list[Stage] | None:
        x, (width, depth), address = self.x, self.matrix.shape, context.address
        if not (self.scales or product.serves(x.dtype, depth, context.is_few)):
            return None
        form, weight = self.form._replace(is_few=context.is_few), address(self.matrix)
        given = address(x), x.step, context.tokens, depth, SCRATCH
        stages = [Stage(kernel(product.lay_out, form=form), given)] if context.is_first else []
        if context.half and context.is_few:
            form, weight = form._replace(weights=torch.bfloat16), context.half
        sizes, groups = (context.tokens, width, depth), self.scales.shape[1] if self.scales else 0
        others = map(address, (self.bias, context.result, self.scales, self.zeros))
        operands = SCRATCH, *sizes, weight, *others, groups
        return [*stages, Stage(kernel(product.multiply, form=form), operands, context.is_first)]

    def scratch_bytes(self, tokens: int) -> int:
        return product.room_for(tokens, self.matrix.shape[1])


class CpuShallowLinear(CpuKernel):
    """The product with a weight that has few inputs, which reads both operands where they lie."""

    def __init__(self, x: View, matrix: View, bias: View | None) -> None:
        self.x, self.matrix, self.bias = x, matrix, bias

    def stages(self, context: StageContext) -> list[Stage]:
        x, (width, depth) = self.x, self.matrix.shape
        others = map(context.address, (self.matrix, self.bias, context.result))
        operands = context.address(x), x.step, context.tokens, width, depth, *others
        return [Stage(kernel(shallow.multiply, dtype=x.dtype), operands)]
