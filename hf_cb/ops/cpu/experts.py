"""This module puts the products of routed experts into a program."""

from __future__ import annotations

from ...backends.cpu import experts
from ...backends.cpu.panels import Layout
from ...backends.cpu.program import Stage
from ..views import View
from .base import Kernel, Site


def kernel_for(x: View, index: View, weight: View, bias: View | None) -> Kernel | None:
    layout = experts.layout_of(weight.dtype, weight.shape, weight.strides)
    count, width, depth = weight.shape
    if not layout or weight.axis is not None or not index.has_dense_rows:
        return None
    if x.axis != 0 or x.dtype is not weight.dtype or x.strides[2] != 1:
        return None
    if x.shape[1:] not in ((1, depth), (index.shape[1], depth)):
        return None
    if bias and (bias.dtype, bias.shape, bias.strides) != (x.dtype, (count, width), (width, 1)):
        return None
    return ExpertKernel(layout, x, index, weight, bias)


class ExpertKernel(Kernel):
    """This kernel sorts the tokens by expert, and multiplies by the weights where they lie."""

    def __init__(
        self, layout: Layout, x: View, index: View, matrices: View, bias: View | None
    ) -> None:
        self.layout, self.x, self.index, self.matrices, self.bias = layout, x, index, matrices, bias

    def stages(self, site: Site) -> list[Stage]:
        x, index, address = self.x, self.index, site.address
        inputs = address(x), x.step, x.strides[1], address(index), index.step
        others = address(self.matrices), address(self.bias), address(site.result), site.scratch
        operands = experts.Operands(
            *inputs, *others, site.tokens, index.shape[1], *self.matrices.shape
        )
        return experts.stages(self.layout, operands)

    def scratch_bytes(self, tokens: int) -> int:
        return experts.room_for(tokens * self.index.shape[1], self.matrices.shape[0])
