"""The strip as a transformers `Cache`, for use in stock `generate`."""

from __future__ import annotations

import operator
from typing import Any

import torch
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, LinearAttentionLayer

from ..scheduling.slots import Strip
from .memory import zeros


class TrimmableLayer(CacheLayerMixin):
    """The keys and values of one layer, of which the first `length` columns are in use."""

    is_croppable = True

    def __init__(self, max_cache_len: int = 0, sliding_window: int | None = None) -> None:
        self.max_cache_len = max_cache_len
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.length = 0
        self._strip = Strip()  # with a row for each head of each row of the batch
        self._buffers: list[torch.Tensor] = []  # keys, then values
        self._views: list[torch.Tensor] = []  # of those, as [rows, heads, capacity, dim]

    @property
    def is_initialized(self) -> bool:
        return bool(self._views)

    @property
    def keys(self) -> torch.Tensor | None:
        return self._views[0][:, :, : self.length] if self._views else None

    @property
    def values(self) -> torch.Tensor | None:
        return self._views[1][:, :, : self.length] if self._views else None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        rows, heads = key_states.shape[:2]
        strip = Strip(rows * heads, self.max_cache_len)
        self._buffers = [
            zeros((strip.size, s.shape[3]), like=s) for s in (key_states, value_states)
        ]
        self._look_at(strip, heads)

    def _look_at(self, strip: Strip, heads: int) -> None:
        slots = slice(strip.offset, strip.slot(strip.rows, 0))
        self._strip = strip
        self._views = [b[slots].unflatten(0, (-1, heads, strip.capacity)) for b in self._buffers]

    def _hold(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Put these keys and values, and nothing else, into new buffers."""
        self.lazy_initialization(keys, values)
        self.length = 0
        self.update(keys, values)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, _, count, _ = key_states.shape
        end = self.length + count
        if end > self.max_cache_len:
            raise ValueError(
                f"the cache needs {end} columns but has max_cache_len={self.max_cache_len}; "
                "make it larger, or call trim_left()"
            )
        if not self._views:
            self.lazy_initialization(key_states, value_states)
        _, first = self.get_mask_sizes(count)
        keys, values = (view[:rows] for view in self._views)
        keys[:, :, self.length : end] = key_states
        values[:, :, self.length : end] = value_states
        self.length = end
        return keys[:, :, first:end], values[:, :, first:end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = max(self.length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self.length + query_length - first, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.max_cache_len

    def trim_left(self, columns: int) -> int:
        """Drop the first columns, and return the bytes that had to move."""
        if not self._views:
            return 0
        if shifted := self._strip.at(self._strip.offset + columns):
            self.length -= columns
            self._look_at(shifted, self._views[0].shape[1])
            return 0
        keys, values = (view[:, :, columns : self.length] for view in self._views)
        self._hold(keys, values)
        return keys.nbytes + values.nbytes

    def reset(self) -> None:
        self._buffers, self._views, self.length = [], [], 0

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove`. A positive number is the length to keep, as older transformers has it."""
        keep = tokens_to_remove if tokens_to_remove > 0 else self.length + tokens_to_remove
        self.length = max(min(keep, self.length), 0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self._views:
            used = [view[:, :, : self.length] for view in self._views]
            keys, values = (states[beam_idx.to(states.device)] for states in used)
            if len(keys) != len(used[0]):
                self.lazy_initialization(keys, values)
            self.length = 0
            self.update(keys, values)

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._views:
            self.reorder_cache(torch.arange(len(self._views[0])).repeat_interleave(repeats))


class TrimmableHybridLayer(TrimmableLayer, LinearAttentionLayer):
    """A layer that has both attention and recurrent state."""

    is_compileable = False
    is_croppable = False

    def __init__(
        self, max_cache_len: int, sliding_window: int | None, number_of_states: int
    ) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        TrimmableLayer.__init__(self, max_cache_len, sliding_window)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        # As in stock's hybrid layers, keys and values come by position and recurrent states by name.
        base = TrimmableLayer if args else LinearAttentionLayer
        base.lazy_initialization(self, *args, **kwargs)

    def reset(self) -> None:
        TrimmableLayer.reset(self)
        LinearAttentionLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        TrimmableLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        TrimmableLayer.reorder_cache(self, beam_idx)
        LinearAttentionLayer.reorder_cache(self, beam_idx)

    batch_select_indices = reorder_cache


class TrimmableStaticCache(Cache):
    """A cache that allocates `max_cache_len` columns once, and drops its oldest without moving the rest."""

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        if operator.index(max_cache_len) < 1:
            raise ValueError(f"max_cache_len must be at least 1, not {max_cache_len}")
        layers = DynamicCache(config=config).layers
        super().__init__(layers=[self._twin_of(layer, max_cache_len) for layer in layers])

    def _twin_of(self, layer: Any, max_cache_len: int) -> Any:
        """Make our layer for one of stock's. Its type must match exactly, since a subclass may hold more state."""
        kind, window = type(layer), getattr(layer, "sliding_window", None)
        if kind in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            return TrimmableLayer(max_cache_len, window)
        if kind in (
            cache_utils.LinearAttentionAndFullAttentionLayer,
            cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
        ):
            return TrimmableHybridLayer(max_cache_len, window, layer.number_of_states)
        if kind in (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None)):
            return layer  # it has no columns
        raise ValueError(
            f"TrimmableStaticCache cannot hold a {kind.__name__}; use the model's default cache"
        )

    def trim_left(self, columns: int) -> int:
        """Drop the first `columns` columns of every row, and return the bytes that had to move (usually none).

        Cut the same columns from your attention mask, and pass `position_ids` from then on: positions do not shift.
        """
        layers = [layer for layer in self.layers if isinstance(layer, TrimmableLayer)]
        length = max((layer.length for layer in layers), default=0)
        if not 0 <= operator.index(columns) <= length:
            raise ValueError(
                f"cannot trim {columns} columns; the cache holds {length}, so pass 0 to {length}"
            )
        return sum(layer.trim_left(columns) for layer in layers)
