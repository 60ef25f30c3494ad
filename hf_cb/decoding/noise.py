"""This module samples tokens with noise that depends only on a request's key and on how many tokens it has.

Gumbel-max picks a block of the vocabulary, then a token in it. That takes a few hundred random numbers a token and,
unlike inverse-CDF sampling, only a near-tie lets rounding in the logits change the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..cache.memory import upload

BLOCK = 256
# SplitMix64's constants. Signed 64-bit arithmetic wraps around to the same bits as unsigned.
_GOLDEN, _FIRST, _SECOND = (
    c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def noise_key(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """To the right, with zeros coming in."""
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)


def _mix(state: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function, in place."""
    state.bitwise_xor_(_shifted(state, 30)).mul_(_FIRST)
    state.bitwise_xor_(_shifted(state, 27)).mul_(_SECOND)
    return state.bitwise_xor_(_shifted(state, 31))


def _gumbel(keys: list[int], steps: list[int], count: int, device: torch.device) -> torch.Tensor:
    home = torch.device("cpu") if device.type == "mps" else device  # it has no float64
    starts = [
        (key + step * _GOLDEN + 2**63) % 2**64 - 2**63
        for key, step in zip(keys, steps, strict=True)
    ]
    streams = upload(_mix(torch.tensor(starts, device="cpu")), home)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=home) * _GOLDEN)
    uniform = _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_().float().to(device)


def draw(
    scores: torch.Tensor,
    keys: list[int],
    steps: list[int],
    log_sums: Callable[[torch.Tensor], torch.Tensor] = lambda blocks: blocks.logsumexp(-1),
) -> torch.Tensor:
    """One token for each row, from the softmax of `scores`; -1 where that is no distribution."""
    rows, vocabulary = scores.shape
    if vocabulary % BLOCK:
        scores = F.pad(scores, (0, -vocabulary % BLOCK), value=-torch.inf)
    blocks = scores.reshape(rows, -1, BLOCK)
    noise = _gumbel(keys, steps, blocks.shape[1] + BLOCK, scores.device)
    best, block = (log_sums(blocks) + noise[:, BLOCK:]).max(-1)
    within = (blocks[torch.arange(rows, device=scores.device), block] + noise[:, :BLOCK]).argmax(-1)
    return torch.where(best.isfinite(), block * BLOCK + within, -1)
