"""The allocator of the slots that pieces take in one pool."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..core.window import Window
from .slots import Extent, Move, clipped, joined
from .tree import Piece

MAX_SHORT_CHAIN = 4  # pieces; joining their extents would cost more than it saves
MIN_COMMON = 16  # tokens that are worth an extent of their own, for the rows that share them


class Store:
    """The `size` slots of a pool from `start` on, which hold of each piece what `window` covers.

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
        """List the extents of these pieces at positions `first` to `last`, exclusive."""
        held = self.extents
        return clipped([extent for piece in pieces for extent in held.get(piece, ())], first, last)

    def read_chains(self, chains: list[list[Piece]], keeps_common: bool) -> Iterator[list[Extent]]:
        """Yield the extents of each chain, with those that lie side by side joined. A piece is read once.

        With `keeps_common`, an extent ends where two chains part, unless another ended just before.
        So what they have in common has the same extents in both, for `BlockTable.common_starts` to find.
        """
        held = self.extents
        if all(len(chain) <= MAX_SHORT_CHAIN for chain in chains):
            yield from ([e for piece in chain for e in held.get(piece, ())] for chain in chains)
            return
        partings = _partings(chains)
        up_to: dict[Piece, tuple[list[Extent], int]] = {}  # and the position of their last cut
        for chain in chains:
            known = len(chain)
            while known and chain[known - 1] not in up_to:
                known -= 1
            extents, cut = up_to[chain[known - 1]] if known else ([], 0)
            extents = extents.copy()
            for piece in chain[known:]:
                for extent in held.get(piece, ()):
                    if extents and extent.position != cut and (both := joined(extents[-1], extent)):
                        extents[-1] = both
                    else:
                        extents.append(extent)
                if piece in partings:
                    cut = piece.end if keeps_common and piece.end >= cut + MIN_COMMON else cut
                    up_to[piece] = extents.copy(), cut
            yield extents

    def keep(self, piece: Piece, first: int, last: int) -> None:
        """Free what the piece has outside these positions."""
        if extents := self.read([piece], first, last):
            self.extents[piece] = extents
        else:
            self.extents.pop(piece, None)

    def split(self, head: Piece, tail: Piece) -> None:
        """Give the new `head` of a piece that was split its part of the extents."""
        if extents := self.read([tail], head.start, head.end):
            self.extents[head] = extents
        self.keep(tail, tail.start, tail.end)

    def merge(self, head: Piece, tail: Piece) -> None:
        """Give `tail` the extents of `head`. Those of a piece have no gap, so what lies before one is dropped."""
        before, after = self.extents.pop(head, []), self.extents.get(tail, [])
        if before and after and after[0].position == head.end:
            self.extents[tail] = before + after

    def take_strays(self) -> list[tuple[Piece, Extent]]:
        """Remove the extents that still lie in the strip, and return each with its piece."""
        strays = []
        for piece, extents in list(self.extents.items()):
            if own := [extent for extent in extents if extent.slot < self.start]:
                strays += [(piece, extent) for extent in own]
                self.keep(piece, 0, own[0].position)
        return strays

    def find_room(self, sizes: list[int]) -> list[int] | None:
        """Find a first slot for each size, in the first hole that fits. Return None if one has no hole."""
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
        """Take these slots instead, and lay the pieces end to end in them, each as one extent.

        They keep their order, so that the pieces of a chain stay side by side.
        """
        self.start, self.size, moves = start, size, []
        for piece, extents in sorted(self.extents.items(), key=lambda held: held[1][0].slot):
            first = start
            for extent in extents:
                moves.append(Move(extent.slot, start, extent.size))
                start += extent.size
            self.extents[piece] = [Extent(first, extents[0].position, start - first)]
        return moves


def _partings(chains: list[list[Piece]]) -> set[Piece]:
    """Find the pieces at which a chain ends, or after which it parts from another."""
    seen, partings = set(), {chain[-1] for chain in chains if chain}
    for chain in chains:
        for piece in reversed(chain):
            if piece in seen:
                partings.add(piece)
                break
            seen.add(piece)
    return partings
