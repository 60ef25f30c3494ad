"""Calls of stock `generate`, whether or not the strategy is registered."""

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


def stock_generate(model: Model, *args: Any, **kwargs: Any) -> Any:
    return as_stock(beneath[0] if beneath else GenerationMixin.generate, model, *args, **kwargs)


def as_stock(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function, and meanwhile let `generate` ignore a `strategy` in a generation config."""
    context = copy_context()  # unlike a reset, leaving it cannot be cut short by Ctrl-C
    context.run(is_inside.set, True)
    return context.run(function, *args, **kwargs)
