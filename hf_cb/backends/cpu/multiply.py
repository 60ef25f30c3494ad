"""This module runs one product at a time, for a model that runs live."""

from __future__ import annotations

from functools import cache

import torch

from ...ops.plain.products import DTYPES, Scaling, library_product
from . import product, shallow
from .compiler import Processor, processor
from .program import Late, Program


def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Compute `linear`. PyTorch takes the operands that the kernels were not made for, or refuses them."""
    if weight.dtype is not x.dtype or not _fit(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)
    depth = weight.shape[1]
    form = product.Form(x.dtype, x.dtype, x.numel() <= depth * product.FEW_ROWS)
    if shallow.serves(depth):
        return _run(_shallow_program(x.dtype, processor()), x, weight, bias)
    if not product.serves(x.dtype, depth, form.is_few):
        return library_product(x, weight, bias)
    return _run(_program(form, processor()), x, weight, bias)


def multiply_quantised(
    x: torch.Tensor, integers: torch.Tensor, bias: torch.Tensor | None, scaling: Scaling
) -> torch.Tensor:
    """Compute `linear` with a quantised weight, which is expanded only if the kernels do not fit."""
    if not (product.serves_quantised(integers, scaling) and _fit(x, integers, bias)):
        return torch.nn.functional.linear(x, scaling.expand(integers).to(x.dtype), bias)
    is_few = x.numel() <= x.shape[-1] * product.FEW_ROWS
    form = product.Form(x.dtype, torch.int8, is_few, scaling.scales.dtype)
    return _run(_program(form, processor()), x, integers, bias, scaling)


def _fit(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    if x.dtype not in DTYPES or x.shape[-1:] != weight.shape[1:] or not x.numel():
        return False
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype is not x.dtype):
        return False
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return all(t.is_cpu and t.is_contiguous() for t in tensors)


def _run(
    program: Program,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scaling: Scaling | None = None,
) -> torch.Tensor:
    width, depth = weight.shape
    rows = x.numel() // depth
    out = x.new_empty((*x.shape[:-1], width))
    room = x.new_empty(product.room_for(rows, depth), dtype=torch.uint8)
    tensors = x, room, weight, bias, out, *(scaling or (None, None))
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    groups = scaling.scales.shape[1] if scaling else 0
    program.run(dict(enumerate([*addresses, groups, rows, width, depth])))
    return out


@cache
def _program(form: product.Form, _: Processor) -> Program:
    x, room, weight, bias, out, scales, zeros, groups, rows, width, depth = map(Late, range(11))
    first = product.lay_out(form, x, depth, rows, depth, room)
    operands = weight, bias, out, (scales, zeros, groups)
    return Program([first, product.multiply(form, room, rows, (width, depth), *operands)])


@cache
def _shallow_program(dtype: torch.dtype, _: Processor) -> Program:
    x, _room, weight, bias, out, *_scaling, rows, width, depth = map(Late, range(11))
    return Program([shallow.multiply(dtype, x, depth, rows, (width, depth), weight, bias, out)])
