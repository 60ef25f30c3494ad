"""The kernels of `up @ (down @ x) * scale`, where each token has its own adapter's factors.

The first stage multiplies by `down`, and the second by `up`. In both, a unit of work is a block of
tokens times a few rows of the factor, so in a decode step each weight is read by one thread only.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...ops.adapters import MixedLora
from ...ops.linear import DTYPES
from ...ops.views import View
from .kernel import KERNELS, SCRATCH, CpuKernel, StageContext
from .language import Pointer, Value, Variable, floats, fma, loop, maximum, minimum, when
from .maths import fold, four_sums
from .program import Argument, Stage, Team, as_float, float_bits, kernel

DEPTH_STEP = 16  # the inputs of a layer must be a multiple of this
RANK_STEP = 8
BLOCK = 32  # tokens in a unit of work
OUTPUTS = 64  # in a unit of the second stage


class LoraOperands(NamedTuple):
    """The addresses and sizes of one mixed product. Steps count elements between tokens."""

    x: Argument
    x_step: Argument
    choices: Argument
    choices_step: Argument
    out: Argument
    room: Argument  # for the products with `down`
    tokens: Argument
    depth: Argument
    width: Argument
    most_rank: Argument
    adapters: Argument  # how many follow


class Adapter(NamedTuple):
    """One adapter's entry in a stage's arguments. One of rank 0 adds nothing."""

    down: Argument
    up: Argument
    rank: Argument
    scale: Argument


def _work(team: Team, given: Any, parts: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Go through this thread's tokens, each with its part of the factor and its `Adapter`."""
    for unit, _ in team.share((given.tokens + BLOCK - 1) // BLOCK * parts, turns=4):
        first = unit // parts * BLOCK
        for token in loop(first, minimum(first + BLOCK, given.tokens)):
            choice = Pointer(given.choices, torch.int64)[token * given.choices_step]
            choice = maximum(minimum(choice, given.adapters - 1), 0)
            start = choice * len(Adapter._fields) + len(LoraOperands._fields)
            yield (
                token,
                unit % parts,
                [team.argument(start + i) for i in range(len(Adapter._fields))],
            )


def _between(given: Any, token: Value) -> Pointer:
    """Point to a token's product with `down`."""
    return Pointer(given.room) + token * (given.most_rank + 3)


def _down(team: Team, *, dtype: torch.dtype) -> None:
    given = team.arguments(LoraOperands)
    for token, part, (down, _, rank, scale) in _work(team, given, (given.most_rank + 3) // 4):
        with when(part * 4 < rank):
            x = Pointer(given.x, dtype) + token * given.x_step
            places = (minimum(part * 4 + i, rank - 1) for i in range(4))
            rows = [Pointer(down, dtype) + place * given.depth for place in places]
            sums = _four_dots(rows, x, given.depth, DEPTH_STEP)
            (_between(given, token) + part * 4).store(sums * as_float(scale))


def _up(team: Team, *, dtype: torch.dtype) -> None:
    given = team.arguments(LoraOperands)
    for token, part, (_, up, rank, _) in _work(team, given, (given.width + OUTPUTS - 1) // OUTPUTS):
        x, whole = _between(given, token), rank // RANK_STEP * RANK_STEP
        for output in loop(part * OUTPUTS, minimum(part * OUTPUTS + OUTPUTS, given.width), 4):
            rows = [Pointer(up, dtype) + (output + i) * rank for i in range(4)]
            sums = Variable(_four_dots(rows, x, whole, RANK_STEP))
            for at in loop(whole, rank):
                low, high = (rows[i][at].pick([0, 1], rows[i + 1][at]) for i in (0, 2))
                sums.set(fma(low.pick(range(4), high), x[at], sums))
            (Pointer(given.out, dtype) + token * given.width + output).store(sums)


def _four_dots(rows: list[Pointer], x: Pointer, count: Value, lanes: int) -> Value:
    """Multiply four rows by `x`. The `count` of their elements is a multiple of `lanes`."""
    sums = [Variable(floats(0, lanes)) for _ in rows]
    for at in loop(0, count, lanes):
        inputs = (x + at).load(lanes)
        for row, own in zip(rows, sums, strict=True):
            own.set(fma((row + at).load(lanes), inputs, own))
    return fold(four_sums(*sums), 4)


@KERNELS.add(MixedLora, "products")
def kernel_for(op: MixedLora, x: View, choices: View, *factors: View | None) -> CpuKernel | None:
    is_dense = x.has_dense_rows and choices.has_dense_rows
    if not is_dense or x.dtype not in DTYPES or x.shape[1] % DEPTH_STEP or op.width % 4:
        return None
    pairs = list(zip(factors[::2], factors[1::2], strict=True))
    for down, up in pairs:
        rank = down.shape[0] if down else 0
        shapes = (rank, x.shape[1]), (op.width, rank)
        for view, shape in zip((down, up), shapes, strict=True):
            if view and not (view.axis is None and view.dtype is x.dtype and view.is_dense(shape)):
                return None
    return CpuLora(op, x, choices, pairs)


class CpuLora(CpuKernel):
    """The stages of mixed adapters. They look up each token's own, so their work does not grow with the number."""

    def __init__(
        self, op: MixedLora, x: View, choices: View, pairs: list[tuple[View | None, View | None]]
    ) -> None:
        self.op, self.x, self.choices, self.pairs = op, x, choices, pairs
        self.ranks = [down.shape[0] if down else 0 for down, _ in pairs]

    def stages(self, context: StageContext) -> list[Stage]:
        x, choices, address = self.x, self.choices, context.address
        adapters = [
            Adapter(address(down), address(up), rank, float_bits(scale))
            for (down, up), rank, scale in zip(self.pairs, self.ranks, self.op.scales, strict=True)
        ]
        operands = LoraOperands(
            *(address(x), x.step, address(choices), choices.step, address(context.result)),
            *(SCRATCH, context.tokens, x.shape[1], self.op.width, max(self.ranks), len(adapters)),
        )
        arguments = (*operands, *(number for adapter in adapters for number in adapter))
        return [Stage(kernel(body, dtype=x.dtype), arguments) for body in (_down, _up)]

    def scratch_bytes(self, tokens: int) -> int:
        return 4 * tokens * (max(self.ranks) + 3)
