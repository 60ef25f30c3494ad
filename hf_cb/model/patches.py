"""Patches change a model for the length of a pass, and are undone whatever happens."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import getitem
from types import MethodType
from typing import Any, SupportsIndex, TypeVar

from torch import nn

Patch = tuple[dict[Any, Any], Any, Any]  # an object's __dict__, a name, and the value to give it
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


# Each set of patches that is in place now, oldest first, with its thread and the values it hides.
_applied: dict[int, tuple[int, list[Patch], list[Any]]] = {}


def with_patches(patches: list[Patch], action: Callable[[], T]) -> T:
    """Run the action with these patches in place."""
    patches = patches.copy()
    # A flat list, since thousands of new tuples in each step would set off the garbage collector.
    saved = [attributes.get(name, _ABSENT) for attributes, name, _ in patches]

    def patched() -> T:
        _applied[id(saved)] = threading.get_ident(), patches, saved
        for attributes, name, value in patches:
            attributes[name] = value
        return action()

    def undo() -> None:
        _restore(patches, saved)
        _applied.pop(id(saved), None)

    return undoing(patched, undo)


def _undo_other_threads() -> None:
    """In the child of a `fork`, which those threads did not survive."""
    for key, (thread, patches, saved) in reversed(list(_applied.items())):
        if thread != threading.get_ident():
            _restore(patches, saved)
            del _applied[key]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_other_threads)


def _restore(patches: list[Patch], saved: list[Any]) -> None:
    for (attributes, name, _), value in zip(patches, saved, strict=True):
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value


# Another thread may copy or pickle the model while it is patched. The values that we put on it
# therefore turn back into what they replace.


class Replacement:
    """A replacement stands in for a function in our passes, and for no other thread."""

    def __init__(self, original: Callable[..., Any], ours: Callable[..., Any]) -> None:
        self.original, self.ours = original, ours

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.ours if owner.active else self.original)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.original], 0)


class ReplacedName(str):
    """This name stands in for another in a config."""

    original: str | None

    def __new__(cls, original: str | None, ours: str) -> ReplacedName:
        name = super().__new__(cls, ours)
        name.original = original
        return name

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return getitem, ([self.original], 0)


def replace_forward(module: nn.Module, forward: Callable[..., Any], name: str = "forward") -> Patch:
    """A patch that runs `forward` for us, and the module's own for any other thread."""
    return vars(module), name, Replacement(getattr(module, name), forward)


def in_eval_mode(module: nn.Module) -> list[Patch]:
    """Patches for a module that is in training."""
    state = MethodType(_state_in_training, module)
    return [(vars(module), "training", False), (vars(module), "__getstate__", state)]


def _state_in_training(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = type(module).__getstate__(module)
    return {name: value for name, value in state.items() if name != "__getstate__"} | {
        "training": True
    }
