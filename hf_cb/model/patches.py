"""Temporary changes to a model, undone whatever happens."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import nn

Patch = tuple[dict[str, Any], str, Any]  # an object's __dict__, a name, and the value to give it
_ABSENT = object()

T = TypeVar("T")


class _Owner(threading.local):
    """What a thread knows while it runs one of our forward passes. A model's layers offer no other way in."""

    active = False
    pack: object = None
    stage = ""  # of an encoder-decoder model
    skips_softcap = False


owner = _Owner()


def undoing(action: Callable[[], T], undo: Callable[[], object]) -> T:
    """Run both, wherever a Ctrl-C lands. A context manager can be caught between its two halves."""
    try:
        result = action()
        undo()
    except BaseException:
        undo()
        raise
    return result


def without(switch: Callable[[bool], object], is_on: bool, action: Callable[[], T]) -> T:
    """With one of torch's settings switched off."""

    def switched_off() -> T:
        switch(False)
        return action()

    return undoing(switched_off, lambda: switch(is_on))


def within(context: AbstractContextManager[Any], action: Callable[[], T]) -> T:
    """A `with` statement that a Ctrl-C cannot leave open."""
    entered: list[Any] = []

    def inside() -> T:
        entered.append(context.__enter__())
        return action()

    def leave() -> None:
        while entered:
            _ = entered.pop(), context.__exit__(None, None, None)  # one statement, so both or none

    return undoing(inside, leave)


def with_patches(patches: list[Patch], action: Callable[[], T]) -> T:
    saved = [(attributes, name, attributes.get(name, _ABSENT)) for attributes, name, _ in patches]

    def patched() -> T:
        for attributes, name, value in patches:
            attributes[name] = value
        return action()

    return undoing(patched, lambda: _restore(saved))


def _restore(saved: list[Patch]) -> None:
    for attributes, name, value in saved:
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value


def replace_forward(module: nn.Module, forward: Callable[..., Any], name: str = "forward") -> Patch:
    """A patch that runs `forward` for us, and the module's own for any other thread."""
    original = getattr(module, name)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (forward if owner.active else original)(*args, **kwargs)

    return vars(module), name, dispatch
