"""Attention of one new token in each row, to its shared prefixes where they lie and to its own span.

A unit of work is one key head of one token. Its keys and values are a list of pieces: (address of the keys, address of
the values, columns). Memory sets the pace, so each unit fetches the next one's own span as it goes.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from .simd import (
    LANES,
    LOWEST,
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

COLUMNS_AT_ONCE = 32  # they stay in the first-level cache for all the heads that share them


@inline
def _fetch(ahead: Any, pace: int, group: int, dim: int) -> Any:
    """`pace` elements, up to one head's share of four columns. A constant count of instructions is the fastest."""
    lines = -(-4 * dim // (group * LANES))
    pace = min(pace, lines * LANES)
    for line in range(lines):
        prefetch(ahead, line * (pace // lines))
    return advance(ahead, pace)


@helper
def _score(
    query: Any, keys: Any, count: int, scores: Any, stride: int, ahead: Any, pace: int, group: int, dim: int
) -> Any:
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
            scores[head * stride + column] = total(load(query, head * dim, dim) * load(keys, column * dim, dim))
    return ahead


@helper
def _softmax(scores: Any, count: int, stride: int) -> float:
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
    weights: Any, stride: int, values: Any, count: int, out: Any, ahead: Any, pace: int, group: int, dim: int
) -> Any:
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
    query: Any,
    pieces: Any,
    ahead: Any,
    scores: Any,
    out: Any,
    log_sum: Any,
    is_half: bool,
    group: int,
    key_dim: int,
    value_dim: int,
) -> None:
    """The `group` query heads of one unit. `ahead` is the piece to fetch meanwhile."""
    count = 0
    for piece in range(len(pieces)):
        count += pieces[piece, 2]
    stride, fetches = -(-count // LANES) * LANES, -(-count // 4) * group
    done, later, pace = 0, pointer(ahead[0], is_half), ahead[2] * key_dim // fetches
    for piece in range(len(pieces)):
        keys, columns = pointer(pieces[piece, 0], is_half), pieces[piece, 2]
        later = _score(query, keys, columns, advance(scores, done), stride, later, pace, group, key_dim)
        done += columns
    for head in range(group):
        log_sum[head] = _softmax(advance(scores, head * stride), count, stride)
        store(out, head * value_dim, splat(0.0, value_dim))
    done, later, pace = 0, pointer(ahead[1], is_half), ahead[2] * value_dim // fetches
    for piece in range(len(pieces)):
        values, columns = pointer(pieces[piece, 1], is_half), pieces[piece, 2]
        later = _mix(advance(scores, done), stride, values, columns, out, later, pace, group, value_dim)
        done += columns


@helper
def _piece(stripes: Any, table: Any, heads: int, unit: int, piece: int, key_bytes: int, value_bytes: int) -> Any:
    head, token = divmod(unit, len(table))  # neighbours then share a prefix, which is still in the processor's cache
    cache = table[token, piece, 0]
    column = (table[token, piece, 1] * heads + head) * stripes[cache, 2] + table[token, piece, 2]
    return stripes[cache, 0] + column * key_bytes, stripes[cache, 1] + column * value_bytes, table[token, piece, 3]


@helper
def _append(source: Any, at: int, stripe: Any, columns: int, dim: int) -> None:
    for element in range(dim):
        stripe[(columns - 1) * dim + element] = source[at + element]


@cache
def decode_kernel(is_half: bool, group: int, key_dim: int, value_dim: int) -> Any:
    key_bytes, value_bytes = (dim * (2 if is_half else 4) for dim in (key_dim, value_dim))

    def decode(
        query: Any,
        key: Any,
        value: Any,
        stripes: Any,
        heads: int,
        table: Any,
        longest: int,
        scale: float,
        out: int,
        log_sum: int,
        threads: int,
    ) -> None:
        """`query`, `key` and `value` are (address, step between heads, step between tokens).

        `stripes[i]` is (address of keys, address of values, capacity) of a `[rows, heads, capacity, dim]` cache.
        `table[token, piece]` is (i, row, first column, columns). Piece 0 is the token's own, and ends with it.
        """
        units, counter = len(table) * heads, np.empty(1, np.uint32)
        counter[0] = threads
        for thread in prange(threads):
            memory = np.empty(group * (key_dim + longest + LANES), np.float32)
            pieces = np.empty((table.shape[1], 3), np.int64)
            scaled, unit = floats(memory.ctypes.data), np.int64(thread)
            while unit < units:
                later = claim(words(counter.ctypes.data))
                ahead = _piece(stripes, table, heads, min(later, units - 1), 0, key_bytes, value_bytes)
                for piece in range(len(pieces)):
                    found = _piece(stripes, table, heads, unit, piece, key_bytes, value_bytes)
                    pieces[piece, 0], pieces[piece, 1], pieces[piece, 2] = found
                head, token = divmod(unit, len(table))
                own_keys, own_values = pointer(pieces[0, 0], is_half), pointer(pieces[0, 1], is_half)
                _append(pointer(key[0], is_half), head * key[1] + token * key[2], own_keys, pieces[0, 2], key_dim)
                _append(
                    pointer(value[0], is_half), head * value[1] + token * value[2], own_values, pieces[0, 2], value_dim
                )
                for member in range(group):
                    at = (head * group + member) * query[1] + token * query[2]
                    store(scaled, member * key_dim, load(pointer(query[0], is_half), at, key_dim) * scale)
                scores, first = advance(scaled, group * key_dim), (token * heads + head) * group
                results = advance(floats(out), first * value_dim), advance(floats(log_sum), first)
                _attend(scaled, pieces, ahead, scores, results[0], results[1], is_half, group, key_dim, value_dim)
                unit = later
            memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it

    return kernel(decode)
