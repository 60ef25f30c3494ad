"""The places of spans and pieces in the cache, and the moves that keep them in order.

Every row writes its newest token in the same column of the strip, the front. The front is always
as far left as the longest span allows.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import count
from operator import attrgetter

import numpy as np

from ..core.job import Job
from ..core.window import FULL, Window
from . import sizing
from .block_table import BlockTable
from .plan import Keeping, Placement, PoolUpdate, Segment, StepBudget, Traits
from .slots import Extent, Move, Strip, clipped
from .store import Store
from .tree import Piece


class Layout:
    """The allocator of the cache: a span in the strip for each running job, and slots in the store for each piece."""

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
        self.steps = 1  # for which the last arrangement has room
        self.trimmed = 0  # columns, by the last arrangement
        self._vacated: list[Extent] = []
        self._drafted: list[tuple[Job, Extent]] = []  # in the last step
        self._has_strays = False

    def allocated_bytes(self) -> int:
        return sum((s.start + s.size) * s.token_bytes for s in self.stores.values())

    def stored_bytes(self) -> int:
        return sum(store.used() * store.token_bytes for store in self.stores.values())

    def vacate(self, placement: Placement) -> None:
        """Free a job's row and its span."""
        if placement.span:
            self._vacated.append(placement.span)
        placement.row = placement.span = None

    def empty(self, piece: Piece) -> None:
        """Free a piece's slots and its state, so that it has to be prefilled again."""
        piece.filled, piece.logits, piece.state = piece.start, None, None
        piece.snapshots = {}
        for store in self.stores.values():
            store.extents.pop(piece, None)

    def hand_over(self, placement: Placement, piece: Piece, in_place: bool) -> None:
        """Fill a new piece from a row, which then reads it `in_place`, or else keeps its copy."""
        assert placement.span
        own, self._has_strays = placement.own, True
        for store in self.stores.values():
            held = [*store.read([own] if own else [], 0, placement.span_start), placement.span]
            first = max(piece.start, store.window.first_seen(placement.job.cached))
            if extents := clipped(held, first, piece.end):
                store.extents[piece] = extents
            if own:
                store.keep(own, piece.end, own.end)
        piece.filled = piece.end
        if in_place:
            placement.pieces = piece.chain(placement.pieces)
            if own and own.end > piece.end:
                own.start = piece.end
                placement.pieces.append(own)
            slot, span_start, size = placement.span
            if (given := piece.end - span_start) > 0:
                self._vacated.append(Extent(slot, span_start, given))
                placement.span_start = piece.end
                placement.span = Extent(slot + given, piece.end, size - given)

    def draft_spans(self, placement: Placement, count: int) -> list[Extent]:
        """Lend a row up to `count` columns behind the front, and return its span with each further one."""
        assert placement.span
        slot, position, size = placement.span
        count = max(min(count, self.strip.capacity - self.front - 2), 0)
        self._drafted.append((placement.job, Extent(slot + size, position + size, count)))
        return [Extent(slot, position, size + more) for more in range(1, count + 1)]

    def fork(
        self, child: Placement, parent: Placement, first: int, last: int
    ) -> dict[Window, list[Move]]:
        """Plan to copy these positions of one beam's answer over those of another."""
        moves = {}
        for pool, store in self.stores.items():
            start = max(first, store.window.first_seen(last))
            sources, targets = (_slots(store, one, start, last) for one in (parent, child))
            moves[pool] = [Move(*pair, 1) for pair in zip(sources, targets, strict=True)]
        return moves

    def shrink(self) -> dict[Window, PoolUpdate]:
        """Give up the strip and every free slot, while no job is there."""
        self.strip, self.front, self._vacated, self._drafted = Strip(), 0, [], []
        moves = {pool: store.repack(0, store.used()) for pool, store in self.stores.items()}
        return {pool: PoolUpdate(s.size, True, moves[pool], []) for pool, s in self.stores.items()}

    def shrink_stores(self) -> dict[Window, PoolUpdate]:
        """Between two steps, give up the stores' free slots. The strip stays as it is."""
        updates = {}
        for pool, store in self.stores.items():
            moves = [Move(0, 0, self.strip.size), *store.repack(self.strip.size, store.used())]
            updates[pool] = PoolUpdate(store.start + store.size, True, moves, [])
        return updates

    def arrange(
        self,
        rows: list[Placement],
        prompts: list[Segment],
        upcoming: list[Placement],
        budget: StepBudget,
        spare: int,
        steps: int,
    ) -> dict[Window, PoolUpdate]:
        """Give each of `rows` a span that ends at the front, and each prompt its slots.

        The `upcoming` jobs run, or will soon. `spare` bytes may be allocated ahead for them.
        The spans take the columns of so many `steps`, or of as many as the strip has left.
        """
        self._settle_drafts(rows)
        capacity = self._capacity(rows, upcoming)
        sources = {
            placement: self._join(placement, capacity)
            for placement in rows
            if placement.row is None
        }
        spills = self._spill(rows, capacity)
        admitted = len([one for one in upcoming if one.pieces or one.has_started])
        spare_tokens = spare // max(self.token_bytes, 1)
        spare_rows = spare_tokens // max(capacity, 1)
        limits = (min(admitted + extra, budget.rows) for extra in (spare_rows // 2, spare_rows))
        is_new = self._reshape(rows, capacity, self._rows(len(rows), upcoming, capacity, *limits))
        ahead = max(spare_tokens - max(self.strip.rows - admitted, 0) * capacity, 0)
        self.steps = self._steps(rows, steps)
        before = self._place(rows, is_new)
        arrivals = [(s.pieces[-1], Extent(-1, s.first, s.last - s.first)) for s in prompts]

        updates, cleared, self._vacated = {}, self._vacated if self.dense else [], []
        for pool, store in self.stores.items():
            # A sliding layer takes over only what its window still covers.
            spilled = [
                (piece, part)
                for piece, extent in spills
                for part in clipped([extent], store.window.first_seen(piece.end), piece.end)
            ]
            spilled += store.take_strays() if self._has_strays else []
            renewed, moves = self._fit(store, spilled + arrivals, upcoming, is_new, ahead)
            for placement in rows if renewed else [*sources, *before]:
                assert placement.span
                own = [before.get(placement, placement.span)]
                held = sources[placement][pool] if placement in sources else own
                newest = placement.job.cached
                origin = placement.span.slot - placement.span.position
                parts = clipped(held, store.window.first_seen(newest), newest)
                moves += [Move(slot, origin + position, size) for slot, position, size in parts]
            size = store.start + store.size
            updates[pool] = PoolUpdate(size, renewed, moves, [] if renewed else cleared)
        self._has_strays = False
        return updates

    def _settle_drafts(self, rows: list[Placement]) -> None:
        """Move the front to where fewest keys must move, after accepted drafts have made the spans end unevenly."""
        keys_at: Counter[int] = Counter()
        for placement in rows if self._drafted else ():
            if (span := placement.span) and placement.row is not None:
                newest = span.slot + placement.job.cached - span.position
                keys_at[newest - self.strip.slot(placement.row, 0)] += span.size
        self.front = max(keys_at, key=keys_at.__getitem__, default=self.front)
        for job, extent in self._drafted:
            self._vacated += clipped([extent], job.cached, extent.position + extent.size)
        self._drafted = []

    def _capacity(self, rows: list[Placement], upcoming: list[Placement]) -> int:
        """Choose the strip's number of columns. It changes only if a row joins or the strip is full."""
        capacity = self.strip.capacity
        is_full = self.front >= capacity
        if not is_full and None not in [placement.row for placement in rows]:
            return capacity
        wanted = sizing.capacity_for(upcoming)
        grows = wanted > (capacity if is_full else capacity * 5 // 4)
        shrinks = wanted < capacity // 2 and capacity > 4 * sizing.MIN_COLUMNS
        return max(wanted if grows or shrinks else capacity, bool(rows))

    def _join(self, placement: Placement, capacity: int) -> dict[Window, list[Extent]]:
        """Move the end of a prefilled prompt into its new span, if there is room. Return where its keys lie now."""
        newest = placement.job.cached
        if sizing.columns_for(placement, placement.span_start) > capacity:
            placement.span_start = newest
        staying = bisect_left(placement.pieces, placement.span_start, key=attrgetter("start"))
        leaving = placement.pieces[max(staying - 1, 0) :]  # the first may reach into the span
        sources = {p: s.read(leaving, placement.span_start, newest) for p, s in self.stores.items()}
        if own := placement.own:
            own.logits = own.state = None
            if own.start >= placement.span_start:
                self.empty(own)
            elif own.end > placement.span_start:  # a source stays in the store
                own.end = own.filled = placement.span_start
                for store in self.stores.values():
                    store.keep(own, own.start, own.end)
        placement.pieces = placement.pieces[:staying]
        return sources

    def _spill(self, rows: list[Placement], capacity: int) -> list[tuple[Piece, Extent]]:
        """Move each span that fills the strip, or soon would, to the store."""
        if self.front < capacity or all(s.job.cached - s.span_start < capacity for s in rows):
            return []
        spills = []
        for placement in rows:
            start, newest = placement.span_start, placement.job.cached
            size = newest - start
            outgrows = sizing.columns_for(placement, start) > capacity
            if placement.span and size >= max(capacity * 3 // 4, 1) and outgrows:
                if not placement.own:
                    placement.pieces.append(Piece(None, start, start, start))
                own = placement.pieces[-1]
                own.end = own.filled = newest
                spills.append((own, Extent(placement.span.slot, start, size)))
                self._vacated.append(placement.span)
                placement.span_start = newest
                placement.span = Extent(placement.span.slot + size, newest, 0)
        return spills

    def _rows(
        self, count: int, upcoming: list[Placement], capacity: int, take: int, keep: int
    ) -> int:
        """Choose the strip's number of rows: at most `keep`, and at most `take` if it has to change."""
        rows = self.strip.rows
        if count > rows:  # growing by steps spares a copy for each request that comes alone
            return min(max(len(upcoming), rows + min(rows, max(rows // 4, 8))), take)
        if capacity != self.strip.capacity or len(upcoming) <= rows // 4 or rows > keep:
            return min(len(upcoming), take)
        return rows

    def _reshape(self, rows: list[Placement], capacity: int, count: int) -> bool:
        """Trim the strip. Returns whether it had to be laid out anew."""
        old, has_spans = self.strip, any(placement.span for placement in rows)
        front = max([placement.job.cached - placement.span_start for placement in rows], default=0)
        self.trimmed, self.front = self.front - front if has_spans else 0, front
        shifted = old.at(old.offset + self.trimmed) if has_spans else Strip.fresh(*old[:2], front)
        if shifted and (count, capacity) == old[:2]:
            self.strip = shifted
            return False
        self.strip = Strip.fresh(count, capacity, front)
        return True

    def _steps(self, rows: list[Placement], most: int) -> int:
        """Cut a burst to what some row can use, and so that no span outgrows the longest that budgets allow."""
        if most == 1 or not rows:
            return 1
        ends = [row.job.prompt.width + row.job.options.budget - 1 for row in rows]
        left = max([end - row.job.cached for end, row in zip(ends, rows, strict=True)])
        longest = max([end - row.span_start for end, row in zip(ends, rows, strict=True)])
        return max(min(most, left, min(longest, self.strip.capacity) - self.front), 1)

    def _place(self, rows: list[Placement], is_new: bool) -> dict[Placement, Extent]:
        """Give out the rows. Returns the old place of each span that has to move."""
        limit = len(rows) if is_new or self.dense else self.strip.rows
        taken = {placement.row for placement in rows}
        free = (row for row in count() if row not in taken)
        before, front = {}, self.strip.slot(0, self.front)
        for placement in rows:
            if placement.row is None or placement.row >= limit:
                placement.row = next(free)
            size = placement.job.cached - placement.span_start
            slot = front + placement.row * self.strip.capacity - size
            span = Extent(slot, placement.span_start, size + self.steps)
            if placement.span and placement.span.slot != span.slot:
                before[placement] = placement.span
                self._vacated.append(placement.span)
            placement.span = span
        return before

    def _fit(
        self,
        store: Store,
        arrivals: list[tuple[Piece, Extent]],
        upcoming: list[Placement],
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
            size = min(
                sizing.store_size(needed, upcoming, strip, store.window), needed + ahead // 2
            )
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

    def block_table(self, segments: list[Segment], window: Window) -> BlockTable:
        """Make the block table of a pass. Until a runner has told us its windows, every layer keeps all tokens."""
        pool = window if window in self.stores else FULL
        store, bounds, decoding, reads_store = self.stores[pool], [0], 0, False
        extents: list[tuple[int, int, int]] = []
        reading = [s for s in segments if s.pieces]
        rows = store.read_chains([s.pieces for s in reading if s.span], keeps_common=True)
        prompts = store.read_chains([s.pieces for s in reading if not s.span], keeps_common=False)
        for _, first, last, pieces, span in segments:
            seen = window.first_seen(first) if window.size else 0
            if pieces:
                chain, end = (next(rows), span.position) if span else (next(prompts), last)
                stored = clipped(chain, seen, end)
                extents += stored
                reads_store |= bool(span and stored)
            if span:
                start = seen if seen > span.position else span.position
                extents += [(span.slot + start - span.position, start, last - start)]
                decoding += 1
            bounds += [len(extents)]
        has_drafts = any(extent.size for _, extent in self._drafted)
        strip = self.strip if self.dense and decoding and not has_drafts else None
        counts = [0] + [segment.last - segment.first for segment in segments]
        tables = np.cumsum(counts), np.array(bounds), _table(extents)
        return BlockTable(
            window, pool, decoding, *tables, None if reads_store else strip, dense_strip=strip
        )


def _slots(store: Store, placement: Placement, first: int, last: int) -> list[int]:
    assert placement.span
    extents = [
        *store.read(placement.pieces[-1:], first, placement.span_start),
        *clipped([placement.span], first, last),
    ]
    return [slot + i for slot, _, size in extents for i in range(size)]


def _table(extents: Iterable[tuple[int, int, int]]) -> np.ndarray:
    return np.array([number for extent in extents for number in extent], np.int64).reshape(-1, 3)
