# mypy: allow-untyped-defs
"""LoRA for up to three layers of one input, in two launches.

PEFT keeps its factors in float32, for which cuBLAS has only slow kernels. Three TF32 products give
nearly the same bits. The sum with the layer's own result is part of the next fused kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...ops.linear import LowRank
from ...ops.views import View
from .kernel import HALVES, KERNELS, CudaKernel, DeviceTables
from .launches import launch, let_next_start, overlap, parts, pick, power_of_two, wait
from .products import MEMBERS, member_of

SLICE = 256  # of the inputs, for one program
COLUMNS = 128  # of the outputs, likewise
MAX_RANKS = 32  # at once


@KERNELS.add(LowRank, "products")
def kernel_for(
    op: LowRank, x: View, choices: View | None, down: View, up: View, owners: View | None
) -> CudaKernel | None:
    rank, dtypes = down.shape[0], (*HALVES, torch.float32)
    if not (x.has_dense_rows and x.dtype in dtypes and down.dtype is up.dtype in dtypes):
        return None
    if not (down.is_dense((rank, x.shape[1])) and up.is_dense((up.shape[0], rank))):
        return None
    if choices and not (choices.step == 1 and owners and owners.is_dense((rank,))):
        return None
    return LoraKernel(op, (rank, down.dtype))


class LoraKernel(CudaKernel):
    """The launches that shrink the input by the first factors, and expand it by the second."""

    def __init__(self, op: LowRank, form: tuple[int, torch.dtype]) -> None:
        self.scale, self.group = op.scale, ("lora", form)

    def launch_group(
        self, tables: DeviceTables, kernels: Sequence[Any], arguments: Sequence[Sequence[Any]]
    ) -> list[torch.Tensor]:
        results = []
        for first in range(0, len(arguments), MEMBERS):
            scales = [kernel.scale for kernel in kernels[first : first + MEMBERS]]
            results += _add_all(arguments[first : first + MEMBERS], scales, overlap(tables.gpu))
        return results


def _add_all(
    members: Sequence[Sequence[Any]], scales: list[float], options: dict[str, bool]
) -> list[torch.Tensor]:
    (x, choices, down, *_), unused = members[0], MEMBERS - len(members)
    (count, inputs), rank = x.shape, len(down)
    _, _, downs, ups, owners = zip(*members, *[members[0]] * unused, strict=True)
    size = SLICE if count <= 1024 and inputs <= 4096 else 2 * SLICE if count <= 1024 else 4 * SLICE
    ranks, tokens = min(power_of_two(rank, 16), MAX_RANKS), 16 if count <= 128 else 32
    slices, turns = parts(inputs, size), parts(rank, ranks)
    sums = x.new_empty((len(members), slices, count, turns * ranks), dtype=torch.float32)
    grid = parts(count, tokens), slices, len(members) * turns
    given = x, x.stride(0), choices, *downs, *owners, sums, count, inputs
    launch(_shrink, grid, *given, rank, ranks, size, tokens, **options)

    widths = [len(up) for up in ups[: len(members)]]
    results = [down.new_empty((count, width)) for width in widths]
    launch(
        _expand,
        (sum(parts(width, COLUMNS) for width in widths), parts(count, tokens)),
        *(sums, *ups, *results, *results[:1] * unused, *widths, *[0] * unused),
        *(*scales, *[0.0] * unused, count, slices, rank, ranks, tokens, COLUMNS),
        **options,
    )
    return results


# fmt: off


@triton.jit(do_not_specialize=["count"])
def _shrink(
    x, step, choices, a0, a1, a2, owners0, owners1, owners2, sums, count, inputs,
    RANK: tl.constexpr, RANKS: tl.constexpr, SLICE: tl.constexpr, TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program takes some tokens, a slice of their inputs, and some ranks of one member."""
    let_next_start(OVERLAP)
    turns: tl.constexpr = (RANK + RANKS - 1) // RANKS
    token, part = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64), tl.program_id(1)
    member, rank = tl.program_id(2) // turns, tl.program_id(2) % turns * RANKS + tl.arange(0, RANKS)
    factor, total = pick(member, a0, a1, a2), tl.zeros((TOKENS, RANKS), tl.float32)
    wait(OVERLAP)
    for start in tl.static_range(0, SLICE, 128):
        k = part * SLICE + start + tl.arange(0, 128)[None, :]
        a = tl.load(factor + rank[:, None] * inputs + k, mask=(rank < RANK)[:, None] & (k < inputs), other=0.0)
        some = tl.load(x + token * step + k, mask=(token < count) & (k < inputs), other=0.0)
        total = tl.dot(some.to(tl.float32), tl.trans(a.to(tl.float32)), total, input_precision="tf32x3")
    if choices is not None:
        owner = tl.load(pick(member, owners0, owners1, owners2) + rank, mask=rank < RANK, other=-1)
        total = tl.where(tl.load(choices + token, mask=token < count, other=0) == owner[None, :], total, 0.0)
    at = sums + ((member * tl.num_programs(1) + part) * count + token) * (turns * RANKS) + rank[None, :]
    tl.store(at, total, mask=token < count)


@triton.jit(do_not_specialize=["count"])
def _expand(
    sums, b0, b1, b2, y0, y1, y2, n0, n1, n2, scale0, scale1, scale2, count, PARTS: tl.constexpr,
    RANK: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program takes some tokens, and some outputs of one member."""
    let_next_start(OVERLAP)
    room: tl.constexpr = (RANK + RANKS - 1) // RANKS * RANKS
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    member, first = member_of(tl.program_id(0), n0, n1, COLUMNS)
    width, column = pick(member, n0, n1, n2), first + tl.arange(0, COLUMNS)
    factor, added = pick(member, b0, b1, b2) + column[:, None] * RANK, tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in tl.static_range(0, room, RANKS):
        rank = start + tl.arange(0, RANKS)[None, :]
        b = tl.load(factor + rank, mask=(column < width)[:, None] & (rank < RANK), other=0.0)
        if start == 0:
            wait(OVERLAP)
        small = tl.zeros((TOKENS, RANKS), tl.float32)
        for part in tl.static_range(PARTS):
            own = sums + ((member * PARTS + part) * count + token) * room
            small += tl.load(own + rank, mask=token < count, other=0.0)
        added = tl.dot(small, tl.trans(b.to(tl.float32)), added, input_precision="tf32x3")
    at, is_in = pick(member, y0, y1, y2) + token * width + column[None, :], (token < count) & (column < width)[None, :]
    tl.store(at, added * pick(member, scale0, scale1, scale2), mask=is_in)
