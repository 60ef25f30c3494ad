"""This module applies OpenAI's penalties and `logit_bias`, which stock `generate` does not have."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..cache.memory import upload
from ..core.job import Job
from ..core.rules import Penalties

OPTIONS = ("presence_penalty", "frequency_penalty", "logit_bias")


def read_penalties(options: Mapping[str, Any], vocabulary: int) -> Penalties | None:
    """Check the `OPTIONS` of a request. Returns None if they change nothing."""
    presence, frequency = (_number(f"`{name}`", options.get(name) or 0) for name in OPTIONS[:2])
    if not isinstance(given := options.get("logit_bias") or {}, Mapping):
        raise ValueError(f"`logit_bias` must map token ids to numbers, not be {given!r:.40}")
    bias = {}
    for token, value in given.items():
        if not (str(token).isdecimal() and int(token) < vocabulary):
            raise ValueError(
                f"`logit_bias` has {token!r:.40}, but the token ids are 0 to {vocabulary - 1}"
            )
        bias[int(token)] = _number("a value of `logit_bias`", value)
    return Penalties(presence, frequency, bias) if presence or frequency or bias else None


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r:.40}")
    return float(value)


def penalise(
    scores: torch.Tensor, answers: Sequence[list[int]], penalties: Sequence[Penalties | None]
) -> torch.Tensor:
    """Change each row's scores in place. Unlike stock's repetition penalty, these count only the answer."""
    width, places, changes = scores.shape[1], [np.empty(0, np.int64)], [np.empty(0)]
    for row, (answer, own) in enumerate(zip(answers, penalties, strict=True)):
        if own and answer and (own.presence or own.frequency):
            tokens, counts = np.unique(answer, return_counts=True)
            places.append(row * width + tokens)
            changes.append(-own.presence - own.frequency * counts)
        if own and own.bias:
            places.append(row * width + np.array(list(own.bias)))
            changes.append(np.array(list(own.bias.values())))
    index = upload(np.concatenate(places), scores.device)
    change = upload(np.concatenate(changes).astype(np.float32), scores.device)
    return scores.contiguous().view(-1).index_add_(0, index, change).view(scores.shape)


def penalise_jobs(jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
    """This stage serves all jobs of a batch at once, each by its own penalties."""
    return penalise(scores, [job.tokens for job in jobs], [job.penalties for job in jobs])
