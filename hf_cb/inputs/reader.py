"""The reader makes `Prompt` records of whatever a user passes.

`read_batch` reads the tensors of a call. A request may also be text, a chat or a list of ids:
`read_request` encodes it, and reads a tokenizer's or a processor's output as a batch of one row.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..core.chat import ChatOptions
from ..core.fallback import Fallback
from ..core.prompt import Prompt
from ..model import compat
from ..model.compat import Model
from ..model.pictures import PIXELS, Tensors
from .chats import TEXT_ONLY, check_chat, encode_chat
from .model_inputs import image_inputs, is_extra, quoted, source_inputs
from .padding import Batch, ReadOptions, RowNames, read_padded
from .sources import read_sources


def read_batch(
    arguments: dict[str, Any], images: Tensors, options: ReadOptions, names: RowNames
) -> Batch | Fallback:
    """Read the prompts of a call. `images` are those of its inputs that `image_inputs` picks."""
    if options.model.config.is_encoder_decoder:
        return read_sources(arguments, options, names)
    return read_padded(arguments, images, options, names)


def read_request(
    prompt: Any, processor: Any, options: ReadOptions, name: str, chat: ChatOptions
) -> Prompt:
    """Read the prompt of a request that errors call `name`.

    `processor` encodes text and chats. It may also be a tokenizer, or None.
    """
    if isinstance(prompt, str) or is_chat(prompt):
        prompt = _encode(prompt, processor, name, chat)
    if isinstance(prompt, Mapping):
        return _read_row(prompt, options, name)
    try:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        return Prompt(name, tuple(map(operator.index, ids)))
    except TypeError:
        raise ValueError(
            f"{name} needs one prompt: a string, a list of messages, a flat list of token ids, "
            "or a tokenizer's output for one row"
        ) from None


def encode_source_request(
    prompt: Any,
    decoder_ids: Any,
    processor: Any,
    options: ReadOptions,
    name: str,
    chat: ChatOptions,
) -> dict[str, torch.Tensor]:
    """Turn a request to an encoder-decoder model into the inputs of `generate` on that one row.

    The model's own `generate` may add to them before `SourceReader` reads them.
    """
    model = options.model
    key = compat.encoder_input(model)
    if not isinstance(prompt, Mapping) and key == "input_ids":
        prompt = {key: read_request(prompt, processor, options, name, chat).ids}
    if not isinstance(prompt, Mapping) or (
        prompt.get(key) is None and "inputs_embeds" not in prompt
    ):
        raise ValueError(f"{name} has no `{key}`; pass a processor's output for one row")
    given = dict(prompt) if decoder_ids is None else {**prompt, "decoder_input_ids": decoder_ids}
    given = {own: value for own, value in given.items() if value is not None}
    if others := given.keys() - source_inputs(model):
        raise ValueError(f"{name} has {quoted(sorted(others))}, which only generate() takes")
    row = {own: _as_source_row(own, value, model, name) for own, value in given.items()}
    if key == "input_ids" and key in row:
        row.setdefault("attention_mask", torch.ones_like(row[key]))
    return row


def tokenizer_in(processor: Any) -> Any:
    """Return a processor's tokenizer. A tokenizer, or None, stands for itself."""
    if isinstance(processor, PreTrainedTokenizerBase):
        return processor
    return getattr(processor, "tokenizer", processor)


def chat_encoder(processor: Any) -> Any:
    """Return what encodes a chat that has no images: a processor, unless only its tokenizer has a template."""
    return processor if getattr(processor, "chat_template", None) else tokenizer_in(processor)


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _encode(prompt: Any, processor: Any, name: str, chat: ChatOptions) -> dict[str, Any]:
    if processor is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    has_images = not isinstance(prompt, str) and check_chat(prompt, name)
    if has_images and not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} has an image, so the generator needs the model's processor")
    try:
        if isinstance(prompt, str):
            inputs = processor(text=prompt)
        elif has_images:
            return dict(encode_chat(prompt, processor, True, chat))
        else:
            inputs = encode_chat(prompt, chat_encoder(processor), False, chat)
    except Exception as error:  # a template may raise anything, and only this request is to blame
        raise ValueError(f"{name} cannot be tokenised: {error}") from error
    return {key: inputs.get(key) for key in ("input_ids", "attention_mask")}


def _read_row(given: Mapping[str, Any], options: ReadOptions, name: str) -> Prompt:
    """Read a tokenizer's or a processor's output. Its padding is found as in a batch."""
    model = options.model
    inputs = {key: value for key, value in given.items() if value is not None}
    if PIXELS in inputs and not torch.is_tensor(inputs[PIXELS]):
        raise ValueError(f"`{PIXELS}` of {name} must be a tensor; pass return_tensors='pt'")
    images = image_inputs(inputs, model)
    inputs = {key: value for key, value in inputs.items() if key not in images}
    if others := [key for key, value in inputs.items() if _is_more(key, value, model, name)]:
        hint = "; a chat is a list of messages" if "role" in others else ""
        raise ValueError(f"{name} has {quoted(others)}, but {TEXT_ONLY}{hint}")
    if "input_ids" not in inputs:
        raise ValueError(f"{name} has no `input_ids`")
    inputs = {key: _as_row(key, value, name) for key, value in inputs.items()}
    if not inputs["input_ids"].numel():
        return Prompt(name, ())
    try:
        batch = read_padded(inputs, images, options, RowNames(name))
    except ValueError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    if isinstance(batch, Fallback):
        raise ValueError(f"{name} cannot be read: {batch.reason}")
    return batch.prompts[0]


def _is_more(key: str, value: Any, model: Model, name: str) -> bool:
    """Whether an input says more than the ids do."""
    if key.endswith("token_type_ids"):
        value = _as_row(key, value, name)
        if key not in inspect.signature(model.forward).parameters:
            return bool(value.any())
    return key == "inputs_embeds" or is_extra(key, value, model)


def _as_row(key: str, value: Any, name: str) -> torch.Tensor:
    try:
        row = torch.atleast_2d(torch.as_tensor(value, device="cpu"))
        if row.ndim == 2 and len(row) == 1:
            return row
    except (TypeError, ValueError, RuntimeError):  # rows of different lengths, or no numbers
        pass
    raise ValueError(f"`{key}` of {name} must be one row of numbers; make a Request for each row")


def _as_source_row(key: str, value: Any, model: Model, name: str) -> torch.Tensor:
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
