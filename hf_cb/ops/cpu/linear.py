"""This module puts a linear product into a program."""

from __future__ import annotations

import torch

from ...backends.cpu import product
from ...backends.cpu.program import Stage
from ..views import View
from .base import Kernel, Site


class LinearKernel(Kernel):
    """This kernel multiplies by a weight where it lies. Products of one input lay it out once."""

    group = "products"
    weight: View

    def __init__(self, x: View, weight: View, bias: View | None) -> None:
        self.x, self.weight, self.bias = x, weight, bias

    def stages(self, site: Site) -> list[Stage] | None:
        x, (width, depth), address = self.x, self.weight.shape, site.address
        if not product.serves(x.dtype, depth, site.is_few):
            return None
        form = product.Form(x.dtype, x.dtype, site.is_few)
        lay_out = product.lay_out(form, address(x), x.step, site.tokens, depth, site.scratch)
        half = site.half if site.is_few else None
        form = form._replace(weights=torch.bfloat16) if half else form
        operands = half or address(self.weight), address(self.bias), address(site.result)
        multiply = product.multiply(form, site.scratch, site.tokens, (width, depth), *operands)
        return [lay_out, multiply] if site.is_first else [multiply._replace(waits=False)]

    def scratch_bytes(self, tokens: int) -> int:
        return product.room_for(tokens, self.weight.shape[1])
