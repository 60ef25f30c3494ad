"""The block table, which says which slots of the cache each token of a pass attends to.

It is all that a kernel knows of the schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ..core.lazy import cached_property
from ..core.window import Window
from .slots import Strip, spread

T = TypeVar("T")


@dataclass(eq=False)
class BlockTable:
    """The slots that the tokens of one pass see, in all layers with the same window.

    A token sees its segment's extents, from its entry in `first` up to its own position. Those
    extents follow one another without a gap, and the last ends with the segment's own tokens.
    `is_causal` and `stores` make exceptions for an encoder's input.
    """

    window: Window
    pool: Window  # whose slots these are
    decoding: int  # so many segments come first that are one token each, at the front of a row
    token_bounds: np.ndarray  # segment i has the tokens from entry i to entry i + 1
    extent_bounds: np.ndarray  # likewise
    extents: np.ndarray  # [extents, 3]: slot, position, size
    rectangle: Strip | None  # if row i is segment i, has zeros around it, and reads no piece
    is_causal: bool = True  # or else each token sees all of its segment's extents
    stores: bool = True  # or else the extents hold other tokens, and these only read them
    dense_strip: Strip | None = None  # as `rectangle`, but some rows may read pieces too
    _built: dict[Hashable, Any] = field(default_factory=dict)

    def built(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return what an earlier layer has made from this table under `key`, or else `build` it."""
        if key not in self._built:
            self._built[key] = build()
        kept: T = self._built[key]
        return kept

    def after(self, steps: int) -> BlockTable:
        """Make the table of a later step of a burst, in which all segments are rows."""
        later = self.longer(steps)
        if self.window.size is None or later is self:
            return later
        return later.between(later.first, later.positions + 1, 0 * later.first)

    def longer(self, steps: int) -> BlockTable:
        """Move each row's token on by so many positions, and let it keep all that it saw."""
        if not (steps and self.stores):
            return self
        extents = self.extents.copy()
        extents[self.extent_bounds[1:] - 1, 2] += steps
        return replace(self, extents=extents, _built={})

    def between(self, firsts: np.ndarray, lasts: np.ndarray, origins: np.ndarray) -> BlockTable:
        """Keep only these positions of each segment, and count them from its origin."""
        bounds, (slots, positions, sizes) = self.extent_bounds, self.extents.T
        counts = bounds[1:] - bounds[:-1]
        firsts, lasts, origins = np.array([firsts, lasts, origins]).repeat(counts, 1)
        starts = np.maximum(positions, firsts)
        sizes = np.minimum(positions + sizes, lasts) - starts
        kept = (sizes > 0).nonzero()[0]
        extents = np.array([slots + starts - positions, starts - origins, sizes]).T.take(kept, 0)
        return replace(self, extent_bounds=kept.searchsorted(bounds), extents=extents, _built={})

    @cached_property
    def tokens(self) -> int:
        return int(self.token_bounds[-1])

    @cached_property
    def end(self) -> int:
        """The slot after the highest that the pass reads or writes."""
        return int((self.extents[:, 0] + self.extents[:, 2]).max())

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of tokens in each segment."""
        return self.token_bounds[1:] - self.token_bounds[:-1]

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of keys that each segment sees."""
        return np.add.reduceat(self.extents[:, 2], self.extent_bounds[:-1])

    @cached_property
    def spans(self) -> np.ndarray:
        """The number of keys that each decoding row sees in the strip."""
        return self.extents[self.extent_bounds[1 : self.decoding + 1] - 1, 2]

    @cached_property
    def positions(self) -> np.ndarray:
        """The position of each token."""
        return self._own_tokens(column=1)

    @cached_property
    def writes(self) -> np.ndarray:
        """The slot of each token, if it has one."""
        return self._own_tokens(column=0) if self.stores else np.empty(0, np.int64)

    def _own_tokens(self, column: int) -> np.ndarray:
        """Number the tokens, which end their segments' last extents, by slot or by position."""
        last = self.extents[self.extent_bounds[1:] - 1]
        ends = last[:, column] + last[:, 2]
        return ends - 1 if self.decoding == self.tokens else spread(ends - self.counts, self.counts)

    @cached_property
    def first(self) -> np.ndarray:
        """The first position that each token sees."""
        return self.window.firsts_seen(self.positions)

    @cached_property
    def last(self) -> np.ndarray:
        """The last position that each token sees."""
        if self.is_causal:
            return self.positions
        return self.positions[self.token_bounds[1:] - 1].repeat(self.counts)

    @cached_property
    def slots(self) -> np.ndarray:
        """The slots of the keys that each segment sees, end to end."""
        return spread(self.extents[:, 0], self.extents[:, 2])

    def common_starts(self, min_users: int, min_size: int) -> list[tuple[np.ndarray, int]]:
        """Find groups of decoding rows that begin with the same extents, each with the number of those.

        A row is in one group at most. Under a window, each row begins at its own place.
        """
        bounds = self.extent_bounds[: self.decoding + 1]
        if self.window.size is not None or bounds[-1] == self.decoding or not self.stores:
            return []
        slot, position, size = self.extents[: bounds[-1]].T
        names = slot << 32 | size  # extents that begin alike may end apart
        _, inverse, users = np.unique(names, return_inverse=True, return_counts=True)
        pays = (users[inverse] >= min_users) & (position + size >= min_size)
        deepest = np.maximum.reduceat(np.where(pays, np.arange(len(slot)), -1), bounds[:-1])
        groups: dict[int, list[int]] = {}
        for row in np.flatnonzero(deepest >= 0).tolist():
            groups.setdefault(names[deepest[row]], []).append(row)
        return [
            (np.array(rows), int(deepest[rows[0]] + 1 - bounds[rows[0]]))
            for rows in groups.values()
            if len(rows) >= min_users
        ]
