"""Attention of many tokens to one stretch of keys, as two matrix products with a softmax between them."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from .simd import (
    LANES,
    LOWEST,
    PANEL,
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
    queries: Any, first: Any, last: Any, keys: Any, values: Any, key_dim: int, value_dim: int, mixed: Any, work: Any
) -> None:
    """PANEL queries, one in each lane, by online softmax. Everything is transposed: `queries` is [key dim, PANEL].

    `mixed` gets the unnormalised output, followed by a row of softmax denominators and a row of top scores.
    """
    zeros, scores = work, advance(work, PANEL)
    added = advance(scores, KEYS_AT_ONCE * PANEL)
    store(zeros, 0, splat(0.0, PANEL))
    for element in range(value_dim):
        store(mixed, element * PANEL, splat(0.0, PANEL))
    low, high = load(first, 0, PANEL), load(last, 0, PANEL) - 1.0
    best, sums = splat(LOWEST, PANEL), splat(0.0, PANEL)
    end = int(largest(high)) + 1
    all_see_from, all_see_to = int(largest(low)), int(-largest(high * -1.0))
    for start in range(int(-largest(low * -1.0)), end, KEYS_AT_ONCE):
        count = min(KEYS_AT_ONCE, end - start)
        times_panel(advance(keys, start * key_dim), count, key_dim, 1, queries, key_dim, zeros, scores, PANEL, queries)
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
        times_panel(
            advance(values, start * value_dim), value_dim, 1, value_dim, scores, count, zeros, added, PANEL, scores
        )
        for element in range(value_dim):
            at = element * PANEL
            store(mixed, at, fma(load(mixed, at, PANEL), decay, load(added, at, PANEL)))
    store(mixed, value_dim * PANEL, sums)
    store(mixed, (value_dim + 1) * PANEL, best)


@helper
def _write_lane(mixed: Any, value_dim: int, out: Any, log_sum: Any, merge: bool) -> None:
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
    query: Any,
    steps: Any,
    keys: Any,
    values: Any,
    sizes: Any,
    tokens: Any,
    first: Any,
    last: Any,
    scale: float,
    out: Any,
    log_sum: Any,
    merge: bool,
    counter: Any,
) -> None:
    heads, group, capacity, key_dim, value_dim = sizes
    memory = np.empty((key_dim + 2 * value_dim + KEYS_AT_ONCE + 5) * PANEL + LANES, np.float32)
    queries = floats(-(-np.int64(memory.ctypes.data) // 64) * 64)
    low, high = advance(queries, key_dim * PANEL), advance(queries, (key_dim + 1) * PANEL)
    mixed = advance(high, PANEL)
    pairs = len(tokens) * group  # of a token and a query head
    panels = -(-pairs // PANEL)
    unit = claim(counter)
    while unit < panels * heads:
        start, head = (panels - 1 - unit % panels) * PANEL, unit // panels  # a prompt's last tokens take longest
        for lane in range(PANEL):
            index, member = divmod(min(start + lane, pairs - 1), group)
            low[lane], high[lane] = first[index], last[index]
            at = (head * group + member) * steps[0] + tokens[index] * steps[1]
            for element in range(key_dim):
                queries[element * PANEL + lane] = load_one(query, at + element) * np.float32(scale)
        own_keys, own_values = advance(keys, head * capacity * key_dim), advance(values, head * capacity * value_dim)
        _attend_panel(
            queries, low, high, own_keys, own_values, key_dim, value_dim, mixed, advance(mixed, (value_dim + 2) * PANEL)
        )
        for lane in range(min(PANEL, pairs - start)):
            index, member = divmod(start + lane, group)
            at = (tokens[index] * heads + head) * group + member
            _write_lane(advance(mixed, lane), value_dim, advance(out, at * value_dim), advance(log_sum, at), merge)
        unit = claim(counter)
    memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it


@cache
def block_kernel(is_half: bool) -> Any:
    def block(
        query: int,
        steps: Any,
        keys: int,
        values: int,
        sizes: Any,
        tokens: Any,
        first: Any,
        last: Any,
        scale: float,
        out: int,
        log_sum: int,
        merge: bool,
        threads: int,
    ) -> None:
        counter = np.empty(1, np.uint32)
        counter[0] = 0
        for _ in prange(threads):
            _block_share(
                pointer(query, is_half),
                steps,
                pointer(keys, is_half),
                pointer(values, is_half),
                sizes,
                tokens,
                first,
                last,
                scale,
                floats(out),
                floats(log_sum),
                merge,
                words(counter.ctypes.data),
            )

    return kernel(block)
