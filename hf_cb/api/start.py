"""Starts an engine for the options of a run."""

from __future__ import annotations

from ..engine import Engine
from ..model.host import Host
from ..model.ranks import needs_sync
from .notices import fall_back, warn_of_foreign_fields
from .settings import Settings


def start_engine(settings: Settings) -> Engine:
    model = settings.model
    host = Host(model, needs_sync(model, settings.synced_gpus))
    return Engine(host, settings.max_batch_size, settings.config.prefill_chunk_size)


def announce(engine: Engine, settings: Settings, *reasons: str) -> None:
    """Once it is sure that the engine will run, say if it cannot refill, for these reasons or its own."""
    warn_of_foreign_fields(settings)
    if not engine.runner.refills:
        how = "one at a time" if engine.runner.max_rows == 1 else "in batches of equal width"
        name, why = type(settings.model).__name__, engine.choice.why_not_faster
        reasons = (f"{name} runs its prompts {how}, since {why}", *reasons)
    if reasons:
        fall_back(engine.stats, "; ".join(reasons), settings)
