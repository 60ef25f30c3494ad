"""`x @ weight.T + bias` in float32, on weights laid out in panels.

Most checkpoints are trained in bfloat16, so the lower half of each float32 weight is zero. Those are stored without
it: half the memory to copy and to read on every step, and exactly the same numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange

from .simd import (
    LANES,
    PANEL,
    Pointer,
    advance,
    claim,
    floats,
    helper,
    kernel,
    load,
    pointer,
    silu,
    store,
    words,
)
from .tile import TILE_ROWS, times_panel

ROWS_AT_ONCE = 16 * TILE_ROWS  # they stay in the second-level cache while the panels pass
FEW_ROWS = (
    2 * TILE_ROWS
)  # with so few, memory sets the pace, and each thread does best on one unbroken run of panels


@helper
def _multiply_share(
    x: Pointer,
    rows: int,
    depth: int,
    panels: Pointer,
    count: int,
    bias: Pointer,
    out: Pointer,
    is_gated: bool,
    thread: int,
    threads: int,
    counter: Pointer,
) -> None:
    """A unit of work is a block of rows times a panel. A thread claims one ahead, to know what to fetch.

    If gated, `count` panels of the gate are followed by as many that it scales.
    """
    memory = np.empty(ROWS_AT_ONCE * PANEL, np.float32)
    gates, size, width = floats(memory.ctypes.data), depth * PANEL, count * PANEL
    tiles, blocks = -(-rows // TILE_ROWS), -(-rows // ROWS_AT_ONCE)
    unit, end = thread, blocks * count
    if rows <= FEW_ROWS:
        unit, end = end * thread // threads, end * (thread + 1) // threads
    while unit < end:
        later = unit + 1 if rows <= FEW_ROWS else claim(counter)
        block, index = divmod(unit, count)
        first = tiles * block // blocks * TILE_ROWS
        height = min(tiles * (block + 1) // blocks * TILE_ROWS, rows) - first
        a, target = advance(x, first * depth), advance(out, first * width + index * PANEL)
        b, start = advance(panels, index * size), advance(bias, index * PANEL)
        if is_gated:
            times_panel(
                a, height, depth, 1, b, depth, start, gates, PANEL, advance(b, count * size)
            )
            b, start = advance(b, count * size), advance(start, width)
        times_panel(
            a,
            height,
            depth,
            1,
            b,
            depth,
            start,
            target,
            width,
            advance(panels, later % count * size),
        )
        for row in range(height if is_gated else 0):
            for lane in range(0, PANEL, LANES):
                at = row * width + lane
                store(
                    target,
                    at,
                    silu(load(gates, row * PANEL + lane, LANES)) * load(target, at, LANES),
                )
        unit = later
    memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it


@cache
def _multiply(is_half: bool) -> Callable[..., None]:
    def multiply(
        x: int,
        rows: int,
        depth: int,
        panels: int,
        count: int,
        bias: int,
        out: int,
        is_gated: bool,
        threads: int,
    ) -> None:
        counter = np.empty(1, np.uint32)
        counter[0] = threads
        for thread in prange(threads):
            weights, shared = pointer(panels, is_half), words(counter.ctypes.data)
            _multiply_share(
                floats(x),
                rows,
                depth,
                weights,
                count,
                floats(bias),
                floats(out),
                is_gated,
                np.int64(thread),
                threads,
                shared,
            )

    return kernel(multiply)


@helper
def _lay_out_panel(
    weights: Pointer, row_step: int, step: int, depth: int, panel: Pointer, is_half: bool
) -> int:
    dropped = 0
    for block in range(0, depth, 16):  # one cache line of each row at a time
        for lane in range(PANEL // 2):
            for k in range(block, min(block + 16, depth)):
                low, high = (
                    weights[lane * row_step + k * step],
                    weights[(lane + PANEL // 2) * row_step + k * step],
                )
                if is_half:
                    panel[k * PANEL // 2 + lane] = low >> 16 | high & 0xFFFF0000
                    dropped |= (low | high) & 0xFFFF
                else:
                    panel[k * PANEL + lane], panel[k * PANEL + lane + PANEL // 2] = low, high
    return dropped


@kernel
def _lay_out(
    source: int, row_step: int, step: int, count: int, depth: int, target: int, is_half: bool
) -> int:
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
        self.columns = [
            slice(sum(widths[:i]), sum(widths[:i]) + len(weight))
            for i, weight in enumerate(weights)
        ]
        # Each weight's outputs, and between them any padding up to a whole panel.
        pieces = [
            size
            for w, width in zip(weights, widths, strict=True)
            for size in (len(w), width - len(w))
        ]
        self._pieces, self._step = (pieces, 2) if any(pieces[1::2]) else (pieces[::2], 1)
        self.bias = torch.zeros(self.width, dtype=torch.float32, device="cpu")
        for columns, bias in zip(self.columns, biases, strict=True):
            if bias is not None:
                self.bias[columns] = bias
        is_half = self._pack(weights, is_half=True)
        if not is_half:
            self._pack(weights, is_half=False)
        self._kernel = _multiply(is_half)
        self._addresses = self.panels.data_ptr(), self.bias.data_ptr()
        self.can_gate = pieces == [self.width // 2, 0] * 2

    def _pack(self, weights: list[torch.Tensor], is_half: bool) -> bool:
        dtype = torch.bfloat16 if is_half else torch.float32
        self.panels = self.bias.new_empty(self.width * self.depth, dtype=dtype)
        for columns, weight in zip(self.columns, weights, strict=True):
            weight, whole = weight.float(), len(weight) // PANEL * PANEL
            parts = [(0, weight[:whole])]
            if whole < len(weight):
                parts.append((whole, F.pad(weight[whole:], (0, 0, 0, whole + PANEL - len(weight)))))
            for row, part in parts:
                target = (
                    self.panels.data_ptr() + (columns.start + row) * self.depth * dtype.itemsize
                )
                if _lay_out(
                    part.data_ptr(), *part.stride(), len(part) // PANEL, self.depth, target, is_half
                ):
                    return False
        return True

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        if x.dtype is not torch.float32:
            return [result.to(x.dtype) for result in self(x.float())]
        out = self._run(x, self.width, False)
        return (
            (out,)
            if len(self._pieces) == 1
            else out.split_with_sizes(self._pieces, -1)[:: self._step]
        )

    def gated(self, x: torch.Tensor) -> torch.Tensor:
        """`silu(first result) * second result`, if `can_gate` and `x` is float32. Neither is written to memory."""
        return self._run(x, self.width // 2, True)

    def _run(self, x: torch.Tensor, width: int, is_gated: bool) -> torch.Tensor:
        out, depth, (panels, bias) = (
            x.new_empty((*x.shape[:-1], width)),
            self.depth,
            self._addresses,
        )
        rows, count = x.numel() // depth, width // PANEL
        self._kernel(
            x.data_ptr(), rows, depth, panels, count, bias, out.data_ptr(), is_gated, self.threads
        )
        return out
