"""The loop: schedule, run, sample, retire."""

from __future__ import annotations

import sys
import time
from functools import partial

import torch

from .cache.memory import is_out_of_memory, reuse_freed_pages
from .core.job import Job
from .core.stats import Stats
from .decoding import Draw, sample
from .decoding.stopping import mark_finished
from .model.host import Host
from .runners.limits import Limits
from .runners.probe import choose_runner
from .scheduling.scheduler import Plan, Scheduler

MIN_CHUNK_SIZE = 8


class Engine:
    def __init__(self, host: Host, max_rows: int | None, chunk_size: int | None) -> None:
        self.choice = choice = choose_runner(host)
        self.host = host
        self.stats = Stats(runner=choice.runner.name)
        self.limits = Limits(host, choice)
        self.runner = choice.runner(host, self.stats)
        self.scheduler = Scheduler(self.runner.sharing(), self.runner.dense)
        self.chunk_size = chunk_size or self.runner.chunk_size
        self.rows_asked = self.runner.max_rows or max_rows  # None: as many as memory allows
        self.rows_planned = self.limits.most_rows
        self._unshrink()
        reuse_freed_pages()

    @property
    def max_rows(self) -> int:
        return min(self.rows_asked or self.rows_planned, self.rows_that_fit)

    def add(self, jobs: list[Job]) -> None:
        """Queue jobs that `limits.check` has passed."""
        if jobs:
            started = time.perf_counter()
            self.rows_planned = self.limits.rows_for([*jobs, *self.scheduler.running.values()])
            accelerators = self.runner.accelerators
            try:
                with self.host.borrowed():
                    accelerators.expect(jobs, self.max_rows, partial(self.limits.choice.holds_with, accelerators))
            finally:  # a Ctrl-C during compiling loses no job
                self.scheduler.tree.sharing = self.runner.sharing()  # a faster kernel makes shorter prefixes pay
                self.scheduler.add(jobs)
            self.stats.accelerators = accelerators.names
            self.stats.add_time(time.perf_counter() - started)

    def step(self) -> list[Job]:
        """Give each running job a token. Returns those jobs, and any that ended without one."""
        started = time.perf_counter()
        with self.host.borrowed():
            jobs, draws = self._draw()
        for job, draw in draws.items():
            draw.append_to(job)
        mark_finished(list(draws))
        for job in jobs:
            if not job.finish_reason and self.limits.is_at_last_position(job):
                job.finish_reason = "length"
            if job.finish_reason:
                self.scheduler.retire(job)
            elif job.length == self.host.rope.refill_length and self.runner.refills:
                self.scheduler.evict(job)
        self.stats.generated_tokens += len(draws)
        self.stats.add_time(time.perf_counter() - started)
        return jobs

    def drop_cache(self) -> None:
        """Free it. Running jobs keep their tokens, and are prefilled again."""
        self.runner.drop_cache()
        self.scheduler.restart()

    def _draw(self) -> tuple[list[Job], dict[Job, Draw]]:
        while True:
            plan = self.scheduler.plan(self.max_rows)
            can_repeat = self.host.ranks is None  # other processes would be left in the middle of a pass
            try:
                logits = self.runner.run(plan)
                can_repeat &= not any(
                    job.rules.in_lockstep or job.rules.fails_alone or job.own_processors for job in plan.jobs
                )
                draws = sample(plan.jobs, logits)
            except BaseException as error:
                self.drop_cache()  # it is half written
                if not (can_repeat and is_out_of_memory(error)):
                    raise
            else:
                self._count(plan)
                return plan.jobs, draws
            if not self._shrink(plan):
                return plan.jobs, {}

    def _shrink(self, plan: Plan) -> bool:
        """Halve the batch and the prefill chunk. If nothing is left to halve, fail the jobs and return False."""
        self.stats.out_of_memory_count += 1
        if self.host.device.type == "cuda":
            torch.cuda.empty_cache()
        rows_are_fixed = len(plan.jobs) == 1 or plan.jobs[0].rules.in_lockstep
        if rows_are_fixed and self.runner.chunk_size <= MIN_CHUNK_SIZE:
            company = (
                "alone" if len(plan.jobs) == 1 else f"in the lockstep batch of {len(plan.jobs)} that callbacks need"
            )
            for job in plan.jobs:
                job.fail(f"it does not fit in memory at {job.length} tokens, {company}")
            self._unshrink()  # the others were not to blame
            return False
        if not rows_are_fixed:
            self.rows_that_fit = len(plan.jobs) // 2
        elif self.host.device.type == "cpu":
            self.runner.accelerators.switch_off()  # frees their copy of the weights
        self.runner.chunk_size = min(self.runner.chunk_size, max(self.runner.chunk_size // 2, MIN_CHUNK_SIZE))
        return True

    def _unshrink(self) -> None:
        self.rows_that_fit, self.runner.chunk_size = sys.maxsize, self.chunk_size

    def _count(self, plan: Plan) -> None:
        stats = self.stats
        stats.decode_steps += 1
        stats.computed_tokens += len(plan.jobs)
        stats.peak_batch_size = max(stats.peak_batch_size, len(plan.jobs))
        stats.peak_cache_length = max(stats.peak_cache_length, plan.front + 1)
