"""This module joins what stock returned for each group, and adds our fields."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.generation import (
    GenerateBeamDecoderOnlyOutput,
    GenerateBeamEncoderDecoderOutput,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)

from ...core.stats import Stats
from ..output import ContinuousEncoderDecoderOutput, ContinuousOutput, pad_token
from ..settings import Settings
from .groups import CallTensors
from .loop import StockLoop, is_plain_loop

_OURS = {
    GenerateDecoderOnlyOutput: ContinuousOutput,
    GenerateEncoderDecoderOutput: ContinuousEncoderDecoderOutput,
}


@dataclass
class Part:
    """A part is the result of one group."""

    output: Any
    prompts: torch.Tensor
    tokens: torch.Tensor
    lengths: list[int]
    reasons: list[str]
    logprobs: torch.Tensor | None
    beams: torch.Tensor | None  # for each token, the row that it came from
    rows: list[int] = field(default_factory=list)


def read_part(
    output: Any, arguments: dict[str, Any], settings: Settings, loop: StockLoop | None
) -> Part | None:
    """Read stock's output. Returns None unless it is rows of tokens: a custom loop may return anything."""
    sequences = getattr(output, "sequences", output)
    if not torch.is_tensor(sequences) or sequences.ndim != 2:
        return None
    width = loop.width if loop else _prompt_width(sequences, arguments, settings)
    prompts, tokens, beams = sequences[:, :width], sequences[:, width:], None
    steps, logprobs = tokens.shape[1], None
    if loop:
        stops = torch.stack(loop.stops[:steps], dim=1).tolist()
        limits = loop.budgets or [steps] * len(tokens)
        if loop.logprobs:
            logprobs = torch.stack(loop.logprobs[:steps], dim=1)
    else:
        stops = [[token in settings.eos for token in row] for row in tokens.tolist()]
        beams = getattr(output, "beam_indices", None)
        limits = [steps] * len(tokens) if beams is None else (beams >= 0).sum(1).tolist()
    cut_short = _why_cut_short(steps, width, arguments, settings)
    lengths, reasons = [], []
    for row, flags, limit in zip(tokens.tolist(), stops, limits, strict=True):
        is_stopped = True in flags[:limit]
        lengths.append(flags.index(True) + 1 if is_stopped else min(limit, steps))
        if is_stopped:
            reasons.append("eos" if row[lengths[-1] - 1] in settings.eos else "stop")
        elif loop:
            reasons.append("length" if loop.budgets and limit <= steps else cut_short or "length")
        else:
            reasons.append("stop" if limit < steps else cut_short or "length")
    return Part(output, prompts, tokens, lengths, reasons, logprobs, beams)


def _prompt_width(sequences: torch.Tensor, arguments: dict[str, Any], settings: Settings) -> int:
    if settings.model.config.is_encoder_decoder:
        start = arguments.get("decoder_input_ids")
        if start is None:
            return 1
        return int(start.shape[1]) + int(start[0, 0] != sequences[0, 0])  # stock may add its own
    ids = CallTensors(arguments, settings).ids
    return int(arguments.get("inputs_embeds") is None) if ids is None else ids.shape[1]


def _why_cut_short(steps: int, width: int, arguments: dict[str, Any], settings: Settings) -> str:
    """Empty if stock used all of its budget."""
    limit = settings.config.max_time
    if limit is None and not (settings.has_stop_strings or settings.callbacks.criteria):
        return ""
    if steps >= settings.budget(width, own=arguments.get("max_new_tokens")):
        return ""
    is_late = limit is not None and time.perf_counter() - settings.started > limit
    return "time" if is_late else "stop"


def count_work(parts: list[Part], settings: Settings, stats: Stats) -> None:
    stats.live_reason = "stock generate runs this call (see `fallback_reason`)"
    for part in parts:
        stats.decode_steps += part.tokens.shape[1]
        stats.computed_tokens += part.tokens.numel()
        stats.peak_batch_size = max(stats.peak_batch_size, len(part.tokens))
        stats.generated_tokens += sum(part.lengths)
    stats.add_time(time.perf_counter() - settings.started)


def finish(
    parts: list[Part], inputs: CallTensors, is_cut: bool, settings: Settings, stats: Stats
) -> Any:
    config, first = settings.config, parts[0]
    count = inputs.count * config.num_return_sequences if is_cut else len(first.tokens)
    lengths, reasons = [0] * count, ["time"] * count
    for part in parts:
        part.rows = part.rows if is_cut else list(range(count))
        for row, length, reason in zip(part.rows, part.lengths, part.reasons, strict=True):
            lengths[row], reasons[row] = length, reason
    count_work(parts, settings, stats)

    def join(tables: list[Any], filler: float) -> torch.Tensor:
        steps = max(table.shape[1] for table in tables)
        joined = tables[0].new_full((count, steps, *tables[0].shape[2:]), filler)
        for part, table in zip(parts, tables, strict=True):
            joined[part.rows, : table.shape[1]] = table
        columns = torch.arange(steps, device=joined.device)
        joined[columns >= columns.new_tensor(lengths)[:, None]] = filler
        return joined

    fields: dict[str, Any] = {}
    if is_cut or is_plain_loop(settings):  # stock pads a row only if there is an EOS token
        prompts = _prompts(parts, inputs, count) if is_cut else first.prompts
        tokens = join([part.tokens for part in parts], _filler(settings))
        fields["sequences"] = torch.cat([prompts, tokens], dim=1)
    if not config.return_dict_in_generate:
        return fields["sequences"]
    if is_cut and first.beams is not None:
        fields["beam_indices"] = join([_beams_in_batch(part, settings) for part in parts], -1)
    ours: dict[str, Any] = dict.fromkeys(["logprobs", "top_tokens", "top_logprobs"])
    ours |= {"stats": stats, "finish_reasons": reasons, "lengths": lengths}
    tables, top = [part.logprobs for part in parts if part.logprobs is not None], settings.top_count
    if tables and settings.output_logprobs:
        ours["logprobs"] = join([table[..., 0] for table in tables], 0.0)
    if tables and top:
        tops = [table[..., 1:-top].long() for table in tables]
        ours["top_tokens"] = join(tops, _filler(settings))
        ours["top_logprobs"] = join([table[..., -top:] for table in tables], 0.0)
    output = _kind(settings)(**fields) if is_cut else first.output
    if not is_cut and fields:
        output.sequences = fields["sequences"]
    if type(output) in _OURS and not settings.has_own_generate:
        return _OURS[type(output)](**output, **ours)
    vars(output).update(ours)  # as attributes only, for those who go through its items
    return output


def _kind(settings: Settings) -> Any:
    if settings.model.config.is_encoder_decoder:
        kinds = GenerateEncoderDecoderOutput, GenerateBeamEncoderDecoderOutput
    else:
        kinds = GenerateDecoderOnlyOutput, GenerateBeamDecoderOnlyOutput
    return kinds[settings.config.num_beams > 1]


def _filler(settings: Settings) -> int:
    pad, eos = pad_token(settings), settings.config.eos_token_id
    if settings.config.num_beams > 1 and not pad and eos is not None:
        return int(torch.as_tensor(eos).flatten()[0])  # beam search takes a pad id of 0 for none
    return pad or 0


def _prompts(parts: list[Part], inputs: CallTensors, count: int) -> torch.Tensor:
    """As they came, also for rows that lost their padding or had no time to start."""
    known, settings = parts[0].prompts, inputs.settings
    if not settings.model.config.is_encoder_decoder and inputs.ids is not None:
        return inputs.ids.to(known).repeat_interleave(count // inputs.count, dim=0)
    prompts = known[:1].repeat(count, 1)
    if (start := inputs.tensors.get("decoder_input_ids")) is not None:
        prompts[:, -start.shape[1] :] = start.repeat_interleave(count // inputs.count, dim=0)
    return prompts


def _beams_in_batch(part: Part, settings: Settings) -> torch.Tensor:
    assert part.beams is not None
    size, copies = settings.config.num_beams, settings.config.num_return_sequences
    return part.beams % size + part.beams.new_tensor(part.rows)[:, None] // copies * size
