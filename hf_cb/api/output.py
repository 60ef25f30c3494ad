"""The result of a call: finished jobs, laid out as stock `generate` does, with our fields added."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.generation import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)

from ..core.job import Job
from ..core.stats import Stats
from ..decoding.beams import answer_of
from ..decoding.scores import unzipped
from ..inputs.padding import Batch
from ..model import compat
from .own_generate import prepares_calls
from .settings import Settings
from .variants import activations_by_name, hidden_states


@dataclass
class _OurFields:
    logprobs: torch.Tensor | None = None
    stats: Stats | None = None
    finish_reasons: list[str] | None = None
    lengths: list[int] | None = None
    top_tokens: torch.Tensor | None = None
    top_logprobs: torch.Tensor | None = None
    activations: dict[str, list[torch.Tensor]] | None = None


@dataclass
class ContinuousOutput(_OurFields, GenerateDecoderOnlyOutput):
    """Stock's output for a decoder-only model, with our fields."""


@dataclass
class ContinuousEncoderDecoderOutput(_OurFields, GenerateEncoderDecoderOutput):
    """Stock's output for an encoder-decoder model, with our fields."""


@dataclass
class ContinuousBeamOutput(_OurFields, GenerateBeamDecoderOnlyOutput):
    """Stock's output of a beam search on a decoder-only model, with our fields."""


@dataclass
class ContinuousBeamEncoderDecoderOutput(_OurFields, GenerateBeamEncoderDecoderOutput):
    """Stock's output of a beam search on an encoder-decoder model, with our fields."""


OUR_FIELDS = tuple(_OurFields.__annotations__)
_STOCKS = {  # by whether there are beams, and an encoder
    (False, False): GenerateDecoderOnlyOutput,
    (False, True): GenerateEncoderDecoderOutput,
    (True, False): GenerateBeamDecoderOnlyOutput,
    (True, True): GenerateBeamEncoderDecoderOutput,
}
_OURS = {kind.__bases__[1]: kind for kind in _OurFields.__subclasses__()}


def pad_token(settings: Settings) -> int | None:
    """Return what a short row is padded with: as in stock, or else the tokenizer's pad token."""
    pad, eos = compat.pad_token(settings.config), settings.config.eos_token_id
    # Stock's beam search takes a pad token of 0 for none, but Whisper's loop knows no other filler.
    if settings.has_beams and pad == 0 and eos is not None and not prepares_calls(settings.model):
        return int(torch.as_tensor(eos).flatten()[0])
    return getattr(settings.tokenizer, "pad_token_id", None) if pad is None else pad


def repeated_ids(batch: Batch, settings: Settings) -> torch.Tensor:
    """Return the padded prompts, once for each row of the result."""
    return batch.ids.long().repeat_interleave(settings.config.num_return_sequences, dim=0)


def build_output(batch: Batch, jobs: list[Job], settings: Settings, stats: Stats) -> Any:
    """Lay out jobs that the engine has run, with those of stock's fields that were asked for."""
    config, prompts = settings.config, repeated_ids(batch, settings)
    device, copies = prompts.device, config.num_return_sequences
    fields: dict[str, Any] = {}
    if settings.has_beams:
        if config.eos_token_id is None and not prepares_calls(settings.model):
            fields["pad"] = -1  # as stock's search does
        searches = [job.search for job in jobs if job.search]
        best = [(row, one) for row, own in enumerate(searches) for one in own.finished[:copies]]
        jobs = [answer_of(searches[row].leader, one) for row, one in best]
        fields["beam_indices"] = [
            [row * config.num_beams + step.beam for step in one.path()] for row, one in best
        ]
        if config.output_scores:
            fields["sequences_scores"] = torch.tensor([one.score for _, one in best], device=device)
        for name in ("scores", "logits"):
            fields[name] = _by_step([getattr(one, name) for one in searches], torch.cat, device)
    else:
        for name in ("scores", "logits"):
            rows = [getattr(job.details, name) for job in jobs]
            fields[name] = _by_step(rows, torch.stack, device)
    if settings.keeps_hidden_states:
        columns = [own for own in batch.columns for _ in range(copies)]
        fields["hidden_states"] = hidden_states(jobs, columns, batch.width, device)
    return lay_out(prompts, jobs, settings, stats, **fields)


def lay_out(
    prompts: torch.Tensor | None,
    jobs: list[Job],
    settings: Settings,
    stats: Stats,
    output: Any = None,
    pad: int | None = None,
    **fields: Any,
) -> Any:
    """Make the result of a call from a finished job for each row, whoever has run them.

    Args:
        prompts: With their padding. None keeps the sequences of `output`.
        output: Stock's, if it has run the whole batch. Its other fields are kept.
        pad: It replaces `pad_token`.
        fields: Of stock's class, if there is no `output`. `beam_indices` is a list for each row.
    """
    steps, pad = max((len(job.tokens) for job in jobs), default=0), pad or pad_token(settings)
    device = (output.sequences if prompts is None else prompts).device

    def padded(rows: Iterable[Sequence[object]], filler: Any, dtype: torch.dtype) -> torch.Tensor:
        filled = [[*row, *[filler] * (steps - len(row))] for row in rows]
        table = torch.tensor(filled, dtype=dtype, device=device)
        return table.reshape(len(jobs), steps, *np.shape(filler))

    if prompts is not None:
        if pad is None and any(len(job.tokens) < steps for job in jobs):
            notice = "there is no `pad_token_id` or `eos_token_id`, so short rows are padded with 0"
            warnings.warn(notice, stacklevel=2)
        answers = padded([job.tokens for job in jobs], pad or 0, torch.long)
        fields["sequences"] = torch.cat([prompts, answers], dim=1)
    if not settings.config.return_dict_in_generate:
        return fields["sequences"]
    if "beam_indices" in fields:
        fields["beam_indices"] = padded(fields["beam_indices"], -1, torch.int32)
    if output is None:
        output = _STOCKS[settings.has_beams, settings.model.config.is_encoder_decoder](**fields)
    elif fields:
        output.sequences = fields["sequences"]

    ours = _OurFields(
        stats=stats,
        finish_reasons=[str(job.finish_reason) for job in jobs],
        lengths=[len(job.tokens) for job in jobs],
        activations=activations_by_name(jobs),
    )
    if settings.output_logprobs:
        ours.logprobs = padded([job.details.logprobs for job in jobs], 0.0, torch.float32)
    if count := settings.top_count:
        tops = [unzipped(job.details.tops) for job in jobs]
        ours.top_tokens = padded([tokens for tokens, _ in tops], [pad or 0] * count, torch.long)
        ours.top_logprobs = padded([values for _, values in tops], [0.0] * count, torch.float32)
    if type(output) in _OURS and not settings.has_own_generate:
        return _OURS[type(output)](**output, **vars(ours))
    # A model's own `generate` may cut every item into rows, so only tensors become items.
    for name, value in vars(ours).items():
        if torch.is_tensor(value):
            output[name] = value
    vars(output).update(vars(ours))
    return output


def _by_step(
    rows: list[list[torch.Tensor]], join: Callable[..., torch.Tensor], device: torch.device
) -> tuple[torch.Tensor, ...] | None:
    """Make a tensor for each step, with zeros for rows that have ended. `rows` is emptied on the way."""
    tables = []
    for step in reversed(range(max(map(len, rows), default=0))):
        blank = torch.zeros_like(next(row[step] for row in rows if len(row) > step))
        tables.append(join([row.pop() if len(row) > step else blank for row in rows]).to(device))
    return tuple(reversed(tables)) or None
