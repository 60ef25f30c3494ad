"""What LoRA adds to a linear layer, as one op that lowering finds in a recording."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear

from .base import Op


@dataclass(frozen=True)
class LowRank(Op):
    """`x @ down.T @ up.T * scale`, in the dtype of the factors.

    Its arguments are `x`, `choices`, `down`, `up` and `owners`. With `[tokens, 1]` choices, the factors
    hold several adapters side by side, and a token uses only the ranks whose owner it has chosen.
    """

    scale: float

    is_tokenwise = True
    axes = (0, 0)

    def run(self, pack: Any, *tensors: Any) -> torch.Tensor:
        x, choices, down, up, owners = tensors
        small = linear(x.to(down.dtype), down)
        return (
            linear(small if choices is None else small.where(choices == owners, 0), up) * self.scale
        )

    def blank(self, *tensors: Any) -> torch.Tensor:
        return tensors[3].new_zeros((len(tensors[0]), len(tensors[3])))
