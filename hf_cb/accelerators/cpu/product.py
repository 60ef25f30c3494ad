"""`x @ weight.T + bias` in float32, on weights laid out in panels.

Most checkpoints are trained in bfloat16, so the lower half of each float32 weight is zero. Those are stored without
it: half the memory to copy and to read on every step, and exactly the same numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange

from .simd import PANEL, advance, floats, helper, kernel, pointer, words
from .tile import TILE_ROWS, times_panel


@helper
def _multiply_share(
    x: Any, rows: int, depth: int, panels: Any, count: int, bias: Any, out: Any, thread: int, threads: int
) -> None:
    """Each thread takes an equal run of (panel, tile of rows) pairs."""
    tiles = -(-rows // TILE_ROWS)
    unit, end = count * tiles * thread // threads, count * tiles * (thread + 1) // threads
    while unit < end:
        index, tile = unit // tiles, unit % tiles
        taken = min(tiles - tile, end - unit)
        first, unit = tile * TILE_ROWS, unit + taken
        a, height = advance(x, first * depth), min(taken * TILE_ROWS, rows - first)
        b, target = advance(panels, index * depth * PANEL), advance(out, (first * count + index) * PANEL)
        times_panel(
            a,
            height,
            depth,
            1,
            b,
            depth,
            advance(bias, index * PANEL),
            target,
            count * PANEL,
            advance(b, depth * PANEL),
        )


@cache
def _multiply(is_half: bool) -> Any:
    def multiply(x: int, rows: int, depth: int, panels: int, count: int, bias: int, out: int, threads: int) -> None:
        for thread in prange(threads):
            weights = pointer(panels, is_half)
            _multiply_share(
                floats(x), rows, depth, weights, count, floats(bias), floats(out), np.int64(thread), threads
            )

    return kernel(multiply)


@helper
def _lay_out_panel(weights: Any, row_step: int, step: int, depth: int, panel: Any, is_half: bool) -> int:
    dropped = 0
    for block in range(0, depth, 16):  # one cache line of each row at a time
        for lane in range(PANEL // 2):
            for k in range(block, min(block + 16, depth)):
                low, high = weights[lane * row_step + k * step], weights[(lane + PANEL // 2) * row_step + k * step]
                if is_half:
                    panel[k * PANEL // 2 + lane] = low >> 16 | high & 0xFFFF0000
                    dropped |= (low | high) & 0xFFFF
                else:
                    panel[k * PANEL + lane], panel[k * PANEL + lane + PANEL // 2] = low, high
    return dropped


@kernel
def _lay_out(source: int, row_step: int, step: int, count: int, depth: int, target: int, is_half: bool) -> int:
    """Returns a number above 0 if `is_half` dropped any bit."""
    dropped = 0
    for index in prange(count):
        weights = advance(words(source), index * PANEL * row_step)
        panel = advance(words(target), index * depth * (PANEL // 2 if is_half else PANEL))
        dropped += _lay_out_panel(weights, row_step, step, depth, panel, is_half)
    return dropped


class PanelProduct:
    """The products of one input with one or more `[outputs, inputs]` weights, side by side."""

    def __init__(self, weights: list[torch.Tensor], biases: list[torch.Tensor | None]) -> None:
        self.depth, self.threads = weights[0].shape[1], torch.get_num_threads()
        widths = [-(-len(weight) // PANEL) * PANEL for weight in weights]
        self.width = sum(widths)
        self.columns = [slice(sum(widths[:i]), sum(widths[:i]) + len(weight)) for i, weight in enumerate(weights)]
        # Each weight's outputs, and between them any padding up to a whole panel.
        pieces = [size for w, width in zip(weights, widths, strict=True) for size in (len(w), width - len(w))]
        self._pieces, self._step = (pieces, 2) if any(pieces[1::2]) else (pieces[::2], 1)
        self.bias = torch.zeros(self.width, dtype=torch.float32, device="cpu")
        for columns, bias in zip(self.columns, biases, strict=True):
            if bias is not None:
                self.bias[columns] = bias
        is_half = self._pack(weights, is_half=True)
        if not is_half:
            self._pack(weights, is_half=False)
        self._kernel = _multiply(is_half)
        self._fixed = self.depth, self.panels.data_ptr(), self.width // PANEL, self.bias.data_ptr()

    def _pack(self, weights: list[torch.Tensor], is_half: bool) -> bool:
        dtype = torch.bfloat16 if is_half else torch.float32
        self.panels = self.bias.new_empty(self.width * self.depth, dtype=dtype)
        for columns, weight in zip(self.columns, weights, strict=True):
            weight, whole = weight.float(), len(weight) // PANEL * PANEL
            parts = [(0, weight[:whole])]
            if whole < len(weight):
                parts.append((whole, F.pad(weight[whole:], (0, 0, 0, whole + PANEL - len(weight)))))
            for row, part in parts:
                target = self.panels.data_ptr() + (columns.start + row) * self.depth * dtype.itemsize
                if _lay_out(part.data_ptr(), *part.stride(), len(part) // PANEL, self.depth, target, is_half):
                    return False
        return True

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        if x.dtype is not torch.float32:
            return [result.to(x.dtype) for result in self(x.float())]
        out = x.new_empty((*x.shape[:-1], self.width))
        self._kernel(x.data_ptr(), x.numel() // self.depth, *self._fixed, out.data_ptr(), self.threads)
        return (out,) if len(self._pieces) == 1 else out.split_with_sizes(self._pieces, -1)[:: self._step]
