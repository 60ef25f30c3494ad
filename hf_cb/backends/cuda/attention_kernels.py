# mypy: allow-untyped-defs
"""The Triton kernels of attention, which read the tables of `attention_tables.py`.

`place` holds the addresses of a layer's keys and values, and its number of slots. Scores are in base 2.
"""

import triton
import triton.language as tl

from . import attention_tables
from .launches import let_next_start, pointer_at, tanh, wait

WIDTH = tl.constexpr(attention_tables.WIDTH)
LOWEST = tl.constexpr(-1e30)  # for a softmax's best score so far, where -inf would give NaN
LOG2_E = tl.constexpr(1.4426950408889634)

# fmt: off


@triton.jit
def _head_of(place, which: tl.constexpr, head, like, DIM: tl.constexpr):
    return pointer_at(place + which, like.dtype.element_ty) + head * tl.load(place + 2) * DIM


@triton.jit
def _copy(source, target, is_head, DIM: tl.constexpr, TILE: tl.constexpr):
    d = tl.arange(0, TILE)[None, :]
    tl.store(target + d, tl.load(source + d, mask=is_head & (d < DIM)), mask=is_head & (d < DIM))


@triton.jit
def write(
    key, key_head, key_token, value, value_head, value_token, place, tokens, out,
    HEADS: tl.constexpr, HEAD_TILE: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One program stores one token. A token of the padding gets a result of zeros."""
    let_next_start(OVERLAP)
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_TILE)[:, None].to(tl.int64)
    slot, last = tl.load(tokens + token * WIDTH), tl.load(tokens + token * WIDTH + 2)
    keys, values = _head_of(place, 0, head, key, KEY_DIM), _head_of(place, 1, head, value, VALUE_DIM)
    wait(OVERLAP)
    is_head = head < tl.where(slot >= 0, HEADS, 0)
    _copy(key + head * key_head + token * key_token, keys + slot * KEY_DIM, is_head, KEY_DIM, KEY_TILE)
    _copy(value + head * value_head + token * value_token, values + slot * VALUE_DIM, is_head, VALUE_DIM, VALUE_TILE)
    if last < 0:
        for start in range(0, HEADS * GROUP * VALUE_DIM, 512):
            at = start + tl.arange(0, 512)
            tl.store(out + token * (HEADS * GROUP * VALUE_DIM) + at, 0.0, mask=at < HEADS * GROUP * VALUE_DIM)


@triton.jit
def _tile_of(start, columns, end, DIM: tl.constexpr, TILE: tl.constexpr, MASKS: tl.constexpr):
    d = tl.arange(0, TILE)[None, :]
    at = start + columns[:, None] * DIM + d
    if MASKS:
        tile = tl.load(at, mask=(columns < end)[:, None] & (d < DIM), other=0.0)
    elif DIM < TILE:
        tile = tl.load(at, mask=d < DIM, other=0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def _turns(
    q, keys, values, begin, end, first, last, best, sums, mixed, scale, softcap, bias, own_bias,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
    COLUMNS: tl.constexpr, MASKS: tl.constexpr,
):
    """Go on with an online softmax. Without `MASKS`, the range is whole turns that every lane sees."""
    for start in range(begin, end, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        some = _tile_of(keys, columns, end, KEY_DIM, KEY_TILE, MASKS)
        held = _tile_of(values, columns, end, VALUE_DIM, VALUE_TILE, MASKS)
        scores = (tl.dot(q, tl.trans(some), input_precision="ieee") * scale).to(tl.float32)
        if softcap is not None:
            scores = (softcap * tanh(scores / softcap)).to(tl.float32)
        if bias is not None:
            scores += tl.load(bias + own_bias[:, None] + tl.minimum(columns, end - 1)[None, :]) * LOG2_E
        if MASKS:
            seen = (columns[None, :] >= first[:, None]) & (columns[None, :] <= tl.minimum(last, end - 1)[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        peak = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - peak[:, None]), tl.exp2(best - peak)
        sums = sums * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(held.dtype), held, mixed * decay[:, None], input_precision="ieee")
        best = peak
    return best, sums, mixed


@triton.jit(do_not_specialize=["distances"])
def attend(
    query, query_head, query_token, place, tokens, members, extents, items, out, log_sum, sinks,
    scale, softcap, bias, distances, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
    IS_PROMPT: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program takes one item, in one key head."""
    let_next_start(OVERLAP)
    key_heads: tl.constexpr = HEADS // GROUP
    item, lanes = items + (tl.program_id(0) // key_heads) * WIDTH, tl.arange(0, LANES)
    key_head, count = (tl.program_id(0) % key_heads).to(tl.int64), tl.load(item + 1)
    if count > 0:
        member, head, is_real = tl.load(item) + lanes // GROUP, key_head * GROUP + lanes % GROUP, lanes < count * GROUP
        if IS_PROMPT:
            token, result = member, member * HEADS + head
        else:
            token = tl.load(members + member * WIDTH, mask=is_real, other=0)
            result = tl.load(members + member * WIDTH + 1, mask=is_real, other=0) * HEADS + head
        first = tl.load(tokens + token * WIDTH + 1, mask=is_real, other=0).to(tl.int32)
        last = tl.load(tokens + token * WIDTH + 2, mask=is_real, other=1 << 30).to(tl.int32)
        own_bias = head * distances + distances // 2 - tl.load(tokens + token * WIDTH + 5, mask=is_real, other=0)
        keys, values = _head_of(place, 0, key_head, query, KEY_DIM), _head_of(place, 1, key_head, query, VALUE_DIM)
        low, high = tl.load(item + 2).to(tl.int32), tl.load(item + 3).to(tl.int32)
        first_extent, last_extent = tl.load(item + 4).to(tl.int32), tl.load(item + 5).to(tl.int32)
        if not IS_PROMPT:  # in a burst, an item reaches to where its row will end
            high = tl.minimum(high, tl.max(tl.where(is_real, last, 0), 0) + 1)
        k, v = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
        wait(OVERLAP)
        at = query + (head * query_head + token * query_token)[:, None] + k
        q = tl.load(at, mask=is_real[:, None] & (k < KEY_DIM), other=0.0)
        best, sums = tl.full((LANES,), LOWEST, tl.float32), tl.zeros((LANES,), tl.float32)
        mixed = tl.zeros((LANES, VALUE_TILE), tl.float32)
        if sinks is not None:  # one more score, which has no value
            best, sums = tl.maximum(tl.load(sinks + head) * LOG2_E, LOWEST), sums + 1
        for number in range(first_extent, last_extent):
            extent = extents + number * WIDTH
            position = tl.load(extent + 1).to(tl.int32)
            shift = tl.load(extent) - position
            own_keys, own_values = keys + shift * KEY_DIM, values + shift * VALUE_DIM
            begin, end = tl.maximum(position, low), tl.minimum(position + tl.load(extent + 2).to(tl.int32), high)
            if IS_PROMPT:
                whole = tl.maximum(tl.minimum(end, tl.min(last, 0) + 1) - begin, 0) // COLUMNS * COLUMNS
                whole = tl.where(tl.max(first, 0) <= begin, whole, 0)
                best, sums, mixed = _turns(
                    q, own_keys, own_values, begin, begin + whole, first, last, best, sums, mixed,
                    scale, softcap, bias, own_bias, KEY_DIM, VALUE_DIM, KEY_TILE, VALUE_TILE, COLUMNS, False,
                )
                begin += whole
            best, sums, mixed = _turns(
                q, own_keys, own_values, begin, end, first, last, best, sums, mixed,
                scale, softcap, bias, own_bias, KEY_DIM, VALUE_DIM, KEY_TILE, VALUE_TILE, COLUMNS, True,
            )
        sums = tl.where(is_real & (sums != 0), sums, 1.0)  # a part may have no key yet
        is_kept = is_real[:, None] & (v < VALUE_DIM)
        tl.store(out + result[:, None] * VALUE_DIM + v, mixed / sums[:, None], mask=is_kept)
        if not IS_PROMPT:
            tl.store(log_sum + result, best + tl.log2(sums), mask=is_real)
    else:
        wait(OVERLAP)


@triton.jit
def merge(
    parts, part_sums, tokens, sinks, out,
    HEADS: tl.constexpr, AT_ONCE: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program joins the parts of one row and head, so many `AT_ONCE`."""
    let_next_start(OVERLAP)
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    first, end = tl.load(tokens + token * WIDTH + 3).to(tl.int32), tl.load(tokens + token * WIDTH + 4).to(tl.int32)
    wait(OVERLAP)
    if first < end:
        best, sums, mixed = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((TILE,), tl.float32)
        if sinks is not None:
            best, sums = tl.maximum(tl.load(sinks + head) * LOG2_E, LOWEST), sums + 1
        for start in range(first, end, AT_ONCE):
            part = start + tl.arange(0, AT_ONCE)
            at, is_there = part.to(tl.int64) * HEADS + head, part < end
            own = tl.load(part_sums + at, mask=is_there, other=-float("inf"))
            is_in = is_there[:, None] & (d < DIM)[None, :]
            some = tl.load(parts + at[:, None] * DIM + d[None, :], mask=is_in, other=0.0)
            peak = tl.maximum(best, tl.max(own, 0))
            weight, decay = tl.exp2(own - peak), tl.exp2(best - peak)
            sums, best = sums * decay + tl.sum(weight, 0), peak
            mixed = mixed * decay + tl.sum(some * weight[:, None], 0)
        tl.store(out + (token * HEADS + head) * DIM + d, mixed / sums, mask=d < DIM)
