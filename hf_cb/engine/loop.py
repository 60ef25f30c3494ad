"""The loop: schedule, run, sample, retire.

A step is all or nothing. The jobs, and how much of each has been reported, are the only truth. The
schedule and the cache follow from them, and are rebuilt if a fault leaves them half changed.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ..cache.memory import free_bytes, is_out_of_memory, reuse_freed_pages
from ..core.job import Job
from ..core.stats import Stats
from ..decoding import Draw, sample
from ..decoding.stopping import mark_finished
from ..model.host import Host
from ..model.monitor import Monitor
from ..probe.choose import choose_runner, stock_steps
from ..probe.users_code import examine
from ..probe.verdicts import Choice, repays_probe
from ..runners.base import Runner
from ..runners.cohorts import StockStepsRunner
from ..scheduling.plan import Allowance, Plan, Traits
from ..scheduling.scheduler import Scheduler
from ..scheduling.throttle import Throttle
from .prefix_cache import Keeper, discard

# More rows than this gain nothing: by then matrix products run at their peak rate.
MAX_ROWS = {"cpu": 64, "other": 512}
MEMORY_SHARE = 0.8  # of what is free, for the cache; the rest is for the passes themselves


class Shortage(NamedTuple):
    """A step ran out of memory."""

    lost_cache: bool


class StockCall(NamedTuple):
    """What stock would have been given. Requests have no such thing."""

    jobs: list[Job]
    width: int | None  # of their batch, with padding; None if each is a call of its own
    calls_back: bool = False  # the user's code runs between its passes

    @property
    def lone_job(self) -> Job | None:
        """With one row and no padding, stock's steps on that row are all that stock does."""
        is_lone = len(self.jobs) == 1 and self.width in (None, self.jobs[0].decoder_width)
        return self.jobs[0] if is_lone else None


class Engine:
    def __init__(
        self,
        host: Host,
        max_rows: int | None,
        chunk_size: int | None,
        call: StockCall | None = None,
        fall_back: Callable[[Stats, str], None] | None = None,
        keep_cache: bool = False,
        cannot_keep: Callable[[str], None] = lambda reason: None,
        monitor: Monitor | None = None,
        choice: Choice | None = None,
    ) -> None:
        """Two callbacks are told what turns out during the run, and why. They may raise.

        `fall_back`: rows no longer refill. `cannot_keep`: `keep_cache` has no effect.
        A `monitor` is needed if the user's code runs between steps. A given `choice` is never revised.
        """
        self.host, self.chunk_size, self.call, self.fall_back = host, chunk_size, call, fall_back
        self.stats, self.cannot_keep, self.monitor = Stats(), cannot_keep, monitor
        self._asked_rows = max_rows or MAX_ROWS.get(host.device.type, MAX_ROWS["other"])
        self._keeps = keep_cache
        self.reported: dict[Job, int] = {}  # each job whose end is not yet reported, and its tokens
        lone_job = call.lone_job if call and not chunk_size else None
        is_small = lone_job and not keep_cache and not repays_probe(host, lone_job)
        self._fixed_choice = Choice(StockStepsRunner) if is_small else choice
        if is_small:
            self.monitor = None  # stock's steps keep nothing that could go stale
        self.choice: Choice
        self.runner: Runner
        self.keeper: Keeper
        self._epoch: int | None = None  # of the monitor, to which we have adapted
        host.borrow(self._choose_first)
        if is_small:
            self.runner.accelerators.switch_off()  # nor would they be earned back
        shares = self.choice.shares or {str(host.device): 1.0}
        # The cache can grow until one device is full.
        self.free = int(min(free_bytes(torch.device(d)) / share for d, share in shares.items()))
        self.free += self.keeper.shelved_bytes()
        self.throttle = Throttle()
        self._arrived: dict[Job, None] = {}  # an ordered set of those not yet scheduled
        self._news: dict[Job, None] = {}  # and of those with something to report
        self._is_torn = False  # a change has begun and not ended
        self._ahead: Plan | None  # planned and followed, and still to run
        self.scheduler: Scheduler
        self._drop_cache()
        reuse_freed_pages()

    def __len__(self) -> int:
        return len(self.reported)

    def submit(self, job: Job) -> None:
        """Queue a job that fits the model, or one that has failed already, to be reported."""
        self._begin_change()
        self.reported[job] = 0
        (self._news if job.finish_reason else self._arrived)[job] = None
        self._is_torn = False

    def cancel(self, job: Job) -> bool:
        """False if it had already ended."""
        self._begin_change()
        is_open = job.finish_reason is None
        if is_open:
            job.finish_reason = "cancelled"
            self._news[job] = None
            if job in self._arrived:
                del self._arrived[job]
            else:
                self.scheduler.take_snapshots([job], self.runner.state_of)
                self.scheduler.retire(job)
        self._is_torn = False
        return is_open

    def steps(self, feed: Callable[[], None] = lambda: None) -> Iterator[list[Job]]:
        """Step until no job is left. `feed` may submit more before each."""
        while True:
            feed()
            if not (jobs := self.step()):
                return
            self.acknowledge(jobs)
            yield jobs

    def step(self, is_streamed: bool = False) -> list[Job]:
        """The jobs that have got a token or have ended. They come again until acknowledged."""
        started = time.perf_counter()
        self._begin_change()
        if all(len(job.tokens) == self.reported[job] for job in self._news):
            self.host.borrow(partial(self._work, is_streamed))
            self._accept_own_changes()
        self._is_torn = False
        self.stats.add_time(time.perf_counter() - started)
        return list(self._news)

    def acknowledge(self, jobs: list[Job]) -> None:
        """Safe to repeat."""
        for job in jobs:
            self._news.pop(job, None)
            if job.finish_reason:
                self.reported.pop(job, None)
            else:
                self.reported[job] = len(job.tokens)

    def check_weights(self) -> None:
        """Read all weights before the next step, and not only a few values of each."""
        self._checks_all = True

    def slow_twin(self) -> Engine:
        """An engine for the jobs that need stock's steps. It counts in our stats."""
        choice = stock_steps(self.host, None)
        twin = Engine(self.host, 1, None, monitor=self.monitor, choice=choice)
        twin.stats = twin.runner.stats = self.stats
        return twin

    def run_all_at_once(self, rows: int) -> None:
        self.max_rows = self._asked_rows = rows

    def go_alone(self, reason: str) -> None:
        """Before the first step: run one job at a time, by stock's steps."""
        self._fixed_choice = stock_steps(self.host, reason)
        self._adopt(self._fixed_choice)
        self._drop_cache()

    def _work(self, is_streamed: bool) -> None:
        if not self.scheduler:
            self._rest()  # the last job may have been cancelled
        if not (self.scheduler or self._arrived):
            return
        self._glance()
        self.host.borrow(partial(self._step, is_streamed))  # a change may have brought new layers

    def _step(self, is_streamed: bool) -> None:
        self._admit()
        while self.scheduler and not self._turn(is_streamed):
            pass
        if not self.scheduler:
            self._rest()

    def _admit(self) -> None:
        """Queue the arrivals. They may reuse only what is sure to come from the model as it is now."""
        jobs, monitor = list(self._arrived), self.monitor
        is_checked = (bool(jobs) and self.keeper.is_on) or self._checks_all
        if is_checked:
            self._check_content()
        if not self.scheduler and (shelved := self.keeper.take()):
            self.scheduler = shelved.scheduler
            self.runner.drop_cache(shelved.pools)
        self._queue_arrivals()
        if jobs and monitor and not is_checked and self._may_reuse(jobs, monitor):
            self._check_content()
            self._queue_arrivals()

    # A model that changes between steps

    def follow_model(self) -> None:
        """Before a new job is prepared for the runner, which may change with the model."""
        self._begin_change()
        self.host.borrow(self._glance)
        self._is_torn = False

    def _glance(self) -> None:
        if self.monitor:
            self.monitor.glance(self.host)
            if self._epoch != self.monitor.epoch:
                self._adapt()

    def _may_reuse(self, jobs: list[Job], monitor: Monitor) -> bool:
        """Whether these jobs, which are queued, would rely on anything made from earlier weights."""
        if self.runner.has_copies or self.host.identity.has_users_code:
            return True
        if not self.runner.refills and self.runner.max_rows == 1:
            return False
        if not (self.choice.is_proven and monitor.has_checksum):
            return True
        seats = filter(None, map(self.scheduler.waiting.get, jobs))
        return any(piece.wave < seat.wave for seat in seats for piece in seat.shared.chain())

    def _check_content(self) -> None:
        """Read all weights, and what the user's code does with its settings."""
        if monitor := self.monitor:
            monitor.check_content(self.host)
            if self._epoch != monitor.epoch or self._users_code_differs():
                self._adapt()
        self._checks_all = False
        self.keeper.note_origin()

    def _users_code_differs(self) -> bool:
        identity = self.host.identity
        if identity.is_complete or self._fixed_choice:
            return False
        objection = examine(self.host)
        return bool(objection) or identity.key != self._key or self.host.has_unchecked_code

    def _choose_first(self) -> None:
        if self.monitor:
            self.monitor.glance(self.host)
            if not self.monitor.has_checksum:
                self.monitor.check_content(self.host)
        self._adopt(self._fixed_choice or choose_runner(self.host))
        self._note_model()
        self._checks_all = False

    def _adapt(self) -> None:
        """Running jobs go on with the changed model, but no new job gets what the old one computed."""
        self._epoch = None  # so that a fault here leads to another try
        self.keeper.forget_origin()
        choice, old = self._fixed_choice or choose_runner(self.host), self.choice
        # Autocast that is entered by mistake must not cost running jobs their keys. The cache objects.
        is_recast = bool(self.scheduler.running) and self._key.modes != self.host.identity.key.modes
        is_alike = choice.runner is old.runner and (choice.costs == old.costs or is_recast)
        if not is_alike and any(job.media for job in self.reported):  # they are laid out for `old`
            choice = stock_steps(self.host, choice.why_not_faster or "the model has changed")
        if is_alike:
            self.choice = choice
            self.runner.forget_weights()
            self.scheduler.outdate()
            self._renew_keeper()
        else:
            if old.runner.refills and not choice.runner.refills and self.fall_back:
                self.fall_back(
                    self.stats, f"the model has changed, and now {choice.why_not_faster}"
                )
            accelerators = self.runner.accelerators
            accelerators.forget_weights()
            self._adopt(choice)
            self.runner.accelerators = accelerators
            self._start_over()
        self._note_model()

    def _accept_own_changes(self) -> None:
        """A pass may set attributes, as an offloaded model's does. With a proof, we know that it does not."""
        if self.monitor and not self.choice.is_proven:
            self.host.borrow(partial(self.monitor.accept, self.host))
        if self.monitor and not self.scheduler:
            self.monitor.rest()

    def _note_model(self) -> None:
        if self.monitor:
            self.monitor.accept(self.host)  # what the probe has left on the model
            self._key, self._epoch = self.host.identity.key, self.monitor.epoch

    def _renew_keeper(self) -> None:
        keeper = Keeper(self.host, self._keeps, self.choice, self.runner.traits(self.choice.costs))
        if keeper.obstacle and self.reported and self.keeper.is_on:
            self.cannot_keep(keeper.obstacle)
        self.keeper = keeper

    def _rest(self) -> None:
        """No job is left. What is kept goes to whichever run of this model comes next."""
        if self.scheduler.kept.pieces:
            try:
                self.runner.pools.follow(self.scheduler.rest(int(MEMORY_SHARE * self.free)))
                self.keeper.put(self.scheduler, self.runner.pools)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        self._drop_cache()

    def _traits(self) -> Traits:
        keeps = self.runner.keeps if self.keeper.is_on else "nothing"
        return replace(self.runner.traits(self.choice.costs), keeps=keeps)

    def _adopt(self, choice: Choice) -> None:
        runner = choice.runner(self.host, self.stats)
        runner.is_undisturbed = self.monitor is None
        self.max_rows, self.stats.runner = runner.max_rows or self._asked_rows, runner.name
        self.choice, self.runner = choice, runner
        self._renew_keeper()

    def _start_over(self) -> None:
        """Rebuild in the middle of a step, which goes on."""
        self._rebuild()
        self._is_torn = True

    def _queue_arrivals(self) -> None:
        if jobs := list(self._arrived):
            self._expect(jobs)
            self.scheduler.add(jobs)
            self._arrived = {}

    def _expect(self, jobs: list[Job]) -> None:
        accelerators = self.runner.accelerators
        accelerators.expect(jobs, self.max_rows)
        self.stats.accelerators = accelerators.names
        self.scheduler.adopt(self._traits())

    def _turn(self, is_streamed: bool) -> bool:
        """One plan. Returns whether there is news: it may all have gone into a long prompt."""
        allowance = self._allowance(is_streamed)
        is_followed, plan = self._ahead is not None, self._ahead or self.scheduler.plan(allowance)
        self._ahead = None
        jobs = [job for job in plan.jobs if not job.finish_reason]
        draws = self._draw(plan, allowance, is_followed)
        if isinstance(draws, Shortage):
            return self._give_way(plan, allowance, draws)
        for job in jobs:
            if job in draws:
                job.weight_versions.append(self.monitor.count if self.monitor else 0)
                draws[job].append_to(job)
                self.stats.generated_tokens += 1
        self._settle(jobs)
        self._news |= dict.fromkeys(jobs)
        self.scheduler.take_snapshots(jobs, self.runner.state_of)
        self._retire(plan.jobs)
        return bool(jobs)

    def _advance(self, plan: Plan, allowance: Allowance) -> None:
        """The plan has been launched. If the device takes its time, plan the next step meanwhile."""
        self._count(plan)
        self.throttle.ease()
        self.scheduler.advance(plan)
        self.runner.gallery.release(plan.starting)
        if plan.jobs and self.runner.plans_ahead:
            for job in plan.jobs:
                job.awaited = 1
                if job.finish_reason or len(job.tokens) + 1 == job.budget:
                    self.scheduler.retire(job)
            if self.scheduler:
                ahead = self.scheduler.plan(allowance)
                self.runner.follow(ahead)
                self.runner.prepare(ahead)
                self._ahead = ahead
            for job in plan.jobs:
                job.awaited = 0

    def _retire(self, jobs: list[Job]) -> None:
        """A row that stops after the next step was planned rides along in it: that beats a new plan."""
        scheduler, limit = self.scheduler, self.host.max_positions or sys.maxsize
        ended = [job for job in jobs if job.finish_reason and job in scheduler]
        planned = set(self._ahead.jobs if self._ahead and ended else ())
        if planned > set(ended) and not any(job.error or job.length > limit for job in ended):
            return
        for job in ended:
            scheduler.retire(job)
            self._ahead = None
        for job in jobs if self.runner.refills and self.host.rope else ():
            if not job.finish_reason and job.length == self.host.rope.refill_length:
                scheduler.redo(job)

    def _allowance(self, is_streamed: bool) -> Allowance:
        tokens = self.chunk_size or self.runner.accelerators.backend.tokens_per_step
        allowance = Allowance(
            rows=self.max_rows,
            tokens=tokens,
            memory=int(MEMORY_SHARE * self.free),
            one_prefill_pass=is_streamed,
            lockstep=next(iter(self.reported)).rules.in_lockstep,
        )
        allowance = self.throttle.applied_to(allowance)
        return allowance if self.runner.refills else replace(allowance, tokens=sys.maxsize)

    def _draw(
        self, plan: Plan, allowance: Allowance, is_followed: bool
    ) -> dict[Job, Draw] | Shortage:
        is_whole = False  # whether the cache would serve for another try
        may_repeat = self.host.ranks is None  # other processes would be left inside a pass

        def advance() -> None:
            nonlocal is_whole
            is_whole = False
            self._advance(plan, allowance)

        try:
            if not is_followed:
                self.runner.follow(plan)
            is_whole = True
            logits = self.runner.run(plan)
            may_repeat &= not allowance.lockstep
            if logits is not None:
                return sample(plan.jobs, logits, self.runner.accelerators.tunes_cpu, advance)
            advance()
            return {}
        except BaseException as error:
            for job in plan.jobs:
                job.own_processors.clear()  # they may have seen this step
            if not (may_repeat and is_out_of_memory(error)):
                self._is_torn = not (is_whole and self.runner.can_repeat)
                raise
        return Shortage(lost_cache=not is_whole)

    def _give_way(self, plan: Plan, allowance: Allowance, shortage: Shortage) -> bool:
        """After memory ran out. Returns whether jobs failed, since nothing was left to give."""
        self.stats.out_of_memory_count += 1
        discard(self.host.model)
        jobs = [job for job in self.scheduler.running if not job.finish_reason]
        rows = 1 if allowance.lockstep else len(jobs)
        can_go_on = self.throttle.tighten(rows, sum(s.last - s.first for s in plan.prompts))
        if not can_go_on:
            company = "alone" if len(jobs) == 1 else f"in the lockstep batch of {len(jobs)}"
            for job in jobs:
                job.fail(f"it does not fit in memory at {job.length} tokens, {company}")
            self.throttle = Throttle()  # the others were not to blame
        elif rows == 1 and self.throttle.failures > 1 and self.host.device.type == "cpu":
            self.runner.accelerators.switch_off()  # frees their copy of the weights

        if shortage.lost_cache or not can_go_on:
            self._start_over()
            self._queue_arrivals()
        else:
            for job in self.scheduler.running.keys() - set(jobs):  # it was riding along
                self.scheduler.retire(job)
            self.scheduler.drop_idle_pieces()
            if not self.runner.can_repeat:
                self.runner.forget_rows()
                for job in reversed(jobs):
                    self.scheduler.evict(job)
        if self.host.device.type == "cuda":
            torch.cuda.empty_cache()
        return not can_go_on

    def _settle(self, jobs: list[Job]) -> None:
        """Decide which of these end with their newest token. Safe to repeat."""
        jobs = [job for job in jobs if not job.finish_reason]
        mark_finished(jobs)
        limit = self.host.max_positions
        for job in jobs if limit else ():
            if not job.finish_reason and job.decoder_length > (limit or 0):  # stock would crash
                job.finish_reason = "length"
                notice = f"row {job.id} was cut short: the model has only {limit} positions"
                warnings.warn(notice, stacklevel=2)

    def _begin_change(self) -> None:
        if self._is_torn:
            self._rebuild()
        self._is_torn = True

    def _rebuild(self) -> None:
        """Start again from the jobs alone. Those that were running are prefilled anew, first."""
        self._drop_cache()
        for job in self.reported:
            job.forget_half_a_token()
        news = [job for job, told in self.reported.items() if len(job.tokens) > told]
        self._settle(news)
        self._news = dict.fromkeys(news + [job for job in self.reported if job.finish_reason])
        open_jobs = [job for job in self.reported if not job.finish_reason]
        self._arrived = dict.fromkeys(job for job in open_jobs if not job.tokens)
        self.scheduler.add([job for job in open_jobs if job.tokens])
        for job in open_jobs:
            if job.tokens and job.length >= (self.host.rope.refill_length or sys.maxsize):
                self.scheduler.redo(job)
        self._is_torn = False

    def _drop_cache(self) -> None:
        self._ahead = None
        self.runner.drop_cache()
        self.scheduler = Scheduler(self._traits())

    def _count(self, plan: Plan) -> None:
        stats, layout, jobs = self.stats, self.scheduler.layout, plan.jobs
        stats.decode_steps += bool(jobs)
        stats.computed_tokens += len(jobs)
        stats.reused_tokens += sum(self.scheduler.reused(j) for j in plan.starting if not j.tokens)
        stats.peak_batch_size = max(stats.peak_batch_size, len(jobs))
        if self.runner.refills:
            used, capacity = layout.front + bool(plan.decoding), layout.strip.capacity
            stats.trim_count += layout.trimmed > 0
        else:
            used = capacity = max((job.length for job in jobs), default=0)
        has_changed = plan.prompts or plan.joining
        held = self.runner.held_bytes(self.scheduler.pieces() if has_changed else None)
        held += self.scheduler.snapshot_bytes()
        stats.cache_memory_bytes = max(stats.cache_memory_bytes, held)
        stats.peak_cache_length = max(stats.peak_cache_length, used)
        stats.cache_capacity = max(stats.cache_capacity, capacity)
