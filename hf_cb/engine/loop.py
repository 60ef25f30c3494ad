"""The engine's loop, which takes each step in four parts: schedule, run, sample and commit."""

from __future__ import annotations

import time
from functools import partial

from ..cache.memory import is_out_of_memory, reuse_freed_pages
from ..core.job import Job
from ..core.stats import Stats
from ..decoding import Sampler
from ..decoding.beams import begin_search
from ..model.host import Host
from ..model.monitor import Monitor
from ..probe.choose import choose_runner, stock_steps
from ..probe.sites import SiteMap, site_map_of
from ..probe.verdicts import Choice
from ..runners.accelerators import SMALL_CALL
from ..runners.base import hand_out
from ..runners.image_cache import ImageCache
from .burst import Version
from .changes import ChangeTracker
from .commits import Committer
from .recovery import Recovery
from .tracker import JobTracker
from .workspace import Limits, Pace, Phase, Status, Workspace

UNCHANGED = Version.known(0)


class Engine:
    """The loop that runs jobs on one model.

    `submit` them, call `step` until it returns none, and `acknowledge` each step.

    Args:
        monitor: Needed if the user's code runs between steps, since that may change the model.
        choice: A runner to keep, in the place of the probe's.
        stats: Where to count, if not in stats of its own.
    """

    def __init__(
        self,
        host: Host,
        limits: Limits,
        monitor: Monitor | None = None,
        choice: Choice | None = None,
        stats: Stats | None = None,
    ) -> None:
        self.host, self.stats = host, stats or Stats()
        self._tracker = JobTracker()
        self._changes: ChangeTracker | None = None
        self._reads_all_weights = self._follows_users_code = False
        host.is_undisturbed = monitor is None
        host.borrow(partial(self._start, limits, monitor, choice))
        reuse_freed_pages()

    def _start(self, limits: Limits, monitor: Monitor | None, choice: Choice | None) -> None:
        if monitor:
            monitor.start(self.host)
        self._work = Workspace(self.host, limits, choice or choose_runner(self.host), self.stats)
        self._recovery = Recovery(self._tracker, self._work)
        self._committer = Committer(self._tracker, self._work)
        if monitor:
            self._changes = ChangeTracker(
                monitor, self._tracker, self._work, self._recovery, self._committer.settle
            )
            self._changes.keeps_runner = choice is not None

    # What it can do

    @property
    def choice(self) -> Choice:
        return self._work.choice

    @property
    def status(self) -> Status:
        return self._work.status

    @property
    def max_rows(self) -> int:
        return self._work.max_rows

    @property
    def free_bytes(self) -> int:
        """The memory that there was for the cache when the run began, or after its last pause."""
        return self._work.free_bytes

    # Before the first step

    def use_stock_steps(self, reason: str) -> None:
        """Run one job at a time, whatever the probe has found."""
        self._work.adopt(stock_steps(self.host, reason))
        if self._changes:
            self._changes.keeps_runner = True

    def run_all_at_once(self, rows: int) -> None:
        self._work.limits = self._work.limits._replace(max_rows=rows)

    def forgo_accelerators(self) -> None:
        self._work.accelerators.switch_off(SMALL_CALL)

    def image_cache_for(self, jobs: list[Job]) -> ImageCache:
        """Return the cache that will encode the pictures of these jobs, for the model as it is now."""
        self._check_quickly()
        if jobs:  # measuring their pictures takes the vision tower
            self._work.accelerators.expect(jobs, self.max_rows)
        return self._work.runner.image_cache

    def site_map(self, asks_for_hidden_states: bool) -> SiteMap:
        """Find the modules that can be steered or captured, in the model as it is now."""
        self._check_quickly()
        host, kind = self.host, self.choice.kind
        return host.borrow(partial(site_map_of, host, kind, asks_for_hidden_states))

    def _check_quickly(self) -> None:
        self._recovery.begin()
        if self._changes:
            self.host.borrow(self._changes.check_quickly)
        self._recovery.end()

    # Jobs

    def __len__(self) -> int:
        return len(self._tracker.reported)

    def jobs(self) -> list[Job]:
        """List the jobs whose end has not been acknowledged."""
        return list(self._tracker.reported)

    def submit(self, job: Job) -> None:
        """Queue a job that fits the model. One that has failed already is only reported."""
        self._recovery.begin()
        if job.options.rules.beams and not job.finish_reason:
            begin_search(job)
        self._tracker.add(job)
        self._recovery.end()

    def cancel(self, job: Job) -> bool:
        """End a job, which the next step reports. Returns False if it had ended already."""
        self._recovery.begin()
        if is_open := job.finish_reason is None:
            job.finish_reason = "cancelled"
            self._tracker.news[job] = None
            if job in self._tracker.arrivals:
                del self._tracker.arrivals[job]
            else:
                self._work.cancel(job)
            if job.search:  # none of its beams is an answer yet
                job.tokens, job.details.weight_versions = [], []
        self._recovery.end()
        return is_open

    def new_tokens(self, job: Job) -> list[int]:
        """Return the job's tokens that have not been acknowledged."""
        return job.tokens[self._tracker.reported[job] :] if self._tracker.has_new_token(job) else []

    def acknowledge(self, jobs: list[Job]) -> None:
        """Note that the caller has a step's news. Until then, `step` returns the same jobs again."""
        self._tracker.acknowledge(jobs)

    def expect_changes(self, reads_all_weights: bool = False) -> None:
        """Note that the user's code has run since the last step. Steps by hand always assume so."""
        self._follows_users_code = True
        self._reads_all_weights |= reads_all_weights

    # Steps

    def step(self, expected: Status, pace: Pace = Pace.BATCH) -> list[Job]:
        """Run until some job has got tokens or has ended, and return all those that have.

        If a change of the model has led to another `status` than the `expected` one, nothing runs.
        The caller can then tell the user, and call again.
        """
        started = time.perf_counter()
        self._recovery.begin()
        if not any(map(self._tracker.has_new_token, self._tracker.news)):
            self.host.borrow(partial(self._step, expected, pace))
            if self._changes:
                self._changes.after_step()
        self._recovery.end()
        self.stats.add_time(time.perf_counter() - started)
        return list(self._tracker.news)

    def settle(self) -> list[Job]:
        """Wait for the burst in flight, so that the device is idle. Returns what `step` would."""
        self._recovery.begin()
        if self._work.in_flight:
            self.host.borrow(self._committer.settle)
        self._recovery.end()
        return list(self._tracker.news)

    def free_kept(self) -> None:
        """After `settle`: leave the memory of kept turns to the user's code, such as a backward pass."""
        self._recovery.begin()
        try:
            self.host.borrow(self._work.free_kept)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._recovery.rebuild()
        self._recovery.end()

    def _step(self, expected: Status, pace: Pace) -> None:
        work = self._work
        if work.is_idle:
            work.rest()  # the last job may have been cancelled
        if not work.is_idle or self._tracker.arrivals:
            self._admit(pace)
            if work.status != expected:
                return
            if self.host.is_undisturbed:
                self._run_until_news(pace)
            else:  # borrow it again, since a change may have given the model new layers
                self.host.borrow(partial(self._run_until_news, pace))

    def _admit(self, pace: Pace) -> None:
        """Queue the arrivals. They may reuse only what is sure to come from the model as it is now."""
        work, changes, jobs = self._work, self._changes, list(self._tracker.arrivals)
        is_thorough = self._reads_all_weights or (bool(jobs) and work.prefix_cache.is_on)
        if changes:
            changes.check_quickly()
            if is_thorough:
                changes.check_thoroughly()
        if self._reads_all_weights:  # after a pause, an optimiser may have taken memory
            work.measure_memory()
        if is_thorough:
            self._reads_all_weights = False
            work.prefix_cache.note_origin()
        if work.is_idle:
            work.resume()
        self._queue_arrivals()
        if not changes:
            return
        changes.conclude()
        if is_exposed := pace is Pace.BY_HAND or work.calls_back:
            work.accelerators.target.may_copy = False
        if is_exposed := is_exposed or self._follows_users_code:
            work.runner.refresh()
        reads_copies = is_exposed and work.runner.has_copies
        if not is_thorough and (reads_copies or (jobs and changes.may_reuse(jobs))):
            changes.check_thoroughly()
        self._follows_users_code = False

    def _queue_arrivals(self) -> None:
        tracker, choice = self._tracker, self.choice
        for job in (job for job in tracker.arrivals if job.search and not choice.kind.refills):
            job.fail(f"its beams cannot run side by side any more, since {choice.why_not_faster}")
            tracker.news[job] = None
        if jobs := [job for job in tracker.arrivals if not job.finish_reason]:
            self._work.queue(jobs)
        tracker.arrivals = {}

    def _run_until_news(self, pace: Pace) -> None:
        """Take turns until one has news. A plan may all go into a long prompt, so that can take several."""
        work, recovery = self._work, self._recovery
        has_news: bool | None = False
        work.in_lockstep = next(iter(self._tracker.reported)).options.rules.in_lockstep
        while not has_news and self._has_work():
            try:
                has_news = self._turn(pace)
                work.ease()
                if self._changes:
                    self._changes.follow()
            except BaseException as error:
                if not recovery.can_retry(error):
                    raise
                has_news = None
            if has_news is None:  # outside the handler, whose traceback holds the step's tensors
                has_news = recovery.make_room(self._committer.settle)
        if work.is_idle and not self._tracker.arrivals:
            work.rest()

    def _turn(self, pace: Pace) -> bool:
        """Launch a burst, and commit the one before it while the device works. Returns whether there is news."""
        work, commit = self._work, self._committer.commit
        work.begin(Phase.COMMITTING)
        if drafted := work.sample_right_drafts(self._version):
            return commit(drafted)
        budget, before = work.step_budget(pace), work.in_flight
        if before and not work.can_plan_ahead(budget):
            return self._committer.settle()

        plan = work.plan(budget)  # 1. schedule
        target = work.accelerators.target
        sampler = Sampler(plan.jobs, plan.steps, target, before and before.sampler)
        work.phase = Phase.RUNNING
        logits = work.hold_drafts(plan, hand_out(plan, work.runner.run(plan)))  # 2. run
        reasons = [work.live_reason]
        work.phase = Phase.SAMPLING
        ids = None if logits is None else sampler.draw(logits)  # 3. sample
        for _ in range(plan.steps - 1):
            assert ids is not None
            ids = sampler.draw(work.runner.run_next_step(ids))
            reasons.append(work.live_reason)
        sampler.send()

        work.phase = Phase.COMMITTING
        work.in_flight = work.advance(plan, sampler, reasons, self._version)
        has_news = bool(before and commit(before))  # 4. commit
        if not work.may_stay_in_flight(budget):
            has_news |= self._committer.settle()
        return has_news

    @property
    def _version(self) -> Version:
        return self._changes.version if self._changes else UNCHANGED

    def _has_work(self) -> bool:
        self._queue_arrivals()  # a rebuild puts jobs back among them
        return not self._work.is_idle
