"""The scheduler alone, against a cache of plain integers in which each slot names its token."""

import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_job

from hf_cb.core.beams import BeamOptions
from hf_cb.core.options import Rules
from hf_cb.core.window import FULL, Window
from hf_cb.decoding.beams import begin_search
from hf_cb.scheduling import sizing
from hf_cb.scheduling.plan import Keeping, Prefill, StepBudget, Traits
from hf_cb.scheduling.scheduler import Scheduler
from hf_cb.scheduling.slots import spread
from hf_cb.scheduling.throttle import Throttle
from hf_cb.scheduling.tree import Sharing, Tree, in_running_order


def names(job, end=0):
    """For each position, a number that stands for all the tokens up to it, as a key does."""
    history = job.history() + job.ids(job.length, max(end, job.length))
    return np.array([hash(tuple(history[: end + 1])) | 1 for end in range(len(history))])


class Simulation:
    def __init__(self, traits):
        self.scheduler, self.traits = Scheduler(traits), traits
        self.buffers = {pool: np.zeros(0, np.int64) for pool in traits.token_bytes}
        self.prefilled = self.reused = 0

    def step(self, limits, fails=False, draw=None):
        """With `draw`, rows guess, and beams change their parents."""
        plan = self.scheduler.plan(limits)
        if draw and not (plan.prompts or plan.starting) and self.traits.prefill == Prefill.PACKED:
            sizes = {
                j: min(draw.randint(0, 4), j.options.budget - len(j.tokens) - 1)
                for j in plan.jobs
                if not j.search
            }
            drafts = {
                j: [j.id % 3 + (draw.random() < 0.2) for _ in range(n)] for j, n in sizes.items()
            }
            self.scheduler.add_drafts(plan, drafts)
        self.follow(plan.updates)
        check_integrity(self.scheduler)
        if segments := plan.decoding + plan.drafts + plan.prompts:
            self.attend(plan, segments)
        if fails:
            return plan
        if plan.steps > 1:
            return self.finish_burst(plan)
        for segment in plan.prompts:
            piece = segment.pieces[-1]
            if self.traits.recurrent:
                known = names(segment.job)
                before = piece if segment.first > piece.start else segment.pieces[-2:][0]
                assert not segment.first or before.state == known[segment.first - 1]
                piece.state = known[segment.last - 1]
            if self.traits.steps_differ and 0 < segment.first < segment.job.prompt.width:
                assert segment.last - segment.first > 1
            piece.filled, self.prefilled = (
                segment.last,
                self.prefilled + segment.last - segment.first,
            )
            if piece.wants_logits and piece.filled == piece.end:
                piece.logits = names(segment.job)[piece.end - 1]
        assert all(piece.logits == names(job)[-1] for job, piece in plan.starting.items())
        if self.traits.recurrent:
            assert all(state == names(job)[-2] for job, state in plan.joining.items())
        self.reused += sum(map(self.scheduler.reused, plan.starting))
        self.scheduler.advance(plan)
        assert all(set(job.beams) <= set(plan.jobs) for job in plan.jobs)
        parents = {job: draw.choice(job.beams[::2]) for job in plan.jobs if job in job.beams[1::2]}
        self.follow(self.scheduler.fork(parents) if parents else {})
        for job, parent in parents.items():
            job.tokens = parent.tokens.copy()
        self.commit(plan.jobs)
        for job, first, *_ in plan.drafts:
            if first == job.cached and job.tokens[-1] == job.draft[0] and draw.random() < 0.9:
                self.scheduler.accept_draft_token(job)
                self.commit([job])
        return plan

    def take_snapshots(self, jobs):
        if self.scheduler.keeps_states:
            rows = (job for job in jobs if 0 < job.cached < job.length)
            self.scheduler.take_snapshots({job: (job.cached, names(job)[-2]) for job in rows})

    def finish_burst(self, plan):
        """Rows ride along past their budget, and some past an EOS."""
        for step in range(1, plan.steps):
            for job in plan.jobs:
                job.tokens.append(job.id % 3)
            self.attend(plan, plan.decoding, step)
        self.scheduler.advance(plan)
        for job in plan.jobs:
            job.tokens.append(job.id % 3)
            end = min(job.options.budget, 11 if job.id % 5 == 0 else job.options.budget)
            if len(job.tokens) >= end:
                del job.tokens[max(end, len(job.tokens) - plan.steps + 1) :]
                job.finish_reason = "eos"
        self.take_snapshots(plan.jobs)
        for job in (job for job in plan.jobs if job.finish_reason):
            self.scheduler.retire(job)
        return plan

    def commit(self, jobs):
        for job in jobs:
            job.tokens.append((job.id + job.beams.index(job)) % 3)
            if len(job.tokens) == job.options.budget:
                job.finish_reason = "length"
        self.take_snapshots(jobs)
        for job in jobs:
            if job.finish_reason:
                self.scheduler.retire(job)

    def run(self, jobs, **limits):
        self.scheduler.add(jobs)
        plans = []
        while self.scheduler:
            plans.append(self.step(StepBudget(**{"rows": 8} | limits)))
        return plans

    def follow(self, updates):
        for pool, work in updates.items():
            old = self.buffers[pool]
            moves, cleared = (
                np.array(rows, int).reshape(-1, 3) for rows in (work.moves, work.cleared)
            )
            moving = old[spread(moves[:, 0], moves[:, 2])]
            new = self.buffers[pool] = np.zeros(work.size, np.int64) if work.is_new else old
            new[spread(cleared[:, 0], cleared[:, 2])] = 0
            new[spread(moves[:, 1], moves[:, 2])] = moving
            assert len(new) == work.size

    def attend(self, plan, first_segments, step=0):
        segments = [s._replace(first=s.first + step, last=s.last + step) for s in first_segments]
        known = [names(segment.job, segment.last) for segment in segments]
        new = np.concatenate(
            [own[s.first : s.last] for own, s in zip(known, segments, strict=True)]
        )
        for pool, buffer in self.buffers.items():
            block_table = plan.block_table(first_segments, pool).after(step)
            buffer[block_table.writes] = new
            seen = [
                own[pool.first_seen(s.first) : s.last]
                for own, s in zip(known, segments, strict=True)
            ]
            assert np.array_equal(buffer[block_table.slots], np.concatenate(seen))
            for rows, count in block_table.common_starts(min_users=2, min_size=1):
                starts = block_table.extents[
                    block_table.extent_bounds[rows, None] + np.arange(count)
                ]
                assert (starts == starts[0]).all()
            assert block_table.first.tolist() == [pool.first_seen(p) for p in block_table.positions]
            if self.traits.dense and plan.decoding and not plan.drafts:
                strip = buffer[: self.scheduler.layout.strip.size].copy()
                for slot, _, size in (segment.span for segment in plan.decoding):
                    strip[slot : slot + size] = 0
                assert not strip.any()


def check_integrity(scheduler):
    layout, strip, placements = scheduler.layout, scheduler.layout.strip, scheduler.running.values()
    everyone = [*placements, *scheduler.waiting.values()]
    used = {piece for placement in everyone for piece in placement.shared.chain()}
    holds = [*(placement.shared for placement in everyone), *(piece.parent for piece in used)]
    users = Counter(piece for piece in holds if piece.parent)
    tree, kept = scheduler.tree, scheduler.kept.pieces
    assert users == {piece: piece.users for piece in tree.shared if piece not in kept}
    parents = {tree.root, *tree.shared, *(piece.parent for piece in tree.shared)}
    assert Counter(child for parent in parents for child in parent.children) == Counter(
        set(tree.shared)
    )
    for parent in parents:
        assert parent.children == sorted(parent.children, key=lambda child: child.tokens)
        for child in parent.children:
            assert child.parent is parent and child.start == parent.end
            assert child.end - child.start == len(child.tokens) > 0
            assert child.arrival >= parent.arrival and (
                parent.is_whole or child.filled == child.start
            )
            assert tree.is_reachable(child) == (child.chain()[0].parent is tree.root)
    for placement in placements:
        shared = placement.pieces[:-1] if placement.own else placement.pieces
        assert not shared or shared == shared[-1].chain()
    older = set()
    for piece in kept:  # the oldest can always go
        assert not piece.users and piece.is_whole and set(piece.children) <= older
        older.add(piece)

    for store in layout.stores.values():
        assert set(store.extents) <= scheduler.pieces() | set(kept)  # nothing leaks
        end = store.start
        for slot, _, size in sorted(extent for some in store.extents.values() for extent in some):
            assert slot >= end and size > 0  # no slot has two owners
            end = slot + size
        assert end <= store.start + store.size
        assert store.start >= strip.size if layout.keeps else store.start == strip.size

    rows = [placement for placement in placements if placement.row is not None]
    assert len({placement.row for placement in rows}) == len(rows) <= strip.rows
    assert 0 <= strip.offset <= strip.slack and strip.capacity <= sizing.MAX_COLUMNS
    for placement in rows:  # every span ends at the front
        assert placement.span.slot + placement.span.size - layout.steps == strip.slot(
            placement.row, layout.front
        )
        assert placement.row < (len(rows) if layout.dense else strip.rows)
    if rows:  # and no dead zone is left
        assert (
            max(placement.span.size for placement in rows)
            == layout.front + layout.steps
            <= strip.capacity
        )


def random_jobs(draw, count, first_id):
    parts = [
        tuple(random.Random(i).choices(range(9), k=size))
        for i, size in enumerate([1, 3, 9, 20, 45])
    ]
    return [
        make_job(
            first_id + i,
            sum(draw.choices(parts, k=draw.randint(1, 3)), ()),
            draw.choice([1, 2, 5, 20, 70]),
        )
        for i in range(count)
    ]


def next_turn(draw, job, id):
    """It goes on from all of an earlier job's tokens, or from some."""
    history = job.history()
    start = history[: draw.choice([None, None, job.prompt.width, draw.randint(1, len(history))])]
    more = draw.choices(range(3), k=draw.choice([0, 1, 2, 20]))
    return make_job(id, (*start[:200], *more), draw.choice([1, 2, 3, 20, 70]))


@pytest.mark.sample(12)
@pytest.mark.parametrize("seed", range(160))
def test_every_token_sees_its_own_past_whatever_happens(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([8, 24, 512]))
    monkeypatch.setattr("hf_cb.scheduling.scheduler.MIN_SLIDING_CHUNK", 16)
    pools = draw.sample([FULL, Window(6), Window(30), Window(8, chunked=True)], draw.randint(1, 2))
    prefill = draw.choice([Prefill.PACKED, Prefill.PACKED, Prefill.CHUNKS, Prefill.WHOLE])
    sharing = draw.choice(
        [Sharing.NOTHING, Sharing.PROMPTS] + [Sharing.PREFIXES] * 8 * (prefill != Prefill.WHOLE)
    )
    monkeypatch.setattr("hf_cb.scheduling.store.MAX_SHORT_CHAIN", 4 * (seed % 3 == 0))
    monkeypatch.setattr("hf_cb.scheduling.store.MIN_COMMON", 16 if seed % 5 else 1)
    recurrent = prefill != Prefill.WHOLE and draw.random() < 0.4
    monkeypatch.setattr(sizing, "REWIND", draw.choice([4, 512]))
    monkeypatch.setattr(sizing, "MIN_KEPT_TOKENS", draw.choice([10, 1000]))
    traits = Traits(
        dict.fromkeys(pools, 1),
        sharing=sharing,
        keeps=draw.choice(
            [Keeping.NOTHING]
            + [Keeping.PROMPTS, Keeping.ANSWERS, Keeping.ANSWERS] * (sharing == Sharing.PREFIXES)
        ),
        recurrent=recurrent,
        state_bytes=3 * recurrent,
        steps_differ=recurrent and prefill == Prefill.CHUNKS and draw.random() < 0.5,
        prefill=prefill,
        dense=draw.random() < 0.5,
        min_tokens_in_place=draw.choice([4, 40]),
    )
    limits = StepBudget(
        rows=draw.randint(1, 12),
        tokens=draw.choice([3, 25, 500]),
        memory=draw.choice([300, 900, sys.maxsize]),
        one_prefill_pass=draw.random() < 0.5,
        steps=8 if seed % 4 in (0, 3) and seed % 8 > 2 and prefill == Prefill.PACKED else 1,
    )
    simulation, throttle, jobs = Simulation(traits), Throttle(), []
    scheduler = simulation.scheduler
    for step in range(9000):
        if step < 100 and draw.random() < 0.1 + (not step):
            arrivals = random_jobs(draw, draw.randint(1, 4), len(jobs))
            for earlier in draw.sample(jobs[-12:], min(len(jobs), draw.randint(0, 4))):
                arrivals.append(next_turn(draw, earlier, len(jobs) + len(arrivals)))
            for job in (job for job in arrivals if seed % 4 == 1 and draw.random() < 0.4):
                job.options.rules = Rules(beams=BeamOptions(draw.randint(2, 4), 1.0, False, 0))
                begin_search(job)
            jobs += arrivals
            scheduler.add([beam for job in arrivals for beam in job.beams])
        if draw.random() < 0.005:
            scheduler.outdate()
        if scheduler and draw.random() < 0.05 and step < 200:
            job = draw.choice([*scheduler.running, *scheduler.waiting])
            if job in scheduler.running and draw.random() < 0.5:
                draw.choice([scheduler.evict, scheduler.redo][: 1 if job.search else 2])(job)
            else:
                for beam in job.beams:
                    beam.finish_reason = "cancelled"
                    simulation.take_snapshots([beam])
                    scheduler.retire(beam)
        if not scheduler:
            simulation.follow(scheduler.rest(limits.memory))
            if step >= 100:
                break
            continue
        runs_out = step < 200 and draw.random() < (0.08 if seed % 2 else 0.005)
        plan = simulation.step(
            throttle.applied_to(limits), runs_out, draw if seed % 4 in (1, 2) else None
        )
        tokens = sum(segment.last - segment.first for segment in plan.prompts)
        assert plan.jobs or tokens
        assert len(plan.jobs) <= max([limits.rows, *(len(job.beams) for job in plan.jobs)]) and (
            prefill == Prefill.WHOLE or tokens <= limits.tokens + 2 * traits.steps_differ
        )
        if limits.one_prefill_pass and plan.decoding and prefill != Prefill.PACKED:
            assert len(plan.prompts) <= 1
        if runs_out:
            throttle.tighten(len(scheduler.running), tokens)
            scheduler.drop_idle_pieces()
        else:
            throttle.ease()
    assert all(job.finish_reason for job in jobs)
    assert set(scheduler.tree.shared) == set(scheduler.kept.pieces)
    if traits.keeps != Keeping.NOTHING:
        assert scheduler.layout.allocated_bytes() <= 0.4 * limits.memory
        scheduler.drop_idle_pieces()
    assert not scheduler.tree.shared and not scheduler.tree.root.children
    assert not any(store.extents for store in scheduler.layout.stores.values())


@pytest.mark.sample(10)
@pytest.mark.parametrize("keeps", [Keeping.NOTHING, Keeping.ANSWERS])
@pytest.mark.parametrize("seed", range(20))
def test_the_cache_stays_within_its_memory(seed, keeps, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([24, 512]))
    simulation = Simulation(
        Traits({FULL: 1}, sharing=Sharing.PREFIXES, keeps=keeps, min_tokens_in_place=16)
    )
    limits = StepBudget(rows=40, tokens=100, memory=draw.randint(1000, 3000))
    simulation.scheduler.add(random_jobs(draw, 60, 0))
    most_bytes = most_rows = 0
    while simulation.scheduler:
        most_rows = max(most_rows, len(simulation.step(limits).jobs))
        most_bytes = max(most_bytes, simulation.scheduler.layout.allocated_bytes())
    assert most_bytes <= 1.15 * limits.memory and most_rows >= limits.memory // 200


def test_jobs_start_longest_first_and_later_arrivals_queue_behind():
    simulation = Simulation(Traits({FULL: 1}))
    early, late = (random_jobs(random.Random(seed), 12, 12 * seed) for seed in (0, 1))
    started = []
    for jobs in (early, late):
        simulation.scheduler.add(jobs)
    while simulation.scheduler:
        started += simulation.step(StepBudget(rows=3)).starting
    assert started == [
        job
        for jobs in (early, late)
        for job in sorted(jobs, key=lambda j: (-j.prompt.width, -j.options.budget))
    ]


def test_a_longer_span_joins_without_a_copy_of_the_others():
    simulation = Simulation(Traits({FULL: 1}))
    simulation.scheduler.add(
        [make_job(0, (1,) * 600, 40), *(make_job(i, (i,) * 90, 40) for i in (1, 2, 3))]
    )
    plans = [simulation.step(StepBudget(rows=4, tokens=200)) for _ in range(7)]
    assert len(plans[-1].decoding) == 4
    assert not any(plan.updates[FULL].is_new for plan in plans[1:])


def test_idle_pieces_go_before_the_youngest_row():
    simulation = Simulation(Traits({FULL: 1}, sharing=Sharing.PREFIXES))
    scheduler, limits, prefix = simulation.scheduler, StepBudget(rows=3), (1,) * 500
    scheduler.add([make_job(0, (*prefix, 2), 1), make_job(1, (*prefix, 3), 1)])
    scheduler.add(rows := [make_job(i, (i,) * 10, 9) for i in (2, 3, 4)])
    scheduler.add([make_job(5, (*prefix, 4), 1)])
    for _ in range(3):
        simulation.step(limits)
    (piece,) = scheduler.tree.shared
    assert piece.filled == 500 and list(scheduler.running) == rows
    assert len(simulation.step(replace(limits, memory=100)).jobs) == 3 and piece.filled == 0
    simulation.step(replace(limits, memory=60))
    assert list(scheduler.running) == rows[:2] and next(iter(scheduler.waiting)) is rows[2]


def keeping(*pools):
    return Simulation(
        Traits(dict.fromkeys(pools or [FULL], 1), sharing=Sharing.PREFIXES, keeps=Keeping.ANSWERS)
    )


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setattr(sizing, "MIN_KEPT_TOKENS", 160)
    simulation = keeping()

    def is_found(token):
        before = simulation.reused
        simulation.run([make_job(0, (token,) * 50, 1)])
        simulation.scheduler.rest(sys.maxsize)
        return simulation.reused > before

    found = [is_found(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert found == [False, False, False, True, False, True, True, False]


@pytest.mark.sample(1)
@pytest.mark.parametrize("pool", [FULL, Window(6)])
def test_a_thousand_turns_leave_few_pieces_and_are_seldom_copied(pool, monkeypatch):
    monkeypatch.setattr(sizing, "MIN_KEPT_TOKENS", 1000)
    simulation, sizes, copies = keeping(pool), set(), 0
    for number in range(1000):
        if number % 5 == 0:
            history = [7, number]
        plans = simulation.run([job := make_job(number, (*history, *[5] * 8), 2)])
        history = job.history()
        if number >= 200:
            sizes.add(simulation.scheduler.layout.allocated_bytes())
            copies += any(sum(move.size for move in p.updates[pool].moves) > 200 for p in plans)
    assert len(sizes) == 1 and copies <= 8 and simulation.prefilled == 200 * (10 + 4 * 9)
    assert len(simulation.scheduler.tree.shared) <= 1000 // 51 + 2  # one for each conversation


def test_a_prompt_is_compared_with_few_of_many_that_begin_alike():
    tree = Tree(Sharing.PREFIXES)
    for number in range(2000):
        tree.add(tree.root, (1, 1, number, 5))
    matches = dict(tree.matches((1, 1, 700, 5, 9)))
    assert len(matches) <= 4 and max(matches.values()) == 4


@pytest.mark.parametrize("seed", range(20))
def test_the_users_of_a_piece_run_together(seed):
    jobs, tree = (
        random_jobs(random.Random(seed), 30, 0),
        Tree(Sharing.PREFIXES if seed % 2 else Sharing.PROMPTS),
    )
    pieces = tree.insert(jobs)
    order = in_running_order(pieces)
    assert sorted(job.id for job in order) == list(range(30))
    assert tree.shared and order[0].prompt.width == max(job.prompt.width for job in jobs)
    for piece in tree.shared:
        users = [i for i, job in enumerate(order) if piece in pieces[job].chain()]
        assert len(users) > 1 and users == list(range(users[0], users[-1] + 1))
        assert all(order[i].prompt.ids[piece.start : piece.end] == piece.tokens for i in users)
        assert seed % 2 or all(order[i].prompt.ids == piece.tokens for i in users)
