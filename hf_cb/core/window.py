"""A window says how far back a layer's attention looks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """A window is a number of tokens that slides or comes in chunks, or no limit at all."""

    size: int | None = None  # None: all the way
    chunked: bool = False  # it sees from the start of its chunk, and does not slide

    def first_seen(self, position: int) -> int:
        if self.size is None:
            return 0
        if self.chunked:
            return position - position % self.size
        return max(position - self.size + 1, 0)

    def firsts_seen(self, positions: np.ndarray) -> np.ndarray:
        if self.size is None:
            return np.zeros_like(positions)
        return (
            positions - positions % self.size
            if self.chunked
            else (positions - self.size + 1).clip(0)
        )


FULL = Window()
