"""Attention, the op that keeps the rows of a pass apart. `interface.py` patches it in."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..core.source import SourceView, Visibility
from .base import Op, noise
from .plain.attention import attend, write
from .plain.attention_call import AttentionCall

if TYPE_CHECKING:
    from .pack import Pack

DUMMY_DISTANCES = 801  # of a made-up bias; more than any made-up pass needs


@dataclass(frozen=True)
class Attention(Op):
    """The storing of a layer's new keys and values, and each token's attention to its own row.

    Its arguments are an `AttentionCall`'s query, key, value, sinks and bias. Its state is the pack's pools.
    """

    layer: int
    visibility: Visibility
    scale: float
    softcap: float | None
    only_stores: bool = False  # nobody reads its result

    axes = (2, 2, 2)
    result_axis = 1

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        query, key, value, sinks, bias = tensors
        call = AttentionCall(query, key, value, self.scale, self.softcap, sinks, bias)
        block_table = pack.block_table(self.visibility)
        layer = pack.pools.layer(self.layer, block_table, key, value)
        if self.only_stores:
            write(call, layer.keys, layer.values, block_table)
            return value.new_empty(_result_shape(query, value))
        return attend(call, layer.keys, layer.values, block_table)

    def blank(self, *tensors: Any) -> torch.Tensor:
        query, _, value, *_ = tensors
        return value.new_zeros(_result_shape(query, value))

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        *states, sinks, bias = tensors
        states = [t if t.stride(3) == 1 else t.contiguous() for t in states]
        return *states, None if sinks is None else sinks.float().contiguous(), bias

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        *others, bias = super().dummy_arguments(tokens, *tensors)
        return *others, None if bias is None else noise(len(bias), DUMMY_DISTANCES).to(bias)

    @property
    def variety(self) -> Hashable:
        visibility = self.visibility if isinstance(self.visibility, SourceView) else None
        return bool(self.softcap), visibility, self.only_stores

    @property
    def has_result(self) -> bool:
        return not self.only_stores


def _result_shape(query: torch.Tensor, value: torch.Tensor) -> tuple[int, ...]:
    return 1, query.shape[2], query.shape[1], value.shape[3]
