"""This module lays finished jobs out as stock `generate` does."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.utils import ModelOutput

from ..core.job import Job
from ..core.stats import Stats
from ..decoding.scores import unzipped
from ..inputs.padding import Batch
from ..model import compat
from . import beams
from .settings import Settings
from .variants import activations_by_name, hidden_states


@dataclass
class ContinuousOutput(GenerateDecoderOnlyOutput):
    """This is stock's output for a decoder-only model, with our fields added."""

    logprobs: torch.Tensor | None = None
    stats: Stats | None = None
    finish_reasons: list[str] | None = None
    lengths: list[int] | None = None
    top_tokens: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    activations: dict[str, list[torch.Tensor]] | None = None


@dataclass
class ContinuousEncoderDecoderOutput(GenerateEncoderDecoderOutput):
    """This is stock's output for an encoder-decoder model, with our fields added."""

    logprobs: torch.Tensor | None = None
    stats: Stats | None = None
    finish_reasons: list[str] | None = None
    lengths: list[int] | None = None
    top_tokens: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    activations: dict[str, list[torch.Tensor]] | None = None


OUR_FIELDS = tuple(ContinuousOutput.__annotations__)
_KINDS = {  # by whether it has beams, and an encoder
    (False, False): ContinuousOutput,
    (False, True): ContinuousEncoderDecoderOutput,
    (True, False): beams.ContinuousBeamOutput,
    (True, True): beams.ContinuousBeamEncoderDecoderOutput,
}


def pad_token(settings: Settings) -> int | None:
    """Return the config's pad token, else its first EOS token as stock does, else the tokenizer's."""
    pad = compat.pad_token(settings.config)
    return getattr(settings.tokenizer, "pad_token_id", None) if pad is None else pad


def repeated_ids(batch: Batch, settings: Settings) -> torch.Tensor:
    """The padded prompts, once for each row of the result."""
    return batch.ids.long().repeat_interleave(settings.config.num_return_sequences, dim=0)


def build_output(
    batch: Batch, jobs: list[Job], settings: Settings, stats: Stats
) -> torch.Tensor | ModelOutput:
    prompts, leaders, config = repeated_ids(batch, settings), jobs, settings.config
    jobs = beams.answers_of(leaders, config.num_return_sequences) if settings.has_beams else jobs
    steps = max((len(job.tokens) for job in jobs), default=0)
    pad = beams.filler_of(settings) if settings.has_beams else pad_token(settings)
    if pad is None and any(len(job.tokens) < steps for job in jobs):
        warnings.warn(
            "there is no `pad_token_id` or `eos_token_id`, so short rows are padded with 0",
            stacklevel=2,
        )

    def padded(rows: Iterable[Sequence[object]], filler: Any, dtype: torch.dtype) -> torch.Tensor:
        filled = [[*row, *[filler] * (steps - len(row))] for row in rows]
        table = torch.tensor(filled, dtype=dtype, device=prompts.device)
        return table.reshape(len(jobs), steps, *np.shape(filler))

    sequences = torch.cat(
        [prompts, padded([job.tokens for job in jobs], pad or 0, torch.long)], dim=1
    )
    if not config.return_dict_in_generate:
        return sequences
    more: dict[str, Any] = {}
    if settings.keeps_hidden_states:
        columns = [own for own in batch.columns for _ in range(config.num_return_sequences)]
        more["hidden_states"] = hidden_states(jobs, columns, batch.width, steps, prompts.device)
    if count := settings.top_count:
        tokens, values = zip(*(unzipped(job.details.tops) for job in jobs), strict=True)
        more["top_tokens"] = padded(tokens, [pad or 0] * count, torch.long)
        more["top_logprobs"] = padded(values, [0.0] * count, torch.float32)
    if settings.has_beams:
        more |= beams.beam_fields(leaders, settings, steps, prompts.device)
    else:
        for name in filter(lambda name: getattr(config, f"output_{name}"), ("scores", "logits")):
            more[name] = _by_step(
                [getattr(job.details, name) for job in jobs], steps, prompts.device
            )
    has_encoder = settings.model.config.is_encoder_decoder
    output = _KINDS[settings.has_beams, has_encoder](
        sequences=sequences,
        logprobs=padded([job.details.logprobs for job in jobs], 0.0, torch.float32)
        if settings.output_logprobs
        else None,
        stats=stats,
        finish_reasons=[str(job.finish_reason) for job in jobs],
        lengths=[len(job.tokens) for job in jobs],
        activations=activations_by_name(jobs),
        **more,
    )
    return _of_tensors(output) if has_encoder and settings.has_own_generate else output


def _of_tensors(output: ModelOutput) -> ModelOutput:
    """A model's own `generate` may cut every item into rows, so the rest are attributes only."""
    items = {name: value for name, value in output.items() if name not in OUR_FIELDS}
    plain = type(output).__bases__[0](**items)
    for name in OUR_FIELDS:
        if torch.is_tensor(value := getattr(output, name)):
            plain[name] = value
        vars(plain)[name] = value
    return plain


def _by_step(
    rows: list[list[torch.Tensor]], steps: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """One `[rows, vocabulary]` tensor for each step, with zeros for rows that have ended. Empties `rows` as it goes."""
    tables = []
    for step in reversed(range(steps)):
        blank = torch.zeros_like(next(row[step] for row in rows if len(row) > step))
        tables.append(
            torch.stack([row.pop() if len(row) > step else blank for row in rows]).to(device)
        )
    return tuple(reversed(tables))
