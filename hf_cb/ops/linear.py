"""The ops of linear layers and of LoRA, which lowering finds among PyTorch's operations in a recording."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.functional import linear

from ..model import compat
from .base import Op

if TYPE_CHECKING:
    from .pack import Pack

DUMMY_OUTPUTS = 70  # of a weight, on which a kernel is checked


@dataclass(frozen=True)
class Linear(Op):
    """The product `x @ weight.T + bias`. Its arguments have one dtype, and dense rows."""

    is_tokenwise = True

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        return library_product(*tensors)

    def blank(self, *tensors: Any) -> torch.Tensor:
        x, weight, *_ = tensors
        return x.new_zeros((len(x), len(weight)))

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        x, *others = super().dummy_arguments(tokens, *tensors)
        return x, *(None if one is None else one[:DUMMY_OUTPUTS] for one in others)


@dataclass(frozen=True)
class LowRank(Op):
    """LoRA's term `x @ down.T @ up.T * scale`, in the dtype of the factors.

    Its arguments are `x`, `choices`, `down`, `up` and `owners`. With `[tokens, 1]` choices, the factors
    hold several adapters side by side, and a token uses only the ranks whose owner it has chosen.
    """

    scale: float

    is_tokenwise = True
    axes = (0, 0)

    def run(self, pack: Any, *tensors: Any) -> torch.Tensor:
        x, choices, down, up, owners = tensors
        small = linear(x.to(down.dtype), down)
        own = small if choices is None else small.where(choices == owners, 0)
        return linear(own, up) * self.scale

    def blank(self, *tensors: Any) -> torch.Tensor:
        return tensors[3].new_zeros((len(tensors[0]), len(tensors[3])))


DTYPES = (torch.float32, torch.bfloat16)


class Scaling(NamedTuple):
    """The way from the integers of a quantised weight to its numbers: `(integer - zero) * scale`.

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
    """Multiply with oneDNN, if it can. With the operands swapped, it lays out the small one anew, not the weight."""
    has_it = torch.backends.mkldnn.is_available() and x.numel() > x.shape[-1]
    if not (has_it and (x.dtype is torch.float32 or compat.onednn_has_bfloat16())):
        return linear(x, weight, bias)
    swapped = compat.onednn_product(x.reshape(-1, x.shape[-1]), None)(weight)
    result = swapped.T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)
