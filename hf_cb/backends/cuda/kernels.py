# mypy: allow-untyped-defs
"""These Triton kernels attend by the tables of `tables.py`. Triton takes annotations as its own.

`place` holds the addresses of a layer's keys and values, and its number of slots. So a captured
graph goes on working when the cache has been allocated anew.
"""

import triton
import triton.language as tl

from . import tables

WIDTH = tl.constexpr(tables.WIDTH)
LOWEST = tl.constexpr(-1e30)  # for a softmax's best score so far, where -inf would give NaN

# fmt: off


@triton.jit
def _head_of(place, which: tl.constexpr, head, like, DIM: tl.constexpr):
    start = tl.load(place + which).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(start, 16) + head * tl.load(place + 2) * DIM


@triton.jit
def write(
    key, key_head, key_token, value, value_head, value_token, place, tokens,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):
    """One program for each token and key head."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(tokens + token * WIDTH)
    if slot >= 0:
        k, v = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
        new_key = tl.load(key + head * key_head + token * key_token + k, mask=k < KEY_DIM)
        new_value = tl.load(value + head * value_head + token * value_token + v, mask=v < VALUE_DIM)
        keys = _head_of(place, 0, head, key, KEY_DIM)
        values = _head_of(place, 1, head, value, VALUE_DIM)
        tl.store(keys + slot * KEY_DIM + k, new_key, mask=k < KEY_DIM)
        tl.store(values + slot * VALUE_DIM + v, new_value, mask=v < VALUE_DIM)


@triton.jit
def attend(
    query, query_head, query_token, place, tokens, items, extents, out, log_sum, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, softcap,
    IS_PART: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
):
    """An online softmax over an item's extents, summed in float32.

    For a part of a row, the lanes are the query heads of one key head, and the result goes to the
    part's own place. For a tile of a prompt, they are its tokens, in one query head.
    """
    index = tl.program_id(0).to(tl.int64)
    item, lanes = items + index * WIDTH, tl.arange(0, LANES)
    count = tl.load(item + 1)
    if count > 0:
        if IS_PART:
            key_head = tl.program_id(1).to(tl.int64)
            token, head, is_real = tl.load(item) + lanes * 0, key_head * GROUP + lanes, lanes < GROUP
            result = index * HEADS + head
        else:
            key_head = (tl.program_id(1) // GROUP).to(tl.int64)
            token, is_real = tl.load(item) + lanes, lanes < count
            head = tl.program_id(1).to(tl.int64) + lanes * 0
            result = token * HEADS + head
        first = tl.load(tokens + token * WIDTH + 1, mask=is_real, other=0).to(tl.int32)
        last = tl.load(tokens + token * WIDTH + 2, mask=is_real, other=0).to(tl.int32)
        k, v = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
        at = (head * query_head + token * query_token)[:, None] + k
        q = tl.load(query + at, mask=is_real[:, None] & (k < KEY_DIM), other=0.0)
        keys = _head_of(place, 0, key_head, query, KEY_DIM)
        values = _head_of(place, 1, key_head, query, VALUE_DIM)

        best = tl.full((LANES,), LOWEST, tl.float32)
        sums = tl.zeros((LANES,), tl.float32)
        mixed = tl.zeros((LANES, VALUE_TILE), tl.float32)
        low, high = tl.load(item + 2).to(tl.int32), tl.load(item + 3).to(tl.int32)
        for number in range(tl.load(item + 4).to(tl.int32), tl.load(item + 5).to(tl.int32)):
            extent = extents + number * WIDTH
            position = tl.load(extent + 1).to(tl.int32)
            origin = tl.load(extent) - position
            end = tl.minimum(position + tl.load(extent + 2).to(tl.int32), high)
            for start in range(tl.maximum(position, low), end, COLUMNS):
                columns = start + tl.arange(0, COLUMNS)
                slots, live = (origin + columns)[:, None], (columns < end)[:, None]
                some = tl.load(keys + slots * KEY_DIM + k, mask=live & (k < KEY_DIM), other=0.0)
                scores = (tl.dot(q, tl.trans(some), input_precision="ieee") * scale).to(tl.float32)
                if softcap is not None:  # None is compiled in, and a number is an argument
                    scores = (softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)).to(tl.float32)  # tanh
                seen = (columns[None, :] >= first[:, None]) & (columns[None, :] <= last[:, None])
                scores = tl.where(seen & (columns < end)[None, :], scores, -float("inf"))
                peak = tl.maximum(best, tl.max(scores, 1))
                weights, decay = tl.exp(scores - peak[:, None]), tl.exp(best - peak)
                sums = sums * decay + tl.sum(weights, 1)
                held = tl.load(values + slots * VALUE_DIM + v, mask=live & (v < VALUE_DIM), other=0.0)
                mixed = tl.dot(weights.to(held.dtype), held, mixed * decay[:, None], input_precision="ieee")
                best = peak
        sums = tl.where(is_real, sums, 1.0)
        is_kept = is_real[:, None] & (v < VALUE_DIM)
        tl.store(out + result[:, None] * VALUE_DIM + v, mixed / sums[:, None], mask=is_kept)
        tl.store(log_sum + result, best + tl.log(sums), mask=is_real)


@triton.jit
def merge(
    parts, part_sums, tokens, out, log_sum,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_TILE: tl.constexpr, AT_ONCE: tl.constexpr,
):
    """One program for each row and query head: joins the row's parts by log-sum-exp."""
    token, head = tl.program_id(0), tl.program_id(1)
    first = tl.load(tokens + token * WIDTH + 3).to(tl.int32)
    end = tl.load(tokens + token * WIDTH + 4).to(tl.int32)
    if first < end:
        v = tl.arange(0, VALUE_TILE)
        best = tl.full((AT_ONCE,), LOWEST, tl.float32)
        sums = tl.zeros((AT_ONCE,), tl.float32)
        mixed = tl.zeros((AT_ONCE, VALUE_TILE), tl.float32)
        for start in range(first, end, AT_ONCE):
            some = start + tl.arange(0, AT_ONCE)
            at, live = some * HEADS + head, some < end
            own = tl.load(part_sums + at, mask=live, other=-float("inf"))
            is_there = live[:, None] & (v < VALUE_DIM)[None, :]
            part = tl.load(parts + at[:, None] * VALUE_DIM + v[None, :], mask=is_there, other=0.0)
            peak = tl.maximum(best, own)
            weight, decay = tl.exp(own - peak), tl.exp(best - peak)
            sums, mixed = sums * decay + weight, mixed * decay[:, None] + part * weight[:, None]
            best = peak
        top = tl.max(best, 0)
        share = tl.exp(best - top)
        total = tl.sum(sums * share, 0)
        joined = tl.sum(mixed * share[:, None], 0) / total
        tl.store(out + (token * HEADS + head) * VALUE_DIM + v, joined, mask=v < VALUE_DIM)
        tl.store(log_sum + token * HEADS + head, top + tl.log(total))
