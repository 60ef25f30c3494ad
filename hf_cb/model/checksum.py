"""Tells by their content whether tensors have changed: a write through `.data` leaves no trace.

A tensor's bytes are read as a table of integers, which is summed along both axes. That is exact,
whatever the order of summing. To go unseen, a change must cancel in every row and every column, so
one that touches fewer than four words never does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from . import compat

COLUMNS = 1021  # a prime, so that no regular pattern in a weight lines up with the table
CPU_ROWS = 128  # at a time: the second sum then finds them in the processor's cache


class Checksum:
    """It takes about a three-hundredth of the tensors' memory, on their devices."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        parts: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in _plain(tensors):
            if tensor.numel():
                parts.setdefault(tensor.device, []).extend(_sums(tensor))
        self.sums = {device: torch.cat(some) for device, some in parts.items()}

    def equals(self, other: Checksum) -> bool:
        """One read back from each device."""
        ours, theirs = self.sums, other.sums
        return ours.keys() == theirs.keys() and all(ours[d].equal(theirs[d]) for d in ours)


def can_read(tensors: Iterable[torch.Tensor]) -> bool:
    """Not if some are offloaded, in other processes, or more than their bytes."""
    return all(
        t.layout is torch.strided
        and not (t.is_meta or t.is_quantized or hasattr(t, "device_mesh"))
        and (t.data_ptr() or not t.numel())
        for t in _plain(tensors)
    )


def _plain(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        if not hasattr(tensor, "device_mesh") and (inner := compat.inner_tensors(tensor)):
            yield from _plain(inner)
        else:
            yield tensor


def _sums(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.data.contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64)
    rows = len(words) // COLUMNS
    if rows:
        table = words[: rows * COLUMNS].view(rows, COLUMNS)
        blocks = table.split(CPU_ROWS if table.is_cpu else rows)
        columns = blocks[0].sum(0)
        yield blocks[0].sum(1)
        for block in blocks[1:]:
            columns += block.sum(0)
            yield block.sum(1)
        yield columns
    rest = words[rows * COLUMNS :]
    yield rest.clone() if rows else rest  # a view would hold on to a copy of the whole
