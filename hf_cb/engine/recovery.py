"""Recovery makes a step all or nothing, whether it ends in an exception, a Ctrl-C or a lack of memory.

The jobs, and how much of each has been reported, are the only truth. If a fault leaves the schedule
or the cache half changed, both are rebuilt from the jobs.
"""

from __future__ import annotations

import enum
import sys

import torch

from ..cache.memory import is_out_of_memory
from ..scheduling.plan import Allowance, Plan
from ..scheduling.throttle import Throttle
from .ledger import Ledger
from .prefix_cache import discard
from .workspace import Workspace


class Phase(enum.Enum):
    """A phase says how far a step had come when it failed."""

    MOVING = enum.auto()  # the cache is being rearranged
    RUNNING = enum.auto()  # the pass writes only to slots that nobody reads yet
    SAMPLING = enum.auto()  # the user's processors may have seen the step

    @property
    def leaves_cache_whole(self) -> bool:
        return self is not Phase.MOVING


class Recovery:
    """Recovery puts an engine back in order. Every change to the engine lies between `begin` and `end`."""

    def __init__(self, ledger: Ledger, workspace: Workspace) -> None:
        self._ledger, self._work = ledger, workspace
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
        running = self._ledger.repair(host.max_positions)
        work.scheduler.add(running)
        for job in running:
            if job.length >= (host.rope.refill_length or sys.maxsize):
                work.scheduler.redo(job)

    def can_retry(self, error: BaseException, plan: Plan, phase: Phase, in_lockstep: bool) -> bool:
        """Whether a step that failed may be tried again with less. If not, the error is the caller's."""
        self._work.draft_logits = {}
        for job in plan.jobs:
            job.processors.own.clear()  # they may have seen this step
        was_seen = in_lockstep and phase is Phase.SAMPLING
        # Other processes that share the model would be left inside a pass.
        if is_out_of_memory(error) and not (was_seen or self._work.host.ranks):
            return True
        self._is_half_changed = not (phase.leaves_cache_whole and self._work.runner.can_repeat)
        return False

    def make_room(self, plan: Plan, phase: Phase, allowance: Allowance) -> bool:
        """Give up memory after a step has run out of it. Returns False if its jobs had to fail."""
        work, scheduler = self._work, self._work.scheduler
        work.stats.out_of_memory_count += 1
        discard(work.host.model)
        jobs = [job for job in scheduler.running if not job.finish_reason]
        are_tied = allowance.lockstep or (jobs and len(jobs) == len(jobs[0].beams))
        rows = 1 if are_tied else len(jobs)
        can_go_on = work.throttle.tighten(rows, sum(s.last - s.first for s in plan.prompts))
        if not can_go_on:
            company = (
                "alone"
                if not allowance.lockstep or len(jobs) == 1
                else f"in the lockstep batch of {len(jobs)}"
            )
            for job in jobs:
                job.fail(f"it does not fit in memory at {job.length} tokens, {company}")
            work.throttle = Throttle()  # the other jobs were not to blame
        elif rows == 1 and work.throttle.failures > 1 and work.host.device.type == "cpu":
            work.accelerators.switch_off()  # which frees their copy of the weights

        if can_go_on and phase.leaves_cache_whole:
            scheduler.drop_idle_pieces()
            if not work.runner.can_repeat:
                work.runner.forget_rows()
                while scheduler.running:
                    scheduler.evict(next(reversed(scheduler.running)))
        else:
            self.rebuild()
        if work.host.device.type == "cuda":
            torch.cuda.empty_cache()
        return can_go_on
