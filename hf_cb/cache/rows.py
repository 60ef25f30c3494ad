"""Keeps a runner's layers in step with the schedule.

Every column outside a span holds zeros. Masks alone would not do: a masked NaN is still a NaN.
"""

from __future__ import annotations

import time

import torch

from ..core.stats import Stats
from ..scheduling.scheduler import Plan, Span
from .memory import free_bytes
from .trimmable import TrimmableLayer

# Budgets up to this are allocated at once. Larger ones are seldom used up, so there the cache grows with the front.
RESERVED_COLUMNS = 512


class RowCache:
    def __init__(self, stats: Stats, rows: int = 0, capacity: int = 0) -> None:
        self.stats = stats
        self.rows = rows
        self.capacity = capacity
        self.layers: dict[int, TrimmableLayer] = {}
        self.nbytes = 0

    def layer(
        self, index: int, keys: torch.Tensor, values: torch.Tensor, empty: TrimmableLayer | None = None
    ) -> TrimmableLayer:
        """The layer at `index`, allocated on first use: only the keys can tell its shape, dtype and device."""
        if index not in self.layers:
            layer = empty or TrimmableLayer()
            layer.allocate(keys, values, self.rows, self.capacity)
            self.layers[index] = layer
            self.nbytes += _size(layer)
        return self.layers[index]

    def follow(self, plan: Plan) -> None:
        """Clear, move, trim and grow, so that every decoding row's span ends just before the front."""
        rows, capacity = self._size_for(plan)
        if plan.freed or plan.shift or (rows, capacity) != (self.rows, self.capacity):
            started = time.perf_counter()
            self._check_room(rows, capacity)
            self.rows, self.capacity = rows, capacity
            live = [Span(row, start, end - 1) for row, start, end in map(plan.span, plan.decoding)]
            for layer in self.layers.values():
                layer.max_cache_len = capacity
                for stripes in layer.stripes:
                    for span in plan.freed:
                        stripes.clear(span)
                    self.stats.trim_bytes_moved += sum(stripes.move(span, row) for span, row in plan.moves)
                    self.stats.trim_bytes_moved += stripes.shift(plan.shift, rows, capacity, live)
            self.nbytes = sum(map(_size, self.layers.values()))
            self.stats.trim_count += plan.shift > 0
            self.stats.trim_seconds += time.perf_counter() - started
        self.stats.cache_capacity = max(self.stats.cache_capacity, capacity)

    def _size_for(self, plan: Plan) -> tuple[int, int]:
        rows = self.rows
        if plan.rows_wanted > rows:  # doubling spares a copy per request when they come one by one
            rows = max(plan.rows_wanted, min(2 * rows, rows + 8))
        if plan.front < self.capacity:
            return rows, self.capacity
        if plan.columns_wanted <= plan.front + 1 + RESERVED_COLUMNS:
            return rows, plan.columns_wanted
        return rows, plan.front + 32 + min(plan.front // 2, RESERVED_COLUMNS - 32)

    def _check_room(self, rows: int, capacity: int) -> None:
        """A CPU out of memory kills the process and raises nothing, so look before growing."""
        stripes = next((layer.stripes[0] for layer in self.layers.values()), None)
        if stripes and stripes.buffer.is_cpu and rows * capacity > self.rows * self.capacity:
            extra = self.nbytes * (rows * capacity / (self.rows * self.capacity) - 1)
            if extra > free_bytes(stripes.buffer.device):
                raise MemoryError(f"no room for a cache of {rows} rows and {capacity} columns")


def _size(layer: TrimmableLayer) -> int:
    return sum(stripes.buffer.nbytes for stripes in layer.stripes)
