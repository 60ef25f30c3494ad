"""The way to stock `generate`, whether or not our strategy is registered."""

from __future__ import annotations

from typing import Any

from transformers import GenerationMixin

from .compat import Model


class NeedsStock(ValueError):
    """Only stock, on the batch as it came, gives the right answer. The message is the reason."""


def stock_generate(model: Model, *args: Any, **kwargs: Any) -> Any:
    # An explicit None outranks a strategy in the model's generation config, but stock knows no such keyword.
    registered = getattr(GenerationMixin, "hf_cb_registered", False)
    return GenerationMixin.generate(
        model, *args, **kwargs, **({"strategy": None} if registered else {})
    )
