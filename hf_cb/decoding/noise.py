"""Sampling with noise that depends only on a request's key and on how many tokens it has.

Gumbel-max picks a block of the vocabulary, then a token in it. That takes a few hundred random numbers a token and,
unlike inverse-CDF sampling, only a near-tie lets rounding in the logits change the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from ..cache.memory import upload
from ..ops.sampling import BLOCK

# SplitMix64's constants. Signed 64-bit arithmetic wraps around to the same bits as unsigned.
_GOLDEN, _FIRST, _SECOND = (
    c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def noise_key(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def noise_starts(keys: ArrayLike, steps: ArrayLike) -> np.ndarray:
    """Advance each row's key by the tokens that it has. The result has the same bits, as int64."""
    return np.asarray(keys, np.uint64).view(np.int64) + np.asarray(steps, np.int64) * _GOLDEN


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """Shift to the right, with zeros coming in."""
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)


def _mix(state: torch.Tensor) -> torch.Tensor:
    """Apply SplitMix64's output function, in place."""
    state.bitwise_xor_(_shifted(state, 30)).mul_(_FIRST)
    state.bitwise_xor_(_shifted(state, 27)).mul_(_SECOND)
    return state.bitwise_xor_(_shifted(state, 31))


def _gumbel(starts: np.ndarray, count: int, device: torch.device) -> torch.Tensor:
    home = torch.device("cpu") if device.type == "mps" else device  # it has no float64
    streams = upload(_mix(torch.from_numpy(starts)), home)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=home) * _GOLDEN)
    uniform = _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_().float().to(device)


def draw(
    scores: torch.Tensor,
    keys: ArrayLike,
    steps: ArrayLike,
    log_sums: Callable[[torch.Tensor], torch.Tensor] = lambda blocks: blocks.logsumexp(-1),
) -> torch.Tensor:
    """Draw a token for each row from the softmax of `scores`, or -1 where that is no distribution."""
    rows, vocabulary = scores.shape
    if vocabulary % BLOCK:
        scores = F.pad(scores, (0, -vocabulary % BLOCK), value=-torch.inf)
    blocks = scores.reshape(rows, -1, BLOCK)
    noise = _gumbel(noise_starts(keys, steps), blocks.shape[1] + BLOCK, scores.device)
    best, block = (log_sums(blocks) + noise[:, BLOCK:]).max(-1)
    within = (blocks[torch.arange(rows, device=scores.device), block] + noise[:, :BLOCK]).argmax(-1)
    return torch.where(best.isfinite(), block * BLOCK + within, -1)
