"""This module lays the tokens of many rows out as one table, with no Python step for each token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

GAP = -1


def padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Each row comes behind as many `GAP` as it needs. Arrays are much faster than lists."""
    width = max(map(len, rows))
    table = np.empty((len(rows), width), np.int32)
    for own, tokens in zip(table, rows, strict=True):
        own[: width - len(tokens)], own[width - len(tokens) :] = GAP, tokens
    return table
