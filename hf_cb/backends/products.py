"""This module calls a library's matrix product, for what our own kernel does not serve."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from ..model import compat

DTYPES = (torch.float32, torch.bfloat16)
Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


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
