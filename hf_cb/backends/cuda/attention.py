"""This back end attends over each token's exact extents, in four launches at most."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ...cache.memory import upload
from ...ops.attention import Attention
from ...ops.pack import Pack
from ...ops.plain.call import Call, fits
from ...ops.steps import Kernel
from ..base import Registry
from . import kernels
from .tables import TILE_TOKENS, Room, packed, tables_of

PARTS_AT_ONCE = 8


KERNELS = Registry()


@KERNELS.add(Attention)
class AttentionKernel(Kernel):
    def __init__(self, op: Attention, *views: Any) -> None:
        self.op = op

    def launch(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        op, (query, key, value, sinks, bias) = self.op, tensors
        call, block_table = (
            Call(query, key, value, op.scale, op.softcap, sinks, bias),
            pack.block_table(op.visibility),
        )
        layer = pack.pools.layer(op.layer, block_table, key, value)
        keys, values = layer.keys, layer.values
        if not (fits(call, keys, values, block_table) and block_table.is_causal and bias is None):
            return op.run(pack, *tensors)

        def uploaded_tables() -> Sequence[torch.Tensor]:
            tables = tables_of(block_table)
            room = Room(*map(len, tables))
            return room.split(upload(packed(tables, room), keys.device))

        tables = block_table.built(("cuda", keys.device), uploaded_tables)
        return launch(
            call, _uploaded(place_of(keys, values), keys.device), tables, block_table.decoding
        )


def place_of(keys: torch.Tensor, values: torch.Tensor) -> tuple[int, ...]:
    """See `kernels.py`. The last number only keeps the next place aligned."""
    return keys.data_ptr(), values.data_ptr(), keys.shape[1], 0


@lru_cache(maxsize=1024)
def _uploaded(place: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return upload(np.array(place, np.int64), device)


def launch(
    call: Call, place: torch.Tensor, tables: Sequence[torch.Tensor], rows: int
) -> torch.Tensor:
    """Attend by these tables. The caller has checked the call, and the cache that `place` points to.

    What it launches depends on shapes alone. At most the first `rows` tokens have parts.
    """
    tokens, parts, tiles, extents = tables
    query, key, value = (t if t.stride(3) == 1 else t.contiguous() for t in call[:3])
    _, heads, count, key_dim = query.shape
    _, key_heads, _, value_dim = value.shape
    group, dims = heads // key_heads, (key_dim, value_dim, _tile(key_dim), _tile(value_dim))
    softcap = float(call.softcap) if call.softcap else None
    output = value.new_zeros((1, count, heads, value_dim))
    log_sum = value.new_empty((count, heads), dtype=torch.float32)
    if call.sinks is not None:
        log_sum.zero_()  # padding has none, and must stay finite

    def attend(items: torch.Tensor, grid: int, *results: torch.Tensor, lanes: int = 0) -> None:
        is_wide = max(dims) * value.dtype.itemsize > 256  # shared memory bounds the tiles
        kernels.attend[len(items), grid](
            query, *query.stride()[1:3], place, tokens, items, extents, *results, float(call.scale),
            heads, group, *dims, softcap, lanes > 0, lanes or TILE_TOKENS,
            32 if is_wide else 64, num_stages=2,
        )  # fmt: skip

    with torch.cuda.device(value.device) if value.is_cuda else nullcontext():
        new = key, *key.stride()[1:3], value, *value.stride()[1:3]
        kernels.write[count, key_heads](*new, place, tokens, *dims, num_warps=1)
        if len(parts):
            partial = log_sum.new_empty((len(parts), heads, value_dim))
            sums = log_sum.new_empty((len(parts), heads))
            attend(parts, key_heads, partial, sums, lanes=_tile(group))
            kernels.merge[rows, heads](
                partial,
                sums,
                tokens,
                output,
                log_sum,
                heads,
                *dims[1::2],
                PARTS_AT_ONCE,
                num_warps=2,
            )
        if len(tiles):
            attend(tiles, heads, output, log_sum)
    if call.sinks is not None:
        output.mul_(torch.sigmoid(log_sum - call.sinks.float())[..., None])
    return output


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())
