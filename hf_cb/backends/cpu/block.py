"""Attention of many tokens to the same extents, as two matrix products with a softmax between them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import prange

from .simd import (
    LANES,
    LOWEST,
    PANEL,
    Pointer,
    advance,
    claim,
    exp,
    floats,
    fma,
    helper,
    kernel,
    largest,
    load,
    load_one,
    maximum,
    pointer,
    splat,
    store,
    unless_negative,
    words,
)
from .tile import times_panel

KEYS_AT_ONCE = 126  # a multiple of the tile's rows; their scores stay in the first-level cache


@helper
def _attend_panel(
    queries: Pointer,
    first: Pointer,
    last: Pointer,
    keys: Pointer,
    values: Pointer,
    extents: np.ndarray,
    key_dim: int,
    value_dim: int,
    mixed: Pointer,
) -> None:
    """PANEL queries, one in each lane, by online softmax. All is transposed: `queries` is [dim, PANEL].

    A lane sees the positions from `first` to `last`. `mixed` gets the unnormalised output, a row of
    softmax denominators and a row of top scores; the memory after those is for our own use.
    """
    work = advance(mixed, (value_dim + 2) * PANEL)
    zeros, scores = work, advance(work, PANEL)
    added = advance(scores, KEYS_AT_ONCE * PANEL)
    store(zeros, 0, splat(0.0, PANEL))
    for element in range(value_dim):
        store(mixed, element * PANEL, splat(0.0, PANEL))
    low, high = load(first, 0, PANEL), load(last, 0, PANEL)
    best, sums = splat(LOWEST, PANEL), splat(0.0, PANEL)
    any_see_from, any_see_to = int(-largest(low * -1.0)), int(largest(high))
    all_see_from, all_see_to = int(largest(low)), int(-largest(high * -1.0))
    for index in range(len(extents)):
        slot, position, size = extents[index, 0], extents[index, 1], extents[index, 2]
        end = min(position + size, any_see_to + 1)
        for start in range(max(position, any_see_from), end, KEYS_AT_ONCE):
            count, at = min(KEYS_AT_ONCE, end - start), slot + start - position
            some = advance(keys, at * key_dim)
            times_panel(some, count, key_dim, 1, queries, key_dim, zeros, scores, PANEL, queries)
            before = best
            for column in range(count):
                score = load(scores, column * PANEL, PANEL)
                if not all_see_from <= start + column <= all_see_to:
                    score = unless_negative(score, high - (start + column), -np.inf)
                    score = unless_negative(score, splat(start + column, PANEL) - low, -np.inf)
                    store(scores, column * PANEL, score)
                best = maximum(best, score)
            decay = exp(before - best)
            sums = sums * decay
            for column in range(count):
                weights = exp(load(scores, column * PANEL, PANEL) - best)
                store(scores, column * PANEL, weights)
                sums = sums + weights
            some = advance(values, at * value_dim)
            times_panel(some, value_dim, 1, value_dim, scores, count, zeros, added, PANEL, scores)
            for element in range(value_dim):
                at = element * PANEL
                store(mixed, at, fma(load(mixed, at, PANEL), decay, load(added, at, PANEL)))
    store(mixed, value_dim * PANEL, sums)
    store(mixed, (value_dim + 1) * PANEL, best)


@helper
def _write_lane(
    mixed: Pointer, value_dim: int, out: Pointer, log_sum: Pointer, merge: bool
) -> None:
    denominator = mixed[value_dim * PANEL]
    own = mixed[(value_dim + 1) * PANEL] + math.log(denominator)
    if merge:
        both = max(own, log_sum[0]) + math.log1p(math.exp(-abs(own - log_sum[0])))
        old, new = math.exp(log_sum[0] - both), math.exp(own - both) / denominator
        for element in range(value_dim):
            out[element] = out[element] * old + mixed[element * PANEL] * new
        log_sum[0] = both
    else:
        for element in range(value_dim):
            out[element] = mixed[element * PANEL] * (np.float32(1) / denominator)
        log_sum[0] = own


@helper
def _block_share(
    query: Pointer,
    steps: tuple[int, int],
    keys: Pointer,
    values: Pointer,
    sizes: tuple[int, ...],
    panels: np.ndarray,
    tokens: np.ndarray,
    extents: np.ndarray,
    scale: float,
    out: Pointer,
    log_sum: Pointer,
    counter: Pointer,
) -> None:
    heads, group, slots, key_dim, value_dim = sizes
    memory = np.empty((key_dim + 2 * value_dim + KEYS_AT_ONCE + 5) * PANEL + LANES, np.float32)
    queries = floats(-(-np.int64(memory.ctypes.data) // 64) * 64)
    low, high = advance(queries, key_dim * PANEL), advance(queries, (key_dim + 1) * PANEL)
    mixed = advance(high, PANEL)
    unit = claim(counter)
    while unit < len(panels) * heads:
        head, panel = divmod(unit, len(panels))
        start, lanes, seen_from, seen_to, merge = panels[panel]
        for lane in range(PANEL):
            index, member = divmod(start + min(lane, lanes - 1), group)
            low[lane], high[lane] = tokens[index, 1], tokens[index, 2]
            at = (head * group + member) * steps[0] + tokens[index, 0] * steps[1]
            for element in range(key_dim):
                queries[element * PANEL + lane] = load_one(query, at + element) * np.float32(scale)
        own = advance(keys, head * slots * key_dim), advance(values, head * slots * value_dim)
        seen = extents[seen_from:seen_to]
        _attend_panel(queries, low, high, own[0], own[1], seen, key_dim, value_dim, mixed)
        for lane in range(lanes):
            index, member = divmod(start + lane, group)
            at = (tokens[index, 0] * heads + head) * group + member
            results = advance(out, at * value_dim), advance(log_sum, at)
            _write_lane(advance(mixed, lane), value_dim, results[0], results[1], merge != 0)
        unit = claim(counter)
    memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it


@cache
def block_kernel(is_half: bool) -> Callable[..., None]:
    def block(
        query: tuple[int, int, int],
        keys: int,
        values: int,
        sizes: tuple[int, ...],
        panels: np.ndarray,
        tokens: np.ndarray,
        extents: np.ndarray,
        scale: float,
        out: int,
        log_sum: int,
        threads: int,
    ) -> None:
        """`tokens[i]` is (token of the pass, first position seen, last position seen).

        With its query heads, each makes `group` lanes. `panels[i]` is (first lane, lanes, first
        extent, end of the extents, whether to merge with what the tokens have seen so far).
        """
        counter = np.empty(1, np.uint32)
        counter[0] = 0
        for _ in prange(threads):
            _block_share(
                pointer(query[0], is_half), (query[1], query[2]),
                pointer(keys, is_half), pointer(values, is_half), sizes, panels, tokens, extents,
                scale, floats(out), floats(log_sum), words(counter.ctypes.data),
            )  # fmt: skip

    return kernel(block)
