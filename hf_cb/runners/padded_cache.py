"""The strip and the store, shown to a model's own attention as one left-padded cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import LinearAttentionLayer

from ..cache import Pools, TrimmableLayer, TrimmableStaticCache
from ..cache.memory import upload
from ..core.window import Window
from ..model import compat
from ..ops.plain.attention import strip_columns, write
from ..ops.plain.attention_call import AttentionCall
from ..scheduling.block_table import BlockTable
from .base import LengthWatch

TENSORS = ("conv_states", "recurrent_states")
FLAGS = (
    "is_conv_states_initialized is_recurrent_states_initialized has_previous_state conv_kernel_size"
)
# A sparse indexer's keys count from a row's first real token, so they too go with the row as a state.
INDEXED = ("compressed_states", "compression_tails")
_WITH_INDEXER = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
# A model's recurrent state, for one row or for many: layer -> attribute -> key -> value.
State = dict[int, dict[str, dict[int, Any]]]


class _IndexedLayer(TrimmableLayer):
    """A layer with our keys and values, and stock's cache for a sparse indexer."""

    def __init__(self, stock: Any) -> None:
        super().__init__(1, getattr(stock, "sliding_window", None))
        self.compressed_states: dict[str, torch.Tensor] = {}
        self.compression_tails: dict[str, torch.Tensor] = {}
        self.record_past = False


class PaddedCache(TrimmableStaticCache):
    """The cache of one pass.

    Its layers track the masks and the recurrent state, and the pools hold the keys.
    """

    def __init__(self, config: PreTrainedConfig, pools: Pools, watch: LengthWatch | None) -> None:
        """Make the cache. With a `watch`, masks learn the true length, and the model whatever the watch says."""
        super().__init__(config, max_cache_len=1)
        self.pools, self.watch, self.past = pools, watch, 0
        # Eager attention folds rows and heads into one axis, which a view of the strip cannot do.
        self.takes_views = compat.attention_name(config) != "eager"
        self.attends = any(isinstance(layer, TrimmableLayer) for layer in self.layers)
        self.recurrent = {
            index: layer
            for index, layer in enumerate(self.layers)
            if isinstance(layer, LinearAttentionLayer | _IndexedLayer)
        }

    def _twin_of(self, layer: Any, max_cache_len: int) -> Any:
        if any(type(layer) is getattr(cache_utils, name, None) for name in _WITH_INDEXER):
            return _IndexedLayer(layer)
        return super()._twin_of(layer, max_cache_len)

    def prepare(self, past: int, block_table: Callable[[Window], BlockTable]) -> None:
        """Get ready for a pass in which the longest row has `past` tokens behind it."""
        self.past, self.block_table = past, cache(block_table)
        for layer in self.layers:
            if isinstance(layer, TrimmableLayer):
                layer.length = past

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        books = self.layers[layer_idx]
        block_table = self.block_table(Window(books.sliding_window))
        books.length += key.shape[2]
        if block_table.decoding:  # the rows become the tokens of a pack
            key, value = key.transpose(0, 2), value.transpose(0, 2)
        layer = self.pools.layer(layer_idx, block_table, key, value)
        call = AttentionCall(key, key.to(layer.keys.dtype), value, 1.0)
        write(call, layer.keys, layer.values, block_table)
        padded = partial(_padded, block_table=block_table, may_be_strided=self.takes_views)
        return padded(layer.keys), padded(layer.values)

    def update_compressed_states(
        self, states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        update = cache_utils.DynamicCompressedLayer.update_compressed_states
        return update(self.layers[layer_idx], states, *args, **kwargs)

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Any:
        return self.layers[layer_idx].compression_tails.get(name)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.watch.answer(self.past) if self.watch else super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.past

    def state(self, row: int | None = None) -> State:
        """Return the state of all rows as it lies, or a copy of one row's."""

        def part(value: Any) -> Any:
            is_cut = row is not None and torch.is_tensor(value)
            return value.narrow(0, row, 1).clone() if is_cut else value

        return {
            index: {
                name: {key: part(value) for key, value in getattr(layer, name).items()}
                for name in (*TENSORS, *FLAGS.split(), *INDEXED)
                if hasattr(layer, name)
            }
            for index, layer in self.recurrent.items()
        }

    def load(self, states: list[State], rows: torch.Tensor | None = None) -> None:
        """Take a copy of these states, end to end, or of those `rows` of that."""
        for index, layer in self.recurrent.items():
            for name, values in states[0][index].items():
                setattr(layer, name, dict(values))
                for key, tensor in values.items() if name in (*TENSORS, *INDEXED) else ():
                    if tensor is not None:
                        joined = _joined([state[index][name][key] for state in states])
                        chosen = joined if rows is None else joined[rows.to(joined.device)]
                        getattr(layer, name)[key] = chosen


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """Join the states of rows. An indexer's may differ in length, and are filled up with zeros."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    return pad_sequence([row for part in parts for row in part], batch_first=True)


def _padded(buffer: torch.Tensor, block_table: BlockTable, may_be_strided: bool) -> torch.Tensor:
    """Return `[rows, heads, columns, dim]`: a view of the strip, or else a copy for one layer's use."""
    if block_table.rectangle and may_be_strided:
        return strip_columns(buffer, block_table).transpose(0, 1)
    heads, size, dim = buffer.shape

    def index() -> torch.Tensor:  # padding repeats a row's own first key
        ends, columns = np.cumsum(block_table.sizes)[:, None], block_table.sizes.max()
        seen = np.maximum(ends - columns + np.arange(columns), ends - block_table.sizes[:, None])
        starts = torch.arange(heads, device=buffer.device)[:, None] * size
        return (upload(block_table.slots[seen], buffer.device)[:, None] + starts).flatten()

    chosen = block_table.built(("padded", heads, buffer.device), index)
    return buffer.view(-1, dim).index_select(0, chosen).view(len(block_table.sizes), heads, -1, dim)
