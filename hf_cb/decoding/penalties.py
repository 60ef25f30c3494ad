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
from ..core.options import Penalties
from .histories import padded

OPTIONS = ("presence_penalty", "frequency_penalty", "logit_bias")


def read_penalties(options: Mapping[str, Any], vocabulary: int) -> Penalties | None:
    """Check the `OPTIONS` of a request. Returns None if it has none."""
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
    is_given = any(options.get(name) is not None for name in OPTIONS)
    return Penalties(presence, frequency, bias) if is_given else None


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r:.40}")
    return float(value)


def penalise(
    scores: torch.Tensor, answers: Sequence[Sequence[int]], penalties: Sequence[Penalties]
) -> torch.Tensor:
    """Change each row's scores in place. Unlike stock's repetition penalty, these count only the answer."""
    device = scores.device
    if any(own.presence or own.frequency for own in penalties):
        ids = upload(padded(answers), device).long()
        counts = torch.zeros_like(scores).scatter_add_(1, ids.clamp(min=0), (ids >= 0).float())
        rates = upload(np.array([own[:2] for own in penalties], np.float32), device)
        scores.addcmul_(counts, rates[:, 1:], value=-1)
        scores.addcmul_(counts.sign_(), rates[:, :1], value=-1)
    biases = [(row, *one) for row, own in enumerate(penalties) for one in own.bias.items()]
    if biases:
        rows, tokens, values = zip(*biases, strict=True)
        places = upload(np.array([rows, tokens]), device).unbind()
        scores.index_put_(places, upload(np.array(values, np.float32), device), accumulate=True)
    return scores


def penalise_jobs(jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
    """This stage serves all jobs of a batch at once, each by its own penalties."""
    answers = [job.history_array()[len(job.prompt.ids) :] for job in jobs]
    return penalise(
        scores, answers, [job.options.penalties for job in jobs if job.options.penalties]
    )
