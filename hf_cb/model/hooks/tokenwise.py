"""Tells whether a hook treats all tokens alike, from the operations that lead to its edits.

It gets a batch whose rows and width are two primes that divide no other size. So however it reshapes
that, an axis runs over tokens just if one of them divides its size. No operation may act along one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.operator_schemas import get_signature_for_torch_op

from .. import compat
from ..patches import within
from .spy import UNEVEN, Formula, Journal, Spy, leaves

PRIMES = (13, 17, 19, 23, 31, 37, 41, 47, 53, 59)

# ATen operations. These name axes, but only to rearrange them.
_REARRANGE = frozenset("unsqueeze squeeze permute transpose".split())
# These name none, and cannot mix tokens without changing how many there are.
_EVEN = frozenset(
    """mm addmm bmm baddbmm mv addmv clone to_copy copy fill zero unsafe_view masked_fill where
    native_layer_norm fused_rms_norm embedding index index_put isin zeros_like ones_like full_like
    empty_like floor_divide rsub gelu softplus leaky_relu threshold hardtanh""".split()
)

T = TypeVar("T")


def primes_for(sizes: set[int]) -> tuple[int, int]:
    rows, width, *_ = (p for p in PRIMES if all(size % p for size in sizes if size))
    return rows, width


class TokenSpy(Spy):
    def __init__(self, journal: Journal | None, primes: tuple[int, int]) -> None:
        super().__init__(journal)
        self.operations = _Operations(primes)

    def constant(self, tensor: Tensor) -> Formula:
        """One with an entry for each row or position was made from the shape of the pass."""
        return (
            UNEVEN if self.operations.runs_over_tokens(tensor.numel()) else super().constant(tensor)
        )

    def apply(self, name: str, call: Callable[[], T], args: tuple[Any, ...]) -> tuple[T, bool]:
        self.operations.is_uneven = name in ("__getitem__", "__setitem__") and self._picks(
            *args[:2]
        )
        return within(self.operations, call), self.operations.is_uneven

    def _picks(self, tensor: Tensor, index: Any) -> bool:
        """Whether an index picks among tokens. ATen is not told of a slice that happens to take all."""
        parts = [p for p in (index if isinstance(index, tuple) else (index,)) if p is not None]
        spans = [p.ndim if isinstance(p, Tensor) and p.dtype is torch.bool else 1 for p in parts]
        axis = 0
        for part, span in zip(parts, spans, strict=True):
            span = tensor.ndim - sum(spans) + 1 if part is ... else span
            takes_all = part is ... or (isinstance(part, slice) and part == slice(None))
            size = math.prod(tensor.shape[axis : axis + span])
            if self.operations.runs_over_tokens(size) and not (takes_all or self.follows(part)):
                return True
            axis += span
        return False


class _Operations(compat.TorchDispatchMode):
    def __init__(self, primes: tuple[int, int]) -> None:
        super().__init__()
        self.primes = primes
        self.is_uneven = False

    def runs_over_tokens(self, size: int) -> bool:
        return any(size % prime == 0 for prime in self.primes)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over composite operations whole.
        result = within(self, lambda: func.decompose(*args, **kwargs))
        if result is NotImplemented:
            result = func(*args, **kwargs)
            given = dict(zip(_argument_names(func), args, strict=False)) | kwargs
            self.is_uneven |= not self._is_even(func, given, result)
        return result

    def _is_even(self, func: Any, given: dict[str, Any], result: object) -> bool:
        inputs, outputs = (
            [leaf for _, leaf in leaves(some) if isinstance(leaf, Tensor)]
            for some in (given, result)
        )
        held = max((self._tokens_in(tensor) for tensor in inputs), default=1)
        if held == 1:
            return True
        if any(self._tokens_in(tensor) != held for tensor in outputs):
            return False
        name = func.__name__.partition(".")[0].strip("_")
        if name in _REARRANGE:
            return True
        if "indices" in given and name in ("index", "index_put"):
            return all(
                index is None or self._tokens_in(index) > 1 or not self.runs_over_tokens(size)
                for index, size in zip(given["indices"], inputs[0].shape, strict=False)
            )
        if names := {"dim", "dims"} & _argument_names(func).keys():
            if name == "slice" and outputs[0].shape == inputs[0].shape:
                return True
            axes = given.get(min(names), _argument_names(func)[min(names)])
            shape = (outputs if name == "stack" else inputs)[0].shape
            sizes = [shape[axis] for _, axis in leaves(axes) if isinstance(axis, int)]
            return bool(sizes) and not any(map(self.runs_over_tokens, sizes))
        is_view = func.is_view and name != "as_strided"
        return is_view or torch.Tag.pointwise in func.tags or name in _EVEN

    def _tokens_in(self, tensor: Tensor) -> int:
        return math.gcd(tensor.numel(), math.prod(self.primes) ** 2)


@cache
def _argument_names(func: Any) -> dict[str, Any]:
    """With their defaults."""
    schemas: Any = get_signature_for_torch_op(func, return_schemas=True)[1]
    return {argument.name: argument.default_value for argument in schemas[0].arguments}
