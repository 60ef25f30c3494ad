"""The reading of whatever a user passes into `Prompt` records.

`read_batch` reads the tensors of a call. A request may also be text, a chat or a list of ids:
`encode` tokenises it, and `read_request` reads a processor's output as a batch of one row.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..core.chat import ChatOptions
from ..core.fallback import Fallback
from ..core.prompt import Prompt
from ..core.request import Encoded
from ..model import compat
from ..model.compat import Model
from ..model.limits import input_vocabulary
from ..model.pictures import PIXELS
from .chats import TEXT_ONLY, check_chat, encode_chat
from .model_inputs import image_inputs, is_extra, quoted, source_inputs
from .padding import Batch, ReadOptions, RowNames, read_padded
from .sources import read_sources
from .templates import NotInTemplate


def encode(prompt: Any, processor: Any, chat: ChatOptions, name: str) -> Encoded:
    """Tokenise a text or a chat, which errors call `name`. Any other prompt stays as it is.

    `processor` may also be a tokenizer, or None.
    """
    if not (isinstance(prompt, str) or is_chat(prompt)):
        return prompt if isinstance(prompt, Encoded) else Encoded(prompt)
    if processor is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    has_images = is_chat(prompt) and check_chat(prompt, name)
    if has_images and not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} has an image, so the generator needs the model's processor")
    encoder = chat_encoder(processor) if is_chat(prompt) else None
    try:
        if has_images:
            return Encoded(encode_chat(prompt, processor, True, chat), encoder)
        inputs = (
            processor(text=prompt) if encoder is None else encode_chat(prompt, encoder, False, chat)
        )
    except NotInTemplate:
        raise
    except Exception as error:  # a template may raise anything, and only this request is to blame
        raise ValueError(f"{name} cannot be tokenised: {error}") from error
    row = {key: inputs.get(key) for key in ("input_ids", "attention_mask")}
    return Encoded(row, encoder, is_plain_text=encoder is None)


def read_batch(
    arguments: dict[str, Any], inputs: dict[str, Any], options: ReadOptions, names: RowNames
) -> Batch:
    """Read and check the prompts of a call. `inputs` are those of its arguments that the model gets."""
    model = options.model
    if model.config.is_encoder_decoder:
        batch = read_sources(arguments, options, names)
    else:
        batch = read_padded(arguments, image_inputs(inputs, model), options, names)
    check_prompts(batch.prompts, model)
    return batch


def read_request(inputs: Any, options: ReadOptions, name: str) -> Prompt:
    """Read the `inputs` of an encoded request, which errors call `name`."""
    if isinstance(inputs, Mapping):
        return _read_row(inputs, options, name)
    if (ids := token_ids(inputs)) is None:
        raise ValueError(
            f"{name} needs one prompt: a string, a list of messages, a flat list of token ids, "
            f"or a tokenizer's output for one row; this {type(inputs).__name__} is none of them"
        )
    return Prompt(name, ids)


def token_ids(given: Any) -> tuple[int, ...] | None:
    """Read a flat sequence of integers. Bytes, sets and masks hold integers too, but give None."""
    if isinstance(given, str | bytes | bytearray | memoryview | Set | Mapping):
        return None
    try:
        ids = tuple(given.tolist() if hasattr(given, "tolist") else given)
        return None if bool in map(type, ids) else tuple(map(operator.index, ids))
    except TypeError:
        return None


def check_prompts(prompts: list[Prompt], model: Model) -> None:
    """Raise if a prompt is empty, or has a token that the model lacks."""
    vocabulary = input_vocabulary(model)
    for prompt in prompts:
        if not prompt.width:
            raise ValueError(f"{prompt.name} is empty; a prompt needs at least one token")
        if prompt.source and prompt.source.ids:
            check_tokens(prompt.source.ids, input_vocabulary(model, of_encoder=True), prompt.name)
        if prompt.embeds is None:
            check_tokens(prompt.ids, vocabulary, prompt.name)


def check_tokens(ids: tuple[int, ...], vocabulary: int, name: str) -> None:
    if not 0 <= min(ids) <= max(ids) < vocabulary:
        token = next(token for token in ids if not 0 <= token < vocabulary)
        raise ValueError(
            f"{name} has token id {token}; the model's vocabulary is 0 to {vocabulary - 1}"
        )


def source_row(
    prompt: Any, decoder_ids: Any, options: ReadOptions, name: str
) -> dict[str, torch.Tensor]:
    """Turn an encoded request to an encoder-decoder model into the inputs of `generate` on one row.

    The model's own `generate` may add to them before `read_batch` reads them.
    """
    model = options.model
    key = compat.encoder_input(model)
    if not isinstance(prompt, Mapping) and key == "input_ids":
        prompt = {key: read_request(prompt, options, name).ids}
    if not isinstance(prompt, Mapping) or (
        prompt.get(key) is None and "inputs_embeds" not in prompt
    ):
        raise ValueError(f"{name} has no `{key}`; pass a processor's output for one row")
    given = dict(prompt) if decoder_ids is None else {**prompt, "decoder_input_ids": decoder_ids}
    given = {own: value for own, value in given.items() if value is not None}
    if others := given.keys() - source_inputs(model):
        raise ValueError(f"{name} has {quoted(sorted(others))}, which only generate() takes")
    row = {own: _as_source_row(own, value, options, name) for own, value in given.items()}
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
        return read_padded(inputs, images, options, RowNames(name)).prompts[0]
    except (ValueError, Fallback) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def _is_more(key: str, value: Any, model: Model, name: str) -> bool:
    """Return whether an input says more than the ids do."""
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


def _as_source_row(key: str, value: Any, options: ReadOptions, name: str) -> torch.Tensor:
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
    dtype = options.model.dtype if row.is_floating_point() else None
    return row.to(options.device, dtype, copy=True)  # the caller may fill its buffer again
