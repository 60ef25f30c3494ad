"""Decode attention in Triton, which reads only each row's span. Prompts and shared prefixes stay with SDPA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..portable import Attention, Call, Reach, Shared, write_front


@triton.jit
def _decode(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    query, keys, values, stripes, first, last, out, log_sum, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUP_TILE: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program for each token and key head, with an online softmax over tiles of its span."""
    token = tl.program_id(0)
    unit = token * HEADS + tl.program_id(1)
    members, key_at, value_at = tl.arange(0, GROUP_TILE), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    heads, is_member = unit * GROUP + members, members < GROUP
    is_key, is_value = key_at[None, :] < KEY_DIM, value_at[None, :] < VALUE_DIM
    q = tl.load(query + heads[:, None] * KEY_DIM + key_at[None, :], mask=is_member[:, None] & is_key, other=0.0)
    start, end = tl.load(stripes + unit) + tl.load(first + token), tl.load(stripes + unit) + tl.load(last + token)

    best = tl.full((GROUP_TILE,), -1e30, tl.float32)
    sums = tl.zeros((GROUP_TILE,), tl.float32)
    mixed = tl.zeros((GROUP_TILE, VALUE_TILE), tl.float32)
    while start < end:
        columns = start + tl.arange(0, COLUMNS)
        live = columns < end
        k = tl.load(keys + columns[:, None] * KEY_DIM + key_at[None, :], mask=live[:, None] & is_key, other=0.0)
        v = tl.load(values + columns[:, None] * VALUE_DIM + value_at[None, :], mask=live[:, None] & is_value, other=0.0)
        scores = (tl.dot(q, tl.trans(k), input_precision="ieee") * scale).to(tl.float32)
        if SOFTCAP != 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        scores = tl.where(live[None, :], scores, -float("inf"))
        peak = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp(scores - peak[:, None]), tl.exp(best - peak)
        sums = sums * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        best = peak
        start += COLUMNS
    tl.store(
        out + heads[:, None] * VALUE_DIM + value_at[None, :], mixed / sums[:, None], mask=is_member[:, None] & is_value
    )
    tl.store(log_sum + heads, best + tl.log(sums), mask=is_member)


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def attend_spans(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    stripes: torch.Tensor,
    first: torch.Tensor,
    last: torch.Tensor,
    scale: float,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and log-denominator of `query`, `[tokens, heads, dim]`.

    `keys` and `values` are flat, `[columns, dim]`, and `stripes[token, key head]` is where a stripe starts in them.
    """
    tokens, heads, key_dim = query.shape
    shared, value_dim = stripes.shape[1], values.shape[1]
    out, log_sum = query.new_empty((tokens, heads, value_dim)), query.new_empty((tokens, heads), dtype=torch.float32)
    launch: Any = _decode[tokens, shared]
    launch(
        query.contiguous(), keys, values, stripes, first, last, out, log_sum, scale,
        shared, heads // shared, key_dim, value_dim, softcap or 0.0,
        _tile(heads // shared), _tile(key_dim), _tile(value_dim), 64 if key_dim <= 128 else 32,
    )  # fmt: skip
    return out, log_sum


class TritonAttention(Attention):
    def decode(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, prefixes: Sequence[Shared] = ()
    ) -> None:
        write_front(call, keys, values, reach)
        device, count, (_, heads, capacity, _) = keys.device, len(reach.tokens), keys.shape
        stripes = (reach.on(device, "rows")[:, None] * heads + torch.arange(heads, device=device)) * capacity
        query = call.query[0, :, :count].transpose(0, 1)
        span = reach.on(device, "first"), reach.on(device, "last")
        flat = keys.flatten(0, 2), values.flatten(0, 2)
        call.output[0, :count], log_sum = attend_spans(query, *flat, stripes, *span, call.scale, call.softcap)
        if call.log_sum is not None:
            call.log_sum[:count] = log_sum
        self.merge(call, prefixes)
