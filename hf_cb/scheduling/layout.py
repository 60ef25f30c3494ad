"""Where spans and pieces lie, and the moves that keep it so.

Every row writes its newest token in the same column of the strip, the front. The front is always
as far left as the longest span allows.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from itertools import count
from operator import attrgetter

import numpy as np

from ..core.window import FULL, Window
from . import sizing
from .plan import Allowance, Keeping, Seat, Segment, Traits, Upkeep
from .reach import Reach
from .slots import Extent, Move, Strip, clipped
from .store import Store
from .tree import Piece

Sources = dict[Seat, dict[Window, list[Extent]]]  # where new rows' spans are to be copied from


class Layout:
    def __init__(self, traits: Traits) -> None:
        self.keeps = traits.keeps is not Keeping.NOTHING
        self.stores = {
            pool: Store(
                Window(pool.size + sizing.REWIND) if self.keeps and pool.size else pool, size
            )
            for pool, size in traits.token_bytes.items()
        }
        self.token_bytes = sum(traits.token_bytes.values())
        self.dense = traits.dense
        self.strip = Strip()
        self.front = 0  # the column of the next token
        self.trimmed = 0  # columns, by the last arrangement
        self._vacated: list[Extent] = []
        self._has_strays = False

    def allocated_bytes(self) -> int:
        return sum((s.start + s.size) * s.token_bytes for s in self.stores.values())

    def stored_bytes(self) -> int:
        return sum(store.used() * store.token_bytes for store in self.stores.values())

    def vacate(self, seat: Seat) -> None:
        if seat.span:
            self._vacated.append(seat.span)
        seat.row = seat.span = None

    def empty(self, piece: Piece) -> None:
        piece.filled, piece.logits, piece.state = piece.start, None, None
        piece.snapshots = {}
        for store in self.stores.values():
            store.extents.pop(piece, None)

    def hand_over(self, seat: Seat, piece: Piece, in_place: bool) -> None:
        """Fill a new piece from a row, which then reads it `in_place`, or else keeps its copy."""
        assert seat.span
        own, self._has_strays = seat.own, True
        for store in self.stores.values():
            held = [*store.read([own] if own else [], 0, seat.floor), seat.span]
            first = max(piece.start, store.window.first_seen(seat.job.cached))
            if extents := clipped(held, first, piece.end):
                store.extents[piece] = extents
            if own:
                store.keep(own, piece.end, own.end)
        piece.filled = piece.end
        if in_place:
            seat.pieces = piece.chain(seat.pieces)
            if own and own.end > piece.end:
                own.start = piece.end
                seat.pieces.append(own)
            slot, floor, size = seat.span
            if (given := piece.end - floor) > 0:
                self._vacated.append(Extent(slot, floor, given))
                seat.floor, seat.span = piece.end, Extent(slot + given, piece.end, size - given)

    def shrink(self) -> dict[Window, Upkeep]:
        """While no job is there, give up the strip and every free slot."""
        self.strip, self.front, self._vacated = Strip(), 0, []
        moves = {pool: store.repack(0, store.used()) for pool, store in self.stores.items()}
        return {pool: Upkeep(s.size, True, moves[pool], []) for pool, s in self.stores.items()}

    def arrange(
        self,
        rows: list[Seat],
        prompts: list[Segment],
        outlook: list[Seat],
        allowance: Allowance,
        spare: int,
    ) -> dict[Window, Upkeep]:
        """Give each of `rows` a span that ends at the front, and each prompt its slots.

        `outlook` are the jobs that run or will soon. `spare` bytes may be allocated ahead for them.
        """
        capacity = self._capacity(rows, outlook)
        sources = {seat: self._join(seat, capacity) for seat in rows if seat.row is None}
        spills = self._spill(rows, capacity)
        admitted = sum(bool(seat.pieces) or seat.has_started for seat in outlook)
        spare_tokens = spare // max(self.token_bytes, 1)
        spare_rows = spare_tokens // max(capacity, 1)
        limits = (min(admitted + extra, allowance.rows) for extra in (spare_rows // 2, spare_rows))
        is_new = self._reshape(rows, capacity, self._rows(len(rows), outlook, capacity, *limits))
        ahead = max(spare_tokens - max(self.strip.rows - admitted, 0) * capacity, 0)
        before = self._place(rows, is_new)
        arrivals = [(s.pieces[-1], Extent(-1, s.first, s.last - s.first)) for s in prompts]

        upkeep, cleared, self._vacated = {}, self._vacated if self.dense else [], []
        for pool, store in self.stores.items():
            # A sliding layer takes over only what its window still covers.
            spilled = [
                (piece, part)
                for piece, extent in spills
                for part in clipped([extent], store.window.first_seen(piece.end), piece.end)
            ]
            spilled += store.take_strays() if self._has_strays else []
            renewed, moves = self._fit(store, spilled + arrivals, outlook, is_new, ahead)
            for seat in rows if renewed else [*sources, *before]:
                assert seat.span
                held = sources[seat][pool] if seat in sources else [before.get(seat, seat.span)]
                newest = seat.span.position + seat.span.size - 1
                origin = seat.span.slot - seat.span.position
                parts = clipped(held, store.window.first_seen(newest), newest)
                moves += [Move(slot, origin + position, size) for slot, position, size in parts]
            size = store.start + store.size
            upkeep[pool] = Upkeep(size, renewed, moves, [] if renewed else cleared)
        self._has_strays = False
        return upkeep

    def _capacity(self, rows: list[Seat], outlook: list[Seat]) -> int:
        capacity = self.strip.capacity
        is_full = self.front >= capacity
        if not is_full and all(seat.row is not None for seat in rows):
            return capacity
        wanted = sizing.capacity_for(outlook)
        grows = wanted > (capacity if is_full else capacity * 5 // 4)
        shrinks = wanted < capacity // 2 and capacity > 4 * sizing.MIN_COLUMNS
        return max(wanted if grows or shrinks else capacity, bool(rows))

    def _join(self, seat: Seat, capacity: int) -> dict[Window, list[Extent]]:
        """A prefilled job takes a row. The end of its prompt comes along, if there is room."""
        newest = seat.job.cached
        if sizing.columns_for(seat, seat.floor) > capacity:
            seat.floor = newest
        staying = bisect_left(seat.pieces, seat.floor, key=attrgetter("start"))
        leaving = seat.pieces[max(staying - 1, 0) :]  # the first may reach past the floor
        sources = {p: s.read(leaving, seat.floor, newest) for p, s in self.stores.items()}
        if own := seat.own:
            own.logits = own.state = None
            if own.start >= seat.floor:
                self.empty(own)
            elif own.end > seat.floor:  # a source stays in the store
                own.end = own.filled = seat.floor
                for store in self.stores.values():
                    store.keep(own, own.start, own.end)
        seat.pieces = seat.pieces[:staying]
        return sources

    def _spill(self, rows: list[Seat], capacity: int) -> list[tuple[Piece, Extent]]:
        """When a span fills the strip, it moves to the store. So do those that soon would."""
        if self.front < capacity or all(s.job.length - s.floor <= capacity for s in rows):
            return []
        spills = []
        for seat in rows:
            newest = seat.job.cached
            size = newest - seat.floor
            outgrows = sizing.columns_for(seat, seat.floor) > capacity
            if seat.span and size >= max(capacity * 3 // 4, 1) and outgrows:
                if not seat.own:
                    seat.pieces.append(Piece(None, seat.floor, seat.floor, seat.floor))
                own = seat.pieces[-1]
                own.end = own.filled = newest
                spills.append((own, Extent(seat.span.slot, seat.floor, size)))
                self._vacated.append(seat.span)
                seat.floor, seat.span = newest, Extent(seat.span.slot + size, newest, 0)
        return spills

    def _rows(self, count: int, outlook: list[Seat], capacity: int, take: int, keep: int) -> int:
        """The strip's rows: at most `keep`, and at most `take` if their number has to change."""
        rows = self.strip.rows
        if count > rows:  # growing by steps spares a copy for each request that comes alone
            return min(max(len(outlook), rows + min(rows, max(rows // 4, 8))), take)
        if capacity != self.strip.capacity or len(outlook) <= rows // 4 or rows > keep:
            return min(len(outlook), take)
        return rows

    def _reshape(self, rows: list[Seat], capacity: int, count: int) -> bool:
        """Trim the strip. Returns whether it had to be laid out anew."""
        old, has_spans = self.strip, any(seat.span for seat in rows)
        front = max((seat.job.cached - seat.floor for seat in rows), default=0)
        self.trimmed, self.front = self.front - front if has_spans else 0, front
        shifted = old.at(old.offset + self.trimmed) if has_spans else Strip.fresh(*old[:2], front)
        if shifted and (count, capacity) == old[:2]:
            self.strip = shifted
            return False
        self.strip = Strip.fresh(count, capacity, front)
        return True

    def _place(self, rows: list[Seat], is_new: bool) -> dict[Seat, Extent]:
        """Give out the rows. Returns the old place of each span that has to move."""
        limit = len(rows) if is_new or self.dense else self.strip.rows
        taken = {seat.row for seat in rows}
        free = (row for row in count() if row not in taken)
        before = {}
        for seat in rows:
            if seat.row is None or seat.row >= limit:
                seat.row = next(free)
            size = seat.job.length - seat.floor
            span = Extent(self.strip.slot(seat.row, self.front + 1 - size), seat.floor, size)
            if seat.span and seat.span.slot != span.slot:
                before[seat] = seat.span
                self._vacated.append(seat.span)
            seat.span = span
        return before

    def _fit(
        self,
        store: Store,
        arrivals: list[tuple[Piece, Extent]],
        outlook: list[Seat],
        is_new: bool,
        ahead: int,
    ) -> tuple[bool, list[Move]]:
        """Find slots for the arrivals. Returns whether the pool needs a new buffer, and the moves."""
        sizes = [extent.size for _, extent in arrivals]
        needed, strip = store.used() + sum(sizes), self.strip
        start, usual, least = strip.size, needed, needed * 9 // 8
        if self.keeps:  # a change of size copies all that is kept, so both parts get room to grow
            is_new = not strip.size <= store.start <= strip.size + ahead // 2
            start += min(max(store.start - strip.size, strip.size // 2), ahead // 8)
            ahead -= (start if is_new else store.start) - strip.size
            usual, least = max(needed, sizing.MIN_KEPT_TOKENS // 2), needed * 3 // 2
        slots = None if is_new else store.find_room(sizes) if sizes else []
        # It shrinks if that halves the pool, or if memory is short.
        most = min(
            strip.size + (8 if self.keeps else 3) * usual,
            needed + ahead + (needed + strip.size) // 16,
        )
        moves = []
        if slots is None or store.size > most:
            size = min(sizing.store_size(needed, outlook, strip, store.window), needed + ahead // 2)
            if self.keeps:
                size = max(size, min(2 * usual, needed + ahead // 4))
            is_apt = least <= store.size <= max(most, size)
            is_new = is_new or not (is_apt or size == store.size)
            if is_new or slots is None:
                moves = store.repack(*((start, size) if is_new else (store.start, store.size)))
                moves = [move for move in moves if is_new or move.source != move.target]
                slots = store.find_room(sizes)
        assert slots is not None
        for (piece, (source, position, size)), slot in zip(arrivals, slots, strict=True):
            store.add(piece, Extent(slot, position, size))
            if source >= 0:
                moves.append(Move(source, slot, size))
        return is_new, moves

    def reach(self, segments: list[Segment], window: Window) -> Reach:
        """Until a runner has told us its windows, every layer keeps all its tokens."""
        pool = window if window in self.stores else FULL
        store, extents, bounds = self.stores[pool], [], [0]
        decoding, reads_store = 0, False
        rows = store.read_chains([s.pieces for s in segments if s.span], keeps_common=True)
        prompts = store.read_chains([s.pieces for s in segments if not s.span], keeps_common=False)
        for _, first, last, _, span in segments:
            seen = window.first_seen(first)
            held = next(rows if span else prompts)
            if held:
                stored = clipped(held, seen, span.position if span else last)
                extents += stored
                reads_store |= bool(span and stored)
            if span:
                extents += [span] if seen <= span.position else clipped([span], seen, last)
                decoding += 1
            bounds.append(len(extents))
        rectangle = self.strip if self.dense and decoding and not reads_store else None
        counts = [0, *(segment.last - segment.first for segment in segments)]
        tables = np.cumsum(counts), np.array(bounds), _table(extents)
        return Reach(window, pool, decoding, *tables, rectangle)


def _table(extents: Iterable[Extent]) -> np.ndarray:
    return np.array([number for extent in extents for number in extent], np.int64).reshape(-1, 3)
