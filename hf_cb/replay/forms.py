"""What a recording relies on in a tensor. Its kernels get addresses, and can check nothing."""

from __future__ import annotations

from typing import NamedTuple

import torch


class TensorForm(NamedTuple):
    """All of a tensor but its values and its address."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it has none, as a sparse tensor

    def fits(self, tensor: torch.Tensor, free_axis: int | None = None) -> bool:
        """Whether the tensor has this form, or else differs only in the length of `free_axis`.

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
