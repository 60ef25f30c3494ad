"""This module makes a layer call other functions than those of its file, and changes that file not at all.

Other models, and other threads, may be running the same code meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from .code import is_users, layers_of, names_in


def innermost(function: object) -> FunctionType | None:
    """Find the function inside all decorators."""
    *_, last = layers_of(function)
    if isinstance(last, nn.Module):  # the `kernels` package makes a module of a function
        cells = getattr(type(last).forward, "__closure__", None) or ()
        return next(filter(None, (innermost(cell.cell_contents) for cell in cells)), None)
    return last if isinstance(last, FunctionType) else None


def rebound(function: Any, names: Mapping[str, object]) -> FunctionType | None:
    """Copy a function and its decorators, with these values for some globals. None if that cannot be done."""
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
    """Whether the user has replaced the functions of these names, or any that they call."""
    pending, seen = list(names), set()
    while pending:
        seen.add(name := pending.pop())
        function = innermost(scope.get(name))
        if function and function.__globals__ is scope:
            pending += set(names_in(function.__code__)) - seen
    files = [scope, vars(torch), vars(nn.functional)]  # as in `F.conv1d`
    called = (file.get(name) for file in files for name in seen)
    return any(is_users(one) for one in called if isinstance(one, FunctionType | partial))
