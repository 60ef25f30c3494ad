"""The attention window of a layer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """How far back a token attends: a number of tokens that slides or comes in chunks, or all the way."""

    size: int | None = None  # None: all the way
    chunked: bool = False  # it sees from the start of its chunk, and does not slide

    def first_seen(self, position: int) -> int:
        """Return the first position that a token at this one attends to."""
        if self.size is None:
            return 0
        if self.chunked:
            return position - position % self.size
        return max(position - self.size + 1, 0)

    def firsts_seen(self, positions: np.ndarray) -> np.ndarray:
        """Do what `first_seen` does, for an array of positions."""
        if self.size is None:
            return np.zeros_like(positions)
        if self.chunked:
            return positions - positions % self.size
        return (positions - self.size + 1).clip(0)


FULL = Window()
