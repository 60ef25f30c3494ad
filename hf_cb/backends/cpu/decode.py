"""Attention of one new token in each row, to its pieces where they lie and to its span.

A unit of work is one key head of one token. Its keys and values are a list of parts: (address of the keys, address of
the values, columns). Memory sets the pace, so each unit fetches the next one's own span as it goes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import prange

from .simd import (
    LANES,
    LOWEST,
    Pointer,
    advance,
    claim,
    exp,
    floats,
    fma,
    four_dots,
    helper,
    inline,
    kernel,
    largest,
    load,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    total,
    words,
)

Source = tuple[int, int, int]  # new tokens: address, step between heads, step between tokens
Layer = tuple[int, int, int]  # address of the keys, address of the values, slots

COLUMNS_AT_ONCE = 32  # they stay in the first-level cache for all the heads that share them


@inline
def _fetch(ahead: Pointer, pace: int, group: int, dim: int) -> Pointer:
    """`pace` elements, up to one head's share of four columns. A constant count of instructions is the fastest."""
    lines = -(-4 * dim // (group * LANES))
    pace = min(pace, lines * LANES)
    for line in range(lines):
        prefetch(ahead, line * (pace // lines))
    return advance(ahead, pace)


@helper
def _score(
    query: Pointer,
    keys: Pointer,
    count: int,
    scores: Pointer,
    stride: int,
    ahead: Pointer,
    pace: int,
    group: int,
    dim: int,
) -> Pointer:
    """Meanwhile fetches from `ahead`, in steps of `pace`. Returns where it got to."""
    fours = count // 4 * 4
    for start in range(0, fours, COLUMNS_AT_ONCE):
        for head in range(group):
            own = load(query, head * dim, dim)
            for column in range(start, min(start + COLUMNS_AT_ONCE, fours), 4):
                store(scores, head * stride + column, four_dots(own, keys, column * dim))
                ahead = _fetch(ahead, pace, group, dim)
    for column in range(fours, count):
        for head in range(group):
            scores[head * stride + column] = total(
                load(query, head * dim, dim) * load(keys, column * dim, dim)
            )
    return ahead


@helper
def _softmax(scores: Pointer, count: int, stride: int) -> float:
    """In place. Returns the log of the denominator."""
    for column in range(count, stride):
        scores[column] = -np.inf
    best, sums = splat(LOWEST, LANES), splat(0.0, LANES)
    for column in range(0, stride, LANES):
        best = maximum(best, load(scores, column, LANES))
    peak = largest(best)
    for column in range(0, stride, LANES):
        weights = exp(load(scores, column, LANES) - peak)
        store(scores, column, weights)
        sums = sums + weights
    share = 1 / total(sums)
    for column in range(0, stride, LANES):
        store(scores, column, load(scores, column, LANES) * share)
    return float(peak + math.log(total(sums)))


@helper
def _mix(
    weights: Pointer,
    stride: int,
    values: Pointer,
    count: int,
    out: Pointer,
    ahead: Pointer,
    pace: int,
    group: int,
    dim: int,
) -> Pointer:
    """Adds to `out`. Fetches as `_score` does."""
    for start in range(0, count, COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, count)
        for head in range(group):
            own, mixed = advance(weights, head * stride), load(out, head * dim, dim)
            for four in range(start, end - 3, 4):
                for column in range(four, four + 4):
                    mixed = fma(load(values, column * dim, dim), own[column], mixed)
                ahead = _fetch(ahead, pace, group, dim)
            for column in range(end // 4 * 4, end):
                mixed = fma(load(values, column * dim, dim), own[column], mixed)
            store(out, head * dim, mixed)
    return ahead


@helper
def _attend(
    query: Pointer,
    parts: np.ndarray,
    ahead: tuple[int, int, int],
    scores: Pointer,
    out: Pointer,
    log_sum: Pointer,
    is_half: bool,
    group: int,
    key_dim: int,
    value_dim: int,
) -> None:
    """The `group` query heads of one unit. `ahead` is the part to fetch meanwhile."""
    count = 0
    for part in range(len(parts)):
        count += parts[part, 2]
    stride, fetches = -(-count // LANES) * LANES, -(-count // 4) * group
    done, later, pace = 0, pointer(ahead[0], is_half), ahead[2] * key_dim // fetches
    for part in range(len(parts)):
        keys, columns = pointer(parts[part, 0], is_half), parts[part, 2]
        later = _score(
            query, keys, columns, advance(scores, done), stride, later, pace, group, key_dim
        )
        done += columns
    for head in range(group):
        log_sum[head] = _softmax(advance(scores, head * stride), count, stride)
        store(out, head * value_dim, splat(0.0, value_dim))
    done, later, pace = 0, pointer(ahead[1], is_half), ahead[2] * value_dim // fetches
    for part in range(len(parts)):
        values, columns = pointer(parts[part, 1], is_half), parts[part, 2]
        later = _mix(
            advance(scores, done), stride, values, columns, out, later, pace, group, value_dim
        )
        done += columns


@helper
def _locate(
    layer: Layer, extent: np.ndarray, head: int, key_bytes: int, value_bytes: int
) -> tuple[int, int, int]:
    slot = head * layer[2] + extent[0]
    return layer[0] + slot * key_bytes, layer[1] + slot * value_bytes, extent[2]


@helper
def _copy(source: Source, token: int, head: int, target: int, dim: int, is_half: bool) -> None:
    new = advance(pointer(source[0], is_half), head * source[1] + token * source[2])
    slot = pointer(target, is_half)
    for element in range(dim):
        slot[element] = new[element]


@cache
def decode_kernel(is_half: bool, group: int, key_dim: int, value_dim: int) -> Callable[..., None]:
    key_bytes, value_bytes = (dim * (2 if is_half else 4) for dim in (key_dim, value_dim))

    def decode(
        query: Source,
        key: Source,
        value: Source,
        layer: Layer,
        heads: int,
        writes: np.ndarray,
        rows: np.ndarray,
        extents: np.ndarray,
        longest: int,
        scale: float,
        out: int,
        log_sum: int,
        threads: int,
    ) -> None:
        """Writes every token of the pass. Then row i attends to extents `rows[i, 0]` to `rows[i, 1]`."""
        units, counter = len(rows) * heads, np.empty(1, np.uint32)
        counter[0] = threads
        for pair in prange(len(writes) * heads):
            new_head, new = divmod(int(np.int64(pair)), len(writes))
            slot = new_head * layer[2] + writes[new]
            _copy(key, new, new_head, layer[0] + slot * key_bytes, key_dim, is_half)
            _copy(value, new, new_head, layer[1] + slot * value_bytes, value_dim, is_half)
        for thread in prange(threads):
            memory = np.empty(group * (key_dim + longest + LANES), np.float32)
            parts = np.empty((len(extents), 3), np.int64)
            scaled, unit = floats(memory.ctypes.data), np.int64(thread)
            while unit < units:
                later = claim(words(counter.ctypes.data))
                # Neighbouring units share a piece, which is then still in the processor's cache.
                head, token = divmod(min(later, units - 1), len(rows))
                ahead = _locate(layer, extents[rows[token, 1] - 1], head, key_bytes, value_bytes)
                head, token = divmod(unit, len(rows))
                own = parts[: rows[token, 1] - rows[token, 0]]
                for i in range(len(own)):
                    found = _locate(
                        layer, extents[rows[token, 0] + i], head, key_bytes, value_bytes
                    )
                    own[i, 0], own[i, 1], own[i, 2] = found
                for member in range(group):
                    at = (head * group + member) * query[1] + token * query[2]
                    store(
                        scaled,
                        member * key_dim,
                        load(pointer(query[0], is_half), at, key_dim) * scale,
                    )
                scores, first = advance(scaled, group * key_dim), (token * heads + head) * group
                results = advance(floats(out), first * value_dim), advance(floats(log_sum), first)
                _attend(
                    scaled,
                    own,
                    ahead,
                    scores,
                    results[0],
                    results[1],
                    is_half,
                    group,
                    key_dim,
                    value_dim,
                )
                unit = later
            memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it

    return kernel(decode)
