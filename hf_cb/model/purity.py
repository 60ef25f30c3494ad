"""What the user's code may do besides tensor arithmetic, judged without running it.

A hook is pure if its instructions, the attributes that it names and the values that it can reach
are all on the short lists below. In doubt it is not. What a pure hook does with tensors, such as
writing to one of its own, is seen later, by `probe/users_code.py`, and before it happens.
"""

from __future__ import annotations

import builtins
import dis
import math
import re
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from . import compat
from .code import is_users, names_in, package_of
from .hooks import Hook

# Instructions, by the start of their names, which Python's versions have in common. None of them
# sets an attribute, a global or a variable of another function, and none raises or imports.
_INSTRUCTIONS = tuple(
    """LOAD_ STORE_FAST STORE_SUBSCR STORE_SLICE BINARY_ INPLACE_ UNARY_ COMPARE_OP IS_OP CONTAINS_OP
    TO_BOOL BUILD_ LIST_ DICT_MERGE UNPACK_ CALL PRECALL KW_NAMES PUSH_NULL RETURN_VALUE RETURN_CONST
    JUMP POP_ NOT_TAKEN GET_ITER FOR_ITER END_FOR COPY SWAP ROT_ DUP_ RESUME NOP EXTENDED_ARG""".split()
)
_NUMBERS = (bool, int, float, np.number)
_VALUES = (*_NUMBERS, NoneType, EllipsisType, str, slice, torch.dtype, torch.device)
_NAMESPACES = (torch, torch.linalg, nn, nn.functional, math)
_BUILTINS = (isinstance, abs, tuple, list, torch.Tensor)
_OF_OUTPUTS = frozenset(["logits", "last_hidden_state"])  # the fields of what a model returns
# Of all that tensors have, these read a size or a value, or have an effect.
_BARRED = frozenset(
    """shape size numel nelement stride nbytes item tolist numpy data_ptr storage untyped_storage
    apply_ map_ map2_ backward grad retain_grad requires_grad_ register_hook
    register_post_accumulate_grad_hook""".split()
)
_WRITERS = frozenset(
    """print pprint open write writelines write_text write_bytes writerow writerows save savez savetxt
    savez_compressed save_file dump tofile to_csv add_scalar add_histogram""".split()
)
_LOGGER = re.compile("(?i)logg|^_*log$|wandb")
_LEVELS = frozenset("log debug info warning error exception critical".split())
_MAX_THINGS = 1000  # that a hook may reach
_ABSENT = object()


def is_pure(hook: Hook) -> bool:
    return _Reach(hook).is_pure()


class _Summary(NamedTuple):
    """The effects of a function's instructions."""

    is_allowed: bool
    attributes: frozenset[str]
    variables: frozenset[str]  # global ones
    writes: bool  # to an item, or in place


@cache
def _summary(code: CodeType) -> _Summary:
    steps = list(dis.get_instructions(code))
    variables = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    attributes = frozenset(s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    writes = any(
        step.opname.startswith(("STORE_S", "INPLACE_"))
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    is_allowed = all(step.opname.startswith(_INSTRUCTIONS) for step in steps)
    is_allowed &= set(names_in(code)) <= attributes | variables
    return _Summary(is_allowed, attributes, variables, writes)


@cache
def _is_arithmetic(name: str) -> bool:
    """Tell whether torch has a function on tensors of this name, or a constant such as a dtype."""
    if name.startswith("_") or name in _BARRED:
        return False
    values = [vars(namespace).get(name, _ABSENT) for namespace in _NAMESPACES]
    return hasattr(torch.Tensor, name) or any(
        isinstance(value, _VALUES) or _is_operation(value) for value in values
    )


def _is_operation(function: object) -> bool:
    """Tell whether it is a function on tensors or numbers, or a namespace of such."""
    if any(function is one for one in (*_NAMESPACES, *_BUILTINS)):
        return True
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "math":
        return True
    return isinstance(function, FunctionType | BuiltinFunctionType) and function in _operations()


@cache
def _operations() -> frozenset[object]:
    """List torch's functions that take tensors, and a few that make one."""
    makers = torch.tensor, torch.as_tensor, torch.zeros, torch.ones, torch.is_tensor
    return frozenset([*torch.overrides.get_testing_overrides(), *makers])


class _Reach:
    """All that a hook can name: its closure, defaults and globals, and their attributes."""

    def __init__(self, hook: Hook) -> None:
        self._found: list[Any] = [hook.function]
        self._holders: list[object] = [] if hook.module is None else [hook.module]
        self._attributes: set[str] = set()
        self._writes = self._has_container = False

    def is_pure(self) -> bool:
        seen: dict[int, object] = {}
        explained = set(_OF_OUTPUTS)
        while self._found:
            while self._found:
                thing = self._found.pop()
                if id(thing) not in seen and not (len(seen) < _MAX_THINGS and self._enter(thing)):
                    return False
                seen[id(thing)] = thing
            for holder in self._holders:  # more code may have named more of their attributes
                for name in self._attributes:
                    if (part := _attribute(holder, name)) is not _ABSENT:
                        explained.add(name)
                        self._found += [] if id(part) in seen else [part]
        if self._writes and self._has_container:  # what it writes to might not be a tensor
            return False
        return all(map(_is_arithmetic, self._attributes - explained))

    def _enter(self, thing: Any) -> bool:
        """Tell whether the hook may hold this, and note what it can reach from there."""
        if isinstance(thing, (*_VALUES, torch.Tensor)):
            return True
        if type(thing) in (tuple, list, dict):
            self._has_container |= type(thing) is not tuple
            self._found += thing.values() if type(thing) is dict else thing
        elif isinstance(thing, partial):
            self._found += thing.func, *thing.args, *thing.keywords.values()
        elif isinstance(thing, MethodType):
            if not is_users(thing):  # the `forward` that a replaced one wraps
                return isinstance(thing.__self__, nn.Module) and thing.__name__ == "forward"
            self._found.append(thing.__func__)
            self._holders.append(thing.__self__)
        elif isinstance(thing, FunctionType) and is_users(thing):
            return self._enter_function(thing)
        elif isinstance(thing, nn.Module):
            self._holders.append(thing)
            self._has_container |= hasattr(thing, "__setitem__")
            self._found += (type(m).forward for m in thing.modules() if is_users(type(m).forward))
            self._holders += (m for m in thing.modules() if is_users(type(m).forward))
        elif type(thing) is SimpleNamespace or _is_plain_object(thing):
            self._holders.append(thing)
            self._found += [type(thing).__call__] if callable(thing) else []
        else:
            return _is_operation(thing)
        return True

    def _enter_function(self, function: FunctionType) -> bool:
        summary, scope = _summary(function.__code__), function.__globals__
        self._attributes |= summary.attributes
        self._writes |= summary.writes
        self._found += (
            scope.get(name, getattr(builtins, name, _ABSENT)) for name in summary.variables
        )
        self._found += (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        try:
            self._found += [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that is not set yet
            return False
        return summary.is_allowed


def _is_plain_object(thing: object) -> bool:
    """Tell whether it is of a class of the user's that runs no code when it is indexed, added or read."""
    if isinstance(thing, type | ModuleType) or package_of(thing) == "builtins":
        return False
    harmless = "init repr eq call setattr delattr hash post_init replace".split()
    methods = (
        name[2:-2]
        for kind in type(thing).__mro__[:-1]
        for name, value in vars(kind).items()
        if name.startswith("__") and callable(value)
    )
    return is_users(type(thing)) and hasattr(thing, "__dict__") and set(methods) <= set(harmless)


def _attribute(holder: object, name: str) -> object:
    """Find its value, without running a property.

    A library's method, such as a module's `to`, counts as absent, and so is judged by its name.
    """
    tables = [getattr(holder, "__dict__", {}), *map(vars, type(holder).__mro__)]
    tables += compat.parts_of(holder) if isinstance(holder, nn.Module) else ()
    value = next((table[name] for table in tables if name in table), _ABSENT)
    return _ABSENT if isinstance(value, FunctionType) and not is_users(value) else value


def first_that_writes(functions: list[Any]) -> str | None:
    """Name one of a model's functions that prints, logs or saves, and that a pass may reach.

    A pass reaches each `forward`, each function that is held as a value, and all that those name.
    """
    names = {function: _names_for(function) for function in functions}
    mentioned, called = set().union(*names.values()), {"forward", "__call__"}
    pending = [function for function in names if not _goes_by_name(function, mentioned)]
    while pending := pending or [one for one in names if one.__name__ in called]:
        own = names.pop(function := pending.pop())
        if own & _WRITERS or any(own & _LEVELS - {one} for one in own if _LOGGER.search(one)):
            return str(function.__qualname__)
        called |= own
    return None


def _names_for(function: Any) -> set[str]:
    """List what the user's function names. Any other, such as `logger.info`, stands for itself."""
    inner = getattr(function, "__func__", function)
    package = package_of(inner)
    if isinstance(inner, FunctionType) and is_users(inner) and package != "logging":
        return set(names_in(inner.__code__))
    return {getattr(inner, "__name__", ""), package}


def _goes_by_name(function: Any, mentioned: set[str]) -> bool:
    """Tell whether it is a class's method, or a file's function that another one names."""
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        return False
    outer = function.__qualname__.rpartition(".")[0]
    return not outer.endswith("<locals>") if outer else function.__name__ in mentioned
