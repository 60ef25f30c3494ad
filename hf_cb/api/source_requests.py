"""A request to an encoder-decoder model, as the arguments of `generate` on that row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers.generation import WhisperTimeStampLogitsProcessor

from ..model import compat
from ..model.compat import Model
from .fallback.reasons import quoted, source_inputs
from .options import OURS, is_list
from .own_generate import own_options, prepared
from .prompts import read_prompt
from .settings import Settings

_ONE_PASS = "a request is one pass over one window of audio; use generate()"


def read_row(
    prompt: Any, options: dict[str, Any], processor: Any, settings: Settings, name: str
) -> dict[str, torch.Tensor]:
    """The model's inputs. A decoder prompt is taken out of the `options`."""
    model = settings.model
    key = compat.encoder_input(model)
    if not isinstance(prompt, Mapping) and key == "input_ids":
        prompt = {key: read_prompt(prompt, processor, settings, name).ids}
    if not isinstance(prompt, Mapping) or (
        prompt.get(key) is None and "inputs_embeds" not in prompt
    ):
        raise ValueError(f"{name} has no `{key}`; pass a processor's output for one row")
    given = {**prompt, "decoder_input_ids": options.pop("decoder_input_ids", None)}
    if given["decoder_input_ids"] is None:
        given["decoder_input_ids"] = prompt.get("decoder_input_ids")
    given = {own: value for own, value in given.items() if value is not None}
    if others := given.keys() - source_inputs(model):
        raise ValueError(f"{name} has {quoted(sorted(others))}, which only generate() takes")
    row = {own: _as_row(own, value, model, name) for own, value in given.items()}
    if key == "input_ids" and key in row:
        row.setdefault("attention_mask", torch.ones_like(row[key]))
    return row


def split_call(
    model: Model, row: dict[str, torch.Tensor], options: dict[str, Any], name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the options, as the model's own `generate` would hand them on."""
    asked = [own for own in own_options(model) if options.get(own) not in (None, False)]
    unfit = [own for own in asked if own.startswith("return_") or own.endswith("threshold")]
    if unfit := unfit + ["temperature"] * is_list(options.get("temperature")):
        raise ValueError(f"{name} has `{unfit[0]}`, but {_ONE_PASS}")
    ours = {own: options[own] for own in OURS if own in options}
    call = prepared(model, options | dict.fromkeys(ours) | row) | ours
    inputs = {own: call.pop(own) for own in ("inputs", *source_inputs(model)) if own in call}
    if WhisperTimeStampLogitsProcessor in map(type, call.get("logits_processor") or ()):
        raise ValueError(f"{name} is longer than one window or needs timestamps, but {_ONE_PASS}")
    return inputs, call


def _as_row(key: str, value: Any, model: Model, name: str) -> torch.Tensor:
    try:
        row = torch.atleast_2d(value if torch.is_tensor(value) else torch.tensor(np.array(value)))
    except (TypeError, ValueError):  # rows of different lengths, or no numbers
        row = None
    if row is None or len(row) != 1:
        raise ValueError(
            f"`{key}` of {name} must be one row of numbers; make a Request for each row"
        )
    if not row.numel():
        raise ValueError(f"`{key}` of {name} is empty")
    dtype = model.dtype if row.is_floating_point() else None
    return row.to(model.device, dtype, copy=True)  # the caller may fill its buffer again
