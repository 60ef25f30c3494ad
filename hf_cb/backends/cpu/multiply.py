"""This module runs one product at a time, for a model that runs live."""

from __future__ import annotations

from functools import cache

import torch

from ..products import DTYPES, library_product
from . import product
from .compiler import Processor, processor
from .program import Late, Program


def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear`. PyTorch takes the operands that the kernels were not made for, or refuses them."""
    if not _fit(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)
    width, depth = weight.shape
    rows = x.numel() // depth
    is_few = rows <= product.FEW_ROWS
    if not product.serves(x.dtype, depth, is_few):
        return library_product(x, weight, bias)
    out = x.new_empty((*x.shape[:-1], width))
    room = x.new_empty(product.room_for(rows, depth), dtype=torch.uint8)
    addresses = [0 if t is None else t.data_ptr() for t in (x, room, weight, bias, out)]
    program = _program(product.Form(x.dtype, x.dtype, is_few), processor())
    program.run(dict(enumerate([*addresses, rows, width, depth])))
    return out


def _fit(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    if x.dtype not in DTYPES or x.shape[-1:] != weight.shape[1:] or not x.numel():
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return all(t.is_cpu and t.dtype is x.dtype and t.is_contiguous() for t in tensors)


@cache
def _program(form: product.Form, _: Processor) -> Program:
    x, room, weight, bias, out, rows, width, depth = map(Late, range(8))
    first = product.lay_out(form, x, depth, rows, depth, room)
    return Program([first, product.multiply(form, room, rows, (width, depth), weight, bias, out)])
