"""Starts an engine for the options of a run."""

from __future__ import annotations

from ..engine import Engine
from ..model.host import Host
from ..model.ranks import needs_sync
from .notices import fall_back
from .settings import Settings


def start_engine(settings: Settings) -> Engine:
    model = settings.model
    host = Host(model, needs_sync(model, settings.synced_gpus))
    engine = Engine(host, settings.max_batch_size, settings.config.prefill_chunk_size)
    if not engine.runner.refills:
        how = "one at a time" if engine.runner.max_rows == 1 else "in batches of equal width"
        reason = (
            f"{type(model).__name__} runs its prompts {how}, since {engine.choice.why_not_faster}"
        )
        fall_back(engine.stats, reason, settings.allow_fallback)
    return engine
