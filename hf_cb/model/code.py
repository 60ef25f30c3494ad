"""The code of a model: whose it is, what it wraps and names, and copies that call other functions.

A library's layers keep their settings in attributes, and have no effects outside the model. The
user's code may read anything and do anything, so every shortcut must allow for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

# `transformers_modules` holds the code that comes with a checkpoint.
LIBRARIES = frozenset(
    """hf_cb torch torchao torchvision transformers transformers_modules huggingface_hub accelerate
    peft trl deepspeed bitsandbytes compressed_tensors kernels liger_kernel unsloth unsloth_zoo
    triton flash_attn causal_conv1d mamba_ssm fla einops timm numpy scipy safetensors
    typing_extensions""".split()
)


def is_users(code: object) -> bool:
    """Tell whether a function or a class, or anything that it wraps, comes from outside the libraries."""
    layers = (layer for layer in layers_of(code) if not isinstance(layer, partial | MethodType))
    return any(package_of(layer) not in LIBRARIES for layer in layers)


def linear_is_patched() -> bool:
    """Tell whether the user has replaced the code that every `nn.Linear` runs."""
    return is_users(nn.Linear.forward) or is_users(nn.functional.linear)


def package_of(thing: object) -> str:
    """Name the package that holds its code. A wrapper's `__module__` would name that of what it wraps."""
    if isinstance(thing, FunctionType):
        name = thing.__globals__.get("__name__", "")
    elif isinstance(thing, type | BuiltinFunctionType):
        name = thing.__module__
    else:
        name = getattr(thing, "__objclass__", type(thing)).__module__
    return str(name).partition(".")[0]


def layers_of(function: object) -> Iterator[object]:
    """Yield the function, and then each one that it wraps."""
    yield function
    if isinstance(function, MethodType):
        yield from layers_of(function.__func__)
        return
    if isinstance(function, partial):
        yield from layers_of(function.func)
    if wrapped := getattr(function, "__dict__", {}).get("__wrapped__"):
        yield from layers_of(wrapped)


def names_in(code: CodeType) -> list[str]:
    """List the globals and attributes that the code names, with those of the functions inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for one in inner for name in names_in(one))]


def innermost(function: object) -> FunctionType | None:
    """Find the function inside all decorators."""
    *_, last = layers_of(function)
    if isinstance(last, nn.Module):  # the `kernels` package makes a module of a function
        cells = getattr(type(last).forward, "__closure__", None) or ()
        return next(filter(None, (innermost(cell.cell_contents) for cell in cells)), None)
    return last if isinstance(last, FunctionType) else None


def rebound(function: Any, names: Mapping[str, object]) -> FunctionType | None:
    """Copy a function and its decorators, with these values for some globals, or else return None.

    Its file stays as it is, since other models and other threads may be running the same code.
    """
    if not isinstance(function, FunctionType):
        return None
    scope, cells = function.__globals__, function.__closure__ or ()
    if (inner := vars(function).get("__wrapped__")) is None:
        scope = {**scope, **names}
    elif (copy := rebound(inner, names)) and any(_holds(cell, inner) for cell in cells):
        cells = tuple(CellType(copy) if _holds(cell, inner) else cell for cell in cells)
    else:
        return None
    result = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def reach_users_code(scope: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Tell whether the user has replaced the functions of these names, or any that they call."""
    pending, seen = list(names), set()
    while pending:
        seen.add(name := pending.pop())
        function = innermost(scope.get(name))
        if function and function.__globals__ is scope:
            pending += set(names_in(function.__code__)) - seen
    files = [scope, vars(torch), vars(nn.functional)]  # as in `F.conv1d`
    called = (file.get(name) for file in files for name in seen)
    return any(is_users(one) for one in called if isinstance(one, FunctionType | partial))
