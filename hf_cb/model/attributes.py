"""A reading, by value, of all that a pass depends on besides the content of the model's tensors.

That is each module's attributes, the code of its class and of its file, and whatever the user's
code among these can name. `identity.py` is the interface to this.
"""

from __future__ import annotations

import enum
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import GenerationConfig, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import compat
from .code import LIBRARIES, is_users, layers_of, names_in, package_of
from .hooks import Hook, find_hooks
from .patches import patch_stack
from .purity import is_pure

MAX_THINGS = 20_000  # that are read inside objects other than modules and configs
MAX_DEPTH = 16  # of such objects, one inside the other
MAX_ARRAY_BYTES = 1 << 20

_PLAIN = frozenset([type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size])
_BY_REPR = (int, str, complex, range, slice, enum.Enum, np.generic, np.dtype, torch.layout)
_CONTAINERS = (dict, list, set, tuple, frozenset)
_UNREAD = frozenset(vars(nn.Module())) - {"training"}  # which only a few layers keep in a borrow
_UNREAD |= {*compat.OF_TRAINING, *compat.OF_KERNELS, compat.HOOKS_INSTALLED}
_UNREAD |= {"__getstate__", "rope_deltas"}  # we set these while the model is borrowed
_UNREAD |= {"generate"}  # it is no part of a pass
# Objects of these place, shard or log, and change no result. Their state changes in every pass.
# The last holds how a checkpoint's weights were renamed.
_BOOKKEEPERS = (
    "accelerate.",
    "deepspeed.",
    "torch.distributed.",
    "torch.utils.hooks",
    "transformers.core_model_loading",
)
_NOT_OF_A_PASS = (GenerationConfig, logging.Logger, logging.LoggerAdapter)
# Every model calls into these, so a function that the user has put there is part of the model.
_SHARED = (torch, torch.Tensor, nn.functional, masking_utils)
# What a library's file may hold without anyone having put it there. A mock is the user's.
_IMPORTED = LIBRARIES | sys.stdlib_module_names - {"unittest"} | {"tqdm", "packaging", "PIL"}
_OUTSIDE_A_PASS = ("generate", "__init__", "__setstate__")  # torch.compile wraps the last two
_ABSENT = object()
# Each of `_SHARED`, as it was when it last had nothing patched in.
_unpatched: dict[object, dict[str, Any]] = {}


class ByIdentity:
    """A stand-in for a thing that is known only by its address, which Python reuses once it is freed.

    A weak reference equals nothing after that, and does not keep the model alive. What cannot have
    one is kept alive.
    """

    def __init__(self, thing: object) -> None:
        kind = thing if isinstance(thing, type) else type(thing)
        self.name, self._address = f"{kind.__module__}.{kind.__qualname__}", id(thing)
        try:
            self.get: Callable[[], object] = weakref.ref(thing)
        except TypeError:
            self.get = lambda: thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and self.get() is other.get() is not None

    def __hash__(self) -> int:
        return self._address

    def __repr__(self) -> str:
        return self.name


class Attributes:
    """One reading of a model. It holds on to the model, but its `facts` and `numbers` do not."""

    def __init__(self, model: nn.Module, attention: str | None, is_watched: bool) -> None:
        """Read the model. If it `is_watched` or has code of the user's, keep copies for `is_unchanged` and `restore`.

        Those are so many objects that making them in each call would set off full garbage collections.
        """
        patch_stack().lift()
        self.facts: list[object] = []
        self.numbers: list[str] = []  # the floats, which are left out of the facts
        self.tensors: list[torch.Tensor] = []  # in the same order whenever the facts are equal
        self.hooks: list[Hook] = find_hooks(compat.modules_of(model))
        self.impure_hook = next((hook for hook in self.hooks if not is_pure(hook)), None)
        self.is_complete = True  # the model runs no code that could read more than we have
        self.has_iterator = False
        self.functions: list[object] = []  # the user's, the bound and the built-in
        self._modules: list[nn.Module] = []
        self._containers: list[Any] = []  # the model's own, and the user's
        self._namespaces: list[Any] = []  # of classes and files
        self._variables: list[tuple[Any, Any, object]] = []  # a dict and a key, or a cell; a value
        self._classes: list[tuple[type, dict[str, Any]]] = []  # the user's, with their attributes
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._seen: dict[int, int] = {}  # by address, a number for each thing
        self._alive: list[object] = []  # those things, so that no address is used twice
        self._class_numbers: dict[type, int] = {}  # a number for each class of modules
        self._depth, self._budget = 0, MAX_THINGS
        self._read_all(model, attention)
        del self._seen, self._alive
        self._copies: list[Any] | None = None
        if is_watched or not self.is_complete:
            self._kinds = list(map(type, self._modules))
            self._copies = [container.copy() for container in self._containers]
            self._namespace_copies = [names.copy() for names in self._namespaces]

    def is_unchanged(self) -> bool:
        """Tell whether a new reading is sure to be equal. It takes microseconds for each layer."""
        patch_stack().lift()
        return (
            self._copies is not None
            and _is_equal(self._containers, self._copies)
            and _is_equal(self._namespaces, self._namespace_copies)
            and self._kinds == list(map(type, self._modules))
            and all(_value_of(holder, key) is value for holder, key, value in self._variables)
            and all(array.tobytes() == content for array, content in self._arrays)
        )

    def restore(self) -> None:
        """Put the attributes and variables back as they were read."""
        assert self._copies is not None
        for container, copy in zip(self._containers, self._copies, strict=True):
            if not _is_equal([container], [copy]):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(copy)
        for kind, names in self._classes:
            for name in vars(kind).keys() - names.keys():
                delattr(kind, name)
            for name in (name for name in names if vars(kind).get(name) is not names[name]):
                setattr(kind, name, names[name])
        for holder, key, value in self._variables:
            if isinstance(holder, CellType) and value is not _ABSENT:
                holder.cell_contents = value
            elif value is not _ABSENT:
                holder[key] = value

    def _read_all(self, model: nn.Module, attention: str | None) -> None:
        self._read(model)
        self._containers += compat.hook_tables(None)
        self._read_hooks(compat.hook_tables(None))
        self._read(function := ALL_ATTENTION_FUNCTIONS.get(attention))
        kinds = dict.fromkeys(base for kind in self._class_numbers for base in kind.__mro__[:-1])
        files = dict.fromkeys(getattr(thing, "__module__", "") for thing in (*kinds, function))
        for kind in kinds:
            self._read_class(kind)
        for name in files:
            if name.partition(".")[0] in LIBRARIES and name in sys.modules:
                self._read_namespace(sys.modules[name])
        for namespace in _SHARED:
            self._read_namespace(namespace, is_shared=True)
        is_complete = self.is_complete
        for hook in () if self.impure_hook else self.hooks:
            self._read(hook.function)
        self.is_complete = is_complete  # what a pure hook can reach is all readable

    def _read(self, thing: Any) -> None:
        kind = type(thing)
        if kind in _PLAIN:
            self.facts.append(repr(thing))
        elif isinstance(thing, float | np.floating):
            self.facts.append(kind.__name__)
            self.numbers.append(repr(thing))
        elif isinstance(thing, _CONTAINERS):
            self._read_container(thing)
        elif isinstance(thing, _BY_REPR):
            self.facts.append(repr(thing))
        elif not self._is_new(thing):
            pass
        elif isinstance(thing, torch.Tensor):
            self._read_tensor(thing)
        elif isinstance(thing, nn.Module):
            self._read_module(thing)
        elif isinstance(thing, FunctionType):
            self._read_function(thing)
        elif isinstance(thing, MethodType):
            self.functions.append(thing)
            self._read((thing.__func__, thing.__self__))
        elif isinstance(thing, partial):
            self._read((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, staticmethod | classmethod | property):
            self._read(thing.fget if isinstance(thing, property) else thing.__func__)
        elif isinstance(thing, BuiltinFunctionType | MethodDescriptorType | ModuleType):
            self.facts.append(getattr(thing, "__qualname__", thing.__name__))
            self.functions += [thing] * isinstance(thing, BuiltinFunctionType)
            if isinstance(holder := getattr(thing, "__self__", None), _CONTAINERS):
                self._read(holder)
        elif isinstance(thing, type):
            self.facts.append(ByIdentity(thing))
            if is_users(thing) and package_of(thing) not in sys.stdlib_module_names:
                self._read_class(thing)
        else:
            self._read_object(thing)

    def _is_new(self, thing: object) -> bool:
        """Tell whether it has yet to be read. Note which things are one and the same, as tied weights are."""
        count = len(self._seen)
        self.facts.append(number := self._seen.setdefault(id(thing), count))
        self._alive.append(thing)
        return number == count

    def _read_container(self, container: Any) -> None:
        self.facts.append(len(container))
        is_mutable = not isinstance(container, tuple | frozenset)
        if is_mutable and container and not self._is_new(container):
            return
        if is_mutable:
            self._containers.append(container)
        if self._depth and not self._can_afford(len(container)):
            return
        if isinstance(container, dict):
            self._read_entries(container, container)
        else:
            is_set = isinstance(container, set | frozenset)
            for part in sorted(container, key=repr) if is_set else container:
                self._read(part)

    def _read_entries(self, table: Any, keys: Iterable[Any]) -> None:
        """Read the values under these keys. The commonest cases come first, since each call runs this."""
        note = self.facts.append
        for key in keys:
            note(key) if type(key) is str else self._read((key,))
            if type(value := table[key]) in _PLAIN:
                note(repr(value))
            elif isinstance(value, nn.Module):
                if self._is_new(value):
                    self._read_module(value)
            else:
                self._read(value)
                # `==` would take another tensor with the same number for this one.
                if isinstance(value, torch.Tensor) and value.numel() == 1:
                    self._variables.append((table, key, value))

    def _read_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        strides = tensor.layout is torch.strided and tensor.stride()
        self.facts += tensor.dtype, tensor.device, tuple(tensor.shape), strides
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
        if not (is_plain or type(tensor) is compat.tensor_class(tensor.device)):
            self._read_object(tensor)  # it is quantised or sharded

    def _read_module(self, module: nn.Module) -> None:
        depth, self._depth = self._depth, 0
        attributes, parts, hooks = vars(module), compat.parts_of(module), compat.hook_tables(module)
        self._modules.append(module)
        self._containers += attributes, *parts, *hooks
        if (kind := type(module)) not in self._class_numbers:
            self._class_numbers[kind] = len(self._class_numbers)
            self.facts.append(ByIdentity(kind))
        names = attributes.keys() - _UNREAD
        if "forward" in names:
            names -= {hook.key for hook in self.hooks if hook.table is attributes}
            if attributes["forward"] == MethodType(type(module).forward, module):
                names -= {"forward"}  # as a trainer leaves it when it unwraps the model
        self.facts += self._class_numbers[kind], *map(len, parts), len(names)
        for table in filter(None, parts):
            self._read_entries(table, table)
        self._read_entries(attributes, sorted(names))
        if any(hooks):
            self._read_hooks(hooks)
        self._depth = depth

    def _read_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        """Read all but transformers' own, which change no value and come anew with a trainer's calls."""
        for hook in (hook for table in tables for hook in table.values()):
            if is_users(hook):
                self.facts.append("a hook")  # it is read last, and only if it is pure
            elif package_of(hook) != "transformers":
                self._read(hook)

    def _read_function(self, function: FunctionType) -> None:
        """Read it by its code, since a trainer wraps `forward` in a new closure around every call."""
        self.facts.append(function.__code__)
        cells = function.__closure__ or ()
        if package_of(function) == "torch" and (original := compat.uncompiled(function)):
            self._read(original)  # our passes skip the compiler
            return
        if package_of(function) in LIBRARIES:
            held = (_value_of(cell, None) for cell in cells)
            self._read(tuple(part for value in held for part in _settings_in(value)))
            return
        self.is_complete = False
        if package_of(function) in sys.stdlib_module_names:
            self._read(vars(function).get("__wrapped__"))
            return
        self.functions.append(function)
        names, scope = dict.fromkeys(names_in(function.__code__)), function.__globals__
        places = [*((cell, None) for cell in cells), *((scope, n) for n in names if n in scope)]
        files = [value for place in places if isinstance(value := _value_of(*place), ModuleType)]
        for file in (file for file in files if _is_users_file(file)):  # as in `settings.SCALE`
            places += ((vars(file), name) for name in names if name in vars(file))
        variables = [(holder, key, _value_of(holder, key)) for holder, key in places]
        self._variables += variables
        values = tuple(value for *_, value in variables if value is not _ABSENT)
        self._read_inside((values, function.__defaults__, function.__kwdefaults__))

    def _read_class(self, kind: type) -> None:
        if package_of(kind) in LIBRARIES:
            self._read_namespace(kind)
        elif package_of(kind) not in sys.stdlib_module_names:
            self.is_complete = False
            self._namespaces.append(names := vars(kind))
            self._classes.append((kind, names.copy()))
            used = (name for name in names if name == "__call__" or not name.startswith("__"))
            used = (name for name in used if name != "generate")
            self._read_inside({n: names[n] for n in used if not n.endswith(compat.CLASS_CACHES)})

    def _read_namespace(self, holder: type | ModuleType, is_shared: bool = False) -> None:
        """Read a library's class or file, for functions that are patched in, and for its switches."""
        if isinstance(holder, ModuleType):  # else a first warning would look like a change
            vars(holder).setdefault("__warningregistry__", {})
        self._namespaces.append(names := vars(holder))
        if is_shared and _is_equal([names], [_unpatched.get(holder)]):
            return
        count = len(self.facts)
        for name, value in names.items():
            if callable(value) and not isinstance(value, type) and name not in _OUTSIDE_A_PASS:
                if _is_patched_in(value):
                    self.is_complete = False
                    self._read((name, value))
                elif isinstance(value, FunctionType) and not is_shared:
                    self.facts.append(value.__code__)
            elif type(value) in (bool, int, float) and name[0] != "_" and not is_shared:
                self._read((name, value))
        if is_shared and len(self.facts) == count:
            _unpatched[holder] = names.copy()

    def _read_object(self, thing: object) -> None:
        kind = type(thing)
        self.facts.append(ByIdentity(kind))
        if isinstance(thing, _NOT_OF_A_PASS) or kind.__module__.startswith(_BOOKKEEPERS):
            return
        self.has_iterator |= isinstance(thing, Iterator)
        if isinstance(thing, np.ndarray) and thing.nbytes <= MAX_ARRAY_BYTES:
            self._arrays.append((thing, content := thing.tobytes()))
            self.facts += thing.shape, str(thing.dtype)
            self.numbers.append(content.hex())
        elif hasattr(thing, "__dict__"):
            self._read(kind)
            self._read_inside(self._settings_of(thing))
        else:
            self.is_complete = False
            self.facts.append(ByIdentity(thing))

    def _settings_of(self, thing: object) -> dict[str, Any]:
        """Return an object's attributes, without any that a library only notes for a backward pass."""
        table, left = vars(thing), compat.LEFT_BY_A_PASS.get(type(thing).__name__)
        if not left:
            return table
        settings = {name: value for name, value in table.items() if name != left}
        self._variables += ((table, name, value) for name, value in settings.items())
        return settings

    def _read_inside(self, thing: object) -> None:
        """Read within a limit, since such a thing may lead anywhere, as to a trainer and its data."""
        self._depth += 1
        self._read(thing)
        self._depth -= 1

    def _can_afford(self, count: int) -> bool:
        can = count <= self._budget and self._depth <= MAX_DEPTH
        self._budget -= count * can
        self.is_complete &= can
        return can


def _is_equal(live: object, copies: object) -> bool:
    try:
        return live == copies
    except (RuntimeError, ValueError):  # another tensor or array, which `==` cannot judge
        return False


def _value_of(holder: Any, key: object) -> object:
    if not isinstance(holder, CellType):
        return holder.get(key, _ABSENT)
    try:
        return holder.cell_contents
    except ValueError:  # it is not set yet
        return _ABSENT


def _settings_in(value: object) -> tuple[object, ...]:
    """Pick what bears on a pass from a value in a library's closure, such as a trainer's wrapper."""
    if isinstance(value, torch.autocast):
        return compat.settings_of(value)
    if isinstance(value, int | float | str | torch.dtype | FunctionType | MethodType | partial):
        return (value,)
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
    return (wrapped,) if wrapped else ()


def _is_users_file(file: ModuleType) -> bool:
    package = file.__name__.partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def _is_patched_in(function: object) -> bool:
    return any(package_of(layer) not in _IMPORTED for layer in layers_of(function))
