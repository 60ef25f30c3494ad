"""The cutting of a `BlockTable` into units of work for the attention kernels.

Each unit leaves a *partial* result: for one token and each of its heads, the weighted values, the
best score and the sum of the weights. The last kernel merges a token's partials.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.plain.tiles import cut
from ...scheduling.block_table import BlockTable
from .compiler import processor
from .language import Pointer, Value
from .program import Argument

MIN_PART, MAX_PART = 8, 256  # keys of one row in a unit
MIN_KEYS_APART = 128  # a shared start this long, with rows enough to fill a panel, goes as a block


class AttentionForm(NamedTuple):
    """All that a layer's attention kernels are compiled for."""

    dtype: torch.dtype
    shared: int  # heads of keys
    group: int  # query heads for each
    key_dim: int
    value_dim: int
    is_capped: bool
    is_biased: bool = False

    @property
    def partial(self) -> int:
        """The floats in one head's partial result, up to whole cache lines."""
        return (self.value_dim + 2 + 15) // 16 * 16


class AttentionOperands(NamedTuple):
    """The arguments of the two kernels that attend. Steps count elements."""

    header: Argument  # see `Tables.header`
    keys: Argument
    values: Argument
    slots: Argument  # of each head
    query: Argument
    token_step: Argument
    head_step: Argument
    scale: Argument  # as `float_bits`
    softcap: Argument  # likewise
    bias: Argument
    distances: Argument  # in each head's bias


def panel_lanes() -> int:
    """Return the number of queries that the prefill kernel takes at once."""
    return processor().lanes * processor().sums // 6


class Tables(NamedTuple):
    """The work of one pass. It knows a token by its *place* in the tensors."""

    writes: np.ndarray  # the slot of each place
    parts: np.ndarray  # of rows: place, slot, size, partial, first position
    panels: np.ndarray  # first lane, lanes, extents from and to; a key set makes `group` lanes
    key_sets: np.ndarray  # place, first and last position seen, partial
    extents: np.ndarray
    merges: np.ndarray  # for each place that asks: partials from and to
    partials: np.ndarray
    positions: np.ndarray  # of each place

    def header(self) -> np.ndarray:
        """List the address and the length of each table, for `table` to read."""
        return np.array([(array.ctypes.data, len(array)) for array in self], np.int64)


def table(header: Value, name: str) -> tuple[Pointer, Value]:
    """Find one of the tables, and its length, within a kernel."""
    entry = Pointer(header, torch.int64) + 2 * list(Tables.__annotations__).index(name)
    return Pointer(entry[0], torch.float32 if name == "partials" else torch.int64), entry[1]


def bias_of(given: Any, head: Value, place: Value) -> Pointer:
    """Point, within a kernel, to what a query adds to its scores, by the position of the key."""
    (positions, _), distances = table(given.header, "positions"), given.distances
    return Pointer(given.bias) + (head * distances + distances // 2 - positions[place])


def tables_of(
    block_table: BlockTable, heads: AttentionForm, tokens: np.ndarray, asking: int
) -> Tables:
    """Lay out a pass. `tokens` are those at each place, rows first. All are stored, and the first so many attend."""
    units = -(-2 * torch.get_num_threads() // heads.shared)  # to aim for, with each head
    groups = block_table.common_starts(-(-panel_lanes() // heads.group), MIN_KEYS_APART)
    parts = _parts(block_table, groups, units)
    panels, key_sets = np.empty((2, 0, 4), np.int64)
    if groups or asking > block_table.decoding:
        panels, key_sets = _panels(block_table, groups, tokens[:asking], heads.group, units)

    places = np.concatenate([parts[:, 0], key_sets[:, 0]])
    partials = np.empty_like(places)
    partials[places.argsort(kind="stable")] = np.arange(len(places))
    parts[:, 3], key_sets[:, 3] = partials[: len(parts)], partials[len(parts) :]
    counts = np.bincount(places, minlength=asking)
    merges = counts.cumsum().repeat(2).reshape(-1, 2)
    merges[:, 0] -= counts
    floats = len(places) * heads.shared * heads.group * heads.partial
    room = torch.empty(floats, dtype=torch.float32, device="cpu").numpy()
    writes = block_table.writes[tokens] if block_table.stores else block_table.writes
    positions = block_table.positions[tokens]
    return Tables(writes, parts, panels, key_sets, block_table.extents, merges, room, positions)


def _parts(block_table: BlockTable, groups: list[tuple[np.ndarray, int]], units: int) -> np.ndarray:
    bounds = block_table.extent_bounds[: block_table.decoding + 1]
    rows = np.arange(block_table.decoding).repeat(bounds[1:] - bounds[:-1])
    slots, positions, sizes = block_table.extents[: len(rows)].T.copy()
    for members, common in groups:
        sizes[bounds[members, None] + np.arange(common)] = 0
    extent, start, size = cut(sizes, min(max(int(sizes.sum()) // units, MIN_PART), MAX_PART))
    parts = np.array([rows[extent], slots[extent] + start, size, size, positions[extent] + start]).T
    # Those that share a piece become neighbours, and find it in the processor's cache.
    return np.ascontiguousarray(parts[parts[:, 1].argsort(kind="stable")])


def _panels(
    block_table: BlockTable,
    groups: list[tuple[np.ndarray, int]],
    tokens: np.ndarray,
    group: int,
    units: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Cut blocks into panels. A block is a run of key sets with the same extents: a prompt, or a shared start."""
    bounds, n, lanes = block_table.extent_bounds, block_table.decoding, panel_lanes()
    places = n + tokens[n:].argsort()
    own = tokens[places]
    key_sets = [np.column_stack([places, block_table.first[own], block_table.last[own], places])]
    counts = np.diff(own.searchsorted(block_table.token_bounds[n:]))
    blocks = [np.column_stack([counts, bounds[n:-1], bounds[n + 1 :]])]
    for members, common in groups:
        first = bounds[members[0]]
        keys = int(block_table.extents[first + common, 1])
        cuts = -(-units // -(-len(members) * group // lanes))
        for low in range(0, keys, step := max(-(-keys // cuts), MIN_PART)):
            seen = np.full((len(members), 2), (low, min(low + step, keys) - 1))
            key_sets.append(np.column_stack([members, seen, members]))
            blocks.append(np.array([[len(members), first, first + common]]))

    whole = np.concatenate(blocks)
    widths = whole[:, 0] * group
    block, start, width = cut(widths, lanes)
    panels = np.column_stack([(widths.cumsum() - widths)[block] + start, width, whole[block, 1:]])
    return np.ascontiguousarray(panels[::-1]), np.concatenate(key_sets)  # last tokens take longest
