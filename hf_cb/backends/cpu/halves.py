"""This module makes half-size copies of float32 weights, for passes in which memory sets the pace.

Most checkpoints are trained in bfloat16, so the lower half of each float32 weight is zero. Only such
weights get a copy, which then holds exactly the same numbers.
"""

from __future__ import annotations

import numpy as np
import torch

from .compiler import processor
from .language import INT16, INT32, Pointer, Value, Variable, loop, when
from .maths import LINE
from .product import DEPTH_STEP
from .program import Program, Stage, Team, kernel

SAMPLE = 4096  # weights that decide whether a copy is worth allocating


def may_halve(weight: torch.Tensor) -> bool:
    """For a contiguous matrix."""
    if weight.dtype is not torch.float32 or weight.shape[1] % DEPTH_STEP:
        return False
    return not (weight.view(torch.int32).numpy().ravel()[:SAMPLE] & 0xFFFF).any()


def room_for(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """NumPy asks for huge pages, which are quicker to get and to read."""
    sizes = [weight.numel() for weight in weights]
    room = np.empty(sum(sizes) + LINE, np.int16)
    first = -room.ctypes.data % LINE // 2
    return list(torch.from_numpy(room[first : first + sum(sizes)]).split(sizes))


def is_room_for(copy: torch.Tensor, weight: torch.Tensor) -> bool:
    return copy.shape == (weight.numel(),) and copy.itemsize == 2 and copy.is_contiguous()


def refresh(weights: list[torch.Tensor], copies: list[torch.Tensor]) -> list[bool]:
    """Compare all, and write only what has changed. Returns whether each copy is exact."""
    lost = torch.zeros(len(weights), dtype=torch.int32, device="cpu")
    stages = [
        Stage(
            kernel(_refresh),
            (w.data_ptr(), *w.shape, copy.data_ptr(), lost.data_ptr() + 4 * i),
            False,
        )
        for i, (w, copy) in enumerate(zip(weights, copies, strict=True))
    ]
    Program(stages).run({})
    return [not bits for bits in lost.tolist()]


def _refresh(
    team: Team, weight: Value, rows: Value, depth: Value, copy: Value, lost: Value
) -> None:
    lanes = processor().lanes
    for row, _ in team.share(rows, turns=1):
        source, target = (
            Pointer(weight, torch.int32) + row * depth,
            Pointer(copy, torch.bfloat16) + row * depth,
        )
        differences = Variable(source.load(lanes) & 0)
        for at in loop(0, depth, lanes):
            (source + at + 1024).prefetch()
            (target + at + 1024).prefetch()
            differences.set(
                differences | (source + at).load(lanes) ^ (target + at).load(lanes).as_type(INT32)
            )
        bits = differences.now()
        with when((bits & 0xFFFF).differs(0).any()):
            Pointer(lost, torch.int32).store(bits.pick([0]) | 1)
        with when(bits.differs(0).any()):
            for at in loop(0, depth, lanes):
                upper = ((source + at).load(lanes) >> 16).converted("trunc", INT16)
                Pointer((target + at).address, torch.int32).store(upper)
