"""Temporary changes to a model, which are undone whatever happens."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import compress
from operator import getitem, is_, not_
from typing import Any, NamedTuple, SupportsIndex, TypeVar

from torch import nn

Patch = tuple[dict[Any, Any], Any, Any]  # an object's __dict__, a name, and the value to give it
ABSENT: Any = object()  # as the value of a patch, it deletes the name

T = TypeVar("T")


class _Owner(threading.local):
    """A thread's state during one of our forward passes. A model's layers offer no other way in."""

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
    """Run an action with one of torch's settings switched off."""

    def switched_off() -> T:
        switch(False)
        return action()

    return undoing(switched_off, lambda: switch(is_on))


def within(context: AbstractContextManager[Any], action: Callable[[], T]) -> T:
    """Run an action as a `with` statement would, but so that Ctrl-C cannot leave the context open."""
    entered: list[Any] = []

    def inside() -> T:
        entered.append(context.__enter__())
        return action()

    def leave() -> None:
        while entered:
            _ = entered.pop(), context.__exit__(None, None, None)  # one statement, so both or none

    return undoing(inside, leave)


def with_patches(patches: list[Patch], action: Callable[[], T]) -> T:
    """Run the action with these patches in place."""
    stack = patch_stack()
    depth = stack.depth
    try:
        stack.push(patches)
        result = action()
        stack.unwind(depth)
    except BaseException:
        stack.unwind(depth)
        raise
    return result


class _Entry(NamedTuple):
    patches: list[Patch]
    hidden: list[Any]  # a flat list, since thousands of new tuples would set off the collector
    # If the entry may stay between passes: which of a pass's patches it holds, and which not.
    masks: tuple[list[bool], list[bool]] | None


class PatchStack:
    """The patches that one thread has in place, oldest first.

    Note the `depth` before a `push`, and `unwind` to it afterwards. Do so again in an `except`
    clause: unwinding can be repeated, so Ctrl-C may land anywhere.

    A `Replacement` of a forward does nothing outside a pass, so those may stay on top for the next.
    Any other push lifts them, and so must whoever reads the attributes of modules.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    @property
    def depth(self) -> int:
        """The number of entries, without one that has stayed from a pass."""
        return len(self._entries) - bool(self._entries and self._entries[-1].masks)

    def push(self, patches: list[Patch]) -> None:
        self.lift()
        self._apply(patches.copy(), None)

    def push_pass(self, patches: list[Patch], brief: list[Patch]) -> None:
        """Add two entries: the replacements, unless the same have stayed, and all that must not stay."""
        stayed, _, masks = self._entries[-1] if self._entries else ([], [], None)
        fits = masks and 0 < len(masks[0]) == len(patches)
        if not (masks and fits and all(map(is_, compress(patches, masks[0]), stayed))):
            self.lift()
            stays = [name == "forward" and type(new) is Replacement for _, name, new in patches]
            masks = stays, list(map(not_, stays))
            self._apply(list(compress(patches, stays)), masks)
        self._apply([*compress(patches, masks[1]), *brief], None)

    def lift(self) -> None:
        """Take off the replacements that have stayed from the last pass."""
        self.unwind(self.depth)

    def unwind(self, depth: int) -> None:
        while len(self._entries) > depth:
            patches, hidden, masks = self._entries[-1]
            if masks:
                masks[0].clear()  # half undone, it must fit no pass
            for (attributes, name, value), old in zip(patches, hidden, strict=True):
                if old is ABSENT:
                    attributes.pop(name, None)
                elif value is not ABSENT or name not in attributes:
                    attributes[name] = old
            self._entries.pop()

    def _apply(self, patches: list[Patch], masks: tuple[list[bool], list[bool]] | None) -> None:
        hidden = [attributes.get(name, ABSENT) for attributes, name, _ in patches]
        self._entries.append(_Entry(patches, hidden, masks))
        for attributes, name, value in patches:
            if value is ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


_stacks: defaultdict[int, PatchStack] = defaultdict(PatchStack)  # by thread


def patch_stack() -> PatchStack:
    return _stacks[threading.get_ident()]


def _undo_other_threads() -> None:
    """Clean up in the child of a `fork`, which those threads did not survive."""
    for thread in _stacks.keys() - {threading.get_ident()}:
        _stacks.pop(thread).unwind(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_other_threads)


# Another thread may copy or pickle the model while it is patched. The values that we put on it
# therefore turn back into what they replace.


class Replacement:
    """A stand-in for a function in our passes. Anywhere else, it calls the original."""

    def __init__(self, original: Callable[..., Any], ours: Callable[..., Any]) -> None:
        self.original, self.ours = original, ours

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.ours if owner.active else self.original)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.original], 0)


class ReplacedName(str):
    """A stand-in for the name of an implementation in a config."""

    original: str | None

    def __new__(cls, original: str | None, ours: str) -> ReplacedName:
        name = super().__new__(cls, ours)
        name.original = original
        return name

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return getitem, ([self.original], 0)


def method_of(module: nn.Module, name: str) -> Callable[..., Any]:
    """Look a method up, past any replacement that has stayed from the last pass."""
    patch_stack().lift()
    return getattr(module, name)


def replace_forward(module: nn.Module, forward: Callable[..., Any], name: str = "forward") -> Patch:
    """Make a patch that runs `forward` in our passes, and the module's own anywhere else."""
    return vars(module), name, Replacement(method_of(module, name), forward)
