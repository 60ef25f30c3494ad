"""The scheduler alone, against a cache of plain integers in which each slot names its token."""

import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from hf_cb.core.job import Job
from hf_cb.core.window import FULL, Window
from hf_cb.scheduling import sizing
from hf_cb.scheduling.plan import Allowance, Traits
from hf_cb.scheduling.scheduler import Scheduler
from hf_cb.scheduling.slots import spread
from hf_cb.scheduling.throttle import Throttle
from hf_cb.scheduling.tree import Tree, in_running_order

pytestmark = pytest.mark.core


def names(job):
    """For each position, a number that stands for all the tokens up to it, as a key does."""
    history = job.history()
    return np.array([hash(tuple(history[: end + 1])) | 1 for end in range(len(history))])


class Simulation:
    def __init__(self, traits):
        self.scheduler, self.traits = Scheduler(traits), traits
        self.buffers = {pool: np.zeros(0, np.int64) for pool in traits.token_bytes}
        self.prefilled = 0

    def step(self, allowance, fails=False):
        plan = self.scheduler.plan(allowance)
        self.follow(plan)
        check_integrity(self.scheduler)
        if segments := plan.decoding + plan.prompts:
            self.attend(plan, segments)
        if fails:
            return plan
        for segment in plan.prompts:
            piece = segment.pieces[-1]
            piece.filled, self.prefilled = (
                segment.last,
                self.prefilled + segment.last - segment.first,
            )
            if piece.wants_logits and piece.filled == piece.end:
                piece.logits = names(segment.job)[piece.end - 1]
        assert all(piece.logits == names(job)[-1] for job, piece in plan.starting.items())
        self.scheduler.advance(plan)
        for job in plan.jobs:
            job.tokens.append(job.id % 3)
            if len(job.tokens) == job.budget:
                job.finish_reason = "length"
                self.scheduler.retire(job)
        return plan

    def follow(self, plan):
        for pool, work in plan.upkeep.items():
            old = self.buffers[pool]
            moves, cleared = (
                np.array(rows, int).reshape(-1, 3) for rows in (work.moves, work.cleared)
            )
            moving = old[spread(moves[:, 0], moves[:, 2])]
            new = self.buffers[pool] = np.zeros(work.size, np.int64) if work.is_new else old
            new[spread(cleared[:, 0], cleared[:, 2])] = 0
            new[spread(moves[:, 1], moves[:, 2])] = moving
            assert len(new) == work.size

    def attend(self, plan, segments):
        known = [names(segment.job) for segment in segments]
        new = np.concatenate(
            [own[s.first : s.last] for own, s in zip(known, segments, strict=True)]
        )
        for pool, buffer in self.buffers.items():
            reach = plan.reach(segments, pool)
            buffer[reach.writes] = new
            seen = [
                own[pool.first_seen(s.first) : s.last]
                for own, s in zip(known, segments, strict=True)
            ]
            assert np.array_equal(buffer[reach.slots], np.concatenate(seen))
            assert reach.first.tolist() == [pool.first_seen(p) for p in reach.positions]
            if self.traits.dense and plan.decoding:
                strip = buffer[: self.scheduler.layout.strip.size].copy()
                for slot, _, size in (segment.span for segment in plan.decoding):
                    strip[slot : slot + size] = 0
                assert not strip.any()


def check_integrity(scheduler):
    layout, strip, seats = scheduler.layout, scheduler.layout.strip, scheduler.running.values()
    everyone = [*seats, *scheduler.waiting.values()]
    users = Counter(piece for seat in everyone for piece in seat.shared.chain())
    assert users == {piece: piece.users for piece in scheduler.tree.shared}
    parents = [scheduler.tree.root, *users]
    assert Counter(c for p in parents for some in p.children.values() for c in some) == Counter(
        set(users)
    )

    for store in layout.stores.values():
        assert set(store.extents) <= scheduler.pieces()  # nothing leaks
        end = store.start
        for slot, _, size in sorted(extent for some in store.extents.values() for extent in some):
            assert slot >= end and size > 0  # no slot has two owners
            end = slot + size
        assert store.start == strip.size and end <= store.start + store.size

    rows = [seat for seat in seats if seat.row is not None]
    assert len({seat.row for seat in rows}) == len(rows) <= strip.rows
    assert 0 <= strip.offset <= strip.slack and strip.capacity <= sizing.MAX_COLUMNS
    for seat in rows:  # every span ends at the front
        assert seat.span.slot + seat.span.size - 1 == strip.slot(seat.row, layout.front)
        assert seat.row < (len(rows) if layout.dense else strip.rows)
    if rows:  # and no dead zone is left
        assert max(seat.span.size for seat in rows) == layout.front + 1 <= strip.capacity


def random_jobs(draw, count, first_id):
    parts = [
        tuple(random.Random(i).choices(range(9), k=size))
        for i, size in enumerate([1, 3, 9, 20, 45])
    ]
    return [
        Job(
            first_id + i,
            sum(draw.choices(parts, k=draw.randint(1, 3)), ()),
            draw.choice([1, 2, 5, 20, 70]),
        )
        for i in range(count)
    ]


@pytest.mark.parametrize("seed", range(120))
def test_every_token_sees_its_own_past_whatever_happens(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([8, 24, 512]))
    monkeypatch.setattr("hf_cb.scheduling.scheduler.MIN_SLIDING_CHUNK", 16)
    pools = draw.sample([FULL, Window(6), Window(30), Window(8, chunked=True)], draw.randint(1, 2))
    prefill = draw.choice(["packed", "packed", "chunks", "whole"])
    traits = Traits(
        dict.fromkeys(pools, 1),
        sharing=draw.choice(["nothing", "prompts"] + ["prefixes"] * 4 * (prefill != "whole")),
        prefill=prefill,
        dense=draw.random() < 0.5,
        min_tokens_in_place=draw.choice([4, 40]),
    )
    allowance = Allowance(
        rows=draw.randint(1, 12),
        tokens=draw.choice([3, 25, 500]),
        memory=draw.choice([300, 900, sys.maxsize]),
        one_prefill_pass=draw.random() < 0.5,
    )
    simulation, throttle, jobs = Simulation(traits), Throttle(), []
    scheduler = simulation.scheduler
    for step in range(5000):
        if step < 60 and draw.random() < 0.1 + (not step):
            jobs += (arrivals := random_jobs(draw, draw.randint(1, 8), len(jobs)))
            scheduler.add(arrivals)
        if scheduler and draw.random() < 0.05 and step < 200:
            job = draw.choice([*scheduler.running, *scheduler.waiting])
            if job in scheduler.running and draw.random() < 0.5:
                draw.choice([scheduler.evict, scheduler.redo])(job)
            else:
                job.finish_reason = "cancelled"
                scheduler.retire(job)
        if not scheduler:
            if step >= 60:
                break
            continue
        runs_out = step < 200 and draw.random() < 0.08
        plan = simulation.step(throttle.applied_to(allowance), fails=runs_out)
        tokens = sum(segment.last - segment.first for segment in plan.prompts)
        assert plan.jobs or tokens
        assert len(plan.jobs) <= allowance.rows and (
            prefill == "whole" or tokens <= allowance.tokens
        )
        if allowance.one_prefill_pass and plan.decoding and prefill != "packed":
            assert len(plan.prompts) <= 1
        if runs_out:
            throttle.tighten(len(scheduler.running), tokens)
            scheduler.drop_idle_pieces()
        else:
            throttle.ease()
    assert all(job.finish_reason for job in jobs)
    assert not scheduler.tree.shared and not scheduler.tree.root.children
    assert not any(store.extents for store in scheduler.layout.stores.values())


@pytest.mark.parametrize("seed", range(20))
def test_the_cache_stays_within_its_memory(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([24, 512]))
    simulation = Simulation(Traits({FULL: 1}, sharing="prefixes", min_tokens_in_place=16))
    allowance = Allowance(rows=40, tokens=100, memory=draw.randint(1000, 3000))
    simulation.scheduler.add(random_jobs(draw, 60, 0))
    most_bytes = most_rows = 0
    while simulation.scheduler:
        most_rows = max(most_rows, len(simulation.step(allowance).jobs))
        most_bytes = max(most_bytes, simulation.scheduler.layout.allocated_bytes())
    assert most_bytes <= 1.15 * allowance.memory and most_rows >= allowance.memory // 200


def test_jobs_start_longest_first_and_later_arrivals_queue_behind():
    simulation = Simulation(Traits({FULL: 1}))
    early, late = (random_jobs(random.Random(seed), 12, 12 * seed) for seed in (0, 1))
    started = []
    for jobs in (early, late):
        simulation.scheduler.add(jobs)
    while simulation.scheduler:
        started += simulation.step(Allowance(rows=3)).starting
    assert started == [
        job for jobs in (early, late) for job in sorted(jobs, key=lambda j: (-j.width, -j.budget))
    ]


def test_a_longer_span_joins_without_a_copy_of_the_others():
    simulation = Simulation(Traits({FULL: 1}))
    simulation.scheduler.add([Job(0, (1,) * 600, 40), *(Job(i, (i,) * 90, 40) for i in (1, 2, 3))])
    plans = [simulation.step(Allowance(rows=4, tokens=200)) for _ in range(7)]
    assert len(plans[-1].decoding) == 4
    assert not any(plan.upkeep[FULL].is_new for plan in plans[1:])


def test_idle_pieces_go_before_the_youngest_row():
    simulation = Simulation(Traits({FULL: 1}, sharing="prefixes"))
    scheduler, allowance, prefix = simulation.scheduler, Allowance(rows=3), (1,) * 500
    scheduler.add([Job(0, (*prefix, 2), 1), Job(1, (*prefix, 3), 1)])
    scheduler.add(rows := [Job(i, (i,) * 10, 9) for i in (2, 3, 4)])
    scheduler.add([Job(5, (*prefix, 4), 1)])
    for _ in range(3):
        simulation.step(allowance)
    (piece,) = scheduler.tree.shared
    assert piece.filled == 500 and list(scheduler.running) == rows
    assert len(simulation.step(replace(allowance, memory=100)).jobs) == 3 and piece.filled == 0
    simulation.step(replace(allowance, memory=60))
    assert list(scheduler.running) == rows[:2] and next(iter(scheduler.waiting)) is rows[2]


@pytest.mark.parametrize("seed", range(20))
def test_the_users_of_a_piece_run_together(seed):
    jobs, tree = (
        random_jobs(random.Random(seed), 30, 0),
        Tree("prefixes" if seed % 2 else "prompts"),
    )
    pieces = tree.insert(jobs)
    order = in_running_order(pieces)
    assert sorted(job.id for job in order) == list(range(30))
    assert tree.shared and order[0].width == max(job.width for job in jobs)
    for piece in tree.shared:
        users = [i for i, job in enumerate(order) if piece in pieces[job].chain()]
        assert len(users) > 1 and users == list(range(users[0], users[-1] + 1))
        assert all(order[i].prompt[piece.start : piece.end] == piece.tokens for i in users)
        assert seed % 2 or all(order[i].prompt == piece.tokens for i in users)
