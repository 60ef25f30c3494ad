"""The cutting of a ragged `BlockTable` into a few batches of equal tiles, for PyTorch's own operations.

A tile is some queries and the keys that they see. It never mixes the keys of two jobs, and its
padding repeats its own: a masked NaN is still a NaN, and must spoil no other row.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ...cache.memory import upload
from ...scheduling.block_table import BlockTable
from ...scheduling.slots import spread

GATHER_COST = 16  # of a key, in the queries that could have used it meanwhile
BATCH_COST = 1 << 17  # of one more batch, in pairs of a query and a key
MAX_SPLITS = 2  # so there are four batches at most, unless they pass the next limits
MAX_GATHERED = 1 << 27  # elements of keys at once
MAX_SCORES = 1 << 26  # where they are written out
MAX_MASK = 1 << 22  # pairs of a query and a key, from which a prompt is worth a batch with no mask
MAX_TILES = 1 << 15  # times key heads: the grid of a CUDA kernel is bounded


class Shape(NamedTuple):
    """All that the tiling of a layer depends on."""

    heads: int  # of keys
    group: int  # query heads for each
    dim: int
    dtype: torch.dtype
    device: torch.device
    writes_scores: bool  # SDPA cannot serve


class KeySets(NamedTuple):
    """Runs of tokens with the same keys: set i is `counts[i]` of `tokens`, and `sizes[i]` keys from `starts[i]` on."""

    tokens: np.ndarray
    counts: np.ndarray
    slots: torch.Tensor  # of those keys
    starts: np.ndarray
    sizes: np.ndarray
    low: np.ndarray  # of each token: the first and the last of its set's keys that it sees
    high: np.ndarray
    own: np.ndarray  # and the one at its own position


class TileBatch(NamedTuple):
    """The queries and keys of tiles of one size, which attend in one operation."""

    tiles: int
    queries: torch.Tensor  # tokens, [tiles * queries]
    keys: torch.Tensor  # slots, [tiles * keys]
    mask: torch.Tensor | None  # to add, [1, tiles, queries * group or 1, keys]; None if causal
    own: np.ndarray  # [tiles, queries]: see `KeySets`


class Tiling(NamedTuple):
    """The batches of one pass, and how their results make up the output."""

    batches: list[TileBatch]
    order: torch.Tensor  # where each token is among the queries of all batches


def slots_on(block_table: BlockTable, device: torch.device) -> torch.Tensor:
    """Make `block_table.slots` on the device, so that the host's work does not grow with the rows' lengths."""

    def build() -> torch.Tensor:
        slots, _, sizes = block_table.extents.T
        shifts, repeats = upload(np.stack([slots - sizes.cumsum() + sizes, sizes]), device)
        total = int(sizes.sum())
        counting = torch.arange(total, device=device)
        return shifts.repeat_interleave(repeats, output_size=total) + counting

    return block_table.built(("slots", device), build)


def key_sets_of(block_table: BlockTable, first: int, last: int, device: torch.device) -> KeySets:
    """Make a key set of each of the segments `first` to `last`, exclusive."""
    tokens = np.arange(block_table.token_bounds[first], block_table.token_bounds[last])
    counts, sizes = block_table.counts[first:last], block_table.sizes[first:last]
    starts = (np.cumsum(block_table.sizes) - block_table.sizes)[first:last]
    origin = np.repeat(block_table.extents[block_table.extent_bounds[first:last], 1], counts)
    low, high, own = (
        at[tokens] - origin for at in (block_table.first, block_table.last, block_table.positions)
    )
    return KeySets(tokens, counts, slots_on(block_table, device), starts, sizes, low, high, own)


def some_rows(rows: KeySets, chosen: np.ndarray) -> KeySets:
    """Choose among key sets that have one token each."""
    return KeySets._make(field if field is rows.slots else field[chosen] for field in rows)


def split_common(
    block_table: BlockTable, rows: KeySets, groups: list[tuple[np.ndarray, int]]
) -> tuple[KeySets, KeySets]:
    """Part what the decoding rows see of their own from what each group of them sees together."""
    leaders = np.array([members[0] for members, _ in groups])
    counts = np.array([len(members) for members, _ in groups])
    own_from = block_table.extent_bounds[leaders] + [extents for _, extents in groups]
    sizes = block_table.extents[own_from, 1]
    tokens, high = np.concatenate([members for members, _ in groups]), np.repeat(sizes, counts) - 1
    skip = np.zeros_like(rows.sizes)
    skip[tokens] = high + 1
    rest = rows.high - skip
    own = rows._replace(starts=rows.starts + skip, sizes=rows.sizes - skip, high=rest, own=rest)
    keys = rows.slots, rows.starts[leaders], sizes
    return own, KeySets(tokens, counts, *keys, high * 0, high, rows.own[tokens])


def tiling(key_sets: KeySets, shape: Shape) -> Tiling:
    """Pad key sets of similar size to equal tiles, and make their indices and masks."""
    if shape.writes_scores:
        most = MAX_SCORES // (shape.heads * shape.group * int(key_sets.sizes.max()))
        key_sets = _in_parts(key_sets, max(most, 1))
    firsts = np.cumsum(key_sets.counts) - key_sets.counts
    batches, order, done = [], np.empty_like(key_sets.tokens), 0
    for members in _batches(key_sets, shape):
        counts, sizes = key_sets.counts[members], key_sets.sizes[members]
        own = spread(firsts[members], counts)
        queries, keys = int(counts.max()), int(sizes.max())
        is_plain = not shape.writes_scores and _sees_all_before(key_sets, own)
        # The causal kernel needs no mask, but a query for every key: worth it for a short past.
        is_square = is_plain and 1 < keys <= 2 * queries > 2
        # Behind a long past, it can take the queries for the last ones, if no tile is padded.
        is_long = is_plain and queries > 1 and len(members) == 1 and queries * keys > MAX_MASK
        is_causal = is_square or is_long
        queries, skipped = (keys, sizes - counts) if is_square else (queries, counts * 0)
        order[own] = spread(done + np.arange(len(members)) * queries + skipped, counts)
        done += len(members) * queries

        at = (np.arange(queries) - skipped[:, None]).clip(0, counts[:, None] - 1)
        at += firsts[members, None]
        ends = np.stack([key_sets.starts[members], key_sets.starts[members] + sizes - 1])
        start, end = upload(ends[:, :, None], shape.device)
        seen = torch.minimum(start + torch.arange(keys, device=shape.device), end).flatten()
        mask = None if is_causal else mask_of(key_sets.low[at], key_sets.high[at], keys, shape)
        tokens, slots = upload(key_sets.tokens[at].ravel(), shape.device), key_sets.slots[seen]
        batches.append(TileBatch(len(members), tokens, slots, mask, key_sets.own[at]))
    return Tiling(batches, upload(order, shape.device))


def _sees_all_before(key_sets: KeySets, tokens: np.ndarray) -> bool:
    return not (key_sets.low[tokens] | (key_sets.high - key_sets.own)[tokens]).any()


def mask_of(low: np.ndarray, high: np.ndarray, keys: int, shape: Shape) -> torch.Tensor:
    """Hide all keys outside `low` to `high`. Heads that share their keys count as more queries, to read them once."""
    bounds = np.stack([low, high])[:, None, :, :, None]
    bounds = bounds.repeat(shape.group, 3) if low.shape[1] > 1 else bounds
    lowest, highest = upload(bounds, shape.device)
    columns = torch.arange(keys, device=shape.device)
    hidden = (columns < lowest) | (columns > highest)
    return torch.zeros_like(hidden, dtype=shape.dtype).masked_fill_(hidden, -torch.inf)


def cut(sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each size into stretches. Returns whose each is, where in that it starts, and its size."""
    counts = -(-sizes // most)
    owner, start = np.arange(len(sizes)).repeat(counts), spread(counts * 0, counts) * most
    return owner, start, np.minimum(sizes[owner] - start, most)


def _in_parts(key_sets: KeySets, most: int) -> KeySets:
    """Cut key sets so that none has more than `most` tokens."""
    whole, _, counts = cut(key_sets.counts, most)
    ends = np.cumsum(counts)
    low, high = key_sets.low[ends - counts], key_sets.high[ends - 1]
    shift = np.repeat(low, counts)
    keys = key_sets.starts[whole] + low, high + 1 - low
    seen = (at - shift for at in (key_sets.low, key_sets.high, key_sets.own))
    return KeySets(key_sets.tokens, counts, key_sets.slots, *keys, *seen)


def _batches(key_sets: KeySets, shape: Shape) -> Iterator[np.ndarray]:
    weights = key_sets.counts + GATHER_COST
    order = np.argsort(weights * key_sets.sizes)
    is_large = (key_sets.counts > 1) & (key_sets.counts * key_sets.sizes > MAX_MASK)
    yield from order[is_large[order], None]
    small = order[~is_large[order]]
    for members in _split(small, weights, key_sets.sizes, MAX_SPLITS) if len(small) else ():
        keys, queries = key_sets.sizes[members].max(), key_sets.counts[members].max()
        most = min(MAX_GATHERED // (shape.heads * shape.dim * keys), MAX_TILES // shape.heads)
        if shape.writes_scores:
            most = min(most, MAX_SCORES // (shape.heads * shape.group * queries * keys))
        yield from np.array_split(members, -(-len(members) // max(most, 1)))


def _split(
    members: np.ndarray, weights: np.ndarray, sizes: np.ndarray, depth: int
) -> list[np.ndarray]:
    """Keep the large tiles apart from the small, where that saves enough padding."""

    def costs(some: np.ndarray) -> np.ndarray:  # of a batch of the first one, the first two...
        largest = np.maximum.accumulate(weights[some]) * np.maximum.accumulate(sizes[some])
        return np.arange(1, len(some) + 1) * largest

    if depth and len(members) > 1:
        heads, tails = costs(members), costs(members[::-1])[::-1]
        apart = heads[:-1] + tails[1:]
        if apart.min() + BATCH_COST < 0.75 * heads[-1]:
            halves = np.split(members, [apart.argmin() + 1])
            return [part for half in halves for part in _split(half, weights, sizes, depth - 1)]
    return [members]
