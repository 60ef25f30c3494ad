"""This module calls a library's matrix product, for what our own kernel does not serve."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from ...model import compat

DTYPES = (torch.float32, torch.bfloat16)


class Scaling(NamedTuple):
    """A scaling turns the integers of a quantised weight into numbers, by `(integer - zero) * scale`.

    Both tensors are `[outputs, groups]`, and each row of integers is cut into that many equal groups.
    """

    scales: torch.Tensor
    zeros: torch.Tensor | None

    def expand(self, integers: torch.Tensor) -> torch.Tensor:
        grouped = integers.reshape(*self.scales.shape, -1).float()
        if self.zeros is not None:
            grouped -= self.zeros[..., None]
        return (grouped * self.scales[..., None]).flatten(1)


def library_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """oneDNN's, with the operands swapped: it then lays out the small one anew, not the large one."""
    has_it = torch.backends.mkldnn.is_available() and x.numel() > x.shape[-1]
    if not (has_it and (x.dtype is torch.float32 or compat.onednn_has_bfloat16())):
        return nn.functional.linear(x, weight, bias)
    swapped = compat.onednn_product(x.reshape(-1, x.shape[-1]), None)(weight)
    result = swapped.T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)
