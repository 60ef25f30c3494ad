"""Finds foreign hooks: those that come neither from torch nor from the libraries around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn

from .. import compat
from ..patches import undoing

# Their hooks move, shard, cast or adapt. They are part of the model, and the probe is their judge.
LIBRARIES = frozenset(
    """hf_cb torch torchao transformers accelerate peft trl deepspeed bitsandbytes kernels
    liger_kernel unsloth unsloth_zoo compressed_tensors""".split()
)

T = TypeVar("T")


class Hook(NamedTuple):
    kind: Literal["before", "after", "forward"]
    module: nn.Module | None  # None if it is on every module
    table: dict[Any, Any]  # where it hangs: a table of hooks, or the module's attributes
    key: int | str
    function: Callable[..., Any]

    @property
    def identity(self) -> tuple[int, int | str, int]:
        return id(self.table), self.key, id(self.function)


class Finder:
    """Quick enough to ask before every pass."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._tables = [
            (m, *compat.hook_tables(m), {} if m is None else vars(m)) for m in (None, *modules)
        ]

        # The user's subclasses of accelerate's `ModelHook`, which its `forward` calls.
        wrapped = (m for m in modules if compat.forward_name(m) != "forward")
        self.helpers = {m: own for m in wrapped if (own := _model_hooks(vars(m).values()))}

    def __call__(self) -> list[Hook]:
        found: list[Hook] = []
        for module, before, after, attributes in self._tables:
            if before:
                found += (Hook("before", module, before, *entry) for entry in _foreign(before))
            if after:
                found += (Hook("after", module, after, *entry) for entry in _foreign(after))
            if module is not None and "forward" in attributes:
                name = "forward" if module in self.helpers else compat.forward_name(module)
                name = name if is_foreign(attributes[name], module) else "forward"
                if module in self.helpers or is_foreign(attributes[name], module):
                    found.append(Hook("forward", module, attributes, name, attributes[name]))
        return found


def _foreign(table: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(key, function) for key, function in table.items() if is_foreign(function)]


def _model_hooks(values: Iterable[object]) -> list[object]:
    hooks = [value for value in values if hasattr(type(value), "post_forward")]
    hooks += [inner for hook in hooks for inner in _model_hooks(getattr(hook, "hooks", ()))]
    return [hook for hook in hooks if package_of(hook) not in LIBRARIES]


def is_foreign(function: object, module: nn.Module | None = None) -> bool:
    """Whether any of its layers is, down to the `forward` of the module's class."""
    own = getattr(type(module), "forward", None)
    for layer in layers_of(function):
        if layer is own:
            return False
        if not isinstance(layer, partial | MethodType) and package_of(layer) not in LIBRARIES:
            return True
    return False


def package_of(thing: object) -> str:
    """Where its code is. `__module__` would not do: a wrapper takes that of what it wraps."""
    if isinstance(thing, FunctionType):
        name = thing.__globals__.get("__name__", "")
    else:
        name = (thing if isinstance(thing, type) else type(thing)).__module__
    return str(name).partition(".")[0]


def layers_of(function: object) -> Iterator[object]:
    yield function
    if isinstance(function, MethodType):
        yield from layers_of(function.__func__)
        return
    if isinstance(function, partial):
        yield from layers_of(function.func)
    if wrapped := getattr(function, "__dict__", {}).get("__wrapped__"):
        yield from layers_of(wrapped)


def with_stand_ins(stand_ins: list[tuple[Hook, Callable[..., Any]]], action: Callable[[], T]) -> T:
    """Run with other functions in the hooks' places. A hook that removes itself stays removed."""

    def swapped() -> T:
        for hook, stand_in in stand_ins:
            hook.table[hook.key] = stand_in
        return action()

    def undo() -> None:
        for hook, stand_in in stand_ins:
            if hook.table.get(hook.key) is stand_in:
                hook.table[hook.key] = hook.function

    return undoing(swapped, undo)
