"""The product of each token with a weight, which a recording shows as one of PyTorch's operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .base import Op
from .plain.products import library_product

if TYPE_CHECKING:
    from .pack import Pack

SAMPLE_OUTPUTS = 70  # of a weight, on which a kernel is checked


@dataclass(frozen=True)
class Linear(Op):
    """This op computes `x @ weight.T + bias`. Its arguments have one dtype, and dense rows."""

    is_tokenwise = True

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        return library_product(*tensors)

    def blank(self, *tensors: Any) -> torch.Tensor:
        x, weight, *_ = tensors
        return x.new_zeros((len(x), len(weight)))

    def sample(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        x, *others = super().sample(tokens, *tensors)
        return x, *(None if one is None else one[:SAMPLE_OUTPUTS] for one in others)
