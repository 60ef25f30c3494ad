"""This module writes a `BlockTable` as one array for the kernels.

Its layout depends only on a `Room`, so that graphs can reuse it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ...ops.plain.tiles import cut
from ...scheduling.block_table import BlockTable

WIDTH = 6  # of every table; even, so that each starts at a multiple of 16 bytes
TILE_TOKENS = 64  # of a prompt, in one program
MIN_PART = 128  # keys of a row in one program
EXTRA_PARTS = 256  # rows are split into about so many more parts, which keeps a whole GPU busy


class Room(NamedTuple):
    """A room holds the lengths of the four tables."""

    tokens: int  # slot to write or -1, first position seen, own position, its parts from and to
    parts: int  # of rows: first token, tokens, positions seen from and to, extents from and to
    tiles: int  # of prompts: likewise
    extents: int  # slot, position, size

    def split(self, numbers: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return numbers.view(-1, WIDTH).split(list(self))


def tables_of(block_table: BlockTable) -> list[np.ndarray]:
    return block_table.built("cuda", lambda: _tables(block_table))


def _tables(block_table: BlockTable) -> list[np.ndarray]:
    n, bounds = block_table.decoding, block_table.extent_bounds
    first, positions = block_table.first, block_table.positions

    sizes = positions[:n] + 1 - first[:n]
    part = max(-(-int(sizes.sum()) // (EXTRA_PARTS * MIN_PART)), 1) * MIN_PART
    row, start, size = cut(sizes, part)
    low = first[row] + start
    parts = [row, row * 0 + 1, low, low + size, bounds[row], bounds[row + 1]]
    own_parts = np.searchsorted(row, np.arange(len(positions) + 1))

    prompt, start, size = (column[::-1] for column in cut(block_table.counts[n:], TILE_TOKENS))
    prompt = prompt + n  # in reverse, since a prompt's last tokens take longest
    token = block_table.token_bounds[prompt] + start
    tiles = [token, size, first[token], positions[token] + size, bounds[prompt], bounds[prompt + 1]]

    tokens = [block_table.writes, first, positions, own_parts[:-1], own_parts[1:]]
    return [*map(np.column_stack, (tokens, parts, tiles)), block_table.extents]


def packed(tables: list[np.ndarray], room: Room) -> np.ndarray:
    """What is left of the room is padding: tokens that are not stored, and work of size zero."""
    numbers, start = np.zeros((sum(room), WIDTH), np.int64), 0
    numbers[: room.tokens, 0] = -1
    for table, length in zip(tables, room, strict=False):
        numbers[start : start + len(table), : table.shape[1]] = table
        start += length
    return numbers.ravel()
