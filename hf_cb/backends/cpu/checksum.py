"""The kernel that takes the sums of `model/checksum.py` in one read of the tensors."""

from __future__ import annotations

import numpy as np
import torch

from ...model.checksum import COLUMNS, words_of
from .language import Pointer, Value, Variable, loop
from .program import Program, Stage, Team, kernel

LANES = 4  # words that are added at once
AHEAD = 256  # words, by which the reads are fetched ahead


def sums(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the sums of each tensor's rows and columns, and its last words, all end to end."""
    held = [t if t.is_contiguous() and not t.nbytes % 8 else words_of(t) for t in tensors]
    rows, rests = np.divmod(np.array([one.nbytes // 8 for one in held], np.int64), COLUMNS)
    sizes = rows + COLUMNS * (rows > 0) + rests
    out = torch.zeros(int(sizes.sum()), dtype=torch.int64, device="cpu")
    targets = out.data_ptr() + 8 * (sizes.cumsum() - sizes)
    tasks = np.stack([[one.data_ptr() for one in held], rows, rests, targets, sizes], axis=1)
    Program([Stage(kernel(_sums), (tasks.ctypes.data, len(held)))]).run({})
    return out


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
