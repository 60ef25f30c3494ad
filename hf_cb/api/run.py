"""A run drives the engine for one call or one generator, and tells the user when it does less than asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..core.fallback import Fallback
from ..core.job import Job
from ..engine import Engine, Limits
from ..inputs.jobs import check_job
from ..inputs.model_inputs import quoted
from ..model.hooks import find_hooks
from ..model.host import Host
from ..model.kept import kept_for
from ..model.monitor import Monitor
from ..model.ranks import needs_sync
from ..probe.choose import stock_steps
from ..probe.verdicts import repays_probe
from .fallback.attempt import attempt
from .fallback.notices import (
    also_unkept,
    cannot_keep,
    fall_back,
    warn_of_foreign_fields,
    warn_of_undecided_cache,
)
from .fallback.reasons import fallback_for_beams, fallback_for_variants
from .fallback.uncached import fallback_for_no_cache
from .images import JobsByPrompt, place_images
from .settings import Settings
from .variant_maker import VariantMaker, VariantOptions


class StockCall(NamedTuple):
    """This describes the batch that stock would have been given. Requests have no such thing."""

    jobs: list[Job]
    width: int | None  # of their batch, with padding; None if each is a call of its own
    calls_back: bool = False  # the user's code runs between its passes
    variants: Sequence[VariantOptions] = ()  # of each job

    @property
    def lone_job(self) -> Job | None:
        """With one row and no padding, stock's steps on that row are all that stock does."""
        is_lone = len(self.jobs) == 1 and self.width in (None, self.jobs[0].prompt.decoder_width)
        return self.jobs[0] if is_lone and not self.jobs[0].options.rules.beams else None


class Run:
    """A run holds the engine and, once a request needs stock's steps, a second one for such jobs.

    It is for a `call`, or else for a generator, whose `monitor` outlasts its runs.
    """

    def __init__(
        self, settings: Settings, call: StockCall | None = None, monitor: Monitor | None = None
    ) -> None:
        self._settings, self._call = settings, call
        host = Host(settings.model, needs_sync(settings.model, settings.synced_gpus))
        chunk_size = settings.config.prefill_chunk_size
        limits = Limits(settings.max_batch_size, chunk_size, settings.keep_cache)
        job = call.lone_job if call and not (chunk_size or settings.keep_cache) else None
        if job and not repays_probe(host, job):
            self.engine = Engine(host, limits, choice=stock_steps(host, None))
            self.engine.forgo_accelerators()  # they would not be earned back either
        else:
            self._monitor = Monitor(settings.keep_cache) if call and call.calls_back else monitor
            self.engine = Engine(host, limits, self._monitor)
        self._engines = [self.engine]
        self._announced = self.engine.status

    def announce(self, *reasons: str) -> None:
        """Once it is sure that the engine will run, say if it cannot refill, for these reasons or its own."""
        engine, settings = self.engine, self._settings
        warn_of_foreign_fields(settings)
        why_no_refill, why_not_kept = status = engine.status
        is_lone = self._call and self._call.lone_job and engine.choice.objection
        if why_no_refill and not is_lone:  # a lone row has nothing to refill
            how = (
                "one at a time" if engine.choice.kind.max_rows == 1 else "in batches of equal width"
            )
            own = f"{type(settings.model).__name__} runs its prompts {how}, since {why_no_refill}"
            reasons = (also_unkept(own, settings), *reasons)
        elif why_not_kept:
            cannot_keep(settings, why_not_kept)
        if reasons:
            fall_back(engine.stats, Fallback("; ".join(reasons)), settings)
        kept_for(settings.model).last_stats = engine.stats
        self._announced = status

    def __len__(self) -> int:
        return sum(map(len, self._engines))

    def jobs(self) -> list[Job]:
        """Those whose end has not been acknowledged."""
        return [job for engine in self._engines for job in engine.jobs()]

    def submit(self, job: Job) -> None:
        if job.options.runs_alone and len(self._engines) == 1:
            host, stats, name = self.engine.host, self.engine.stats, self.engine.stats.runner
            self._engines.append(
                Engine(host, Limits(), self._monitor, stock_steps(host, None), stats)
            )
            stats.runner = name
        self._engine_of(job).submit(job)

    def cancel(self, job: Job) -> bool:
        return self._engine_of(job).cancel(job)

    def has_new_token(self, job: Job) -> bool:
        return self._engine_of(job).has_new_token(job)

    def step(self, is_streamed: bool = False) -> list[Job]:
        """The jobs that have got a token or have ended. They come again until acknowledged."""
        engine, *others = self._engines
        jobs = engine.step(self._announced, is_streamed)
        while engine.status != self._announced:
            self._announce_change()
            jobs = engine.step(self._announced, is_streamed)
        return jobs + [job for other in others for job in other.step(other.status, is_streamed)]

    def steps(self, feed: Callable[[], None] = lambda: None) -> Iterator[list[Job]]:
        """Step until no job is left. `feed` may submit more before each."""
        while True:
            feed()
            if not (jobs := self.step()):
                return
            self.acknowledge(jobs)
            yield jobs

    def acknowledge(self, jobs: list[Job]) -> None:
        for engine in self._engines:
            engine.acknowledge([job for job in jobs if self._engine_of(job) is engine])

    def check_weights(self) -> None:
        for engine in self._engines:
            engine.check_weights()

    def _engine_of(self, job: Job) -> Engine:
        return self._engines[job.options.runs_alone]

    def _announce_change(self) -> None:
        if reason := self.engine.status.why_no_refill:
            if self._call and not self._call.lone_job:  # its callbacks have seen our steps
                raise RuntimeError(
                    f"a callback has changed the model in this call, and now {reason}"
                )
            if self._settings.config.use_cache is False:
                raise Fallback(f"{reason}, which rules out `use_cache=False`; use generate()")
        self.announce()


def start_call(call: StockCall, jobs: JobsByPrompt, settings: Settings) -> Run | Fallback:
    """Start a run that can take the jobs of this call."""
    witnesses = settings.callbacks.with_state() + ["streamer"] * (settings.streamer is not None)
    is_synced = needs_sync(settings.model, settings.synced_gpus)
    # A lone row can follow any hook, since it can always take stock's steps.
    follows_hooks = bool(call.lone_job) and not (settings.config.prefill_chunk_size or is_synced)
    # A callback may set a hook to act otherwise, and what it has seen by then cannot be taken back.
    if witnesses and not follows_hooks and find_hooks(settings.model.modules()):
        reason = f"it has {quoted(witnesses)}, and the model has a hook"
        return Fallback(reason, "do without one or the other")
    run = Run(settings, call)
    engine = run.engine
    for prompt, samples in jobs.items():
        check_job(engine, samples[0], prompt.name)
    reasons = attempt(lambda: _fit_engine(engine, call, jobs, settings, follows_hooks))
    if isinstance(reasons, Fallback):
        if engine.host.ranks:
            engine.host.ranks.call_all_to_stock()
        return reasons
    run.announce(*reasons)
    warn_of_undecided_cache(settings)
    keeps = settings.keep_cache and not engine.status.why_not_kept
    if keeps and any(job.prompt.embeds is not None for job in call.jobs):
        cannot_keep(settings, "the prompts are embeddings, and the store is searched by tokens")
    return run


def _fit_engine(
    engine: Engine, call: StockCall, jobs: JobsByPrompt, settings: Settings, follows_hooks: bool
) -> list[str] | Fallback:
    """Set the engine up for the call's images and callbacks. Returns the reasons that cost refill."""
    if (objection := engine.choice.objection) and objection.needs_batch and not follows_hooks:
        return Fallback(objection.reason)
    has_images = any(prompt.images for prompt in jobs)
    if has_images and (obstacle := place_images(engine, jobs, call.jobs)):
        if isinstance(obstacle, Fallback):
            return obstacle
        if find_hooks(engine.host.modules) and not call.lone_job:
            return Fallback(f"{obstacle}, and has a hook")
        engine.use_stock_steps(obstacle)
    if any(options.given for options in call.variants) and (
        fallback := _give_variants(engine, call, settings)
    ):
        return fallback
    if settings.has_beams and (fallback := fallback_for_beams(engine)):
        return fallback
    uncached = fallback_for_no_cache(engine, settings, call.jobs, is_lone=bool(call.lone_job))
    return uncached or _show_callbacks_the_batch(engine, settings, len(call.jobs))


def _give_variants(engine: Engine, call: StockCall, settings: Settings) -> Fallback | None:
    if fallback := fallback_for_variants(settings):
        return fallback
    maker = VariantMaker(engine, settings.keeps_hidden_states)
    if settings.keeps_hidden_states and not maker.survey.has_hidden_states:
        return Fallback("its hidden states are not one row for each token", "use `capture`")
    for job, options in zip(call.jobs, call.variants, strict=True):
        maker.give(job, options)
    obstacle = next(filter(None, map(maker.obstacle_to_mixing, call.jobs)), None)
    if obstacle and settings.variants["adapter_names"] is not None:  # stock takes no such list
        engine.use_stock_steps(obstacle)
        return None
    return Fallback(obstacle) if obstacle else None


def _show_callbacks_the_batch(
    engine: Engine, settings: Settings, rows: int
) -> list[str] | Fallback:
    """Run all rows in lockstep if a callback may keep state by row, and return the reason."""
    callbacks = " and ".join(f"`{name}`" for name in settings.callbacks.with_state())
    if not callbacks or rows <= 1:
        return []
    if engine.choice.kind.max_rows == 1:
        why = engine.choice.why_not_faster
        return Fallback(f"{callbacks} must see all rows, but padding may change them, since {why}")
    engine.run_all_at_once(rows)
    return [
        f"{callbacks} may keep state by row, so all rows run in lockstep, whatever max_batch_size "
        "says (give each hf_cb.Request its own to keep refill)"
    ]
