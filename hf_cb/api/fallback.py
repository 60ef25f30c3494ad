"""Calls that go to stock `generate`: encoder-decoder models, images, audio and other inputs that belong to a row."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm
from transformers import StoppingCriteriaList

from ..core.stats import Stats
from ..model import compat
from ..model.compat import Model
from ..model.host import Host
from ..model.ranks import needs_sync
from ..model.stock import stock_generate
from ..runners.probe import choose_runner
from .batch import PROMPT_INPUTS
from .notices import fall_back
from .options import OURS, per_prompt, refusal
from .output import ContinuousEncoderDecoderOutput, ContinuousOutput, pad_token
from .settings import Settings

# They have one entry for each prompt, so a batch can be cut between rows.
_BY_ROW = {
    "inputs",
    *PROMPT_INPUTS,
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
    "input_features",
}


def reason_for_stock(settings: Settings) -> str | None:
    model = settings.model
    if model.config.is_encoder_decoder:
        return f"{type(model).__name__} is an encoder-decoder model"
    if model.main_input_name != "input_ids":
        return f"{type(model).__name__} reads `{model.main_input_name}`, not text"
    extra = [name for name, value in settings.model_inputs.items() if _matters(name, value, model)]
    extra += _peft_inputs_by_row(model)
    return (
        f"it has inputs other than text ({', '.join(f'`{name}`' for name in extra)})"
        if extra
        else None
    )


def _matters(name: str, value: Any, model: Model) -> bool:
    if value is None or name in PROMPT_INPUTS or (name == "logits_to_keep" and value == 1):
        return False
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    # There, token types mark images, and processors return zeros for plain text.
    return not (is_multimodal and name.endswith("token_type_ids") and not value.any())


def _peft_inputs_by_row(model: Model) -> list[str]:
    """PEFT takes these out of the call and hands them to its layers in hooks, which index them by row."""
    hooks = (hook for module in model.modules() for hook in compat.hooks_of(module).values())
    return sorted(
        {name for hook in hooks for name in getattr(hook, "keywords", ())}
        & {"adapter_names", "alora_offsets"}
    )


class _Endings:
    """A stopping criterion that applies per-prompt budgets, and notes when and why each row ended."""

    def __init__(self, settings: Settings, budgets: list[int] | None) -> None:
        self.settings, self.budgets = settings, budgets
        self.steps = 0
        self.ended: dict[int, tuple[str, int]] = {}
        self.started = time.monotonic()

    def __call__(self, ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        settings = self.settings
        self.steps += 1
        stopped = settings.callbacks.criteria(ids, scores)
        if settings.stop_strings:
            stopped |= settings.stop_strings(ids.cpu(), scores).to(ids.device)
        late = (
            settings.config.max_time is not None
            and time.monotonic() - self.started > settings.config.max_time
        )
        for row, (token, stop) in enumerate(
            zip(ids[:, -1].tolist(), stopped.tolist(), strict=True)
        ):
            spent = self.budgets is not None and self.steps >= self.budgets[row]
            reason = (
                "eos"
                if token in settings.eos
                else "stop"
                if stop
                else "length"
                if spent
                else "time"
                if late
                else ""
            )
            if reason:
                self.ended.setdefault(row, (reason, self.steps))
        return torch.tensor([row in self.ended for row in range(len(ids))], device=ids.device)


def run_stock(
    arguments: dict[str, Any], settings: Settings, reason: str, whole: bool = False
) -> Any:
    config, stats, started = settings.config, Stats(runner="stock"), time.perf_counter()
    tensors = {
        name: value
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.ndim > 1
    }
    count = next(
        (
            len(value)
            for name, value in tensors.items()
            if name in _BY_ROW or name == "pixel_values"
        ),
        1,
    )
    size = count if whole else min(settings.max_batch_size or count, count)
    _refuse_what_would_differ(
        settings, reason, can_split=set(tensors) <= _BY_ROW, split=size < count, whole_batch=whole
    )
    budgets = (
        None
        if settings.budgets is None
        else per_prompt("max_new_tokens", settings.budgets, count, minimum=1)
    )
    fall_back(stats, f"{reason}, so stock generate runs it", settings.allow_fallback)

    passed = {name: value for name, value in arguments.items() if name not in OURS}
    passed |= {"return_dict_in_generate": True, "stop_strings": None, "max_time": None}
    pad, parts, reasons, lengths = pad_token(settings) or 0, [], [], []
    for first in tqdm(range(0, count, size), unit="batch", disable=not settings.progress_bar):
        rows = slice(first, first + size)
        own = budgets and [
            budget for budget in budgets[rows] for _ in range(config.num_return_sequences)
        ]
        endings = _Endings(settings, own)
        passed |= {name: value[rows] for name, value in tensors.items() if size < count}
        passed |= {"stopping_criteria": StoppingCriteriaList([endings])} | (
            {"max_new_tokens": max(own)} if own else {}
        )
        output = stock_generate(settings.model, **passed)
        for row, sequence in enumerate(output.sequences):
            why, steps = endings.ended.get(row, ("length", endings.steps))
            sequence[len(sequence) - endings.steps + steps :] = (
                pad  # stock pads only if there is an EOS token
            )
            reasons.append(why)
            lengths.append(steps)
        parts.append(output.sequences)
        stats.decode_steps += endings.steps
        stats.computed_tokens += endings.steps * len(output.sequences)
        stats.peak_batch_size = max(stats.peak_batch_size, len(output.sequences))
    width = max(part.shape[1] for part in parts)
    sequences = torch.cat([F.pad(part, (0, width - part.shape[1]), value=pad) for part in parts])
    stats.generated_tokens = sum(lengths)
    stats.add_time(time.perf_counter() - started)
    if not config.return_dict_in_generate:
        return sequences
    kind = (
        ContinuousEncoderDecoderOutput
        if settings.model.config.is_encoder_decoder
        else ContinuousOutput
    )
    extras = dict(output) if len(parts) == 1 else {}
    return kind(
        **extras | {"sequences": sequences}, stats=stats, finish_reasons=reasons, lengths=lengths
    )


def _refuse_what_would_differ(
    settings: Settings, reason: str, can_split: bool, split: bool, whole_batch: bool
) -> None:
    config, model = settings.config, settings.model
    where = f"{reason}, so stock generate runs this call"
    if settings.output_logprobs:
        raise refusal("output_logprobs", where)
    if settings.seed is not None and config.do_sample:
        raise refusal("seed", f"{where}; use torch.manual_seed")
    whole = (
        settings.callbacks.with_state()
        or config.output_scores
        or config.output_logits
        or settings.streamer
    )
    if split and (
        whole
        or not can_split
        or _peft_inputs_by_row(model)
        or needs_sync(model, settings.synced_gpus)
    ):
        raise refusal("max_batch_size", f"{where}, and this batch cannot be cut into smaller ones")
    mask = settings.model_inputs.get("attention_mask")
    if whole_batch or model.config.is_encoder_decoder or mask is None or mask.all():
        return
    if not mask[:, -1].all():
        raise ValueError(
            f"{where}, and row {int(mask[:, -1].argmin())} is padded on the right; pad on the left"
        )
    if config.min_length and config.min_new_tokens is None:
        raise refusal("min_length", f"{where}, where it counts padding; use `min_new_tokens`")
    if not _peft_inputs_by_row(model) and not (choice := choose_runner(Host(model))).runner.refills:
        raise ValueError(
            f"{where}, but padding is not safe, since {choice.why_not_faster}; pass prompts of one width"
        )
