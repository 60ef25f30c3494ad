"""The arguments of attention, and what a kernel may take for granted about them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...scheduling.block_table import BlockTable


class AttentionCall(NamedTuple):
    """The arguments for the attention of one layer in one pass."""

    query: torch.Tensor  # [1, heads, tokens, dim], as the model hands them over
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, one more score, which has no value
    # Added to the scores, by how far the key lies after the query: a contiguous float32
    # [heads, distances], with 0 in the middle. Never together with `softcap`.
    bias: torch.Tensor | None = None


def is_regular(call: AttentionCall) -> bool:
    """Tell whether the call's tensors agree in their sizes, dtype and device, with none to broadcast."""
    query, key, value, _, _, sinks, bias = call
    if not query.ndim == value.ndim == 4:
        return False
    (rows, heads, tokens, dim), shared = query.shape, value.shape[1]
    dtype, device = value.dtype, value.device
    if sinks is not None and (sinks.shape != (heads,) or sinks.device != device):
        return False
    if bias is not None and not (
        bias.shape[:-1] == (heads,)
        and bias.dtype is torch.float32
        and bias.device == device
        and bias.is_contiguous()
    ):
        return False
    return (
        rows == 1
        and heads % shared == 0
        and key.shape == (1, shared, tokens, dim)
        and value.shape[:3] == (1, shared, tokens)
        and query.dtype is key.dtype is dtype
        and query.device == key.device == device
    )


def has_distances(bias: torch.Tensor, block_table: BlockTable) -> bool:
    """Tell whether a call's `bias` has a term for any two positions of the pass."""
    length = block_table.built("length", lambda: int(block_table.extents[:, 1:].sum(1).max()))
    return bias.shape[1] >= 2 * length - 1
