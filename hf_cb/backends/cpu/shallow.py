"""The kernel of `x @ weight.T + bias` for few inputs, of any number, as LoRA's second factor has.

Such rows are too short to be summed along a register. So a register holds neighbouring outputs, and
each unit of work first transposes its few weights onto the stack.
"""

from __future__ import annotations

import torch

from ...cache.memory import LINE
from .compiler import processor
from .language import Pointer, Value, Variable, fma, loop, minimum, scratch, when
from .maths import transpose
from .product import DEPTH_STEP, load_biases, store_first
from .program import Team

MAX_DEPTH = 512  # a unit's weights must fit in the first-level cache
ROWS = 4  # in the inner loop, each with two registers of outputs


def serves(depth: int) -> bool:
    """Tell whether it takes weights with so many inputs. `product` is faster on those that fit it."""
    return depth <= MAX_DEPTH and depth % DEPTH_STEP > 0


def multiply(
    team: Team,
    x: Value,
    step: Value,
    rows: Value,
    width: Value,
    depth: Value,
    weight: Value,
    bias: Value,
    out: Value,
    *,
    dtype: torch.dtype,
) -> None:
    """Multiply rows that lie `step` elements apart by a contiguous `[width, depth]` weight. `bias` may be 0."""
    lanes = 2 * processor().lanes
    matrix, by_input = Pointer(weight, dtype), scratch(depth * lanes)
    for unit, later in team.share((width + lanes - 1) // lanes, turns=1):
        column = unit * lanes
        count = minimum(width - column, lanes)
        for at in loop(0, lanes * depth, LINE // dtype.itemsize):
            (matrix + later * lanes * depth + at).prefetch()
        _transpose(matrix + column * depth, count, depth, by_input, lanes)
        start = load_biases(Pointer(bias, dtype), column, count, lanes)
        for first in loop(0, rows, ROWS):
            inputs = [Pointer(x, dtype) + minimum(first + i, rows - 1) * step for i in range(ROWS)]
            sums = [Variable(start) for _ in inputs]
            for at in loop(0, depth):
                weights = (by_input + at * lanes).load(lanes)
                for row, own in zip(inputs, sums, strict=True):
                    own.set(fma(weights, row[at], own))
            for i, own in enumerate(sums):
                with when(first + i < rows):
                    store_first(Pointer(out, dtype) + (first + i) * width + column, own, count)


def _transpose(source: Pointer, count: Value, depth: Value, target: Pointer, lanes: int) -> None:
    """Write `[count, depth]` as `[depth, lanes]`. The last row fills the lanes that are left."""
    whole = depth // 4 * 4
    for lane in loop(0, lanes, 4):
        rows = [source + minimum(lane + i, count - 1) * depth for i in range(4)]
        for at in loop(0, whole, 4):
            for i, four in enumerate(transpose([(row + at).load(4) for row in rows])):
                (target + (at + i) * lanes + lane).store(four)
        for at in loop(whole, depth):
            for i, row in enumerate(rows):
                (target + at * lanes + lane + i).store(row[at])
