"""Attention over each token's exact span: no mask, no padding, and each key read from memory once."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange

from ...kernels.attention import Attention, Call, Reach
from .simd import (
    LANES,
    PANEL,
    advance,
    exp,
    floats,
    fma,
    helper,
    inline,
    kernel,
    largest,
    load,
    load_one,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    total,
    unless_negative,
)
from .tile import times_panel

KEYS_AT_ONCE = 126  # a multiple of the tile's rows; their scores stay in the first-level cache
LOWEST = -1e30  # stands in for the best score so far, where -inf would give NaN


@inline
def _fetch(stripe: Any, column: int, dim: int) -> None:
    for element in range(0, dim, LANES):
        prefetch(stripe, column * dim + element)


@helper
def _attend_span(
    query: Any,
    keys: Any,
    values: Any,
    count: int,
    out: Any,
    log_sum: Any,
    scores: Any,
    upcoming: Any,
    group: int,
    key_dim: int,
    value_dim: int,
) -> None:
    """The `group` query heads of one token that share these keys. Each phase fetches what the next one reads."""
    stride = -(-count // LANES) * LANES
    for column in range(count):
        key = load(keys, column * key_dim, key_dim)
        _fetch(values, column, value_dim)
        for head in range(group):
            scores[head * stride + column] = total(key * load(query, head * key_dim, key_dim))
    for head in range(group):
        own = advance(scores, head * stride)
        for column in range(count, stride):
            own[column] = -np.inf
        best, sums = splat(LOWEST, LANES), splat(0.0, LANES)
        for column in range(0, stride, LANES):
            best = maximum(best, load(own, column, LANES))
        peak = largest(best)
        for column in range(0, stride, LANES):
            weights = exp(load(own, column, LANES) - peak)
            store(own, column, weights)
            sums = sums + weights
        mixed = splat(0.0, value_dim)
        for column in range(count):
            mixed = fma(load(values, column * value_dim, value_dim), own[column], mixed)
            for element in range(0, key_dim, LANES * group):
                prefetch(upcoming, (head * count + column) * key_dim // group + element // group)
        store(out, head * value_dim, mixed / total(sums))
        log_sum[head] = peak + math.log(total(sums))


@cache
def _decode(is_half: bool, group: int, key_dim: int, value_dim: int) -> Any:
    def decode(
        query: Any,
        key: Any,
        value: Any,
        keys: int,
        values: int,
        heads: int,
        capacity: int,
        rows: Any,
        first: Any,
        end: int,
        scale: float,
        out: int,
        log_sum: int,
        threads: int,
    ) -> None:
        """`query`, `key` and `value` are (address, step between heads, step between tokens)."""
        units = len(rows) * heads
        for thread in prange(threads):
            memory = np.empty(group * (key_dim + end + LANES), np.float32)
            scaled = floats(memory.ctypes.data)
            for unit in range(np.int64(thread), units, threads):
                token, head = unit // heads, unit % heads
                stripe = (rows[token] * heads + head) * capacity
                own_keys = advance(pointer(keys, is_half), (stripe + first[token]) * key_dim)
                own_values = advance(pointer(values, is_half), (stripe + first[token]) * value_dim)
                count = end - first[token]
                _copy(pointer(key[0], is_half), head * key[1] + token * key[2], own_keys, count - 1, key_dim)
                _copy(pointer(value[0], is_half), head * value[1] + token * value[2], own_values, count - 1, value_dim)
                for member in range(group):
                    at = (head * group + member) * query[1] + token * query[2]
                    store(scaled, member * key_dim, load(pointer(query[0], is_half), at, key_dim) * scale)
                later = min(unit + threads, units - 1)
                start = (rows[later // heads] * heads + later % heads) * capacity + first[later // heads]
                _attend_span(
                    scaled,
                    own_keys,
                    own_values,
                    count,
                    advance(floats(out), unit * group * value_dim),
                    advance(floats(log_sum), unit * group),
                    advance(scaled, group * key_dim),
                    advance(pointer(keys, is_half), start * key_dim),
                    group,
                    key_dim,
                    value_dim,
                )
            memory[0] = 0  # keeps it alive: Numba does not know that a pointer uses it

    return kernel(decode)


@helper
def _copy(source: Any, at: int, stripe: Any, column: int, dim: int) -> None:
    for element in range(dim):
        stripe[column * dim + element] = source[at + element]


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
    for start in range(int(-largest(low * -1.0)), end, KEYS_AT_ONCE):
        count = min(KEYS_AT_ONCE, end - start)
        times_panel(advance(keys, start * key_dim), count, key_dim, 1, queries, key_dim, zeros, scores, PANEL, queries)
        before = best
        for column in range(count):
            score = unless_negative(load(scores, column * PANEL, PANEL), high - (start + column), -np.inf)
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
    thread: int,
    threads: int,
) -> None:
    heads, group, capacity, key_dim, value_dim = sizes
    memory = np.empty((key_dim + 2 * value_dim + KEYS_AT_ONCE + 5) * PANEL + LANES, np.float32)
    queries = floats(-(-np.int64(memory.ctypes.data) // 64) * 64)
    low, high = advance(queries, key_dim * PANEL), advance(queries, (key_dim + 1) * PANEL)
    mixed = advance(high, PANEL)
    pairs = len(tokens) * group  # of a token and a query head
    for unit in range(thread, -(-pairs // PANEL) * heads, threads):
        start, head = unit // heads * PANEL, unit % heads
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
    memory[0] = 0  # keeps it alive, as above


@cache
def _block(is_half: bool) -> Any:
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
        for thread in prange(threads):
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
                np.int64(thread),
                threads,
            )

    return kernel(block)


class SpanAttention(Attention):
    """The cache's stripes are contiguous, and so is `call.output`; the kernels rely on both."""

    output_dtype = torch.float32

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()

    @staticmethod
    def serves(call: Call) -> bool:
        query = call.query
        rows_are_dense = query.stride(3) == call.key.stride(3) == call.value.stride(3) == 1
        return (
            call.softcap is None and query.is_cpu and query.dtype in (torch.float32, torch.bfloat16) and rows_are_dense
        )

    def decode(self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> None:
        if not self.serves(call):
            return super().decode(call, keys, values, reach)
        _, heads, capacity, key_dim = keys.shape
        log_sum = _log_sum(call)
        new = [(tensor.data_ptr(), *tensor.stride()[1:3]) for tensor in (call.query, call.key, call.value)]
        _decode(keys.dtype is torch.bfloat16, call.query.shape[1] // heads, key_dim, values.shape[3])(
            *new, keys.data_ptr(), values.data_ptr(), heads, capacity, reach.rows, reach.first, reach.columns.stop,
            float(call.scale), call.output.data_ptr(), log_sum.data_ptr(), self.threads,
        )  # fmt: skip

    def block(self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, merge: bool) -> None:
        if not self.serves(call):
            return super().block(call, keys, values, reach, merge)
        heads, capacity, key_dim = keys.shape
        sizes = heads, call.query.shape[1] // heads, capacity, key_dim, values.shape[2]
        log_sum = _log_sum(call)
        _block(keys.dtype is torch.bfloat16)(
            call.query.data_ptr(), call.query.stride()[1:3], keys.data_ptr(), values.data_ptr(), sizes, reach.tokens,
            reach.first, reach.last, float(call.scale), call.output.data_ptr(), log_sum.data_ptr(), merge, self.threads,
        )  # fmt: skip


def _log_sum(call: Call) -> torch.Tensor:
    return call.output.new_empty(call.output.shape[1:3]) if call.log_sum is None else call.log_sum
