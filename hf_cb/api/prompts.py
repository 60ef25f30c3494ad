"""A request's prompt, in any of its forms, to token ids."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from .batch import read_batch
from .reasons import matters, quoted
from .settings import Settings

_TEXT_ONLY = "requests take only text; use generate() for images, audio and other inputs"


def tokenizer_in(processor: Any) -> Any:
    """A processor's tokenizer. A tokenizer, or None, stands for itself."""
    if isinstance(processor, PreTrainedTokenizerBase):
        return processor
    return getattr(processor, "tokenizer", processor)


def read_prompt(prompt: Any, processor: Any, settings: Settings, name: str) -> tuple[int, ...]:
    """`processor` may also be a tokenizer, or None. Errors call the request `name`."""
    if isinstance(prompt, str) or _is_chat(prompt):
        prompt = _encode(prompt, processor, name)
    if isinstance(prompt, Mapping):
        return _read_row(prompt, settings, name)
    try:
        return tuple(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise ValueError(
            f"{name} needs one prompt: a string, a list of messages, a flat list of token ids, "
            "or a tokenizer's output for one row"
        ) from None


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _encode(prompt: str | Sequence[Any], processor: Any, name: str) -> dict[str, Any]:
    if processor is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    if not isinstance(prompt, str):
        _check_chat(prompt, name)
    try:
        if isinstance(prompt, str):
            inputs = processor(text=prompt)
        else:
            has_template = getattr(processor, "chat_template", None)
            inputs = (processor if has_template else tokenizer_in(processor)).apply_chat_template(
                list(prompt), add_generation_prompt=True, tokenize=True, return_dict=True
            )
    except Exception as error:  # a template may raise anything, and only this request is to blame
        raise ValueError(f"{name} cannot be tokenised: {error}") from error
    return {key: inputs.get(key) for key in ("input_ids", "attention_mask")}


def _check_chat(messages: Sequence[Any], name: str) -> None:
    """A template would pass over most of these, and a processor would fetch an image."""
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and "role" in message):
            raise ValueError(f"message {index} of {name} must be a dict with a `role`")
        content = message.get("content")
        if not isinstance(content, str | list | tuple) and message["role"] == "user":
            raise ValueError(f"message {index} of {name} needs text as its `content`")
        for part in content if isinstance(content, list | tuple) else ():
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if kind not in ("text", "str") and not (isinstance(part, Mapping) and "text" in part):
                raise ValueError(f"message {index} of {name} has a part {kind!r}, but {_TEXT_ONLY}")


def _read_row(given: Mapping[str, Any], settings: Settings, name: str) -> tuple[int, ...]:
    """Padding is found as in a batch."""
    inputs = {key: value for key, value in given.items() if value is not None}
    if others := [key for key, value in inputs.items() if _is_more(key, value, settings, name)]:
        hint = "; a chat is a list of messages" if "role" in others else ""
        raise ValueError(f"{name} has {quoted(others)}, but {_TEXT_ONLY}{hint}")
    if "input_ids" not in inputs:
        raise ValueError(f"{name} has no `input_ids`")
    inputs = {key: _as_row(key, value, name) for key, value in inputs.items()}
    if not inputs["input_ids"].numel():
        return ()
    try:
        batch = read_batch(inputs, settings)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    return tuple(batch.ids[0, batch.spans[0]].tolist())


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
