"""Attention over each token's exact span: no mask, no padding, and each key read from memory once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..portable import Attention, Call, Reach, Shared
from .block import block_kernel
from .decode import decode_kernel
from .simd import PANEL

DTYPES = (torch.float32, torch.bfloat16)
MIN_COLUMNS_APART = 128  # a prefix this long, with users enough to fill a panel, is worth a call of its own


class _Pieces(NamedTuple):
    """What the tokens of a decode read. The same for all layers with one window."""

    table: np.ndarray  # see `decode_kernel`
    longest: int
    apart: list[int]  # the prefixes that are left out of it


class SpanAttention(Attention):
    """The cache's stripes are contiguous, and so is `call.output`; the kernels rely on both."""

    output_dtype = torch.float32

    def __init__(self, dtype: torch.dtype = torch.float32, softcap: float | None = None) -> None:
        """Given what a model's layers are expected to ask for."""
        self.threads = torch.get_num_threads()
        if dtype in DTYPES and softcap is None:
            self.min_tokens_in_place = 16

    @staticmethod
    def serves(call: Call) -> bool:
        query = call.query
        rows_are_dense = query.stride(3) == call.key.stride(3) == call.value.stride(3) == 1
        return call.softcap is None and query.is_cpu and query.dtype in DTYPES and rows_are_dense

    def decode(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, prefixes: Sequence[Shared] = ()
    ) -> None:
        if not self.serves(call):
            return super().decode(call, keys, values, reach, prefixes)
        _, heads, capacity, key_dim = keys.shape
        group, log_sum = call.query.shape[1] // heads, _log_sum(call)
        pieces = reach.built(("pieces", group), lambda: _pieces(reach, [shared.reach for shared in prefixes], group))
        stripes = [(keys.data_ptr(), values.data_ptr(), capacity)]
        stripes += [(shared.keys.data_ptr(), shared.values.data_ptr(), shared.keys.shape[2]) for shared in prefixes]
        new = [(tensor.data_ptr(), *tensor.stride()[1:3]) for tensor in (call.query, call.key, call.value)]
        decode_kernel(keys.dtype is torch.bfloat16, group, key_dim, values.shape[3])(
            *new, np.array(stripes), heads, pieces.table, pieces.longest,
            float(call.scale), call.output.data_ptr(), log_sum.data_ptr(), self.threads,
        )  # fmt: skip
        self.merge(call, [prefixes[index] for index in pieces.apart])

    def block(self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, merge: bool) -> None:
        if not self.serves(call):
            return super().block(call, keys, values, reach, merge)
        heads, capacity, key_dim = keys.shape
        sizes = heads, call.query.shape[1] // heads, capacity, key_dim, values.shape[2]
        log_sum = _log_sum(call)
        block_kernel(keys.dtype is torch.bfloat16)(
            call.query.data_ptr(), call.query.stride()[1:3], keys.data_ptr(), values.data_ptr(), sizes, reach.tokens,
            reach.first, reach.last, float(call.scale), call.output.data_ptr(), log_sum.data_ptr(), merge, self.threads,
        )  # fmt: skip


def _pieces(own: Reach, prefixes: list[Reach], group: int) -> _Pieces:
    assert own.rows is not None
    table = np.zeros((len(own.tokens), 1 + len(prefixes), 4), np.int64)
    table[:, 0, 1], table[:, 0, 2], table[:, 0, 3] = own.rows, own.first, own.last - own.first
    used, apart = np.ones(len(table), np.int64), []
    for index, prefix in enumerate(prefixes):
        tokens, columns = prefix.tokens, prefix.last - prefix.first
        if len(tokens) * group >= PANEL and columns.max() >= MIN_COLUMNS_APART:
            apart.append(index)
        else:
            table[tokens, used[tokens]] = np.stack([tokens * 0 + 1 + index, tokens * 0, prefix.first, columns], 1)
            used[tokens] += 1
    return _Pieces(np.ascontiguousarray(table[:, : used.max()]), int(table[:, :, 3].sum(1).max()), apart)


def _log_sum(call: Call) -> torch.Tensor:
    return call.output.new_empty(call.output.shape[1:3]) if call.log_sum is None else call.log_sum
