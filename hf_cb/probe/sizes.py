"""A guard that notices when the user's code acts on the size of a pass, outside torch.

A branch such as `if hidden.shape[1] < 16` leaves no operation behind. So the lengths of the axes of
tokens are handed out as a kind of int that may only be multiplied, and used to reshape.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..model import compat
from .proof import TokenAxes

_GIVE_SIZES = frozenset("shape size stride numel nelement nbytes".split())
_TAKE_SIZES = frozenset(
    """view reshape expand unflatten broadcast_to zeros ones empty full new_zeros new_ones new_empty
    new_full""".split()
)
_USES_OF_A_NUMBER = """lt le gt ge bool int float hash neg add radd sub rsub truediv rtruediv
    rfloordiv mod rmod divmod pow rpow and rand or xor lshift rshift format str""".split()


class SizeGuard:
    """The check of each call that the user's code makes into torch."""

    def __init__(self, axes: TokenAxes, note_use: Callable[[], None]) -> None:
        """Guard these axes, and call `note_use` whenever some code could tell our pass from one of another size."""
        self.axes, self.note_use = axes, note_use

    def call(self, name: str, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if self._is_uneven(name, args, kwargs):
            self.note_use()
        return self.marked(run()) if name in _GIVE_SIZES else run()

    def marked(self, size: Any) -> Any:
        if isinstance(size, tuple):
            return type(size)([self.marked(one) for one in size])
        is_length = type(size) is int and self.axes.runs_over_tokens(size)
        return _Length(size, self) if is_length else size

    def _is_uneven(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name == "__len__":
            return bool(args[0].ndim) and self.axes.runs_over_tokens(args[0].shape[0])
        if name in ("__getitem__", "__setitem__") and self._picks(*args[:2]):
            return True
        leaves = compat.tree_leaves([args, kwargs])
        numbers = (n for leaf in leaves for n in (leaf if isinstance(leaf, torch.Size) else [leaf]))
        return name not in _TAKE_SIZES and any(isinstance(number, _Length) for number in numbers)

    def _picks(self, tensor: Tensor, index: Any) -> bool:
        """Tell whether an index picks among tokens. torch drops a slice that happens to take them all."""
        parts = [p for p in (index if isinstance(index, tuple) else (index,)) if p is not None]
        masks = [isinstance(part, Tensor) and part.dtype is torch.bool for part in parts]
        spans = [part.ndim if is_mask else 1 for part, is_mask in zip(parts, masks, strict=True)]
        axis = 0
        for part, span, is_mask in zip(parts, spans, masks, strict=True):
            span = tensor.ndim - sum(spans) + 1 if part is ... else span
            is_slice = isinstance(part, slice)
            takes_all = part is ... or (is_slice and part in (slice(None), slice(0, None)))
            size = math.prod(tensor.shape[axis : axis + span])
            if self.axes.runs_over_tokens(size) and not (takes_all or is_mask):
                return True
            axis += span
        return False


class _Length(int):
    """The size of an axis of tokens."""

    guard: SizeGuard

    def __new__(cls, size: int, guard: SizeGuard) -> _Length:
        length = super().__new__(cls, size)
        length.guard = guard
        return length

    def __mul__(self, other: Any) -> Any:
        return self._result("__mul__", other)

    def __floordiv__(self, other: Any) -> Any:
        return self._result("__floordiv__", other)

    def __eq__(self, other: object) -> Any:
        """Compare freely with another length, as two shapes of one pass may be compared."""
        return int.__eq__(self, other) if isinstance(other, _Length) else self.use("__eq__", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __rmul__ = __mul__

    def _result(self, method: str, other: Any) -> Any:
        if not isinstance(other, int):
            return self.use(method, other)
        result = self.guard.marked(getattr(int, method)(self, other))
        return result if isinstance(result, _Length) else self.use(method, other)

    def use(self, method: str, *others: Any) -> Any:
        self.guard.note_use()
        return getattr(int, method)(self, *others)


def _noting(method: str) -> Callable[..., Any]:
    return lambda length, *others: length.use(method, *others)


for _name in map("__{}__".format, _USES_OF_A_NUMBER):
    setattr(_Length, _name, _noting(_name))
