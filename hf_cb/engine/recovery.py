"""Recovery, which makes a step all or nothing, whether it ends in an exception, a Ctrl-C or a lack of memory.

The jobs, and how much of each has been reported, are the only truth. If a fault leaves the schedule
or the cache half changed, both are rebuilt from the jobs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from ..cache.memory import is_out_of_memory
from ..scheduling.throttle import Throttle
from .prefix_cache import discard
from .tracker import JobTracker
from .workspace import Phase, Workspace


class Recovery:
    """The repair of an engine after a fault. Every change to the engine lies between `begin` and `end`."""

    def __init__(self, tracker: JobTracker, workspace: Workspace) -> None:
        self._tracker, self._work = tracker, workspace
        self._is_half_changed = False

    def begin(self) -> None:
        """Rebuild first, if the last change never reached its `end`."""
        if self._is_half_changed:
            self.rebuild()
        self._is_half_changed = True

    def end(self) -> None:
        self._is_half_changed = False

    def rebuild(self) -> None:
        """Start again from the jobs alone. Those that were running are prefilled anew, first."""
        work, host = self._work, self._work.host
        work.drop_cache()
        running = self._tracker.repair(host.max_positions)
        work.scheduler.add(running)
        for job in running:
            if job.length >= (host.rope.refill_length or sys.maxsize):
                work.scheduler.redo(job)

    def can_retry(self, error: BaseException) -> bool:
        """Tell whether a turn that failed may be tried again with less. If not, the error is the caller's."""
        work = self._work
        work.draft_logits = {}
        for job in work.planned.jobs if work.planned else ():
            job.processors.own.clear()  # they may have seen this step
        was_seen = work.in_lockstep and work.phase in (Phase.SAMPLING, Phase.COMMITTING)
        # Other processes that share the model would be left inside a pass.
        if is_out_of_memory(error) and not (was_seen or work.host.ranks):
            return True
        self._is_half_changed = not (self._is_cache_whole() and work.runner.can_repeat)
        return False

    def _is_cache_whole(self) -> bool:
        work = self._work
        is_one_step = work.planned is not None and work.planned.steps == 1
        return is_one_step and work.phase in (Phase.RUNNING, Phase.SAMPLING)

    def make_room(self, settle: Callable[[], bool]) -> bool:
        """Give up memory after a turn has run out of it. Returns whether there is news for the caller.

        `settle` commits the burst that is in flight.
        """
        work, scheduler, tracker = self._work, self._work.scheduler, self._tracker
        work.stats.out_of_memory_count += 1
        discard(work.host.model)
        is_whole, prompts = self._is_cache_whole(), work.planned.prompts if work.planned else []
        has_news = is_whole and settle()
        jobs = [job for job in scheduler.running if not job.finish_reason]
        are_tied = work.in_lockstep or (jobs and len(jobs) == len(jobs[0].beams))
        rows = 1 if are_tied else max(len(jobs), 1)
        can_go_on = work.throttle.tighten(rows, sum(s.last - s.first for s in prompts))
        if rows == 1 and work.throttle.failures > 1 and work.accelerators.target.names:
            work.accelerators.pause()  # which frees their copies of the weights, and their graphs
            can_go_on = True
        if not can_go_on:
            is_alone = not work.in_lockstep or len(jobs) == 1
            company = "alone" if is_alone else f"in the lockstep batch of {len(jobs)}"
            for job in jobs:
                job.fail(f"it does not fit in memory at {job.length} tokens, {company}")
            work.throttle = Throttle()  # the other jobs were not to blame
        if can_go_on and is_whole and not work.runner.pools.reserved:
            scheduler.drop_idle_pieces()
            if not work.runner.can_repeat:
                work.runner.forget_rows()
                while scheduler.running:
                    scheduler.evict(next(reversed(scheduler.running)))
        else:
            self.rebuild()
        if work.host.device.type == "cuda":
            torch.cuda.empty_cache()
        return has_news or not can_go_on or any(map(tracker.has_new_token, tracker.news))
