"""Attention over each token's exact extents: no mask, no padding, no copy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ...scheduling.reach import Reach
from ...scheduling.slots import spread
from ..base import Call
from ..portable import Portable
from .block import block_kernel
from .decode import decode_kernel
from .simd import PANEL

MIN_KEYS_APART = 128  # a shared start this long, with rows enough to fill a panel, goes as a block


class _Tables(NamedTuple):
    """See the two kernels."""

    rows: np.ndarray
    longest: int
    panels: np.ndarray
    tokens: np.ndarray


class CpuBackend:
    dense = False
    min_tokens_in_place = 16
    tokens_per_step = 512  # more would only push the activations out of the processor's cache

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()

    @staticmethod
    def serves(dtype: torch.dtype, softcap: float | None) -> bool:
        return softcap is None and dtype in (torch.float32, torch.bfloat16)

    def attend(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach
    ) -> torch.Tensor:
        if not (keys.is_cpu and self.serves(keys.dtype, call.softcap)):
            return Portable().attend(call, keys, values, reach)
        new = [
            t if t.stride(3) == 1 else t.contiguous() for t in (call.query, call.key, call.value)
        ]
        query, key, value = ((t.data_ptr(), t.stride(1), t.stride(2)) for t in new)
        (heads, slots, key_dim), value_dim = keys.shape, values.shape[2]
        _, query_heads, count, _ = call.query.shape
        group, is_half = query_heads // heads, keys.dtype is torch.bfloat16
        tables = reach.built(("cpu", group), lambda: _tables(reach, group))
        output = keys.new_empty((1, count, query_heads, value_dim), dtype=torch.float32)
        log_sum = output.new_empty((count, query_heads))
        layer = keys.data_ptr(), values.data_ptr()
        results = float(call.scale), output.data_ptr(), log_sum.data_ptr(), self.threads

        decode_kernel(is_half, group, key_dim, value_dim)(
            query, key, value, (*layer, slots), heads,
            reach.writes, tables.rows, reach.extents, tables.longest, *results,
        )  # fmt: skip
        if len(tables.panels):
            sizes = heads, group, slots, key_dim, value_dim
            block = tables.panels, tables.tokens, reach.extents
            block_kernel(is_half)(query, *layer, sizes, *block, *results)
        if call.sinks is not None:
            output.mul_(torch.sigmoid(log_sum - call.sinks.float())[..., None])
        return output.to(values.dtype)


def _tables(reach: Reach, group: int) -> _Tables:
    n, bounds = reach.decoding, reach.extent_bounds
    rows = np.stack([bounds[:n], bounds[1 : n + 1]], axis=1)
    # A block is a run of `tokens` with its extents: each prompt, then each group's common start.
    tokens = [np.arange(n, len(reach.positions))]
    blocks = [np.stack([reach.counts[n:], bounds[n:-1], bounds[n + 1 :], bounds[n:-1] * 0], axis=1)]
    for members, common in reach.common_starts(-(-PANEL // group), MIN_KEYS_APART):
        start = bounds[members[0]]
        tokens.append(members)
        blocks.append(np.array([[len(members), start, start + common, 1]]))
        rows[members, 0] += common

    listed, table = np.concatenate(tokens), np.concatenate(blocks)
    lanes = table[:, 0] * group
    counts = -(-lanes // PANEL)
    block, within = np.repeat(np.arange(len(table)), counts), spread(counts * 0, counts) * PANEL
    starts, widths = (
        (np.cumsum(lanes) - lanes)[block] + within,
        (lanes[block] - within).clip(0, PANEL),
    )
    panels = np.column_stack([starts, widths, table[block, 1:]])[::-1]  # last tokens take longest
    sights = np.column_stack([listed, reach.first[listed], reach.positions[listed]])
    longest = int(reach.sizes[:n].max(initial=0))
    return _Tables(rows, longest, np.ascontiguousarray(panels), sights)
