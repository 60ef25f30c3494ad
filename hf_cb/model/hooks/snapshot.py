"""What a hook remembers, so that calls which stock would not have made can be taken back.

That is whatever its code can name: closures, globals, attributes, and the containers in them.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import compat
from .foreign import LIBRARIES, package_of

MAX_THINGS = 20_000
MAX_ENTERED = 256  # a longer container is a record, and is not searched
MAX_COPIED = 4096  # a longer one is taken only to grow
_ABSENT: Any = object()


class Place(NamedTuple):
    """An entry of a dict, or else an attribute."""

    holder: Any
    name: Any

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, _ABSENT)
        try:
            return getattr(self.holder, self.name)
        except (AttributeError, ValueError):  # the second is an empty cell
            return _ABSENT

    def set(self, value: Any) -> None:
        if self.get() is value:
            return
        if not isinstance(self.holder, dict):
            with contextlib.suppress(AttributeError, TypeError):  # frozen
                if value is _ABSENT:
                    delattr(self.holder, self.name)
                else:
                    setattr(self.holder, self.name, value)
        elif value is _ABSENT:
            del self.holder[self.name]
        else:
            self.holder[self.name] = value


class Snapshot:
    def __init__(self, roots: Iterable[object]) -> None:
        self.places: list[tuple[Place, Any]] = []
        self.containers: list[tuple[Any, int, Any]] = []  # with length and copy
        self._tensors: list[tuple[torch.Tensor, int]] = []  # with version
        self._counters: dict[int, str] = {}
        self._generators: list[Callable[[], object]] = []  # each sets one back
        self._names = {"__call__", "pre_forward", "post_forward"}  # the last two are accelerate's
        self._seen: dict[int, object] = {}
        self._objects: list[tuple[object, set[str]]] = []  # with the names looked up so far
        found = list(roots)
        while found and len(self._seen) < MAX_THINGS:
            found = [part for thing in found for part in self._enter(thing)]
            found += [part for pair in self._objects for part in self._look_up(*pair)]

    def restore(self) -> None:
        counters = {
            key: itertools.count(*ast.literal_eval(f"[{text[6:-1]}]"))
            for key, text in self._counters.items()
            if repr(self._seen[key]) != text
        }
        for place, value in self.places:
            place.set(counters.get(id(value), value))
        for container, length, copy in self.containers:
            if not _is_as_it_was(container, length, copy):
                _refill(container, length, copy)
        for set_back in self._generators:
            set_back()

    def has_changed(self) -> bool:
        return (
            any(place.get() is not value for place, value in self.places)
            or not all(_is_as_it_was(*entry) for entry in self.containers)
            or any(compat.version_of(tensor) != version for tensor, version in self._tensors)
        )

    def has_counted(self) -> bool:
        """Whether a number has been replaced by another."""
        pairs = [(old, place.get()) for place, old in self.places]
        for container, _, copy in self.containers:
            pairs += zip(_values(copy or ()), _values(container), strict=False)
        return any(type(old) is type(new) is int and old != new for old, new in pairs)

    def _enter(self, thing: Any) -> Iterable[object]:
        if isinstance(thing, int | float | str | bytes | None) or id(thing) in self._seen:
            return ()
        self._seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            return self._enter_function(thing)
        if isinstance(thing, MethodType | BuiltinMethodType):
            return thing.__self__, getattr(thing, "__func__", None)
        if isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, list | dict | set | deque):
            copy = _copy(thing) if len(thing) <= MAX_COPIED else None
            self.containers.append((thing, len(thing), copy))
        if isinstance(thing, list | dict | set | deque | tuple):
            return list(_values(thing)) if len(thing) <= MAX_ENTERED else ()
        if isinstance(thing, torch.Tensor):
            self._tensors.append((thing, compat.version_of(thing)))
        elif isinstance(thing, itertools.count):
            self._counters[id(thing)] = repr(thing)
        elif set_back := _generator_state(thing):
            self._generators.append(set_back)
        elif _may_hold_state(thing):
            self._objects.append((thing, set()))
            return [] if isinstance(thing, type) else type(thing).__mro__
        return ()

    def _enter_function(self, function: FunctionType) -> list[object]:
        if not _is_the_users(function):
            return [vars(function).get("__wrapped__")]
        names = set(_names_in(function.__code__))
        self._names |= names
        self._objects.append((function, set()))
        places = [Place(cell, "cell_contents") for cell in function.__closure__ or ()]
        places += [Place(function.__globals__, n) for n in names & function.__globals__.keys()]
        places += [Place(function, "__defaults__"), Place(function, "__kwdefaults__")]
        return self._keep(places)

    def _look_up(self, thing: Any, done: set[str]) -> list[object]:
        """Names turn up as more code is found, so an object is visited again."""
        names = self._names - done
        done |= names
        if isinstance(thing, type):
            own = {name: vars(thing)[name] for name in names & vars(thing).keys()}
            data = [name for name, value in own.items() if not hasattr(value, "__get__")]
            return [*own.values(), *self._keep([Place(thing, name) for name in data])]
        slots = (n for n in names if isinstance(getattr(type(thing), n, 0), MemberDescriptorType))
        places = [Place(thing, name) for name in slots if not name.startswith("__")]
        if hasattr(thing, "__dict__"):
            places += [Place(vars(thing), name) for name in names]
        return self._keep(places)

    def _keep(self, places: list[Place]) -> list[object]:
        kept = [(place, place.get()) for place in places]
        self.places += kept
        return [value for _, value in kept if value is not _ABSENT]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as for getattr
            yield constant


def _is_the_users(code: object) -> bool:
    package = package_of(code)
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def _may_hold_state(thing: object) -> bool:
    if isinstance(thing, type):
        return _is_the_users(thing)
    return not isinstance(thing, ModuleType) and package_of(thing) not in ("hf_cb", "builtins")


def _generator_state(thing: object) -> Callable[[], object] | None:
    """How to set a source of random numbers back, if it is one."""
    if isinstance(thing, torch.Generator):
        return partial(thing.set_state, thing.get_state())
    if thing is random or type(thing) is random.Random:
        return partial(thing.setstate, thing.getstate())
    if isinstance(thing, np.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if isinstance(thing, np.random.RandomState):
        return partial(thing.set_state, thing.get_state())
    return partial(np.random.set_state, np.random.get_state()) if thing is np else None


def _values(container: Any) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _is_as_it_was(container: Any, length: int, copy: Any) -> bool:
    pairs = zip(_values(copy or ()), _values(container), strict=False)
    return len(container) == length and all(old is new for old, new in pairs)


def _refill(container: Any, length: int, copy: Any) -> None:
    if copy is None:
        while len(container) > length and not isinstance(container, set):
            container.popitem() if isinstance(container, dict) else container.pop()
        return
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(copy)
