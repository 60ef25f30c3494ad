"""The way to stock `generate`, whether or not our strategy is registered."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from transformers import GenerationMixin

from .compat import Model

T = TypeVar("T")

# While the strategy is registered, the function that it wraps. Whatever wraps us has had its turn.
beneath: list[Callable[..., Any]] = []
# Stock calls `generate` again, as for an assistant, with a copy of a config that may name us.
is_inside: ContextVar[bool] = ContextVar("is_inside_stock", default=False)


class NeedsStock(ValueError):
    """Only stock, on the batch as it came, gives the right answer. The message is the reason."""


def stock_generate(model: Model, *args: Any, **kwargs: Any) -> Any:
    return as_stock(beneath[0] if beneath else GenerationMixin.generate, model, *args, **kwargs)


def as_stock(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Meanwhile a strategy in a config is not read."""
    context = copy_context()  # unlike a reset, leaving it cannot be cut short by Ctrl-C
    context.run(is_inside.set, True)
    return context.run(function, *args, **kwargs)
