"""Follows one call of a hook through torch, and sums up what it did to the pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat
from ..patches import with_patches, within

Path = tuple[Hashable, ...]
# How a value follows from what the hook was given. It holds no shape, so it is the same in every
# pass for a hook that is the same in every pass.
Formula = Hashable
Journal = dict[Hashable, tuple[Tensor, Tensor]]  # a hook's own tensors, and what they held before
UNEVEN = "it differs from token to token"  # a formula, and that of all that follows from it

_SAME_IN_EVERY_PASS = frozenset(
    "dtype device ndim dim is_cpu is_cuda requires_grad is_floating_point layout".split()
)
_TAKE_SIZES = frozenset("view reshape expand unflatten broadcast_to".split())
_WRITES = frozenset(f"__{n}__" for n in "setitem set iand ior ixor ilshift irshift".split())
_EXPORTS = frozenset("numpy __array__ __dlpack__ data_ptr untyped_storage".split())

T = TypeVar("T")


class Spy(TorchFunctionMode):
    def __init__(self, journal: Journal | None) -> None:
        super().__init__()
        self.journal = journal
        self.is_curious = False  # it has read a size or a value, and so may have branched on it
        self.is_paused = True
        self.is_in_original = False  # the `forward` that a replaced one wraps
        self.edits: list[Formula] = []
        self._formulas: dict[int, tuple[Tensor, Formula]] = {}  # by id, which holding them keeps
        self._writes: dict[int, Formula] = {}  # to each storage
        self._given: list[tuple[Path, Tensor, int]] = []  # with version
        self._exported: list[tuple[Tensor, Tensor]] = []  # with a copy
        self._made: dict[int, Tensor] = {}  # by storage
        self._weights: set[int] = set()  # the storages of parameters that it has touched

    def run(self, action: Callable[[], T]) -> T:
        return within(self, partial(with_patches, [(vars(self), "is_paused", False)], action))

    def give(self, name: str, values: object) -> dict[Path, object]:
        """Values of the pass that the hook gets to see. Returns them, for `take`."""
        found = dict(leaves(values))
        for path, leaf in found.items():
            if isinstance(leaf, Tensor) and id(leaf) not in self._formulas:
                self._formulas[id(leaf)] = leaf, (name, path)
                self._given.append(((name, *path), leaf, compat.version_of(leaf)))
        return found

    def take(self, values: object, given: dict[Path, object]) -> None:
        """The pass goes on with these values, in the place of the `given` ones."""
        found = dict(leaves(values))
        self.edits += [(path, None) for path in given if path not in found]
        for path, leaf in found.items():
            if path not in given or leaf is not given[path]:
                old = given.get(path)
                is_resized = (
                    isinstance(old, Tensor)
                    and isinstance(leaf, Tensor)
                    and old.shape[:-1] != leaf.shape[:-1]
                )
                self.edits.append((path, UNEVEN if is_resized else self.formula(leaf)))

    def take_writes(self) -> None:
        """The changes in place to what was given, also those that did not go through torch."""
        for path, tensor, version in self._given:
            if (written := self._writes.get(_storage(tensor))) is not None:
                self.edits.append((path, written))
            elif compat.version_of(tensor) != version:
                self.edits.append((path, UNEVEN))
        for tensor, copy in self._exported:
            if not torch.allclose(tensor, copy, 0, 0, equal_nan=True):
                self.edits.append(((), UNEVEN))
        self._given, self._exported = [], []

    def formula(self, value: object) -> Formula:
        if not isinstance(value, Tensor):
            return _plain(value)
        known = self._formulas.get(id(value))
        written = self._writes.get(_storage(value))
        if known is None and written is None:
            return self.constant(value)
        return _combined([known and known[1], written]) if written else known and known[1]

    def constant(self, tensor: Tensor) -> Formula:
        """By its values, or a sample of them: hooks often make their constants anew in each call."""
        if tensor.numel() > 1 << 14:
            tensor = tensor[tuple(slice(None, None, size // 32 + 1) for size in tensor.shape)]
        try:
            return tensor.shape, hash(tensor.detach().float().cpu().numpy().tobytes())
        except (RuntimeError, TypeError):  # sparse, quantised or sharded
            return tensor.shape

    def apply(self, name: str, call: Callable[[], T], args: tuple[Any, ...]) -> tuple[T, bool]:
        """Run an operation on values of the pass. Also says if it is seen to tell tokens apart."""
        return call(), False

    def follows(self, value: object) -> bool:
        """Whether it follows from the pass."""
        return isinstance(value, Tensor) and (
            id(value) in self._formulas or _storage(value) in self._writes
        )

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        inputs = list(leaves((args, kwargs)))
        target = _target(name, args, kwargs)
        self._weights |= {_storage(leaf) for _, leaf in inputs if isinstance(leaf, nn.Parameter)}
        is_weight = target is not None and _storage(target) in self._weights
        if target is not None and name != "__set__" and not self.follows(target):
            self._note_write(target)
        if any(self.follows(leaf) for _, leaf in inputs):
            result = self._follow(name, partial(func, *args, **kwargs), args, inputs, target)
        else:
            result = self._note_made(func(*args, **kwargs), inputs)
        if is_weight:
            self.edits.append(("a weight", self.formula(target)))
        return result

    def _follow(
        self,
        name: str,
        call: Callable[[], T],
        args: tuple[Any, ...],
        inputs: list[tuple[Path, object]],
        target: Tensor | None,
    ) -> T:
        steps = [
            self.formula(leaf)
            for _, leaf in inputs
            if not (name in _TAKE_SIZES and isinstance(leaf, int))
        ]
        if name in _EXPORTS and any(_storage(t) == _storage(args[0]) for _, t, _ in self._given):
            self._exported.append((args[0], args[0].clone()))
        result, is_uneven = self.apply(name, call, args)
        formula = UNEVEN if is_uneven or name == "__set__" else _combined([name, *steps])
        if target is not None:
            self._writes[_storage(target)] = formula
            self._formulas.setdefault(id(target), (target, None))
        for path, leaf in leaves(result):
            if isinstance(leaf, Tensor):
                self._formulas.setdefault(id(leaf), (leaf, _combined([formula, path])))
        is_tensor = isinstance(result, Tensor) or target is not None
        self.is_curious |= not is_tensor and name not in _SAME_IN_EVERY_PASS
        return result

    def _note_made(self, result: T, inputs: list[tuple[Path, object]]) -> T:
        old = {_storage(leaf) for _, leaf in inputs if isinstance(leaf, Tensor)}
        if isinstance(result, Tensor) and _storage(result) not in old:
            self._made[_storage(result)] = result
        return result

    def _note_write(self, target: Tensor) -> None:
        """To a tensor that the hook keeps between calls."""
        if self.journal is not None and _storage(target) not in self._made:
            key = _storage(target), target.storage_offset(), target.shape, target.stride()
            if key not in self.journal:
                self.journal[key] = target, target.clone()


def take_back(journal: Journal) -> None:
    while journal:
        _, (tensor, old) = journal.popitem()
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(old)


def leaves(thing: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    if isinstance(thing, dict | list | tuple):
        for key, part in thing.items() if isinstance(thing, dict) else enumerate(thing):
            yield from leaves(part, (*path, key))
    else:
        yield path, thing


def _target(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an operation changes in place."""
    writes = name in _WRITES or (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace")
    target = args[0] if writes and args else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _combined(formulas: list[Formula]) -> Formula:
    return UNEVEN if any(formula is UNEVEN for formula in formulas) else hash(repr(formulas))


def _plain(value: object) -> Formula:
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    plain = int | float | str | slice | np.generic | torch.dtype | torch.device
    return repr(value) if isinstance(value, plain) else type(value).__name__


def _storage(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except RuntimeError:  # it has none of its own
        return id(tensor)
