"""The scheduler, which fills each step: the running rows first, then as much prefill as the budget has left."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from ..core.job import Job
from ..core.window import Window
from . import sizing
from .layout import Layout
from .matching import PrefixMatcher, span_start_after
from .plan import Keeping, Placement, Plan, PoolUpdate, Prefill, Segment, StepBudget, Traits
from .retention import KeptPrefixes
from .slots import Move
from .tree import Piece, Tree, common_length, in_running_order

ADMISSION_SHARE = 0.85  # of the memory; the rest lets running rows grow before one has to wait
DEARER_EVERY = 16384  # a prompt token counts once more for each so many keys that it attends to
MIN_SLIDING_CHUNK = 512


class Scheduler:
    """The queue of waiting jobs, the running ones, and the places of their keys.

    `add` queues jobs. `plan` lays out a step, `advance` moves past it, and `retire` frees a job.
    """

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.tree = Tree(traits.sharing, traits.steps_differ)
        self.layout = Layout(traits)
        self.kept = KeptPrefixes(self.tree, self.layout)
        self.waiting: OrderedDict[Job, Placement] = OrderedDict()
        self.running: dict[Job, Placement] = {}  # oldest first, with those still being prefilled
        self._filling: list[Piece] = []

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def __contains__(self, job: Job) -> bool:
        return job in self.running or job in self.waiting

    def pieces(self) -> set[Piece]:
        """Collect the pieces that some job needs."""
        own = (placement.pieces[-1] for placement in self.running.values() if placement.pieces)
        return {*self.tree.shared, *own} - self.kept.pieces.keys()

    def adopt(self, traits: Traits) -> None:
        """Go on with the traits of another target. A strip that was not kept dense never is again."""
        self.traits = traits
        self.layout.dense &= traits.dense

    def add(self, jobs: list[Job]) -> None:
        """Queue jobs. They are sorted among themselves but come behind earlier ones, so none can starve."""
        self.kept.expect(jobs)
        pieces = self._insert(jobs)
        for job in in_running_order(pieces):
            self.waiting[job] = self._place(job, pieces[job])

    def retire(self, job: Job) -> None:
        """Free a job's row and its pieces, or leave those to the prefix cache."""
        placement = self.running.pop(job, None) or self.waiting.pop(job)
        self.kept.take_answer(placement, self.traits)
        self._unplace(placement)
        self.kept.release(placement.shared, self.traits)
        self.kept.expect([job], -1)

    def evict(self, job: Job) -> None:
        """Put a running job first in the queue. It keeps its shared pieces, and its tokens unless it is a beam."""
        placements = [self.running.pop(beam) for beam in job.beams]
        if job.search:
            job.search.restart()
        for placement in placements:
            self._unplace(placement)
            self._put_first(self._place(placement.job, placement.shared, placement.arrival))

    def redo(self, job: Job) -> None:
        """Prefill a job again, from its first token."""
        self.retire(job)
        self.kept.expect([job])
        self._put_first(self._place(job, self.tree.root))

    def drop_idle_pieces(self) -> None:
        """Drop the kept pieces, and empty those that only waiting jobs read, which are prefilled again."""
        self.kept.clear()
        read = {piece for placement in self.running.values() for piece in placement.pieces}
        for piece in self.tree.shared.keys() - read:
            self.layout.empty(piece)
            piece.arrival = self.tree.arrival

    def outdate(self) -> None:
        """Share nothing that has been computed so far, since the model has changed.

        Rows go on. A prompt that is half prefilled begins again, or its first token would be no model's.
        """
        halfway = {job: None for job, one in self.running.items() if not one.has_started}
        for job in reversed(halfway):
            if job in self.running:  # a search goes as a whole
                self.evict(job)
        self.kept.clear()
        self.tree.root = Piece(None, 0, 0, 0)
        for placement in self.waiting.values():
            self.kept.release(placement.shared, self.traits)
        for job, piece in self._insert(list(self.waiting)).items():
            self.waiting[job] = self._place(job, piece)
            self.waiting[job].is_urgent = job in halfway

    def rest(self, memory: int) -> dict[Window, PoolUpdate]:
        """Bring the prefix cache within its bounds, after the last job."""
        self.kept.limit(memory)
        return self.layout.shrink() if self.kept.is_bloated(memory) else {}

    def reused(self, job: Job) -> int:
        """Count the tokens of a job's prompt that are prefilled for jobs which came before."""
        placement = self.running.get(job) or self.waiting[job]
        chain = placement.shared.chain(placement.pieces)
        earlier = bisect_left(chain, placement.arrival, key=attrgetter("arrival"))
        return chain[earlier - 1].end if earlier else 0

    @property
    def keeps_states(self) -> bool:
        """Whether `take_snapshots` has any use for the rows' recurrent states."""
        return self.traits.recurrent and self.traits.keeps is Keeping.ANSWERS

    def take_snapshots(self, states: dict[Job, tuple[int, object]]) -> None:
        """Save some of these states, each with its position, once their jobs have their newest tokens.

        A state that has gone past its job's end is of no use.
        """
        stride = self.kept.stride(self.traits)
        for job, (position, state) in states.items():
            placement, is_usable = self.running.get(job), position < job.length
            if placement and placement.span and is_usable and not (job.error or job.search):
                latest = max(placement.snapshots, default=job.prompt.width)
                if job.finish_reason or position - latest >= stride:
                    placement.snapshots[position] = state

    def snapshot_bytes(self) -> int:
        """Count the bytes of the recurrent states that are held only for later turns."""
        if not (self.traits.recurrent and self.layout.keeps):
            return 0
        holders: list[Piece | Placement] = [*self.tree.shared, *self.running.values()]
        count = len(self.kept.pieces) + sum(len(holder.snapshots) for holder in holders)
        return count * self.traits.state_bytes

    def plan(self, budget: StepBudget) -> Plan:
        """Lay out the next step, or burst. Call `advance` once it is launched. If it fails, plan again."""
        self._free_unfilled()
        if (beams := len(next(iter(self.running or self.waiting)).beams)) > budget.rows:
            budget = replace(budget, rows=beams)  # a search cannot run in parts
        self._make_room(budget)
        self._slide()
        prompts = self._prefill(budget)
        self._filling = [segment.pieces[-1] for segment in prompts]
        self.kept.note_states(prompts, self.traits)
        if self.kept.pieces:
            self.kept.limit(budget.memory, self._left_over(budget, ADMISSION_SHARE))

        placements = list(self.running.values())
        rows = [placement for placement in placements if placement.has_started]
        joining = {
            placement.job: placement.pieces[-1].state for placement in rows if placement.row is None
        }
        filled = {segment.pieces[-1]: segment.last for segment in prompts}
        starting = {
            placement.job: last
            for placement in placements
            if not placement.has_started
            and filled.get(last := placement.pieces[-1], last.filled) == last.end
        }
        if any(job.search for job in starting):
            starting = {
                job: last for job, last in starting.items() if starting.keys() >= {*job.beams}
            }
        spare = 0 if budget.frugal else max(self._left_over(budget) - self.kept.nbytes(), 0)
        steps = 1 if prompts or starting else budget.steps
        upcoming = self._upcoming(budget)
        updates = self.layout.arrange(rows, prompts, upcoming, budget, spare, steps)
        urgent = [one.job for one in placements if one.is_urgent] if prompts else []
        is_early = budget.lockstep and len(rows) + len(starting) < len(self)
        if is_early or not all(job in starting for job in urgent):
            rows, starting = [], {}
        rows.sort(key=attrgetter("row"))
        decoding = [Segment(s.job, s.job.cached, s.job.cached + 1, s.pieces, s.span) for s in rows]
        layout = self.layout
        return Plan(
            decoding, prompts, starting, joining, updates, layout.block_table, steps=layout.steps
        )

    def reservation(self, budget: StepBudget) -> dict[Window, int]:
        """Size the pools for all waiting jobs to their ends. It is empty unless that leaves memory to spare."""
        jobs, stores = list(self.waiting.values()), self.layout.stores
        shared = [piece.end - piece.start for piece in self.tree.shared]
        budget = replace(budget, tokens=min(budget.tokens, len(jobs) * self._longest_chunk))
        slots = {pool: sizing.slots_for(jobs, shared, budget, pool) for pool in stores}
        size = sum(slots[pool] * store.token_bytes for pool, store in stores.items())
        return slots if size <= ADMISSION_SHARE * budget.memory else {}

    def must_evict(self, budget: StepBudget) -> bool:
        """Tell whether the next plan may make a running job wait, for which it needs all of that job's tokens."""
        return len(self.running) > budget.rows or self._is_short(budget)

    def spent(self) -> list[Job]:
        """List the rows that will have all of their budget once the device is done."""
        started = [job for job in self.running if job.cached]
        return [job for job in started if job.cached >= job.prompt.width + job.options.budget - 1]

    def add_drafts(self, plan: Plan, drafts: dict[Job, list[int]]) -> None:
        """Add a segment to the plan for each drafted token that the strip has room for."""
        for job, tokens in drafts.items():
            placement, job.draft = self.running[job], tokens
            for at, span in enumerate(self.layout.draft_spans(placement, len(tokens)), job.length):
                plan.drafts.append(Segment(job, at, at + 1, placement.pieces, span))

    def accept_draft_token(self, job: Job) -> None:
        """Note, before the next plan, that the job's newest token was drafted, and so has its keys already."""
        placement = self.running[job]
        assert placement.span
        placement.span = placement.span._replace(size=placement.span.size + 1)
        job.cached, job.draft = job.cached + 1, job.draft[1:]

    def fork(self, parents: dict[Job, Job]) -> dict[Window, PoolUpdate]:
        """Give these beams their parents' keys, where they differ. Call it before they get their new tokens."""
        moves: dict[Window, list[Move]] = {pool: [] for pool in self.layout.stores}
        for job, parent in parents.items():
            first = job.prompt.width + common_length(tuple(job.tokens), tuple(parent.tokens))
            if first < job.length:
                copies = self.layout.fork(
                    self.running[job], self.running[parent], first, job.length
                )
                for pool, own in copies.items():
                    moves[pool] += own
        stores = self.layout.stores.items()
        return {
            pool: PoolUpdate(store.start + store.size, False, moves[pool], [])
            for pool, store in stores
        }

    def advance(self, plan: Plan) -> None:
        """Move past a plan that has been launched. Its tokens may come later."""
        self.layout.front += plan.steps if plan.decoding else 0
        for segment in plan.decoding:
            segment.job.cached = segment.first + plan.steps
        for job in plan.starting:
            placement, job.cached = self.running[job], job.length
            placement.has_started, placement.is_urgent = True, False

    def _insert(self, jobs: list[Job]) -> dict[Job, Piece]:
        self._free_unfilled()
        matcher = PrefixMatcher(self.kept, self.traits, list(self.running.values()))
        pieces = self.tree.insert(
            jobs, matcher.match_prefix, self.traits.keeps is not Keeping.NOTHING
        )
        self.kept.claim(pieces.values())
        return pieces

    def _free_unfilled(self) -> None:
        """Free the slots that were given to the prompts of a step that failed."""
        for piece in self._filling:
            for store in self.layout.stores.values():
                store.keep(piece, 0, piece.filled)

    def _place(self, job: Job, shared: Piece, arrival: int | None = None) -> Placement:
        job.cached, job.draft = 0, ()
        span_start = span_start_after(shared, self.traits)
        if job.prompt.source:
            span_start = max(shared.end, job.prompt.source_size)
        return Placement(job, shared, span_start, arrival=arrival or self.tree.arrival)

    def _put_first(self, placement: Placement) -> None:
        self.waiting[placement.job] = placement
        self.waiting.move_to_end(placement.job, last=False)

    def _unplace(self, placement: Placement) -> None:
        self.layout.vacate(placement)
        if placement.own:
            self.layout.empty(placement.own)

    def _upcoming(self, budget: StepBudget) -> list[Placement]:
        free_rows = max(budget.rows - len(self.running), 0)
        return [*self.running.values(), *islice(self.waiting.values(), free_rows)]

    # Prefill

    def _prefill(self, budget: StepBudget) -> list[Segment]:
        """Cut the next segments from the prompts, as far as the budget's tokens go."""
        segments: list[Segment] = []
        planned: dict[Piece, int] = {}
        room, scored = budget.tokens, 0
        is_packed = self.traits.prefill is Prefill.PACKED
        has_rows = any(placement.has_started for placement in self.running.values())
        one_only = budget.one_prefill_pass and has_rows and not is_packed

        def has_room() -> bool:
            return room > 0 and scored < budget.scored and not (one_only and segments)

        def is_open(piece: Piece) -> bool:
            return planned.get(piece, piece.filled) < piece.end

        for placement in self._to_prefill(budget, has_room):
            done = bisect_left(placement.pieces, True, key=is_open)
            for depth, piece in enumerate(placement.pieces[done:], done):
                if piece not in planned:
                    first, price = piece.filled, 1 + piece.filled // DEARER_EVERY
                    most = max((room if is_packed else budget.tokens) // price, 1)
                    cut = self._cut(placement.job, piece, most, budget.scored)
                    last = min(placement.job.prompt.next_cut(cut), piece.end)
                    cost = (last - first) * price
                    if not has_room() or (segments and cost > room and not is_packed):
                        return segments
                    chain = placement.pieces[: depth + 1]
                    segments.append(Segment(placement.job, first, last, chain))
                    planned[piece], room = last, room - cost
                    scored += len(segments[-1].scored)
                if is_open(piece):
                    break
        return segments

    @property
    def _longest_chunk(self) -> int:
        """If all layers slide, a longer segment would itself be most of the cache."""
        windows = [pool.size or sys.maxsize for pool in self.layout.stores]
        return max(*windows, MIN_SLIDING_CHUNK) if windows else sys.maxsize

    def _cut(self, job: Job, piece: Piece, most: int, scored: int) -> int:
        """Choose where the next segment of a piece ends."""
        first, prompt = piece.filled, job.prompt
        in_prompt = first < prompt.width
        if self.traits.prefill is Prefill.WHOLE:
            return prompt.width if in_prompt else first + 1
        most = min(most, self._longest_chunk)
        if job.options.scored:
            most = min(most, max(job.options.scored.start - first, 0) + scored)
        most = min(most, self.kept.until_snapshot(job, first, self.traits))
        if self.traits.steps_differ:
            end = min(piece.end, prompt.width)
            return _cut_no_single(first, most, end) if in_prompt else first + 1
        # A pass takes embeddings or pictures for a prompt, and not for its answer.
        ends_with_prompt = in_prompt and (prompt.embeds is not None or prompt.media)
        return min(prompt.width if ends_with_prompt else piece.end, first + most)

    def _to_prefill(self, budget: StepBudget, has_room: Callable[[], bool]) -> Iterator[Placement]:
        """Yield the jobs that are in the middle of their prompts, and then admit new ones while they fit."""
        yield from [placement for placement in self.running.values() if not placement.has_started]
        if not self.waiting or len(self.running) >= budget.rows:
            return
        capacity = max(self.layout.strip.capacity, sizing.capacity_for(self._upcoming(budget)))
        counted: set[Piece] = set()
        demand = self._demand(capacity, counted) - self._padding()
        while self.waiting:
            placements = [self.waiting[beam] for beam in next(iter(self.waiting)).beams]
            if len(self.running) + len(placements) > budget.rows:
                return
            chains = list(map(self._pieces_for, placements))
            # A copy of a prompt that is on its way needs no prefill, and so no room in the step.
            if not has_room() and not (chains[0][-1] in counted or chains[0][-1].is_whole):
                return
            for placement, pieces in zip(placements, chains, strict=True):
                demand += self._price(placement, pieces, capacity, counted)
            padding = self._padding(*placements[0].job.beams)
            is_too_much = demand + padding > ADMISSION_SHARE * budget.memory
            if is_too_much and self.running and not budget.lockstep:
                return
            for placement, pieces in zip(placements, chains, strict=True):
                placement.pieces = pieces
                self.running[placement.job] = self.waiting.pop(placement.job)
            yield from placements

    def _pieces_for(self, placement: Placement) -> list[Piece]:
        """List the shared pieces of a job that is about to be admitted, and make its own."""
        job, shared = placement.job, placement.shared
        latest = next(reversed(self.running.values()), None)  # its chain is the most alike
        pieces = shared.chain(latest.pieces if latest else ())
        if shared.end < job.length:
            pieces.append(Piece(shared, shared.end, job.length, shared.end, wants_logits=True))
        return pieces

    # Memory

    def _price(
        self, placement: Placement, pieces: list[Piece], capacity: int, counted: set[Piece]
    ) -> int:
        """Count the bytes of a job's row, and of what it has yet to put in the store."""
        tokens = 0
        if not placement.has_started:
            for piece in reversed(pieces):
                if piece in counted or piece.is_whole:  # and so are those before it
                    break
                tokens += piece.end - piece.filled
                counted.add(piece)
        elif placement.span and placement.span.size >= capacity * 3 // 4:
            will_spill = sizing.columns_for(placement, placement.span_start) > capacity
            tokens = placement.span.size if will_spill else 0
        return self.traits.row_bytes + sum(
            s.token_bytes * (capacity * 17 // 16 + min(tokens, 2 * (s.window.size or tokens)))
            for s in self.layout.stores.values()
        )

    def _padding(self, *more: Job) -> int:
        jobs = [*self.running, *more] if self.traits.padding_bytes else []
        return self.traits.padding_bytes * len(jobs) * max((job.length for job in jobs), default=0)

    def _demand(self, capacity: int, counted: set[Piece]) -> int:
        """Count the bytes that the running jobs cannot do without."""
        demand = self.layout.stored_bytes() + self.snapshot_bytes() - self.kept.nbytes()
        demand += self._padding()
        if self.traits.state_bytes:
            states = sum(piece.state is not None for piece in self.tree.shared if piece.users)
            demand += self.traits.state_bytes * states
        return demand + sum(
            self._price(s, s.pieces, capacity, counted) for s in self.running.values()
        )

    def _left_over(self, budget: StepBudget, share: float = 1) -> int:
        """Count what the running jobs leave of that share of the memory, or less if there is plenty."""
        if self._has_plenty(budget):
            return budget.memory // 2
        capacity = self.layout.strip.capacity
        if self.layout.keeps:  # kept pieces would take the room that a wider strip is about to need
            capacity = max(capacity, sizing.capacity_for(self._upcoming(budget)))
        return int(share * budget.memory) - self._demand(capacity, set())

    def _has_plenty(self, budget: StepBudget) -> bool:
        """Tell by a quick bound that memory is far from short, which spares most steps the exact sum."""
        columns = len(self.running) * 2 * sizing.MAX_COLUMNS
        prompts = sum([s.job.length for s in self.running.values() if not s.has_started])
        states = len(self.tree.shared) * self.traits.state_bytes + self.snapshot_bytes()
        most = (columns + prompts) * self.layout.token_bytes + self.layout.allocated_bytes()
        most += states + self._padding() + len(self.running) * self.traits.row_bytes
        return most < budget.memory // 2

    def _is_short(self, budget: StepBudget) -> bool:
        if self._has_plenty(budget):
            return False
        return self._demand(self.layout.strip.capacity, set()) > budget.memory

    def _make_room(self, budget: StepBudget) -> None:
        """Bring the running jobs within the budget: drop idle pieces first, and then evict the youngest rows."""
        if self._is_short(budget):
            self.drop_idle_pieces()
        oldest = next(iter(self.running), None)
        while oldest and len(self.running) > len(oldest.beams) and not budget.lockstep:
            if len(self.running) <= budget.rows and not self._is_short(budget):
                break
            self.evict(next(reversed(self.running)))

    def _slide(self) -> None:
        """Free, in sliding layers, the keys that no running job sees and no later user of a piece would."""
        stores = [store for store in self.layout.stores.values() if store.window.size]
        if not any(store.extents for store in stores):
            return
        earliest = {piece: piece.filled for piece in self.tree.shared if piece.users}
        for placement in self.running.values():
            if own := placement.own:
                newest = placement.job.cached if placement.has_started else placement.job.length
                earliest[own] = newest if own.is_whole else own.filled
        for store in stores:
            for piece in earliest.keys() & store.extents.keys():
                if (first := store.window.first_seen(earliest[piece])) > piece.start:
                    store.keep(piece, first, piece.end)


def _cut_no_single(first: int, most: int, end: int) -> int:
    """Choose the end of a segment so that neither it nor the rest is one token."""
    last = min(first + max(most, 2), end)
    if last != end - 1:
        return last
    return last - 1 if last - first > 2 else end
