"""Addresses in the cache, where a slot holds one token's keys and values.

A layer's keys are one row of *slots*, a token each: the strip first, then the store. Layers with
the same window use the same slots for the same tokens, and together are a *pool*.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Extent(NamedTuple):
    """A run of `size` tokens from `position` on, which lie side by side from `slot` on."""

    slot: int
    position: int
    size: int


class Move(NamedTuple):
    """A copy of so many slots to another place in the pool."""

    source: int
    target: int
    size: int


class Strip(NamedTuple):
    """The part of a pool that holds the rows' recent tokens.

    It is `rows` stretches of `capacity` slots, from `offset` on, with some slack around them.
    Adding to the offset trims every row at once, and moves nothing: a row's dead head becomes the
    free tail of the row before it.
    """

    rows: int = 0
    capacity: int = 0
    offset: int = 0

    @classmethod
    def fresh(cls, rows: int, capacity: int, front: int) -> Strip:
        """Lay out a strip with room to shift right, for any new span that is longer than the front."""
        return cls(rows, capacity, capacity - front if rows else 0)

    @property
    def slack(self) -> int:
        return self.capacity + self.rows * self.capacity // 16 if self.rows else 0

    @property
    def size(self) -> int:
        return self.rows * self.capacity + self.slack

    def at(self, offset: int) -> Strip | None:
        """Shift the strip to another offset. Return None if the slack does not reach that far."""
        return Strip(self.rows, self.capacity, offset) if 0 <= offset <= self.slack else None

    def slot(self, row: int, column: int) -> int:
        return self.offset + row * self.capacity + column


def clipped(extents: Iterable[Extent], first: int, last: int) -> list[Extent]:
    """Cut extents down to their parts at positions `first` to `last`, exclusive."""
    parts = []
    for extent in extents:
        slot, position, size = extent
        if first <= position and position + size <= last:
            start, end = position, position + size
        else:
            start, end = max(position, first), min(position + size, last)
            extent = Extent(slot + start - position, start, end - start)
        if start < end:
            parts.append(extent)
    return parts


def joined(first: Extent, second: Extent) -> Extent | None:
    """Join two extents, if the second goes on from the first in both its slots and its positions."""
    slot, position, size = first
    is_next = second.slot == slot + size and second.position == position + size
    return Extent(slot, position, size + second.size) if is_next else None


def spread(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Lay the ranges with these starts and sizes end to end."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
