"""Norms, rotations and gates in one pass each, where PyTorch takes several. All on float32, in multiples of LANES."""

from __future__ import annotations

import math

import numpy as np
import torch
from numba import prange

from .simd import (
    LANES,
    Pointer,
    advance,
    floats,
    fma,
    helper,
    kernel,
    load,
    silu,
    splat,
    store,
    total,
)


@helper
def _normalize_row(x: Pointer, width: int, scale: Pointer, epsilon: float, out: Pointer) -> None:
    squares = splat(0.0, LANES)
    for at in range(0, width, LANES):
        squares = fma(load(x, at, LANES), load(x, at, LANES), squares)
    factor = 1 / math.sqrt(total(squares) / width + epsilon)
    for at in range(0, width, LANES):
        store(out, at, load(x, at, LANES) * factor * load(scale, at, LANES))


@kernel
def _normalize(x: int, rows: int, width: int, scale: int, epsilon: float, out: int) -> None:
    for row in prange(rows):
        _normalize_row(
            advance(floats(x), row * width),
            width,
            floats(scale),
            epsilon,
            advance(floats(out), row * width),
        )


def rms_norm(x: torch.Tensor, scale: torch.Tensor, epsilon: float) -> torch.Tensor:
    x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    _normalize(x.data_ptr(), x.numel() // width, width, scale.data_ptr(), epsilon, out.data_ptr())
    return out


@helper
def _rotate_token(
    x: Pointer, heads: int, head_step: int, dim: int, cos: Pointer, sin: Pointer, out: Pointer
) -> None:
    half = dim // 2
    for head in range(heads):
        for at in range(0, half, LANES):
            low, high = (
                load(x, head * head_step + at, LANES),
                load(x, head * head_step + half + at, LANES),
            )
            store(out, head * dim + at, low * load(cos, at, LANES) - high * load(sin, at, LANES))
            store(
                out,
                head * dim + half + at,
                high * load(cos, half + at, LANES) + low * load(sin, half + at, LANES),
            )


@kernel
def _rotate(
    query: tuple[int, ...], key: tuple[int, ...], tokens: int, dim: int, cos: int, sin: int
) -> None:
    """`query` and `key` are (address, heads, step between heads, step between tokens, address of the result)."""
    for index in prange(tokens):
        token = np.int64(index)
        own_cos, own_sin = advance(floats(cos), token * dim), advance(floats(sin), token * dim)
        for side in range(2):
            x, heads, head_step, token_step, out = query if side else key
            target = advance(floats(out), token * heads * dim)
            _rotate_token(
                advance(floats(x), token * token_step),
                heads,
                head_step,
                dim,
                own_cos,
                own_sin,
                target,
            )


def can_rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> bool:
    if not (
        query.ndim == key.ndim == 4
        and query.dtype is key.dtype is cos.dtype is sin.dtype is torch.float32
    ):
        return False
    rows, _, tokens, dim = query.shape
    return (
        rows == key.shape[0] == 1
        and cos.shape == sin.shape == (1, tokens, dim)
        and key.shape[2:] == (tokens, dim)
        and dim % (2 * LANES) == 0
        and query.stride(3) == key.stride(3) == 1
        and query.is_cpu
        and cos.is_contiguous()
        and sin.is_contiguous()
    )


def rotate(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> list[torch.Tensor]:
    """RoPE on `[1, heads, tokens, dim]`, in which element `i` pairs with element `i + dim / 2`."""
    results, described = [], []
    for x in (query, key):
        _, heads, tokens, dim = x.shape
        results.append(x.new_empty_strided(x.shape, (tokens * heads * dim, dim, heads * dim, 1)))
        described.append((x.data_ptr(), heads, *x.stride()[1:3], results[-1].data_ptr()))
    _rotate(*described, tokens, dim, cos.data_ptr(), sin.data_ptr())
    return results


@helper
def _gate_row(gate: Pointer, up: Pointer, width: int, out: Pointer) -> None:
    for at in range(0, width, LANES):
        store(out, at, silu(load(gate, at, LANES)) * load(up, at, LANES))


@kernel
def _gate(
    gate: int, gate_step: int, up: int, up_step: int, rows: int, width: int, out: int
) -> None:
    for row in prange(rows):
        inputs = advance(floats(gate), row * gate_step), advance(floats(up), row * up_step)
        _gate_row(inputs[0], inputs[1], width, advance(floats(out), row * width))


def silu_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, for the results of a product: their rows are dense and evenly spaced."""
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = gate.view(-1, width), up.view(-1, width)
    _gate(
        gate.data_ptr(),
        gate.stride(0),
        up.data_ptr(),
        up.stride(0),
        len(gate),
        width,
        out.data_ptr(),
    )
    return out
