"""One `[rows, heads, capacity, dim]` tensor that can shift its columns without moving them.

It is a view, from an offset, of a flat buffer with some slack. Adding `n` columns to the offset trims every stripe (one
head of one row) at once: its dead head becomes the free tail of the stripe before it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..scheduling.scheduler import Span
from .memory import zeros

SLACK = 1 / 16  # of the buffer; a real shift then happens once in very many trims


class Stripes:
    def __init__(self, like: torch.Tensor, rows: int, capacity: int) -> None:
        """Zeros, with the heads, dim, dtype and device of `like`."""
        self._allocate(like, rows, capacity)

    def _allocate(self, like: torch.Tensor, rows: int, capacity: int) -> None:
        heads, dim = like.shape[1], like.shape[3]
        columns = rows * heads * capacity
        slack = max(capacity, int(columns * SLACK))
        if not like.is_cpu:  # few distinct sizes, for the allocator's cache and for compiled steps
            grain = 1 << max((columns + slack).bit_length() - 4, 0)
            slack += -(columns + slack) % grain
        self.buffer = zeros((columns + slack) * dim, like.dtype, like.device)
        self._slack, self._shape = slack, (rows, heads, capacity, dim)
        self._look_from(slack // 4)  # leaves room to shift right, for a prompt that is longer than the front

    def _look_from(self, offset: int) -> None:
        rows, heads, capacity, dim = self._shape
        self.offset = offset
        self.view = self.buffer[offset * dim : (offset + rows * heads * capacity) * dim].view(self._shape)

    def shift(self, columns: int, rows: int, capacity: int, live: Iterable[Span]) -> int:
        """Move everything `columns` to the left and take the given size. Returns the bytes really moved.

        Only the `live` spans, given as they lie afterwards, are sure to survive.
        """
        if (rows, capacity) == self._shape[::2] and 0 <= self.offset + columns <= self._slack:
            if columns:
                self._look_from(self.offset + columns)
            return 0
        old, moved = self.view, 0
        self._allocate(old, rows, capacity)
        for row, start, end in live:
            moved += self.view[row, :, start:end].copy_(old[row, :, start + columns : end + columns]).nbytes
        return moved

    def clear(self, span: Span) -> None:
        self.view[span.row, :, span.start : span.end].zero_()

    def move(self, span: Span, row: int) -> int:
        source = self.view[span.row, :, span.start : span.end]
        self.view[row, :, span.start : span.end] = source
        source.zero_()
        return source.nbytes
