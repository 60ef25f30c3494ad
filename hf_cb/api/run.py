"""The driver of the engine, for one call or one generator."""

from __future__ import annotations

import warnings

import torch

from ..core.fallback import Fallback
from ..core.job import Job
from ..engine import Engine, Limits, Pace
from ..inputs.padding import Batch
from ..model.host import Host
from ..model.monitor import Monitor
from ..model.ranks import needs_sync
from ..model.record import record_of
from ..probe.choose import stock_steps
from .fallback import also_unkept, warn_of_no_refill, warn_of_unkept_cache
from .reasons import USE_CACHE
from .settings import Settings


class Run:
    """An engine, and what the user has been told of it. Jobs pass `admission.admit` before `submit`.

    A generator's run takes jobs at any time. It has a second engine once some need stock's steps.
    A call's run takes all its jobs at once, and admission starts its engine to suit them.

    Args:
        monitor: A generator's, which outlasts its runs. Without one, the run is a call's.
        batch: What stock would have been given, if the call has one padded batch.
    """

    engine: Engine

    def __init__(
        self, settings: Settings, monitor: Monitor | None = None, batch: Batch | None = None
    ) -> None:
        self.settings, self.batch, self.is_call = settings, batch, monitor is None
        self.host = Host(settings.model, needs_sync(settings.model, settings.synced_gpus))
        self.is_lone = False  # it is a call of one unpadded row, so stock's steps are all of stock
        self.source_sizes: dict[torch.Size, int] = {}  # by the shape of the encoder's input
        if monitor:
            self.start(monitor)
            self.announce()

    def start(self, monitor: Monitor | None, is_small: bool = False) -> None:
        """Start the engine. A small call takes stock's steps, with no probe and no accelerators."""
        settings, host = self.settings, self.host
        chunk_size = settings.config.prefill_chunk_size
        limits = Limits(settings.max_batch_size, chunk_size, settings.keep_cache)
        self.engine = Engine(host, limits, monitor, stock_steps(host, None) if is_small else None)
        if is_small:
            self.engine.forgo_accelerators()
        self._monitor, self._engines = monitor, [self.engine]

    def announce(self, *reasons: str) -> None:
        """Warn if the engine will not refill rows, for these reasons or its own, or keep no cache."""
        engine, settings = self.engine, self.settings
        for name in () if settings.has_own_generate else settings.foreign_fields:
            # Stock ignores it, but it may be one of ours, misspelt.
            notice = (
                f"`{name}` in the generation config is no option of generate, and has no effect"
            )
            warnings.warn(notice, stacklevel=2)
        why_no_refill, why_not_kept = status = engine.status
        if why_no_refill and not (self.is_lone and engine.choice.fallback):
            is_alone = engine.choice.kind.max_rows == 1
            how = "one at a time" if is_alone else "in batches of equal width"
            own = f"{type(settings.model).__name__} runs its prompts {how}, since {why_no_refill}"
            reasons = (also_unkept(own, settings), *reasons)
        elif why_not_kept:
            warn_of_unkept_cache(settings, why_not_kept)
        if reasons:
            warn_of_no_refill(settings, engine.stats, "; ".join(reasons))
        record_of(settings.model).last_stats = engine.stats
        self._announced = status

    def __len__(self) -> int:
        return sum(map(len, self._engines))

    def jobs(self) -> list[Job]:
        """Return the jobs whose end has not been acknowledged."""
        return [job for engine in self._engines for job in engine.jobs()]

    def submit(self, job: Job) -> None:
        if job.options.runs_alone and len(self._engines) == 1:
            stats, name = self.engine.stats, self.engine.stats.runner
            choice = stock_steps(self.host, None)
            self._engines.append(Engine(self.host, Limits(), self._monitor, choice, stats))
            stats.runner = name
        self._engines[job.options.runs_alone].submit(job)

    def cancel(self, job: Job) -> bool:
        return self._engines[job.options.runs_alone].cancel(job)

    def new_tokens(self, job: Job) -> list[int]:
        return self._engines[job.options.runs_alone].new_tokens(job)

    def step(self, pace: Pace) -> list[Job]:
        """Return the jobs that have got tokens or have ended. They come again until acknowledged."""
        jobs = self.engine.step(self._announced, pace)
        while self.engine.status != self._announced:
            self._announce_change()
            jobs = self.engine.step(self._announced, pace)
        for other in self._engines[1:]:
            jobs = jobs + other.step(other.status, pace)
        return jobs

    def acknowledge(self, jobs: list[Job]) -> None:
        for runs_alone, engine in enumerate(self._engines):
            engine.acknowledge([job for job in jobs if job.options.runs_alone == runs_alone])

    def settle(self) -> list[Job]:
        return [job for engine in self._engines for job in engine.settle()]

    def expect_changes(self, reads_all_weights: bool = False) -> None:
        for engine in self._engines:
            engine.expect_changes(reads_all_weights)

    def _announce_change(self) -> None:
        if reason := self.engine.status.why_no_refill:
            if self.is_call and not self.is_lone:  # its callbacks have seen our steps
                raise RuntimeError(
                    f"a callback has changed the model in this call, and now {reason}"
                )
            if self.settings.config.use_cache is False:
                reason = f"{reason}, which rules out `use_cache=False`"
                raise Fallback(reason, USE_CACHE, needs_batch=True)
        self.announce()
