# mypy: allow-untyped-defs
"""Each token times the weights of its experts, with no sort.

One launch lists each expert's choices, once for both products of a layer.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ...ops.experts import ExpertProduct
from ...ops.views import View
from .kernel import HALVES, KERNELS, CudaKernel, DeviceTables
from .launches import launch, let_next_start, overlap, parts, wait
from .products import Tiles, fitted

MAX_UNROUTED = 2  # tokens, up to which each choice gets programs of its own
MAX_EXPERTS = 65535  # the second axis of a grid


@KERNELS.add(ExpertProduct, "products")
def kernel_for(
    op: ExpertProduct, x: View, index: View, weight: View, bias: View | None
) -> CudaKernel | None:
    (experts, width, depth), choices = weight.shape, index.shape[1]
    if not (x.dtype is weight.dtype in HALVES and weight.axis is None and experts <= MAX_EXPERTS):
        return None
    if not (
        x.axis == index.axis == 0 and index.is_whole((1, choices)) and index.dtype is torch.long
    ):
        return None
    if not (x.is_whole((1, 1, depth)) or x.is_whole((1, choices, depth))):
        return None
    if bias and not (bias.dtype is x.dtype and bias.is_dense((experts, width))):
        return None
    return ExpertKernel(index)


class ExpertKernel(CudaKernel):
    """The product with weights where they lie, with any strides."""

    def __init__(self, index: View) -> None:
        self.index = index

    def launch(self, tables: DeviceTables, *tensors: Any) -> torch.Tensor:
        x, index, weight, bias = tensors
        (experts, width, depth), choices, options = weight.shape, index.numel(), overlap(tables.gpu)
        routes: tuple[torch.Tensor | None, ...] = None, None
        if is_routed := len(index) > MAX_UNROUTED:
            made, key = {} if tables.made is None else tables.made, (self.index, experts)
            routes = made.get(key) or made.setdefault(key, _routes(index, experts, options))
        each, stages = choices / experts, 3 if is_routed else 5
        sizes = (16, 64, 128) if each <= 8 else (64, 64, 64) if each <= 64 else (128, 128, 64)
        tiles = fitted(Tiles(*sizes, stages, 0), tables.gpu)
        out = x.new_empty((*index.shape, width))
        launch(
            _multiply,
            (parts(width, tiles.rows), experts if is_routed else choices),
            *(x, weight, bias, out, index, *routes, choices, index.shape[1] // x.shape[1]),
            *(experts, width, depth, *weight.stride(), *tiles[:3]),
            num_warps=8 if tiles.tokens > 64 else 4,
            num_stages=tiles.stages,
            **options,
        )
        return out


def _routes(
    index: torch.Tensor, experts: int, options: dict[str, bool]
) -> tuple[torch.Tensor, ...]:
    lists = index.new_empty((experts, index.numel()), dtype=torch.int32)
    counts = lists.new_empty(experts)
    launch(_route, (experts,), index, index.numel(), lists, counts, experts, 1024, **options)
    return lists, counts


# fmt: off


@triton.jit
def _known(expert, EXPERTS: tl.constexpr):
    return tl.minimum(tl.maximum(expert, 0), EXPERTS - 1)


@triton.jit(do_not_specialize=["choices"])
def _route(index, choices, lists, counts, EXPERTS: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr):
    """One program lists the choices of one expert."""
    let_next_start(OVERLAP)
    expert, count = tl.program_id(0).to(tl.int64), 0
    wait(OVERLAP)
    for start in range(0, choices, AT_ONCE):
        choice = start + tl.arange(0, AT_ONCE)
        chosen = _known(tl.load(index + choice, mask=choice < choices, other=0), EXPERTS)
        is_own = ((chosen == expert) & (choice < choices)).to(tl.int32)
        tl.store(lists + expert * choices + count + tl.cumsum(is_own, 0) - 1, choice, mask=is_own > 0)
        count += tl.sum(is_own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["choices"])
def _multiply(
    x, weight, bias, out, index, lists, counts, choices, SHARE: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    EXPERT_STEP: tl.constexpr, ROW_STEP: tl.constexpr, INPUT_STEP: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program takes some rows of one expert: for all its choices or, without `lists`, for one choice.

    A choice of an expert that does not exist gives zeros.
    """
    let_next_start(OVERLAP)
    row, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    wait(OVERLAP)
    if lists is not None:
        expert, count = tl.program_id(1).to(tl.int64), tl.load(counts + tl.program_id(1))
    else:
        expert, count = _known(tl.load(index + tl.program_id(1)), EXPERTS), 1
    rows, is_row = weight + expert * EXPERT_STEP + row[:, None] * ROW_STEP, (row < OUTPUTS)[:, None]
    for first in range(0, count, TOKENS):
        place = first + tl.arange(0, TOKENS)
        if lists is not None:
            choice = tl.load(lists + expert * choices + place, mask=place < count, other=0).to(tl.int64)
        else:
            choice = tl.program_id(1).to(tl.int64) + place * 0
        own, total = x + (choice // SHARE)[:, None] * INPUTS, tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            at = (start + k)[None, :]
            w = tl.load(rows + at * INPUT_STEP, mask=is_row & (at < INPUTS), other=0.0)
            some = tl.load(own + at, mask=(place < count)[:, None] & (at < INPUTS), other=0.0)
            total = tl.dot(w, tl.trans(some), total)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + row[:, None], mask=is_row, other=0.0).to(tl.float32)
        total = tl.where((tl.load(index + choice) == expert)[None, :], total, 0.0)
        tl.store(out + choice[None, :] * OUTPUTS + row[:, None], total, mask=(place < count)[None, :] & is_row)
