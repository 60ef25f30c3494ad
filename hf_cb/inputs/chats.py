"""The check of a chat, and its encoding in the form that the model's chat template reads.

A message's `content` may be a string or a list of parts, and most templates read only one of the
two. Given the other, they raise, pass over the text, or print the list as Python does.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..core.chat import ChatOptions
from .histories import as_history
from .templates import template_arguments

Message = Mapping[str, Any]
_Render = Callable[..., str]
_NUMBER = re.compile(r"(?=(70913\d{7}))")  # that stands for a text
TEXT_ONLY = "requests take only text and images; use generate() for other inputs"


def check_chat(messages: Sequence[Any], name: str) -> bool:
    """Raise for faults that a template would pass over, and return whether the chat has images."""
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
                raise ValueError(f"message {index} of {name} has a part {kind!r}, but {TEXT_ONLY}")
    return has_images


def encode_chat(
    chat: Sequence[Message], encoder: Any, has_images: bool, options: ChatOptions | None = None
) -> Mapping[str, Any]:
    """Apply the chat template of a tokenizer or a processor. With images, the result holds tensors."""
    arguments = template_arguments(encoder, options or ChatOptions())
    messages = for_template(chat, encoder, arguments)
    if has_images:
        arguments["return_tensors"] = "pt"
    # Only when it tokenises, too, can it tell a user's control tokens from the template's.
    return dict(encoder.apply_chat_template(messages, tokenize=True, return_dict=True, **arguments))


def for_template(chat: Sequence[Message], encoder: Any, arguments: dict[str, Any]) -> list[Any]:
    """Return the chat in the form that `apply_chat_template` reads under these keywords."""
    template = arguments.get("chat_template")
    messages = as_history(chat, encoder, template)
    if not template:
        return messages
    render = partial(encoder.apply_chat_template, tokenize=False, **arguments)
    return _in_fitting_form(messages, render)


def _in_fitting_form(chat: Sequence[Message], render: _Render) -> list[Message]:
    """Return the first form of the chat of which the template shows most.

    It is tried with a number in place of each text, since a template may trim or edit a text.
    """
    numbered, numbers = _numbered(chat)
    best, most, has_printed_a_list = list(chat), 0, False
    for form, trial in zip(_forms(chat), _forms(numbered), strict=True):
        try:
            text = render(trial)
        except Exception:  # if no form fits, the caller meets this error on the chat itself
            continue
        if any(_is_printed(message, text) for message in trial):
            has_printed_a_list = True
        elif (shown := len(set(_NUMBER.findall(text)).intersection(numbers))) == len(numbers):
            return form
        elif shown > most:  # some templates leave out a system message or earlier thoughts
            best, most = form, shown
    if has_printed_a_list and not most:
        raise ValueError("the chat template reads only text, and would print the list of parts")
    return best


def _forms(chat: Sequence[Message]) -> Iterator[list[Message]]:
    yield list(chat)
    yield [*map(_with_string, chat)]
    yield [*map(_with_parts, chat)]
    for roles in (("user", "assistant"), ("user",)):  # some templates read parts only from these
        yield [(_with_parts if one["role"] in roles else _with_string)(one) for one in chat]


def _numbered(chat: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """Return the chat with a number of its own for each text, and those numbers."""
    numbers: list[str] = []

    def replaced(content: Any) -> Any:
        if isinstance(content, list | tuple):
            return [*map(replaced, content)]
        if isinstance(content, Mapping) and "text" in content:
            return {**content, "text": replaced(content["text"])}
        if isinstance(content, str) and content:
            numbers.append(f"70913{len(numbers):07}")
            return numbers[-1]
        return content

    numbered = [
        {**one, "content": replaced(one["content"])} if "content" in one else one for one in chat
    ]
    return numbered, numbers


def _is_printed(message: Message, text: str) -> bool:
    """Tell whether the text has the message's list of parts, as Python or JSON writes it."""
    parts = message.get("content")
    if not (isinstance(parts, list) and parts):
        return False
    if _with_string(message) is message:  # an image has no one spelling, but its type has
        return "'type': 'image'" in text
    return str(parts) in text or json.dumps(parts, default=str) in text


def _with_string(message: Message) -> Message:
    """Return the message with its parts on a line each, if all are text."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return message
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        return message
    return {**message, "content": "\n".join(map(str, texts))}


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str | list | tuple):
        return message
    parts = [content] if isinstance(content, str) else content
    typed = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return {**message, "content": typed}
