"""Where the pieces lie in one pool."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.window import Window
from .slots import Extent, Move, clipped
from .tree import Piece


class Store:
    """Owns `size` slots from `start` on, and holds of each piece what `window` covers.

    A piece that was a span a moment ago has *stray* extents, which still lie in the strip.
    """

    def __init__(self, window: Window, token_bytes: int) -> None:
        self.window = window
        self.token_bytes = token_bytes
        self.start = self.size = 0
        self.extents: dict[Piece, list[Extent]] = {}

    def used(self) -> int:
        return sum(extent.size for extents in self.extents.values() for extent in extents)

    def read(self, pieces: Iterable[Piece], first: int, last: int) -> list[Extent]:
        held = self.extents
        return clipped([extent for piece in pieces for extent in held.get(piece, ())], first, last)

    def keep(self, piece: Piece, first: int, last: int) -> None:
        """Free what the piece has outside these positions."""
        if extents := self.read([piece], first, last):
            self.extents[piece] = extents
        else:
            self.extents.pop(piece, None)

    def split(self, head: Piece, tail: Piece) -> None:
        if extents := self.read([tail], head.start, head.end):
            self.extents[head] = extents
        self.keep(tail, tail.start, tail.end)

    def merge(self, head: Piece, tail: Piece) -> None:
        """A piece's extents have no gap, so what lies before one is dropped."""
        before, after = self.extents.pop(head, []), self.extents.get(tail, [])
        if before and after and after[0].position == head.end:
            self.extents[tail] = before + after

    def take_strays(self) -> list[tuple[Piece, Extent]]:
        strays = []
        for piece, extents in list(self.extents.items()):
            if own := [extent for extent in extents if extent.slot < self.start]:
                strays += [(piece, extent) for extent in own]
                self.keep(piece, 0, own[0].position)
        return strays

    def find_room(self, sizes: list[int]) -> list[int] | None:
        """A first slot for each, in the first hole that fits. None if one has no hole."""
        holes, end = [], self.start
        for slot, _, size in sorted(e for extents in self.extents.values() for e in extents):
            if slot > end:
                holes.append([end, slot])
            end = slot + size
        holes.append([end, self.start + self.size])
        slots = []
        for size in sizes:
            hole = next((hole for hole in holes if hole[1] - hole[0] >= size), None)
            if hole is None:
                return None
            slots.append(hole[0])
            hole[0] += size
        return slots

    def add(self, piece: Piece, extent: Extent) -> None:
        self.extents.setdefault(piece, []).append(extent)

    def repack(self, start: int, size: int) -> list[Move]:
        """Take these slots instead, and lay the pieces end to end in them, each as one extent."""
        self.start, self.size, moves = start, size, []
        for piece, extents in self.extents.items():
            first = start
            for extent in extents:
                moves.append(Move(extent.slot, start, extent.size))
                start += extent.size
            self.extents[piece] = [Extent(first, extents[0].position, start - first)]
        return moves
