"""A request's prompt, in any of its forms, to token ids and the tensors of its images."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..inputs.chats import encode_chat
from ..inputs.images import picture_inputs
from ..model.pictures import PIXELS, Tensors
from .batch import read_batch
from .fallback.reasons import matters, quoted
from .settings import Settings

_TEXT_ONLY = "requests take only text and images; use generate() for other inputs"


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    pictures: Tensors | None = None  # from `picture_inputs`
    columns: slice = slice(None)  # of those, where the ids lie between their padding


def tokenizer_in(processor: Any) -> Any:
    """A processor's tokenizer. A tokenizer, or None, stands for itself."""
    if isinstance(processor, PreTrainedTokenizerBase):
        return processor
    return getattr(processor, "tokenizer", processor)


def read_prompt(prompt: Any, processor: Any, settings: Settings, name: str) -> Prompt:
    """`processor` may also be a tokenizer, or None. Errors call the request `name`."""
    if isinstance(prompt, str) or _is_chat(prompt):
        prompt = _encode(prompt, processor, name)
    if isinstance(prompt, Mapping):
        return _read_row(prompt, settings, name)
    try:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        return Prompt(tuple(map(operator.index, ids)))
    except TypeError:
        raise ValueError(
            f"{name} needs one prompt: a string, a list of messages, a flat list of token ids, "
            "or a tokenizer's output for one row"
        ) from None


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _encode(prompt: Any, processor: Any, name: str) -> dict[str, Any]:
    if processor is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    has_images = not isinstance(prompt, str) and _check_chat(prompt, name)
    if has_images and not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} has an image, so the generator needs the model's processor")
    try:
        if isinstance(prompt, str):
            inputs = processor(text=prompt)
        elif has_images:
            return dict(encode_chat(prompt, processor, has_images=True))
        else:
            has_template = getattr(processor, "chat_template", None)
            encoder = processor if has_template else tokenizer_in(processor)
            inputs = encode_chat(prompt, encoder, has_images=False)
    except Exception as error:  # a template may raise anything, and only this request is to blame
        raise ValueError(f"{name} cannot be tokenised: {error}") from error
    return {key: inputs.get(key) for key in ("input_ids", "attention_mask")}


def _check_chat(messages: Sequence[Any], name: str) -> bool:
    """Returns whether it has images. A template would pass over most of these faults."""
    has_images = False
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and "role" in message):
            raise ValueError(f"message {index} of {name} must be a dict with a `role`")
        content = message.get("content")
        if not isinstance(content, str | list | tuple) and message["role"] == "user":
            raise ValueError(f"message {index} of {name} needs text as its `content`")
        for part in content if isinstance(content, list | tuple) else ():
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if kind in ("image", "image_url"):
                has_images = True
                # A processor would fetch an address, and all rows would wait for that.
                if isinstance(part.get("image"), str | None) or part.keys() & {"url", "path"}:
                    raise ValueError(
                        f"message {index} of {name} must hold its image, loaded: "
                        "{'type': 'image', 'image': a PIL image}"
                    )
            elif kind not in ("text", "str") and not (isinstance(part, Mapping) and "text" in part):
                raise ValueError(f"message {index} of {name} has a part {kind!r}, but {_TEXT_ONLY}")
    return has_images


def _read_row(given: Mapping[str, Any], settings: Settings, name: str) -> Prompt:
    """Padding is found as in a batch."""
    inputs = {key: value for key, value in given.items() if value is not None}
    if PIXELS in inputs and not torch.is_tensor(inputs[PIXELS]):
        raise ValueError(f"`{PIXELS}` of {name} must be a tensor; pass return_tensors='pt'")
    pictures = picture_inputs(inputs, settings.model)
    inputs = {key: value for key, value in inputs.items() if key not in pictures}
    if others := [key for key, value in inputs.items() if _is_more(key, value, settings, name)]:
        hint = "; a chat is a list of messages" if "role" in others else ""
        raise ValueError(f"{name} has {quoted(others)}, but {_TEXT_ONLY}{hint}")
    if "input_ids" not in inputs:
        raise ValueError(f"{name} has no `input_ids`")
    inputs = {key: _as_row(key, value, name) for key, value in inputs.items()}
    if not inputs["input_ids"].numel():
        return Prompt(())
    try:
        batch = read_batch(inputs, settings)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    return Prompt(tuple(batch.ids[0, batch.spans[0]].tolist()), pictures, batch.spans[0])


def _is_more(key: str, value: Any, settings: Settings, name: str) -> bool:
    """Whether an input says more than the ids do."""
    if key.endswith("token_type_ids"):
        value = _as_row(key, value, name)
        if key not in inspect.signature(settings.model.forward).parameters:
            return bool(value.any())
    return key == "inputs_embeds" or matters(key, value, settings.model)


def _as_row(key: str, value: Any, name: str) -> torch.Tensor:
    try:
        row = torch.atleast_2d(torch.as_tensor(value, device="cpu"))
        if row.ndim == 2 and len(row) == 1:
            return row
    except (TypeError, ValueError, RuntimeError):  # rows of different lengths, or no numbers
        pass
    raise ValueError(f"`{key}` of {name} must be one row of numbers; make a Request for each row")
