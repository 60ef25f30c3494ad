"""The workspace holds the runner, the schedule and the cache, which all follow from the jobs."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from ..cache.memory import free_bytes, is_out_of_memory
from ..core.job import Job
from ..core.stats import Stats
from ..decoding.drafts import ROOM, Drafter
from ..model.host import Host
from ..model.kept import kept_for
from ..probe.verdicts import Choice
from ..runners.accelerators import Accelerators
from ..runners.base import Runner
from ..scheduling.plan import Allowance, Keeping, Plan, Traits
from ..scheduling.scheduler import Scheduler
from ..scheduling.throttle import Throttle
from .prefix_cache import PrefixCache

# More rows than this gain nothing: by then matrix products run at their peak rate.
MIN_SCORED = 256
SCORES_SHARE = 0.08  # of the free memory. A pass may hold twice as much
BYTES_PER_LOGIT = 12  # itself, its float32 copy and its log-probability
MAX_ROWS = {"cpu": 64, "other": 512}
MEMORY_SHARE = 0.8  # of what is free, for the cache; the rest is for the passes themselves


class Limits(NamedTuple):
    """Limits are what the user has asked of a run."""

    max_rows: int | None = None
    chunk_size: int | None = None  # the prompt tokens of one step
    keeps_cache: bool = False


class Status(NamedTuple):
    """A status says why a run does less than it could. The caller decides whether to warn or to raise."""

    why_no_refill: str | None
    why_not_kept: str | None  # under `keep_cache`


class Workspace:
    """A workspace holds what one engine computes with. Any of it can be dropped, and made again."""

    def __init__(self, host: Host, limits: Limits, choice: Choice, stats: Stats) -> None:
        self.host, self.limits, self.stats = host, limits, stats
        self.accelerators = Accelerators(host)
        self.throttle = Throttle()
        self.choice: Choice
        self.runner: Runner
        self.prefix_cache: PrefixCache
        self.scheduler: Scheduler
        # The logits after each row's drafted tokens, which give a token each while the draft is right.
        self.draft_logits: dict[Job, torch.Tensor]
        self._drafter = Drafter()
        self.adopt(choice)
        shares = choice.shares or {str(host.device): 1.0}
        # The cache can grow until one device is full.
        room = min(free_bytes(torch.device(device)) / share for device, share in shares.items())
        self.free_bytes = int(room) + self.prefix_cache.kept_bytes()

    @property
    def max_rows(self) -> int:
        default = MAX_ROWS.get(self.host.device.type, MAX_ROWS["other"])
        return self.runner.kind.max_rows or self.limits.max_rows or default

    @property
    def status(self) -> Status:
        why_no_refill = None if self.runner.kind.refills else self.choice.why_not_faster
        return Status(why_no_refill, self.prefix_cache.obstacle)

    def adopt(self, choice: Choice) -> None:
        """Start afresh with the runner of this choice."""
        self.runner = choice.kind.start(self.host, self.stats, self.accelerators)
        self.stats.runner = choice.kind.name
        self.note_choice(choice)
        self.drop_cache()

    def note_choice(self, choice: Choice) -> None:
        """Go on with the same runner, under a new verdict."""
        self.choice, traits = choice, self.runner.traits(choice.costs)
        self.prefix_cache = PrefixCache(self.host, self.limits.keeps_cache, choice, traits)
        if self.prefix_cache.is_on:  # so that a picture whose keys are kept is not encoded again
            self.runner.gallery.rates = kept_for(self.host.model).image_rates

    def drop_cache(self) -> None:
        self.draft_logits = {}
        self.runner.drop_cache()
        self.scheduler = Scheduler(self._traits())

    def resume(self) -> None:
        """While no job is there: go on from what earlier runs have kept, if it still holds."""
        if kept := self.prefix_cache.take():
            self.scheduler = kept.scheduler
            self.runner.drop_cache(kept.pools)

    def rest(self) -> None:
        """After the last job: hand what is kept to whichever run of this model comes next."""
        if self.scheduler.kept.pieces:
            try:
                self.runner.forget_rows()
                self.runner.pools.follow(self.scheduler.rest(self._memory))
                self.runner.pools.states.shrink()
                self.prefix_cache.put(self.scheduler, self.runner.pools)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        self.drop_cache()
        self._drafter = Drafter()

    def queue(self, jobs: list[Job]) -> None:
        """Hand new jobs to the scheduler. Their work may switch the accelerators on."""
        self._drafter.expect(jobs)
        jobs = [beam for job in jobs for beam in job.beams]
        self.accelerators.expect(jobs, self.max_rows)
        self.stats.accelerators = self.accelerators.target.names
        self.runner.variants.expect(jobs)
        self.scheduler.adopt(self._traits())
        self.scheduler.add(jobs)
        if size := self.choice.costs.state_bytes:  # a row needs two slots, and slot 0 is taken
            rows = min(len(self.scheduler), self.max_rows, self._memory // (4 * size))
            self.runner.pools.states.expected = 1 + max(
                2 * rows, rows + ROOM * any(job.options.rules.may_guess for job in jobs)
            )

    def allowance(self, is_streamed: bool, in_lockstep: bool) -> Allowance:
        """The most that the next step may use."""
        tokens = self.limits.chunk_size or self.accelerators.target.tokens_per_step
        allowance = Allowance(
            self.max_rows,
            tokens,
            self._memory,
            self._scored,
            one_prefill_pass=is_streamed,
            lockstep=in_lockstep,
        )
        allowance = self.throttle.applied_to(allowance)
        return allowance if self.runner.kind.refills else replace(allowance, tokens=sys.maxsize)

    @property
    def _scored(self) -> int:
        """The positions that a pass may score. On a CPU, more would take memory and save no time."""
        room = int(self.free_bytes * SCORES_SHARE) // (BYTES_PER_LOGIT * self.host.vocabulary)
        return MIN_SCORED if self.host.device.type == "cpu" else max(room, MIN_SCORED)

    def add_guesses(self, plan: Plan) -> None:
        """Let the rows of a narrow pass guess their next tokens."""
        is_narrow = not (plan.prompts or plan.starting or self.throttle.is_frugal)
        if is_narrow and self.runner.checks_guesses:
            guesses = self._drafter.propose(
                plan.jobs, self.host.vocabulary, self.host.max_positions
            )
            self.scheduler.add_guesses(plan, guesses)

    def hold_drafts(self, plan: Plan, logits: torch.Tensor | None) -> torch.Tensor | None:
        """Set the logits of `plan.guesses` aside, and return those of `plan.jobs`."""
        if logits is None or not plan.guesses:
            return logits
        counts = Counter(segment.job for segment in plan.guesses)
        own, *others = logits.split([len(plan.jobs), *counts.values()])
        self.draft_logits = dict(zip(counts, others, strict=True))
        return own

    def take_right_drafts(self) -> tuple[list[Job], torch.Tensor | None]:
        """Return the jobs whose newest token was drafted, with the logits after that token."""
        right = {
            job: logits
            for job, logits in self.draft_logits.items()
            if len(logits) and not job.finish_reason and job.tokens[-1] == job.draft[0]
        }
        for job in right:
            self.scheduler.accept_guess(job)
        self.draft_logits = {job: logits[1:] for job, logits in right.items()}
        self.stats.accepted_tokens += len(right)
        self.stats.computed_tokens += len(right)
        return list(right), torch.stack([one[0] for one in right.values()]) if right else None

    def advance(self, plan: Plan) -> None:
        """Move the schedule past a step that has run."""
        self._count(plan)
        self.throttle.ease()
        self.scheduler.advance(plan)
        self.runner.gallery.release(plan.starting)

    def _count(self, plan: Plan) -> None:
        stats, scheduler, jobs = self.stats, self.scheduler, plan.jobs
        if jobs:
            stats.count_step(self._live_reason())
        stats.computed_tokens += len(jobs)
        stats.drafted_tokens += len(plan.guesses)
        stats.reused_tokens += sum(scheduler.reused(job) for job in plan.starting if not job.tokens)
        stats.peak_batch_size = max(stats.peak_batch_size, len(jobs))
        if self.runner.kind.refills:
            layout = scheduler.layout
            used, capacity = layout.front + bool(plan.decoding), layout.strip.capacity
            stats.trim_count += layout.trimmed > 0
        else:
            used = capacity = max((job.length for job in jobs), default=0)
        held = self.runner.held_bytes(scheduler.pieces() if plan.prompts or plan.joining else None)
        if not self.runner.pools.states.layers:  # or else the snapshots lie there
            held += scheduler.snapshot_bytes()
        stats.cache_memory_bytes = max(stats.cache_memory_bytes, held)
        stats.peak_cache_length = max(stats.peak_cache_length, used)
        stats.cache_capacity = max(stats.cache_capacity, capacity)

    def _live_reason(self) -> str | None:
        reason, cause = self.runner.live_reason, self.choice.why_not_faster
        if self.runner.kind.name == "packed":
            return reason
        return f"{reason}, since {cause}" if cause else self.accelerators.why_no_replay or reason

    @property
    def _memory(self) -> int:
        return int(MEMORY_SHARE * self.free_bytes)

    def _traits(self) -> Traits:
        keeps = self.runner.keeps if self.prefix_cache.is_on else Keeping.NOTHING
        return replace(self.runner.traits(self.choice.costs), keeps=keeps)
