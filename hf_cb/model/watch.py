"""Tells whether a model's pass would still do what it did when it was recorded."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from . import compat

# Their modules keep what they depend on in attributes, and have no effects of their own.
_LIBRARIES = ("torch.", "transformers.", "transformers_modules.", "kernels.", "peft.")
_UNREAD = frozenset([*vars(torch.nn.Module()), *compat.OF_TRAINING])
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_CONTAINERS = (dict, list, set, tuple)


class Watch:
    """Reads every attribute of the modules and their configs, and the functions that they call."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self.tensors: list[torch.Tensor] = []  # in the same order whenever the fingerprint is equal
        self._live: list[Any] = [*compat.hook_tables(None)]
        self._facts: list[object] = []
        self._seen: dict[int, int] = {}
        self._modules, self._kinds = modules, list(map(type, modules))
        for module in modules:
            self._read(module)
        kinds = dict.fromkeys(base for kind in self._kinds for base in kind.__mro__[:-1])
        files = dict.fromkeys(sys.modules.get(kind.__module__) for kind in kinds)
        for names in map(vars, filter(None, files)):  # else a first warning would be a change
            names.setdefault("__warningregistry__", {})
        for names in map(vars, filter(None, (*kinds, *files))):
            self._live.append(names)
            self._facts += [
                (id(f), getattr(f, "__code__", 0)) for f in names.values() if _is_code(f)
            ]
        self._copies = [container.copy() for container in self._live]
        self._plain = [t for t in self.tensors if type(t) in (torch.Tensor, torch.nn.Parameter)]
        self._weights = self._weights_now()
        self.fingerprint = hash(tuple(self._facts))  # not of the weights' values or addresses

    def is_unchanged(self) -> bool:
        """Also in the weights, unless they were written through `.data`. It takes microseconds a layer."""
        try:
            is_same = self._live == self._copies and self._kinds == list(map(type, self._modules))
        except (RuntimeError, ValueError):  # another tensor or array, which `==` cannot judge
            return False
        return is_same and self._weights == self._weights_now()

    @property
    def has_foreign_code(self) -> bool:
        """A replay would skip whatever Python a hook, a replaced `forward` or a user's module runs."""
        hooks = [hook for module in self._modules for hook in compat.hooks_of(module).values()]
        return (
            bool(compat.global_hooks())
            or any(
                not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks
            )
            or any("forward" in vars(module) for module in self._modules)
            or not all(map(_is_from_a_library, map(attrgetter("forward"), set(self._kinds))))
        )

    @property
    def addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._plain))

    def _weights_now(self) -> list[int]:
        return [*self.addresses, *map(compat.version_of, self._plain)]

    def _read(self, thing: object) -> None:
        facts = self._facts
        if isinstance(thing, _PLAIN):
            facts.append(repr(thing))
        elif isinstance(thing, _CONTAINERS):
            facts.append(len(thing))
            if not isinstance(thing, tuple):
                self._live.append(thing)
            if thing and self._is_new(thing):
                facts += thing if isinstance(thing, dict) else ()
                for part in thing.values() if isinstance(thing, dict) else thing:
                    self._read(part)
        elif isinstance(thing, GenerationConfig) or not self._is_new(thing):
            pass
        elif isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
            facts += type(thing), thing.dtype, thing.device, thing.shape
            facts.append(thing.layout is torch.strided and thing.stride())
        elif isinstance(thing, torch.nn.Module):
            own = vars(thing)
            self._live += own, *compat.hook_tables(thing)
            facts += type(thing), thing.training, *(names := sorted(own.keys() - _UNREAD))
            tables = (
                compat.parameters_of(thing),
                compat.buffers_of(thing),
                compat.children_of(thing),
            )
            for part in (*tables, *map(own.get, names)):
                self._read(part)
        elif isinstance(thing, PreTrainedConfig):
            facts.append(type(thing))
            self._read(vars(thing))
        else:
            function = getattr(thing, "__func__", thing)
            facts += type(thing), id(function), getattr(function, "__code__", 0)

    def _is_new(self, thing: object) -> bool:
        if is_new := id(thing) not in self._seen:
            self._seen[id(thing)] = len(self._seen)
        self._facts.append(self._seen[id(thing)])
        return is_new


def _is_code(thing: object) -> bool:
    return callable(thing) and not isinstance(thing, type)


def _is_from_a_library(function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(_LIBRARIES)
