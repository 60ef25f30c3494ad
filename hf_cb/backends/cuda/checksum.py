# mypy: allow-untyped-defs
"""The sums of `model/checksum.py` in one launch, which reads the tensors once."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from ...cache.memory import upload
from ...model.checksum import COLUMNS, SumTasks, agrees
from ...ops.plain.tiles import cut
from ..self_check import passes_once
from .graphs import on_device
from .launches import launch, power_of_two

ROWS, AT_ONCE = 256, 4  # of one program, and of one of its turns


def checked_sums(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """Return None if the kernel fails its self-check. That waits until now, since most calls need no checksum."""
    device = tensors[0].device
    is_right = passes_once((sums, device), "triton", partial(agrees, sums, device))
    return sums(tensors) if is_right else None


def sums(tensors: list[torch.Tensor]) -> torch.Tensor:
    tasks = SumTasks.of(tensors)
    task, first, count = cut(tasks.lines[:, 1] + 1, ROWS)  # the last words count as one more row
    shares = np.column_stack([tasks.lines[task, :4], first, first + count])
    with on_device(device := tasks.out.device):
        sizes = COLUMNS, power_of_two(COLUMNS), AT_ONCE
        launch(_sums, (len(shares),), upload(shares, device), *sizes, num_warps=8)
    return tasks.out


# fmt: off
@triton.jit
def _sums(shares, COLUMNS: tl.constexpr, TILE: tl.constexpr, AT_ONCE: tl.constexpr):
    """One program takes some rows of one tensor. Sums of integers do not depend on the order of the programs."""
    share, column = shares + tl.program_id(0) * 6, tl.arange(0, TILE)
    words, out = tl.load(share).to(tl.pointer_type(tl.int64)), tl.load(share + 3).to(tl.pointer_type(tl.int64))
    rows, rest, first, end = tl.load(share + 1), tl.load(share + 2), tl.load(share + 4), tl.load(share + 5)
    last, totals = tl.minimum(end, rows), tl.zeros((AT_ONCE, TILE), tl.int64)
    for start in range(first, last, AT_ONCE):
        row = start + tl.arange(0, AT_ONCE).to(tl.int64)
        is_in = (row < last)[:, None] & (column < COLUMNS)[None, :]
        some = tl.load(words + row[:, None] * COLUMNS + column[None, :], mask=is_in, other=0)
        tl.store(out + row, tl.sum(some, 1), mask=row < last)
        totals += some
    if first < last:
        tl.atomic_add(out + rows + column, tl.sum(totals, 0), mask=column < COLUMNS, sem="relaxed")
    if end > rows:
        left = tl.load(words + rows * COLUMNS + column, mask=column < rest, other=0)
        tl.store(out + rows + tl.minimum(rows, 1) * COLUMNS + column, left, mask=column < rest)
