"""One call of a hook: how to make it under a spy, and how to make its like for another batch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from .. import compat
from ..patches import undoing
from .foreign import Hook, is_foreign
from .snapshot import Place, Snapshot
from .spy import Path, Spy, leaves


class Shape(NamedTuple):
    """Of one of stock's passes."""

    rows: int
    width: int
    past: int = 0


@dataclass
class Call:
    hook: Hook
    module: nn.Module
    args: tuple[Any, ...]  # of the hook, without the module
    kwargs: dict[str, Any] = field(default_factory=dict)  # only a `forward` has any
    # What the module's own `forward` returned to one that wraps it; in a rehearsal, is to return.
    inner_results: list[Any] = field(default_factory=list)

    @cached_property
    def takes_keywords(self) -> bool:
        hook = self.hook
        if hook.kind == "forward":
            return True
        return hook.key in compat.hooks_with_keywords(hook.module)

    def make(self, spy: Spy, inner: list[Place], is_rehearsal: bool = False) -> Any:
        """`inner` are the places where a `forward` keeps the one that it wraps."""
        if self.hook.kind == "forward":
            return self._make_forward(spy, inner, is_rehearsal)
        given = spy.give("given", self.args)
        result = spy.run(lambda: self.hook.function(self.module, *self.args))
        after = self.args
        if result is not None and self.hook.kind == "after":
            after = (*self.args[:-1], result)
        elif result is not None:
            whole = result if isinstance(result, tuple) else (result,)
            after = whole if self.takes_keywords else (whole,)
        spy.take(after, given)
        spy.take_writes()
        return result

    def _make_forward(self, spy: Spy, inner: list[Place], is_rehearsal: bool) -> Any:
        given = spy.give("given", (self.args, self.kwargs))
        returned: dict[Path, object] = {}
        ready = iter(self.inner_results)

        def pass_on(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal returned
            if spy.is_paused:  # another thread's call, or the model's own
                return original(*args, **kwargs)
            spy.is_paused = spy.is_in_original = True
            known = {id(leaf) for leaf in (None, *given.values())}
            new = {p: leaf for p, leaf in leaves((args, kwargs)) if id(leaf) not in known}
            spy.take(new, {})
            spy.take_writes()
            spy.edits.append("it calls the original")
            if is_rehearsal:
                result = next(ready)
            else:
                self.inner_results.append(result := original(*args, **kwargs))
            returned = spy.give(f"returned {len(spy.edits)}", result)
            spy.is_paused = spy.is_in_original = False
            return result

        saved = [(place, place.get()) for place in inner]

        def run() -> Any:
            for place, value in saved:
                swap = partial(_swapped, self.module, pass_on)
                place.set(tuple(map(swap, value)) if type(value) is tuple else swap(value))
            return spy.run(lambda: self.hook.function(*self.args, **self.kwargs))

        result = undoing(run, lambda: [place.set(value) for place, value in saved])
        spy.take(result, returned)
        spy.take_writes()
        return result

    def changed(self, change: Callable[[Any, Any], Any]) -> Call:
        """With `change(key, leaf)` in the place of each leaf."""
        made: dict[int, Any] = {}

        def once(key: object, leaf: Any) -> Any:  # a module may return its very input
            if not isinstance(leaf, Tensor | _Token):
                return change(key, leaf)
            return (
                made[id(leaf)] if id(leaf) in made else made.setdefault(id(leaf), change(key, leaf))
            )

        args, kwargs, results = _mapped(once, None, (self.args, self.kwargs, self.inner_results))
        return replace(self, args=args, kwargs=kwargs, inner_results=results)


class Sample:
    """One token of a real call, from which calls of any shape are made."""

    def __init__(self, call: Call, width: int | None, is_head: bool, is_model: bool) -> None:
        """`width` is that of the pass, if known."""
        self.is_head, self.is_model = is_head, is_model
        self.sizes: set[int] = set()  # of the axes that do not run over tokens
        self.device = torch.device("cpu")
        self._is_convolution = isinstance(call.module, nn.Conv1d)
        self.call = call.changed(partial(self._cut, width))
        kind = self.device.type if torch.amp.is_autocast_available(self.device.type) else "cpu"
        # A trainer enters it inside `forward`, so it has ended by the time of a rehearsal.
        self.autocast = partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )

    def call_for(self, shape: Shape, is_stocks: bool) -> Call:
        """Stock's head sees only the last position. Ours sees one for each row, side by side."""
        call = self.call.changed(partial(self._grown, shape, is_stocks))
        if self.is_model and call.takes_keywords:
            keywords = call.kwargs if call.hook.kind == "forward" else call.args[1]
            size = shape.rows, shape.past + shape.width
            keywords["attention_mask"] = torch.ones(size, dtype=torch.long, device=self.device)
        return call

    def _cut(self, width: int | None, key: object, leaf: Any) -> Any:
        if isinstance(leaf, Cache):
            return _StandInCache(0)
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return leaf
        self.device = leaf.device
        if key == "attention_mask":
            return None
        axes = self._token_axes(leaf, width)
        self.sizes |= {size for axis, size in enumerate(leaf.shape) if axis not in axes}
        first = leaf[tuple(slice(1 if axis in axes else None) for axis in range(leaf.ndim))]
        return _Token(first.clone(), axes)

    def _token_axes(self, tensor: Tensor, width: int | None) -> tuple[int, ...]:
        """In doubt an axis counts, which can only send a harmless hook to stock."""
        if tensor.ndim < 3:
            return (0,) if tensor.is_floating_point() else (0, 1)[: tensor.ndim]
        wide = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] == width]
        if tensor.ndim == 3:
            return (0, 1, 2) if self._is_convolution or wide == [2] else (0, 1)
        return (0, *(wide or range(1, tensor.ndim - 1)))

    def _grown(self, shape: Shape, is_stocks: bool, key: object, leaf: Any) -> Any:
        if isinstance(leaf, _StandInCache):
            return _StandInCache(shape.past)
        if key == "attention_mask":  # a layer's; ours is not even a tensor
            seen = torch.ones((), dtype=torch.bool, device=self.device)
            return seen.expand(shape.rows, 1, shape.width, shape.past + shape.width)
        if not isinstance(leaf, _Token):
            return leaf
        is_narrow = is_stocks and (self.is_head or key == "logits")
        rows, width = shape.rows, 1 if is_narrow else shape.width
        if not leaf.values.numel():  # an expert that got no token
            leaf = _Token(leaf.values.new_zeros([max(n, 1) for n in leaf.values.shape]), leaf.axes)
        size = list(leaf.values.shape)
        for axis in leaf.axes:
            size[axis] = width
        size[0] = rows if len(leaf.axes) > 1 else rows * width
        if key == "position_ids" and len(size) == 2:
            positions = torch.arange(shape.past, shape.past + width, device=leaf.values.device)
            return positions.repeat(rows, 1)
        return leaf.values.expand(size).clone(memory_format=torch.contiguous_format)


@dataclass
class _Token:
    values: Tensor
    axes: tuple[int, ...]  # that run over tokens


@dataclass
class _StandInCache:
    """A hook that wants more of the cache than its length fails on this, and so gets stock's."""

    length: int

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


def inner_places(hook: Hook) -> list[Place]:
    """Where a replaced `forward` keeps the module's own: a closure, a default, an attribute..."""
    if hook.kind != "forward":
        return []
    found = Snapshot([hook.function, hook.module])
    places = [place for place, _ in found.places]
    if hook.module is not None:
        places.append(Place(hook.table, compat.forward_name(hook.module)))
    places += [Place(c, key) for c, *_ in found.containers if isinstance(c, dict) for key in c]

    def holds_it(value: object) -> bool:
        return any(_is_inner(hook.module, v) for v in (value if type(value) is tuple else [value]))

    places = [place for place in places if place.get() is not hook.function]
    unique = {(id(place.holder), place.name): place for place in places if holds_it(place.get())}
    return [place for place in unique.values() if not isinstance(place.holder, type)]


def _is_inner(module: nn.Module | None, value: object) -> bool:
    own = getattr(type(module), "forward", None)
    if isinstance(value, partial):  # accelerate's
        return value.args[:1] == (module,) and not is_foreign(value, module)
    if isinstance(value, MethodType):
        return value.__self__ is module and value.__func__ is own
    return value is own


def _swapped(module: nn.Module, pass_on: Callable[..., Any], value: Any) -> Any:
    return partial(pass_on, value) if _is_inner(module, value) else value


def _mapped(change: Callable[[Any, Any], Any], key: object, thing: Any) -> Any:
    if isinstance(thing, dict):
        twin = copy.copy(thing)
        for name, part in thing.items():
            twin[name] = _mapped(change, name, part)
        return twin
    if type(thing) in (list, tuple):
        return type(thing)(_mapped(change, key, part) for part in thing)
    return change(key, thing)
