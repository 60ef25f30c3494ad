"""The records that stand for tensors in a recording.

Kernels get bare addresses and can check nothing, so the records hold all that they rely on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..model import compat


class TensorForm(NamedTuple):
    """All of a tensor but its values and its address."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it has none, as a sparse tensor

    def fits(self, tensor: torch.Tensor, free_axis: int | None = None) -> bool:
        """Tell whether the tensor has this form, or else differs only in the length of `free_axis`.

        In that case it must be contiguous.
        """
        own = form_of(tensor)
        if own == self or free_axis is None or len(own.shape) != len(self.shape):
            return own == self
        shape = (*self.shape[:free_axis], own.shape[free_axis], *self.shape[free_axis + 1 :])
        return own == self._replace(shape=shape, strides=own.strides) and tensor.is_contiguous()


def form_of(tensor: torch.Tensor) -> TensorForm:
    kind = torch.Tensor if type(tensor) is torch.nn.Parameter else type(tensor)
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return TensorForm(kind, tensor.dtype, tensor.device, tuple(tensor.shape), strides)


@dataclass(eq=False)
class Buffer:
    """Memory with so many elements for each token of a pass."""

    dtype: torch.dtype
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Constant:
    """A tensor that is the same for all tokens: the model's of that index, or one made from others."""

    source: int | Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    part: int = 0  # of the function's results
    form: TensorForm | None = None  # as it was recorded; None if it follows from the arguments'

    @property
    def parts(self) -> list[Constant]:
        """The constants that it is made from."""
        return compat.leaves_of(Constant, [self.arguments, self.keywords])


@dataclass(frozen=True)
class View:
    """A whole constant, or the part of a buffer that belongs to one token.

    The `axis` of tokens has only that token's `rows` here, mostly one. Strides count within one token's elements.
    """

    base: Buffer | Constant
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    axis: int | None = None

    @property
    def step(self) -> int:
        """The elements from one token to the next."""
        assert isinstance(self.base, Buffer)
        return self.base.size

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def constant(self) -> Constant:
        assert isinstance(self.base, Constant)
        return self.base

    @property
    def has_dense_rows(self) -> bool:
        """Whether it is a `[tokens, n]` whose `n` elements lie side by side."""
        is_matrix = self.axis == 0 and len(self.shape) == 2 and self.rows == 1
        return is_matrix and 1 in (self.shape[1], self.strides[1])

    def is_dense(self, shape: tuple[int, ...]) -> bool:
        """Tell whether it has this shape, and its elements lie side by side in order."""
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        pairs = zip(shape, self.strides, strides, strict=False)
        return self.shape == shape and all(size == 1 or own == dense for size, own, dense in pairs)

    def is_whole(self, shape: tuple[int, ...]) -> bool:
        """Tell whether it is dense in this shape, and all of its buffer."""
        return self.axis is not None and self.step == math.prod(shape) and self.is_dense(shape)

    @property
    def is_token_major(self) -> bool:
        """Whether a contiguous tensor of its shape is all of its buffer, with one token after the other."""
        return self.is_whole(self.shape) and math.prod(self.shape[: self.axis]) == 1

    def layout(self, tokens: int) -> tuple[list[int], list[int]]:
        """Return the shape and the strides of its tensor in a pass of so many tokens."""
        shape, strides, axis = list(self.shape), list(self.strides), self.axis or 0
        shape[axis], strides[axis] = tokens * shape[axis], self.step // shape[axis]
        return shape, strides

    def example(self) -> torch.Tensor:
        """Make a tensor of this form, whose values are not set."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


def view_of(tensor: torch.Tensor, axis: int | None, index: int) -> View:
    """Describe the argument at this `index` of an op in a live pass, whose tokens lie along `axis`."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if axis is None:
        return View(Constant(index), tensor.dtype, tuple(shape), tuple(strides))
    step = strides[axis] if shape[axis] > 1 else tensor.numel()
    shape[axis] = 1
    own = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    return View(Buffer(tensor.dtype, step), tensor.dtype, tuple(shape), own, 0, axis)


def replaced(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Replace the things of one kind in the arguments of an operation. It is much quicker than a pytree."""
    if type(nest) is dict:
        return {name: replaced(one, kind, replace) for name, one in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)([replaced(one, kind, replace) for one in nest])
    return replace(nest) if isinstance(nest, kind) else nest
