"""OpenAI's penalties and `logit_bias`, which stock `generate` does not have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..cache.memory import upload
from ..core.options import Penalties
from .rows import RowBatch, padded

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
    ids = partial(upload, padded(answers), scores.device)
    return _apply(scores, ids, *_tables(penalties, scores.device))


def penalise_jobs(rows: RowBatch, scores: torch.Tensor) -> torch.Tensor:
    """Serve all rows of a batch as one stage, each by its own penalties."""

    def tables() -> _Tables:
        own = [job.options.penalties for job in rows if job.options.penalties]
        return _tables(own, scores.device)

    return _apply(scores, partial(rows.answers, scores.device), *rows.once("penalties", tables))


_Tables = tuple[torch.Tensor | None, list[torch.Tensor]]


def _tables(penalties: Sequence[Penalties], device: torch.device) -> _Tables:
    """Upload the two rates of each row, and the rows, tokens and values of the biases."""
    rates = np.array([own[:2] for own in penalties], np.float32)
    biases = [(row, *one) for row, own in enumerate(penalties) for one in own.bias.items()]
    columns = zip(zip(*biases, strict=True), (np.int64, np.int64, np.float32), strict=False)
    sent = [upload(np.array(column, dtype), device) for column, dtype in columns]
    return upload(rates, device) if rates.any() else None, sent


def _apply(
    scores: torch.Tensor,
    answers: Callable[[], torch.Tensor],
    rates: torch.Tensor | None,
    biases: list[torch.Tensor],
) -> torch.Tensor:
    if rates is not None:
        ids = answers().long()
        counts = torch.zeros_like(scores).scatter_add_(1, ids.clamp(min=0), (ids >= 0).float())
        scores.addcmul_(counts, rates[:, 1:], value=-1)
        scores.addcmul_(counts.sign_(), rates[:, :1], value=-1)
    if biases:
        scores[biases[0], biases[1]] += biases[2]
    return scores
