"""Attention over each token's exact extents, in three to five launches."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cache.pools import HeadForm, LayerForm
from ...ops.attention import Attention
from ...ops.base import CannotReplay
from ...ops.plain.attention_call import AttentionCall, has_distances, is_regular
from ...ops.views import View
from ...scheduling.block_table import BlockTable
from . import attention_kernels as kernels
from .attention_tables import Work, work_of
from .gpu import Gpu
from .kernel import HALVES, KERNELS, CudaKernel, DeviceTables, HostTables, address_of
from .launches import launch, overlap, power_of_two

LOG2_E = math.log2(math.e)
MAX_SUMS = 64 * 256  # that a program holds in its registers
NO_TOKEN = (-1, 0, -1, 0, 0, 0)  # it is not stored, and sees nothing


class AttentionTiles(NamedTuple):
    """How a program takes an item. Its lanes are each member's query heads of one key head."""

    lanes: int
    columns: int  # keys in a turn
    stages: int


TILES = {
    "own": AttentionTiles(16, 64, 2),
    "shared": AttentionTiles(64, 64, 3),
    "prompt": AttentionTiles(64, 64, 3),
}


class Heads(NamedTuple):
    """The sizes of a layer's attention."""

    dtype: torch.dtype
    shared: int  # heads of keys
    group: int  # query heads for each
    key_dim: int
    value_dim: int


@cache
def tiles_for(heads: Heads, gpu: Gpu) -> dict[str, AttentionTiles] | None:
    """Cut the tiles to the device's shared memory: stages first, then depth. None if they cannot fit."""
    keys, values = (power_of_two(dim, 16) for dim in (heads.key_dim, heads.value_dim))
    least, found = power_of_two(heads.group, 16), {}
    for kind, (lanes, columns, stages) in TILES.items():
        lanes = max(min(lanes, MAX_SUMS // values), least)
        while True:
            held = lanes * (keys + columns) + stages * columns * (keys + values)
            if max(held * heads.dtype.itemsize, 4 * lanes * values) + 2048 <= gpu.shared_bytes:
                break
            if stages > 2 or (columns == 16 and stages > 1):
                stages -= 1
            elif columns > 16:
                columns //= 2
            elif lanes > least:
                lanes //= 2
            else:
                return None
        found[kind] = AttentionTiles(lanes, columns, stages)
    return found


@KERNELS.add(Attention)
def kernel_for(op: Attention, *views: Any) -> CudaKernel | None:
    states, others = views[:3], views[3:]
    if any(view.axis != 2 or view.strides[3] != 1 for view in states):
        return None
    query, key, value, *rest = (view and view.example() for view in views)
    if any(view and view.axis is not None for view in others):
        return None
    if not is_regular(AttentionCall(query, key, value, op.scale, op.softcap, *rest)):
        return None
    shared, dims = key.shape[1], (key.shape[3], value.shape[3])
    heads = Heads(value.dtype, shared, query.shape[1] // shared, *dims)
    return (
        AttentionKernel(op, heads, others[1]) if value.dtype in (*HALVES, torch.float32) else None
    )


class AttentionKernel(CudaKernel):
    """The launches that write a layer's keys and values, attend, and merge the rows' parts."""

    def __init__(self, op: Attention, heads: Heads, bias: View | None) -> None:
        self.op, self.heads, self.bias = op, heads, bias
        self.free_axes = {bias: 1} if bias else {}
        self._names = {name: (name, op.visibility, heads) for name in Work._fields}

    def bind(self, tables: HostTables) -> None:
        op, heads, pack = self.op, self.heads, tables.pack
        block_table, steps = pack.first_table(op.visibility), len(pack.positions)
        whole = block_table.built(("whole", steps), lambda: block_table.longer(steps - 1))
        if self._names["tokens"] not in tables.stepped:
            self._add_work(tables, whole, steps)
        if self.bias and not has_distances(tables.constant(self.bias), whole):
            raise CannotReplay("its table of position biases is too short")
        forms = (HeadForm(heads.shared, dim, heads.dtype, tables.device) for dim in heads[3:])
        layer = pack.pools.layer_of(op.layer, block_table, LayerForm(*forms))
        if whole.end > (slots := layer.keys.shape[1]):
            raise CannotReplay("the pass does not fit its cache")
        place = address_of(layer.keys), address_of(layer.values), slots, 0
        tables.fixed["place", op.layer] = np.array(place)

    def _add_work(self, tables: HostTables, whole: BlockTable, steps: int) -> None:
        heads, sizes, names = self.heads, tables.sizes, self._names
        block_table = tables.pack.first_table(self.op.visibility)
        if not (tiles := tiles_for(heads, tables.gpu)):
            raise CannotReplay("its attention heads are too large for the GPU's shared memory")
        if heads.dtype is torch.float32 and block_table.decoding < block_table.tokens:
            raise CannotReplay("prompts in float32 take PyTorch's attention, which is faster there")
        if block_table.tokens != tables.count or block_table.decoding > sizes.wanted:
            raise CannotReplay("the pass does not fit its cache")
        members = tiles["shared"].lanes // heads.group, tiles["prompt"].lanes // heads.group
        work, rows = work_of(block_table, whole, steps, heads.shared, members), sizes.wanted
        tables.add(names["members"], work.members, 8 * rows + 512)
        tables.add(names["extents"], work.extents, 4 * rows + 512 * sizes.has_prompts)
        tables.add(names["own"], work.own, rows + 3 * min(rows, 128))
        tables.add(names["shared"], work.shared, 256)
        tables.add(names["prompt"], work.prompt, sizes.tokens // members[1] + rows)
        tables.add_for_tokens(names["tokens"], work.tokens, NO_TOKEN)

    def launch(self, tables: DeviceTables, *tensors: Any) -> torch.Tensor:
        query, key, value, sinks, bias = tensors
        op, heads, options = self.op, self.heads, overlap(tables.gpu)
        work = Work._make(tables[name] for name in self._names.values())
        place, (_, count, tokens, _) = tables["place", op.layer], query.shape
        dims = *heads[3:], *(power_of_two(dim, 16) for dim in heads[3:])
        out = value.new_empty((1, tokens, count, heads.value_dim))

        new = key, key.stride(1), key.stride(2), value, value.stride(1), value.stride(2)
        sizes = heads.shared, power_of_two(heads.shared), heads.group, *dims
        launch(
            kernels.write, (tokens,), *new, place, work.tokens, out, *sizes, num_warps=2, **options
        )
        if op.only_stores:
            return out

        parts = value.new_empty((len(work.members), count, heads.value_dim), dtype=torch.float32)
        sums = parts.new_empty(parts.shape[:2])
        given = query, query.stride(1), query.stride(2), place, *work[:3]
        softcap = op.softcap and op.softcap * LOG2_E
        distances = 0 if bias is None else bias.shape[1]
        terms = op.scale * LOG2_E, softcap or None, bias, distances
        for kind, (lanes, columns, stages) in (tiles_for(heads, tables.gpu) or {}).items():
            if len(items := getattr(work, kind)):
                is_prompt = kind == "prompt"
                results = (out, None, sinks) if is_prompt else (parts, sums, None)
                launch(
                    kernels.attend,
                    (len(items) * heads.shared,),
                    *(*given, items, *results, *terms),
                    *(count, heads.group, *dims, is_prompt, lanes, columns),
                    num_stages=stages,
                    **options,
                )
        if len(work.members):
            rows = min(tables.sizes.wanted, tokens)
            at_once, warps = (4, 1) if rows > 16 else (32, 4)
            merging = parts, sums, work.tokens, sinks, out, count, at_once, *dims[1::2]
            launch(kernels.merge, (rows, count), *merging, num_warps=warps, **options)
        return out
