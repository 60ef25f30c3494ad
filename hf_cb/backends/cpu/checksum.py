"""The kernel that takes the sums of `model/checksum.py` in one read of the tensors."""

from __future__ import annotations

import torch

from ...model.checksum import COLUMNS, SumTasks
from .language import Pointer, Value, Variable, loop
from .program import Program, Stage, Team, kernel

LANES = 4  # words that are added at once
AHEAD = 256  # words, by which the reads are fetched ahead


def sums(tensors: list[torch.Tensor]) -> torch.Tensor:
    tasks = SumTasks.of(tensors)
    Program([Stage(kernel(_sums), (tasks.lines.ctypes.data, len(tensors)))]).run({})
    return tasks.out


def _sums(team: Team, tasks: Value, count: Value) -> None:
    """Take the sums. A unit of work is a tensor."""
    for unit, _ in team.share(count, turns=1 << 20):
        source, rows, rest, target, size = (
            Pointer(tasks, torch.int64)[5 * unit + i] for i in range(5)
        )
        words, out = Pointer(source, torch.int64), Pointer(target, torch.int64)
        for row in loop(0, rows):
            (out + row).store(_add_row(words + row * COLUMNS, out + rows))
        for at in loop(0, rest):
            (out + (size - rest + at)).store(words[rows * COLUMNS + at])


def _add_row(row: Pointer, columns: Pointer) -> Value:
    """Add a row's words to the sums of their columns, and return their own sum."""
    whole, totals = COLUMNS // LANES * LANES, Variable(row.load(LANES) & 0)
    for at in loop(0, whole, LANES):
        (row + at + AHEAD).prefetch()
        words = (row + at).load(LANES)
        (columns + at).store((columns + at).load(LANES) + words)
        totals.set(totals + words)
    total = sum((totals.pick([lane]) for lane in range(1, LANES)), totals.pick([0]))
    for last in range(whole, COLUMNS):
        word = (row + last).load(1)
        (columns + last).store((columns + last).load(1) + word)
        total += word
    return total
