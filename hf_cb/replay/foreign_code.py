"""The search for a library's code that has to run in every pass, and so rules out replay.

A recording holds only torch's operations. A hook that moves or gathers weights does more, and a
layer of another library may launch kernels of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import nn

from ..model import compat
from ..model.code import LIBRARIES, is_users, package_of

# Their layers do nothing but torch's operations.
_RECORDABLE = ("torch", "transformers", "transformers_modules", "kernels", "peft")


def why_not_recordable(
    modules: list[nn.Module], is_opaque: Callable[[nn.Module], bool]
) -> str | None:
    """Name a library's hook, wrapper or layer that a replay would skip.

    A layer that `is_opaque` runs its own code in a replay too.
    """
    for module in (None, *modules):
        for hook in compat.hooks_of(module):
            if not (is_users(hook) or package_of(hook) == "transformers" or _only_computes(hook)):
                return f"a hook of `{_package(hook)}` has to run in every pass"
    for module in (one for one in modules if "forward" in vars(one)):
        for wrapper in _wrappers(vars(module)["forward"], type(module).forward):
            if package_of(wrapper) in LIBRARIES and not _only_computes(wrapper):
                name = type(module).__name__
                return f"`{package_of(wrapper)}` has wrapped the forward of its `{name}`"
    for kind, module in {type(module): module for module in modules}.items():
        package = package_of(kind.forward)
        if not (package in _RECORDABLE or is_users(kind.forward) or is_opaque(module)):
            return f"its `{kind.__name__}` layers run the code of `{package}`"
    return None


def _wrappers(function: object, own: object) -> Iterator[object]:
    """Go through all that a replaced forward calls on its way to the class's `own`."""
    if isinstance(function, MethodType):
        yield from _wrappers(function.__func__, own)
    elif isinstance(function, partial):
        yield from _wrappers(function.func, own)
    elif function is not own:
        yield function
        if _only_computes(function):
            for inner in _called_by(function):
                yield from _wrappers(inner, own)


def _called_by(wrapper: object) -> list[object]:
    """Find what it wraps. `__wrapped__` may skip some of that, so its closure counts too."""
    found = [vars(wrapper).get("__wrapped__")]
    for cell in getattr(wrapper, "__closure__", None) or ():
        with suppress(ValueError):  # it is not set
            found.append(cell.cell_contents)
    return [
        one for one in found if callable(one) and not isinstance(one, nn.Module | torch.autocast)
    ]


def _only_computes(function: object) -> bool:
    if isinstance(function, FunctionType):
        name = function.__globals__.get("__name__"), function.__code__.co_name
    else:
        name = type(function).__module__, type(function).__name__
    return name in compat.COMPUTING_WRAPPERS


def _package(hook: object) -> str:
    return package_of(next(_wrappers(hook, None)))
