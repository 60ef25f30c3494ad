"""The tensors behind the strip and the store, which follow the scheduler's plans."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..core.window import Window
from ..scheduling.block_table import BlockTable
from ..scheduling.plan import PoolUpdate
from ..scheduling.slots import spread
from .memory import upload, zeros
from .states import StatePool


class HeadForm(NamedTuple):
    """The form of a layer's keys, or of its values, whatever their number."""

    heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"{self.heads} heads of size {self.dim}, in {self.dtype} on {self.device}"


class LayerForm(NamedTuple):
    """The form of a layer's keys and values, checked so that a change of the model cannot write past them."""

    keys: HeadForm
    values: HeadForm

    @classmethod
    def of(cls, key: torch.Tensor, value: torch.Tensor) -> LayerForm:
        """Read the form of new keys and values, which are `[1, heads, tokens, dim]`."""
        return _form_of(key.shape, value.shape, key.dtype, value.dtype, value.device)


@lru_cache(maxsize=256)
def _form_of(
    keys: torch.Size,
    values: torch.Size,
    key_dtype: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> LayerForm:
    of_keys = HeadForm(keys[1], keys[3], key_dtype, device)
    return LayerForm(of_keys, HeadForm(values[1], values[3], dtype, device))


@dataclass(eq=False, slots=True)
class Layer:
    """One attention layer's keys and values, as a tensor of slots each."""

    window: Window
    pool: Window
    keys: torch.Tensor  # [heads, slots, dim], contiguous
    values: torch.Tensor
    form: LayerForm


class Pools:
    """The cache of one run.

    Layers with the same window form a pool, and use the same slots.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Layer] = {}
        self.sizes: dict[Window, int] = {}  # slots in each pool
        self.reserved: dict[Window, int] = {}  # slots that a pool has from its start, and keeps
        self.states = StatePool()

    def nbytes(self) -> int:
        keys = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers.values())
        return keys + self.states.nbytes()

    def token_bytes(self) -> dict[Window, int]:
        """Count what a token costs in the layers with each window."""
        found: dict[Window, int] = {}
        for layer in self.layers.values():
            size = layer.keys[:, 0].nbytes + layer.values[:, 0].nbytes
            found[layer.window] = found.get(layer.window, 0) + size
        return found

    def layer(
        self, index: int, block_table: BlockTable, key: torch.Tensor, value: torch.Tensor
    ) -> Layer:
        """Return the layer that takes these new keys and values. See `layer_of`.

        The keys may need a cast: under autocast, their dtype depends on what came before attention.
        """
        form, known = LayerForm.of(key, value), self.layers.get(index)
        if known and key.dtype is not known.keys.dtype:
            form = form._replace(keys=form.keys._replace(dtype=known.keys.dtype))
        return self.layer_of(index, block_table, form)

    def layer_of(self, index: int, block_table: BlockTable, form: LayerForm) -> Layer:
        """Return the layer of this index, which is allocated on first use: only a pass can tell its form.

        Raises a `ValueError` if it holds keys of another form, or has them in another pool.
        """
        layer = self.layers.get(index)
        if layer is None:
            size = max(self.sizes[block_table.pool], self.reserved.get(block_table.pool, 0))
            keys, values = (
                zeros((heads, size, dim), torch.empty(0, dtype=dtype, device=device))
                for heads, dim, dtype, device in form
            )
            layer = Layer(block_table.window, block_table.pool, keys, values, form)
            self.layers[index] = layer
        elif layer.form != form or layer.pool != block_table.pool:
            raise ValueError(_describe_mismatch(index, layer, form))
        return layer

    def follow(self, updates: dict[Window, PoolUpdate]) -> int:
        """Resize, move and clear, in a few operations for each layer. Return the bytes moved."""
        moved = 0
        for pool, work in updates.items():
            self.sizes[pool] = work.size
            if work.is_new or work.moves or work.cleared:
                layers = [layer for layer in self.layers.values() if layer.pool == pool]
                moved += _follow(work, layers, pool in self.reserved)
        return moved


def _describe_mismatch(index: int, layer: Layer, form: LayerForm) -> str:
    """Say how the model has changed under the keys that a layer holds."""
    if layer.form.values.dtype is not form.values.dtype:
        return (
            f"the model now computes in {form.values.dtype}, but the running requests began in "
            f"{layer.form.values.dtype}; keep autocast as it was, or call reset()"
        )
    change = "now has another attention window than the running requests began with"
    for name, now, before in zip(("keys", "values"), form, layer.form, strict=True):
        if now != before:
            change = f"now makes {name} of {now}, but the running requests began with {before}"
            break
    return f"attention layer {index} {change}; undo that change, or call reset()"


def _follow(work: PoolUpdate, layers: list[Layer], is_reserved: bool) -> int:
    moves, cleared = (
        np.array(rows, np.int64).reshape(-1, 3) for rows in (work.moves, work.cleared)
    )
    slots = [spread(moves[:, 0], moves[:, 2]), spread(moves[:, 1], moves[:, 2])]
    slots.append(spread(cleared[:, 0], cleared[:, 2]))

    @cache
    def indices(device: torch.device) -> list[torch.Tensor]:
        return [upload(some, device) for some in slots]

    # One for all layers: glibc would find no hole for each new one, and keep them all.
    scratch: dict[tuple[object, ...], torch.Tensor] = {}

    def updated(buffer: torch.Tensor) -> torch.Tensor:
        sources, targets, dead = indices(buffer.device)
        shape = len(buffer), len(sources), buffer.shape[2]
        if (kind := (shape, buffer.dtype, buffer.device)) not in scratch:
            scratch[kind] = buffer.new_empty(shape)
        moving = torch.index_select(buffer, 1, sources, out=scratch[kind]) if work.moves else None
        if work.is_new and is_reserved and work.size <= buffer.shape[1]:
            buffer[:, : work.size].zero_()
        elif work.is_new:
            buffer = zeros((len(buffer), work.size, buffer.shape[2]), buffer)
        elif work.cleared:  # a mask alone would not do: a masked NaN is still a NaN
            buffer.index_fill_(1, dead, 0)
        return buffer if moving is None else buffer.index_copy_(1, targets, moving)

    moved = 0
    for layer in layers:  # one tensor at a time, so that a new size needs room for only one more
        layer.keys = updated(layer.keys)
        layer.values = updated(layer.values)
        slot_bytes = (layer.keys.nbytes + layer.values.nbytes) // max(layer.keys.shape[1], 1)
        moved += len(slots[0]) * slot_bytes
    return moved
