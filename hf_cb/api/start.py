"""Starts an engine for the options of a run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..core.stats import Stats
from ..engine import Engine, StockCall
from ..model.hooks import find_hooks
from ..model.host import Host
from ..model.monitor import Monitor
from ..model.ranks import needs_sync
from ..model.stock import NeedsStock
from .checks import check_job
from .notices import (
    also_unkept,
    cannot_keep,
    fall_back,
    warn_of_foreign_fields,
    warn_of_undecided_cache,
)
from .pictures import Pictured, attach_pictures
from .reasons import quoted
from .settings import Settings
from .uncached import require_harmless_cache


def start_engine(
    settings: Settings, call: StockCall | None = None, monitor: Monitor | None = None
) -> Engine:
    """For a `call`, or for a generator, whose `monitor` outlasts its engines."""

    def on_fallback(stats: Stats, reason: str) -> None:
        if call and not call.lone_job:  # its callbacks have seen steps, so stock cannot start anew
            raise RuntimeError(f"a callback has changed the model in this call: {reason}")
        if settings.config.use_cache is False:
            raise NeedsStock(f"{reason}, but not with `use_cache=False`; use generate()")
        fall_back(stats, reason, settings)

    model = settings.model
    host = Host(model, needs_sync(model, settings.synced_gpus))
    rows, chunk_size = settings.max_batch_size, settings.config.prefill_chunk_size
    keep = settings.keep_cache, partial(cannot_keep, settings)
    if call and call.calls_back:
        monitor = Monitor(settings.keep_cache)
    return Engine(host, rows, chunk_size, call, on_fallback, *keep, monitor)


def announce(engine: Engine, settings: Settings, *reasons: str) -> None:
    """Once it is sure that the engine will run, say if it cannot refill, for these reasons or its own."""
    warn_of_foreign_fields(settings)
    is_lone = engine.choice.objection and engine.call and engine.call.lone_job  # nothing to refill
    if engine.choice.why_not_faster and not engine.runner.refills and not is_lone:
        how = "one at a time" if engine.runner.max_rows == 1 else "in batches of equal width"
        name, why = type(settings.model).__name__, engine.choice.why_not_faster
        reasons = (also_unkept(f"{name} runs its prompts {how}, since {why}", settings), *reasons)
    elif engine.keeper.obstacle:
        cannot_keep(settings, engine.keeper.obstacle)
    if reasons:
        fall_back(engine.stats, "; ".join(reasons), settings)


def start_call(call: StockCall, settings: Settings, pictured: Sequence[Pictured] = ()) -> Engine:
    """An engine that can take these jobs. Or it raises `NeedsStock`."""
    witnesses = settings.callbacks.with_state() + ["streamer"] * (settings.streamer is not None)
    is_synced = needs_sync(settings.model, settings.synced_gpus)
    stays = call.lone_job and not (settings.config.prefill_chunk_size or is_synced)
    # A callback may set a hook to act otherwise, and what it has seen by then cannot be taken back.
    if witnesses and not stays and find_hooks(settings.model.modules()):
        raise NeedsStock(f"it has {quoted(witnesses)}, and the model has a hook")
    engine = start_engine(settings, call)
    for row, job in enumerate(call.jobs[:: settings.config.num_return_sequences]):
        check_job(engine, job, f"row {row}")
    try:
        if (objection := engine.choice.objection) and objection.needs_batch and not stays:
            raise NeedsStock(objection.reason)
        _show_pictures(engine, settings, call, pictured)
        require_harmless_cache(engine, settings, call.jobs)
        reasons = _show_callbacks_the_batch(engine, settings, len(call.jobs))
    except NeedsStock:
        if engine.host.ranks:
            engine.host.ranks.call_all_to_stock()
        raise
    announce(engine, settings, *reasons)
    warn_of_undecided_cache(settings)
    if engine.keeper.is_on and any(job.embeds is not None for job in call.jobs):
        cannot_keep(settings, "the prompts are embeddings, and the store is searched by tokens")
    return engine


def _show_pictures(
    engine: Engine, settings: Settings, call: StockCall, pictured: Sequence[Pictured]
) -> None:
    if pictured:  # measuring them takes the vision tower
        engine.runner.accelerators.expect(call.jobs, engine.max_rows)
    if obstacle := attach_pictures(engine, pictured):
        if find_hooks(settings.model.modules()) and not call.lone_job:
            raise NeedsStock(f"{obstacle}, and has a hook")
        engine.go_alone(obstacle)


def _show_callbacks_the_batch(engine: Engine, settings: Settings, rows: int) -> list[str]:
    """Returns the reason, if that costs refill."""
    callbacks = " and ".join(f"`{name}`" for name in settings.callbacks.with_state())
    if not callbacks or rows <= 1:
        return []
    if engine.runner.max_rows == 1:
        why = engine.choice.why_not_faster
        raise NeedsStock(f"{callbacks} must see all rows, but padding may change them, since {why}")
    engine.run_all_at_once(rows)
    return [
        f"{callbacks} may keep state by row, so all rows run in lockstep, whatever max_batch_size "
        "says (give each hf_cb.Request its own to keep refill)"
    ]
