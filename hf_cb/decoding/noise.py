"""Sampling whose randomness depends only on a request's key and on how many tokens it has.

Gumbel-max picks a block of the vocabulary, then a token in it. That takes a few hundred random numbers a token and,
unlike inverse-CDF sampling, only a near-tie lets rounding in the logits change the result.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
import torch.nn.functional as F

BLOCK = 256
CPU_SCORES_AT_ONCE = 1 << 18  # what is computed from them then stays in the cache, and takes no fresh pages
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def noise_key(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _gumbel(keys: list[int], steps: list[int], count: int) -> torch.Tensor:
    streams = _mix(np.array(keys, dtype=np.uint64) + np.array(steps, dtype=np.uint64) * _GOLDEN)
    bits = _mix(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log(uniform)).astype(np.float32))


def draw(scores: torch.Tensor, keys: list[int], steps: list[int]) -> torch.Tensor:
    """One token for each row, from the softmax of `scores`; -1 where that is no distribution."""
    rows, vocabulary = scores.shape
    if vocabulary % BLOCK:
        scores = F.pad(scores, (0, -vocabulary % BLOCK), value=-torch.inf)
    blocks = scores.reshape(rows, -1, BLOCK)
    noise = _gumbel(keys, steps, blocks.shape[1] + BLOCK).to(scores.device, non_blocking=True)
    parts = blocks.split(max(CPU_SCORES_AT_ONCE // vocabulary, 1)) if scores.is_cpu else [blocks]
    best, block = (torch.cat([part.logsumexp(-1) for part in parts]) + noise[:, BLOCK:]).max(-1)
    within = (blocks[torch.arange(rows, device=scores.device), block] + noise[:, :BLOCK]).argmax(-1)
    return torch.where(best.isfinite(), block * BLOCK + within, -1)
