"""This module puts a linear product into a program, be its weight plain or quantised."""

from __future__ import annotations

import torch

from ...backends.cpu import product, shallow
from ...backends.cpu.program import Stage
from ..plain.products import Scaling
from ..views import View
from .base import Kernel, Site


def kernel_for(x: View, weight: View, bias: View | None) -> Kernel:
    is_shallow = shallow.serves(weight.shape[1])
    return ShallowKernel(x, weight, bias) if is_shallow else LinearKernel(x, weight, bias)


def quantised_kernel_for(
    x: View, integers: View, bias: View | None, scales: View, zeros: View | None
) -> Kernel | None:
    scaling = Scaling(scales.example(), zeros.example() if zeros else None)
    fits = x.has_dense_rows and product.serves_quantised(integers.example(), scaling)
    if bias and (bias.shape, bias.strides) != (integers.shape[:1], (1,)):
        return None
    return LinearKernel(x, integers, bias, scales, zeros) if fits else None


class LinearKernel(Kernel):
    """This kernel multiplies by a weight where it lies. Products of one input lay it out once."""

    def __init__(
        self,
        x: View,
        matrix: View,
        bias: View | None,
        scales: View | None = None,
        zeros: View | None = None,
    ) -> None:
        """With `scales`, the matrix holds the integers of a quantised weight."""
        self.x, self.matrix, self.bias, self.scales, self.zeros = x, matrix, bias, scales, zeros
        self.weight = None if scales else matrix
        self.form = product.Form(x.dtype, matrix.dtype, False, scales.dtype if scales else None)
        self.group = "products", self.form.in_pairs

    def stages(self, site: Site) -> list[Stage] | None:
        x, (width, depth), address = self.x, self.matrix.shape, site.address
        if not (self.scales or product.serves(x.dtype, depth, site.is_few)):
            return None
        form, weight = self.form._replace(is_few=site.is_few), address(self.matrix)
        lay_out = product.lay_out(form, address(x), x.step, site.tokens, depth, site.scratch)
        if site.half and site.is_few:
            form, weight = form._replace(weights=torch.bfloat16), site.half
        groups = self.scales.shape[1] if self.scales else 0
        scaling = address(self.scales), address(self.zeros), groups
        operands = weight, address(self.bias), address(site.result), scaling
        multiply = product.multiply(form, site.scratch, site.tokens, (width, depth), *operands)
        return [lay_out, multiply] if site.is_first else [multiply._replace(waits=False)]

    def scratch_bytes(self, tokens: int) -> int:
        return product.room_for(tokens, self.matrix.shape[1])


class ShallowKernel(Kernel):
    """This kernel multiplies by a weight with few inputs, and reads both operands where they lie."""

    def __init__(self, x: View, matrix: View, bias: View | None) -> None:
        self.x, self.matrix, self.bias = x, matrix, bias

    def stages(self, site: Site) -> list[Stage]:
        x, (width, depth) = self.x, self.matrix.shape
        operands = map(site.address, (self.matrix, self.bias, site.result))
        return [
            shallow.multiply(
                x.dtype, site.address(x), x.step, site.tokens, (width, depth), *operands
            )
        ]
