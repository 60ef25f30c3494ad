"""A `BlockTable` as work for the attention kernels.

An *item* is some *members*, which are tokens, and a range of keys that all of them read. The items
of a row each leave a *part*, and its parts are merged. A start that several rows share is read once,
by items that have all of those as members. A prompt's tokens need no parts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...ops.plain.tiles import cut
from ...scheduling.block_table import BlockTable
from ...scheduling.slots import spread

WIDTH = 6  # of every table
PARTS = 256  # to aim for, which keep a whole GPU busy
MIN_PART, MIN_SHARED = 128, 64  # keys
_NONE = np.empty((0, WIDTH), np.int64)


class Work(NamedTuple):
    """The tables of a burst, whose items reach to where the rows will end.

    An item's line is its first member, its members, its keys from and to, and its extents from and to.
    """

    # [steps, tokens]: slot to write or -1, first and last position seen, parts from and to, position
    tokens: np.ndarray
    members: np.ndarray  # token, part
    extents: np.ndarray  # slot, position, size
    own: np.ndarray  # items of one row
    shared: np.ndarray  # items of several rows
    prompt: np.ndarray  # items of a prompt, whose members are the tokens themselves


def work_of(
    table: BlockTable, whole: BlockTable, steps: int, key_heads: int, members: tuple[int, int]
) -> Work:
    """Cut up the work of a burst, whose `whole` table reaches to its last step.

    A shared item and one of a prompt may have so many `members`.
    """
    rows = table.decoding
    bounds, ends = table.extent_bounds, whole.last[:rows] + 1
    lows, first_extents = table.first[:rows].copy(), bounds[:rows].copy()
    shared, readers = _NONE, _NONE[:, 0]
    if table.window.size is None and bounds[rows] > rows * table.stores:
        shared, readers = _shared_items(whole, key_heads, members[0], lows, first_extents)

    sizes = ends - lows
    row, start, size = cut(sizes, _keys_in_item(sizes, key_heads, 2 * PARTS))
    low, member = lows[row] + start, len(readers) + np.arange(len(row))
    own = _lines(member, 1, low, low + size, first_extents[row], bounds[row + 1])
    tokens = np.concatenate([readers, row])
    order = tokens.argsort(kind="stable")
    parts = np.searchsorted(tokens[order], np.arange(table.tokens + 1))
    return Work(
        _token_lines(table, steps, parts),
        _lines(tokens, order.argsort()),
        _lines(*whole.extents.T),
        own[(-size).argsort(kind="stable")],  # the longest first
        shared,
        _prompt_items(table, members[1]) if rows < table.tokens else _NONE,
    )


def _token_lines(table: BlockTable, steps: int, parts: np.ndarray) -> np.ndarray:
    lines = np.empty((steps, table.tokens, WIDTH), np.int64)
    later = np.arange(steps)[:, None] * table.stores
    lines[..., 0] = table.writes + later if table.stores else -1
    lines[..., 5] = positions = table.positions + later
    lines[..., 1], lines[..., 2] = table.window.firsts_seen(positions), table.last + later
    lines[..., 3], lines[..., 4] = parts[:-1], parts[1:]
    return lines


def _shared_items(
    table: BlockTable, key_heads: int, most: int, lows: np.ndarray, first_extents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and their members, and move each row's first key and extent past what they cover."""
    bounds = table.extent_bounds[: table.decoding + 1]
    slots, positions, sizes = table.extents[: bounds[-1]].T
    row_of, every = np.arange(table.decoding).repeat(np.diff(bounds)), np.arange(len(slots))
    _, names, users = np.unique(slots << 32 | sizes, return_inverse=True, return_counts=True)
    pays = (users[names] > 1) & (positions + sizes >= MIN_SHARED)
    deepest = np.maximum.reduceat(np.where(pays, every, -1), bounds[:-1])
    if not len(chosen := np.flatnonzero(every <= deepest[row_of])):
        return _NONE, chosen
    has = deepest >= 0
    lows[has], first_extents[has] = (positions + sizes)[deepest[has]], deepest[has] + 1

    chosen = chosen[names[chosen].argsort(kind="stable")]
    _, starts, counts = np.unique(names[chosen], return_index=True, return_counts=True)
    which, skipped, counts = cut(counts, most)
    firsts, extents = starts[which] + skipped, chosen[starts[which]]
    item, start, keys = cut(sizes[extents], _keys_in_item(sizes[extents], key_heads, PARTS))
    extents, counts = extents[item], counts[item]
    low = positions[extents] + start
    items = _lines(counts.cumsum() - counts, counts, low, low + keys, extents, extents + 1)
    return items, row_of[chosen[spread(firsts[item], counts)]]


def _prompt_items(table: BlockTable, most: int) -> np.ndarray:
    """In reverse, since a prompt's last tokens take longest."""
    prompt, start, size = (column[::-1] for column in cut(table.counts[table.decoding :], most))
    segment, bounds = prompt + table.decoding, table.extent_bounds
    token = table.token_bounds[segment] + start
    keys = table.first[token], table.last[token + size - 1] + 1
    return _lines(token, size, *keys, bounds[segment], bounds[segment + 1])


def _keys_in_item(sizes: np.ndarray, key_heads: int, items: int) -> int:
    return max(-(-int(sizes.sum()) * key_heads // (items * MIN_PART)), 1) * MIN_PART


def _lines(*columns: np.ndarray | int) -> np.ndarray:
    lines = np.zeros((np.size(columns[0]), WIDTH), np.int64)
    for index, column in enumerate(columns):
        lines[:, index] = column
    return lines
