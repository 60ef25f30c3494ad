"""The user's hooks, and any `forward` that they have replaced on a module.

A hook is written for stock's batch, and our passes have other shapes. `purity.py` tells which may be
tried out. Those of the libraries move, shard or adapt, and are part of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from . import compat
from .code import LIBRARIES, is_users, layers_of, package_of
from .hub_kernels import has_hub_kernel
from .patches import Replacement, with_patches

T = TypeVar("T")


class Hook(NamedTuple):
    """A function of the user's that a module's call runs, with the place where it hangs."""

    module: nn.Module | None  # None if it is on every module
    table: dict[Any, Any]  # a table of hooks, or an object's attributes
    key: int | str
    function: Callable[..., Any]
    # What leaves the pass as it would be without the hook. A forward hook need only return None.
    neutral: Callable[..., Any] = lambda *_, **__: None

    def described(self, model: nn.Module) -> str:
        if self.module is None:
            return "a global hook"
        name, module = next(
            (name, module)
            for name, module in model.named_modules()
            if self.module in (module, *compat.kernel_functions(module))
        )
        if self.module is not module or compat.KERNEL_REPO in self.table:
            return f"the kernel of your own in `{name}`"
        kind = "replaced forward of" if self.table is vars(self.module) else "hook on"
        return f"the {kind} `{name or 'the model'}`"


def find_hooks(modules: Iterable[nn.Module]) -> list[Hook]:
    """List the user's hooks on these modules, and those on every module."""
    found: list[Hook] = []
    for module in (None, *modules):
        for table in filter(None, compat.hook_tables(module)):
            found += (Hook(module, table, *entry) for entry in table.items() if is_users(entry[1]))
        for part in () if module is None else (module, *compat.kernel_functions(module)):
            if "forward" in vars(part):
                found += _replaced_forwards(part)
                found += _accelerate_hooks(part, vars(part).values())
    return found


def with_stand_ins(
    stand_ins: Sequence[tuple[Hook, Callable[..., Any]]], action: Callable[[], T]
) -> T:
    """Run with other functions in the hooks' places. Other threads still get the hooks."""
    patches = [(hook.table, hook.key, Replacement(hook.function, new)) for hook, new in stand_ins]
    return with_patches(patches, action)


def _replaced_forwards(module: nn.Module) -> Iterator[Hook]:
    attributes, own = vars(module), type(module).forward

    def is_wrapper(layer: object) -> bool:
        return layer is not own and not compat.calls_forward_by_name(layer)

    inner = compat.forward_name(module)
    for name in dict.fromkeys(["forward", inner]):
        wrappers = takewhile(is_wrapper, layers_of(attributes[name]))
        functions = (one for one in wrappers if not isinstance(one, partial | MethodType))
        is_foreign = any(package_of(function) not in LIBRARIES for function in functions)
        if is_foreign and not (name == inner and has_hub_kernel(module)):
            yield Hook(module, attributes, name, attributes[name], MethodType(own, module))


def _accelerate_hooks(module: nn.Module, values: Iterable[object]) -> Iterator[Hook]:
    """Find the methods of the user's subclasses of accelerate's `ModelHook`."""
    neutrals = {
        "pre_forward": lambda _, *args, **kwargs: (args, kwargs),
        "post_forward": lambda _, output: output,
    }
    for holder in (value for value in values if hasattr(type(value), "post_forward")):
        yield from _accelerate_hooks(module, getattr(holder, "hooks", ()))
        for name, neutral in neutrals.items():
            if is_users(method := getattr(holder, name)):
                yield Hook(module, vars(holder), name, method, neutral)
