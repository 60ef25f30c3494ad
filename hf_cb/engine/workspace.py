"""The runner, the schedule and the cache, which all follow from the jobs."""

from __future__ import annotations

import enum
import sys
from collections import Counter
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from ..cache.memory import free_bytes, is_out_of_memory
from ..core.job import Job
from ..core.stats import Stats
from ..decoding import Sampler
from ..decoding.drafts import MAX_ROWS as MAX_DRAFTING
from ..decoding.drafts import ROOM, Drafter
from ..decoding.numbers import are_numbers
from ..decoding.sampler import needs_host
from ..model.host import Host
from ..model.record import record_of
from ..probe.verdicts import Choice
from ..runners.accelerators import Accelerators
from ..runners.base import Runner
from ..scheduling.plan import Keeping, Plan, StepBudget, Traits
from ..scheduling.scheduler import Scheduler
from ..scheduling.throttle import Throttle
from .burst import STEPS, STREAMED_STEPS, Burst, Version
from .prefix_cache import PrefixCache, discard

MIN_SCORED = 256  # positions that a pass may score, however little memory is free
SCORES_SHARE = 0.08  # of the free memory. A pass may hold twice as much
BYTES_PER_LOGIT = 12  # itself, its float32 copy and its log-probability
# More rows than this gain nothing: by then matrix products run at their peak rate.
MAX_ROWS = {"cpu": 64, "other": 512}
MEMORY_SHARE = 0.8  # of what is free, for the cache; the rest is for the passes themselves


class Pace(enum.Enum):
    """What the caller does with a step's tokens, which decides how many it may get at once."""

    BATCH = enum.auto()  # nobody waits for a token
    STREAM = enum.auto()  # someone does: short bursts, and at most one pass of prefill in a step
    BY_HAND = enum.auto()  # the user's code runs after each token, and nothing may run ahead of it


class Phase(enum.Enum):
    """How far a turn of the loop had come when it failed."""

    MOVING = enum.auto()  # the cache is being rearranged
    RUNNING = enum.auto()  # the pass writes only to slots that nobody reads yet
    SAMPLING = enum.auto()  # the user's processors may have seen the step
    COMMITTING = enum.auto()  # the schedule has moved on


class Limits(NamedTuple):
    """What the user has asked of a run."""

    max_rows: int | None = None
    chunk_size: int | None = None  # the prompt tokens of one step
    keeps_cache: bool = False


class Status(NamedTuple):
    """Why a run does less than it could. The caller decides whether to warn or to raise."""

    why_no_refill: str | None
    why_not_kept: str | None  # under `keep_cache`


class Workspace:
    """What one engine computes with. Any of it can be dropped, and made again."""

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
        self.in_flight: Burst | None  # whose tokens the host has yet to read
        self.in_lockstep = False
        self.phase, self.planned = Phase.MOVING, cast(Plan | None, None)  # of the latest turn
        self._need_host: set[Job] = set()  # these jobs allow no burst
        self.adopt(choice)
        self.measure_memory()

    def measure_memory(self) -> None:
        """Find what the cache may grow into, with what it has already."""
        shares = self.choice.shares or {str(self.host.device): 1.0}
        # The cache can grow until one device is full.
        room = min(free_bytes(torch.device(device)) / share for device, share in shares.items())
        self.free_bytes = (
            int(room) + self.prefix_cache.kept_bytes() + self.scheduler.layout.allocated_bytes()
        )

    @property
    def max_rows(self) -> int:
        default = MAX_ROWS.get(self.host.device.type, MAX_ROWS["other"])
        return self.runner.kind.max_rows or self.limits.max_rows or default

    @property
    def status(self) -> Status:
        why_no_refill = None if self.runner.kind.refills else self.choice.why_not_faster
        return Status(why_no_refill, self.prefix_cache.why_off)

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler or self.in_flight)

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
            self.runner.image_cache.rates = record_of(self.host.model).image_rates

    def drop_cache(self) -> None:
        self.draft_logits, self.in_flight, self.planned = {}, None, None
        self.runner.drop_cache()
        self.scheduler = Scheduler(self._traits())

    def resume(self) -> None:
        """Go on from what earlier runs have kept, if it still holds. Call it while no job is there."""
        if kept := self.prefix_cache.take():
            self.scheduler = kept.scheduler
            self.runner.drop_cache(kept.pools)

    def rest(self) -> None:
        """Hand what is kept to whichever run of this model comes next. Call it after the last job."""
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
        self._drafter, self._need_host = Drafter(), set()

    def free_kept(self) -> None:
        """With no burst in flight: free the memory of finished turns. Running rows keep their keys."""
        if self.prefix_cache.is_on:
            discard(self.host.model)
        if self.scheduler.kept.pieces:
            self.scheduler.kept.clear()
            self.runner.pools.follow(self.scheduler.layout.shrink_stores())

    def queue(self, jobs: list[Job]) -> None:
        """Hand new jobs to the scheduler. Their work may switch the accelerators on."""
        self._drafter.expect(jobs)
        jobs = [beam for job in jobs for beam in job.beams]
        self.accelerators.expect(jobs, self.max_rows)
        self.runner.variants.expect(jobs)
        self._note_target()
        self.scheduler.add(jobs)
        bound = {rules for rules in {job.options.rules for job in jobs} if needs_host(rules)}
        self._need_host.update(job for job in jobs if job.options.rules in bound or _is_edited(job))
        is_fresh = not (self.prefix_cache.is_on or self.scheduler.running)
        is_known = is_fresh and self.host.is_undisturbed  # no other jobs will come
        if is_known and self.accelerators.has_bursts and not self.stats.out_of_memory_count:
            self.runner.pools.reserved = self.scheduler.reservation(self.step_budget(Pace.BATCH))
        if size := self.choice.costs.state_bytes:  # a row needs two slots, and slot 0 is taken
            rows = min(len(self.scheduler), self.max_rows, self._memory // (4 * size))
            drafted = ROOM * any(job.options.rules.may_draft for job in jobs)
            self.runner.pools.states.expected = 1 + rows + max(rows, drafted)

    def _note_target(self) -> None:
        self.stats.accelerators = self.accelerators.names
        self.scheduler.adopt(self._traits())

    def retire(self, job: Job) -> None:
        """Free a job that has ended. Its row may have gone already, if it was sure to end."""
        self._need_host.discard(job)
        if job in self.scheduler:
            self.scheduler.retire(job)

    def cancel(self, job: Job) -> None:
        if not self.in_flight:
            self.scheduler.take_snapshots(self._states_of([job] if job.cached else []))
        for beam in job.beams:
            self.retire(beam)

    def ease(self) -> None:
        """Note a turn that had memory enough."""
        self.throttle.ease()
        if self.accelerators.ease():
            self._note_target()

    def step_budget(self, pace: Pace) -> StepBudget:
        """Work out the most that the next step may use."""
        tokens = self.limits.chunk_size or self.accelerators.target.tokens_per_step
        budget = StepBudget(
            self.max_rows,
            tokens,
            self._memory,
            self._scored,
            steps=self._burst_steps(pace),
            one_prefill_pass=pace is not Pace.BATCH,
            lockstep=self.in_lockstep,
        )
        budget = self.throttle.applied_to(budget)
        return budget if self.runner.kind.refills else replace(budget, tokens=sys.maxsize)

    def _burst_steps(self, pace: Pace) -> int:
        if pace is Pace.BY_HAND or not (self.accelerators.has_bursts and self.runner.takes_bursts):
            return 1
        if self.throttle.is_frugal or self.host.ranks or self._host_is_needed():
            return 1
        return STEPS if pace is Pace.BATCH else STREAMED_STEPS

    def _host_is_needed(self) -> bool:
        """Tell whether the host must see each token of some running row before the next is drawn."""
        running = self.scheduler.running
        may_draft = len(running) <= MAX_DRAFTING and any(j.options.rules.may_draft for j in running)
        return may_draft or not self._need_host.isdisjoint(running)

    @property
    def can_check_late(self) -> bool:
        """Whether a burst may be launched before we know of a change, since new jobs could just begin again."""
        is_safe = self.choice.is_proven and not (self._need_host or self.runner.has_copies)
        return self.in_flight is not None and is_safe

    @property
    def calls_back(self) -> bool:
        """Whether some job runs code of the user's in each step."""
        return any(job.options.callbacks or _is_edited(job) for job in self._need_host)

    def can_plan_ahead(self, budget: StepBudget) -> bool:
        """Tell whether there is a next burst that needs none of the tokens in flight."""
        scheduler = self.scheduler
        if budget.steps == 1 or not scheduler:
            return False
        return not (scheduler.spent() or scheduler.must_evict(budget))

    def may_stay_in_flight(self, budget: StepBudget) -> bool:
        """Tell whether the burst in flight may be read after the next is launched."""
        burst = self.in_flight
        is_of_use = burst and any(not job.finish_reason for job in burst.sampler.jobs)
        return bool(is_of_use) and budget.steps > 1 and not self._host_is_needed()

    def begin(self, phase: Phase) -> None:
        self.phase, self.planned = phase, None

    def plan(self, budget: StepBudget) -> Plan:
        """Plan the next burst, and rearrange the cache for it."""
        self.phase = Phase.MOVING
        self.planned = plan = self.scheduler.plan(budget)
        if self.in_flight and plan.decoding:
            drawn = self.in_flight.sampler.tokens_of(plan.jobs[: len(plan.decoding)])
            plan.fed = drawn[:, -1].clamp(min=0).to(self.host.device)
        elif plan.steps == 1:
            self._add_drafts(plan)
        plan.keeps_logits = not all(map(are_numbers, {job.options.rules for job in plan.jobs}))
        self.runner.follow(plan)
        if (states := self.runner.pools.states).is_bloated(len(self.scheduler)):
            states.shrink()
        return plan

    @property
    def _scored(self) -> int:
        """The positions that a pass may score. On a CPU, more would take memory and save no time."""
        room = int(self.free_bytes * SCORES_SHARE) // (BYTES_PER_LOGIT * self.host.vocabulary)
        return MIN_SCORED if self.host.device.type == "cpu" else max(room, MIN_SCORED)

    def _add_drafts(self, plan: Plan) -> None:
        """Let the rows of a narrow pass draft their next tokens."""
        is_narrow = not (plan.prompts or plan.starting or self.throttle.is_frugal)
        if is_narrow and self.runner.verifies_drafts:
            drafts = self._drafter.propose(plan.jobs, self.host.vocabulary, self.host.max_positions)
            self.scheduler.add_drafts(plan, drafts)

    def hold_drafts(self, plan: Plan, logits: torch.Tensor | None) -> torch.Tensor | None:
        """Set the logits of `plan.drafts` aside, and return those of `plan.jobs`."""
        if logits is None or not plan.drafts:
            return logits
        counts = Counter(segment.job for segment in plan.drafts)
        own, *others = logits.split([len(plan.jobs), *counts.values()])
        self.draft_logits = dict(zip(counts, others, strict=True))
        return own

    def sample_right_drafts(self, version: Version) -> Burst | None:
        """Draw a token, with no pass, for each job whose newest token was drafted, if there is any."""
        right = {
            job: logits
            for job, logits in self.draft_logits.items()
            if len(logits) and not job.finish_reason and job.tokens[-1] == job.draft[0]
        }
        self.draft_logits = {job: logits[1:] for job, logits in right.items()}
        if not right:
            return None
        sampler = Sampler(list(right), 1, self.accelerators.target)
        sampler.draw(torch.stack([logits[0] for logits in right.values()]))
        sampler.send()
        for job in right:
            self.scheduler.accept_draft_token(job)
        self.stats.accepted_tokens += len(right)
        self.stats.computed_tokens += len(right)
        return Burst(sampler, version, states=self._states_of(sampler.jobs))

    def advance(
        self, plan: Plan, sampler: Sampler, reasons: list[str | None], version: Version
    ) -> Burst:
        """Move the schedule past a plan that is launched, whose steps ran live for these `reasons`."""
        scheduler = self.scheduler
        self._count(plan, reasons)
        scheduler.advance(plan)
        self.runner.image_cache.release(plan.starting)
        states = self._states_of(plan.jobs[: len(plan.decoding)])
        if self.accelerators.has_bursts and scheduler.traits.keeps is not Keeping.ANSWERS:
            for job in scheduler.spent():  # its row need not wait for its last tokens
                if job not in self._need_host:
                    scheduler.retire(job)
        return Burst(sampler, version, self.runner.end_burst(), states)

    def _states_of(self, jobs: list[Job]) -> dict[Job, tuple[int, object]]:
        if not self.scheduler.keeps_states:
            return {}
        rows = (job for job in jobs if (one := self.scheduler.running.get(job)) and one.span)
        return {job: (job.cached, self.runner.state_of(job)) for job in rows}

    def _count(self, plan: Plan, reasons: list[str | None]) -> None:
        stats, scheduler, jobs = self.stats, self.scheduler, plan.jobs
        for reason in reasons if jobs else ():
            stats.count_step(reason)
        stats.computed_tokens += len(jobs) * plan.steps
        stats.drafted_tokens += len(plan.drafts)
        stats.reused_tokens += sum(scheduler.reused(job) for job in plan.starting if not job.tokens)
        stats.peak_batch_size = max(stats.peak_batch_size, len(jobs))
        if self.runner.kind.refills:
            layout = scheduler.layout
            used, capacity = layout.front + plan.steps * bool(plan.decoding), layout.strip.capacity
            stats.trim_count += layout.trimmed > 0
        else:
            used = capacity = max((job.length for job in jobs), default=0)
        held = self.runner.held_bytes(scheduler.pieces() if plan.prompts or plan.joining else None)
        if not self.runner.pools.states.layers:  # or else the snapshots lie there
            held += scheduler.snapshot_bytes()
        stats.cache_memory_bytes = max(stats.cache_memory_bytes, held)
        stats.peak_cache_length = max(stats.peak_cache_length, used)
        stats.cache_capacity = max(stats.cache_capacity, capacity)

    @property
    def live_reason(self) -> str | None:
        """Why the latest step ran the model's own Python, or None if it was replayed."""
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


def _is_edited(job: Job) -> bool:
    return bool(job.options.variant and job.options.variant.edits)
