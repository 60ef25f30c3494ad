"""The usual ways to choose a token, as numbers for each row, which one kernel can serve."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import torch

BLOCK = 256  # tokens of the vocabulary. Gumbel-max picks a block, then a token in it
# The options that act as stock's processors do, in stock's order, with the value at which each is off.
# OpenAI's penalties and bias come before the temperature.
NUMBERS = {
    "repetition_penalty": 1.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
}


class Sampling(NamedTuple):
    """How the rows of a burst choose their tokens. Each array has an entry for each row."""

    samples: np.ndarray  # or else it is greedy
    noise: np.ndarray  # its key, advanced by the tokens that it has; see `decoding/noise.py`
    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    min_p: np.ndarray
    repetition_penalty: np.ndarray
    presence_penalty: np.ndarray
    frequency_penalty: np.ndarray
    steps_without_eos: np.ndarray
    logprob_temperature: np.ndarray  # 0 if it keeps no log-probabilities
    eos: np.ndarray  # [rows, most], with -1 as padding
    biases: np.ndarray  # [n, 3]: row, token, value
    # `[rows, n]` tokens on the device, with -1 as padding, if some penalty needs them.
    history: torch.Tensor | None
    answers: torch.Tensor | None
    top_count: int


class BurstSampler(Protocol):
    """A target's kernel for a `Sampling`, which holds its own state from step to step."""

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """Draw the next step's tokens, and return ids that are safe to feed back."""

    def table(self) -> torch.Tensor:
        """Return float32 `[steps, rows, n]`: the token or -1, its log-probability, and the top ones."""


def top_of(logprobs: torch.Tensor, count: int) -> torch.Tensor:
    """Return each row's likeliest tokens, then their values. float32 holds ids exactly up to 16 million."""
    if not count:
        return logprobs[:, :0]
    values, tokens = logprobs.topk(count)
    return torch.cat([tokens.float(), values], dim=1)
