"""Gives back what is held for a model between calls."""

from __future__ import annotations

import torch

from ..engine.prefix_cache import discard
from ..model.kept import by_model


def release(model: torch.nn.Module) -> None:
    """Free all that is kept of a model: the cache of `keep_cache`, recorded passes and verdicts.

    The model may be wrapped. Requests that are still running keep what they use.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"`release` takes a model, not a {type(model).__name__}")
    for module in filter(by_model.__contains__, model.modules()):
        discard(module)
        del by_model[module]
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
