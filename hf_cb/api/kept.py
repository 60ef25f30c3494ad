"""`last_stats` and `release`, which read and free what we keep of a model between calls."""

from __future__ import annotations

import torch

from ..core.stats import Stats
from ..engine.prefix_cache import discard
from ..model.record import by_model


def last_stats(model: torch.nn.Module) -> Stats | None:
    """Return the `Stats` of the model's latest call, run or score, or None if it has had none.

    This is for callers who never see a result, as under a trainer. The model may be wrapped.
    """
    kept = (by_model[module].last_stats for module in _known_modules(model, "last_stats"))
    return next(filter(None, kept), None)


def release(model: torch.nn.Module) -> None:
    """Free all that is kept of a model: the cache of `keep_cache`, recordings, verdicts and stats.

    The model may be wrapped. Requests that are still running keep what they use.
    """
    for module in _known_modules(model, "release"):
        discard(module)
        del by_model[module]
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _known_modules(model: torch.nn.Module, caller: str) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"`{caller}` takes a model, not a {type(model).__name__}")
    return [module for module in model.modules() if module in by_model]
