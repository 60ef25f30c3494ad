"""Gives back what is held for a model between calls."""

from __future__ import annotations

import torch

from ..runners import recordings
from ..runners.keeper import discard


def release(model: torch.nn.Module) -> None:
    """Free the cache that `keep_cache` has kept, and the recorded passes. The model may be wrapped.

    Requests that are still running keep what they use.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"`release` takes a model, not a {type(model).__name__}")
    for module in model.modules():
        discard(module)
        recordings.kept.pop(module, None)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
