"""This module lays finished beam searches out as stock `generate` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from ..core.beams import BeamSearch
from ..core.job import Job
from ..core.stats import Stats
from ..decoding.beams import answer_of
from ..model import compat
from .own_generate import prepares_calls
from .settings import Settings


@dataclass
class ContinuousBeamOutput(GenerateBeamDecoderOnlyOutput):
    """This is stock's output of a beam search on a decoder-only model, with our fields added."""

    logprobs: torch.Tensor | None = None
    stats: Stats | None = None
    finish_reasons: list[str] | None = None
    lengths: list[int] | None = None
    top_tokens: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    activations: None = None


@dataclass
class ContinuousBeamEncoderDecoderOutput(GenerateBeamEncoderDecoderOutput):
    """This is stock's output of a beam search on an encoder-decoder model, with our fields added."""

    logprobs: torch.Tensor | None = None
    stats: Stats | None = None
    finish_reasons: list[str] | None = None
    lengths: list[int] | None = None
    top_tokens: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    activations: None = None


def answers_of(leaders: list[Job], copies: int) -> list[Job]:
    """Make a finished job for each row of the result."""
    return [
        answer_of(search.leader, hypothesis)
        for search in _searches(leaders)
        for hypothesis in search.finished[:copies]
    ]


def filler_of(settings: Settings) -> int:
    """Return what stock's beam search pads with. It takes a pad token of 0 for none."""
    eos = settings.config.eos_token_id
    if prepares_calls(settings.model) and compat.pad_token(settings.config) == 0:
        return 0  # Whisper's loop would take any other filler for a part of the answer
    first = eos if eos is None or isinstance(eos, int) else int(torch.as_tensor(eos).flatten()[0])
    return -1 if first is None else compat.pad_token(settings.config) or first


def beam_fields(
    leaders: list[Job], settings: Settings, steps: int, device: torch.device
) -> dict[str, Any]:
    """Make the fields of the output in which a beam search differs. Its rows have `steps` new columns."""
    config, searches = settings.config, _searches(leaders)
    indices, totals = [], []
    for row, search in enumerate(searches):
        for hypothesis in search.finished[: config.num_return_sequences]:
            own = [row * config.num_beams + one.beam for one in hypothesis.path()]
            indices.append(own + [-1] * (steps - len(own)))
            totals.append(hypothesis.score)
    return {
        "beam_indices": torch.tensor(indices, dtype=torch.int32, device=device),
        "sequences_scores": torch.tensor(totals, device=device) if config.output_scores else None,
        "scores": _by_step([search.scores for search in searches], device),
        "logits": _by_step([search.logits for search in searches], device),
    }


def _searches(leaders: list[Job]) -> list[BeamSearch]:
    return [job.search for job in leaders if job.search]


def _by_step(
    rows: list[list[torch.Tensor]], device: torch.device
) -> tuple[torch.Tensor, ...] | None:
    """Make a `[prompts * beams, vocabulary]` tensor for each step, with zeros for searches that have ended."""
    if not any(rows):
        return None
    blank = torch.zeros_like(rows[0][0])
    return tuple(
        torch.cat([row[step] if step < len(row) else blank for row in rows]).to(device)
        for step in range(max(map(len, rows)))
    )
