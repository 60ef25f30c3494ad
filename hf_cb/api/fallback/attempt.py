"""This module catches the `Fallback` that a pass may raise, and makes a value or a user's error of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ...core.fallback import Fallback

T = TypeVar("T")


class CannotRun(ValueError):
    """This is raised where `generate` would fall back, since requests have no stock to go to."""

    @classmethod
    def since(cls, fallback: Fallback) -> CannotRun:
        return cls(f"requests cannot run here, since {fallback.reason}; use generate()")


def attempt(action: Callable[[], T | Fallback]) -> T | Fallback:
    """Run a step of a call. If it ends in a fallback, stock finds torch's generator as it was."""
    state = torch.get_rng_state()
    try:
        result = action()
    except Fallback as need:
        result = need.with_traceback(None)
    if isinstance(result, Fallback):
        torch.set_rng_state(state)
    return result


@contextmanager
def without_stock() -> Iterator[None]:
    """Run a step of the request interface, where the need for stock is the user's error."""
    try:
        yield
    except Fallback as need:
        raise CannotRun(str(need)) from need
