"""This module checks the chats that files hold, and brings them into one form.

In that form a message's content is a list of parts, each `{"type": "text", "text": ...}` or
`{"type": "image", "source": ...}`. Any other part is refused, since a processor would fetch an
address that it names.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from .images import ImageFolder, image_source
from .json_text import JsonObject, dumps
from .text import utf8_size

CheckedChat = list[JsonObject]
MAX_PROMPT = 1_500_000  # bytes of UTF-8: some 350,000 tokens
ROLES = ("system", "developer", "user", "assistant", "tool")


def read_chat(messages: object, folder: ImageFolder, images: Sequence[str] = ()) -> CheckedChat:
    """Check `messages`, and return them in this module's form.

    `images` fill the image parts that name no image. If there are no such parts, they go before the
    text of the first user message.
    """
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"a chat must be a list of messages, not {messages!r:.40}")
    chat = [_message(one, f"message {i}", folder) for i, one in enumerate(messages)]
    slots = [part for part in _parts(chat, "image") if part["source"] is None]
    if images and not slots:
        slots = [{"type": "image"} for _ in images]
        next((one for one in chat if one["role"] == "user"), chat[0])["content"][:0] = slots
    if len(slots) != len(images):
        raise ValueError(f"the chat has places for {len(slots)} images, and the row {len(images)}")
    for slot, source in zip(slots, images, strict=True):
        slot["source"] = source
    others = [dumps(one[key]) for one in chat for key in one.keys() - {"role", "content"}]
    _check_size("".join([text_of(chat), *others]))
    return chat


def _check_size(prompt: str) -> None:
    if (size := utf8_size(prompt, "the prompt")) > MAX_PROMPT:
        raise ValueError(f"the prompt takes {size:,} bytes; the limit is {MAX_PROMPT:,}")


def text_of(chat: CheckedChat) -> str:
    return "".join(part["text"] for part in _parts(chat, "text"))


def images_of(chat: CheckedChat) -> list[str]:
    return [part["source"] for part in _parts(chat, "image")]


def _parts(chat: CheckedChat, kind: str) -> list[JsonObject]:
    return [part for message in chat for part in message["content"] if part["type"] == kind]


def _message(given: object, name: str, folder: ImageFolder) -> JsonObject:
    if not isinstance(given, dict) or "role" not in given:
        raise ValueError(f"{name} must be an object with `role` and `content`, not {given!r:.60}")
    if given["role"] not in ROLES:  # many templates would leave it out without a word
        raise ValueError(f"{name} has the role {given['role']!r:.40}; use {', '.join(ROLES)}")
    # Parquet gives every message the fields of all, as None.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", [] if "tool_calls" in message else None)
    if not isinstance(content, str | list):
        raise ValueError(f"{name} needs text, or a list of parts, as its `content`")
    parts = [
        _part(one, name, folder) for one in (content if isinstance(content, list) else [content])
    ]
    role = "system" if message["role"] == "developer" else message["role"]
    # A template may print the other fields, such as a tool call's arguments, so they are plain JSON.
    others = {key: json.loads(dumps(message[key])) for key in message.keys() - {"role", "content"}}
    return message | others | {"role": role, "content": parts}


def _part(given: object, name: str, folder: ImageFolder) -> JsonObject:
    part = {"type": "text", "text": given} if isinstance(given, str) else given
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
        named = (part.get(key) for key in ("image_url", "image", "url", "path"))
        image = next((value for value in named if value is not None), None)
        return {"type": "image", "source": None if image is None else image_source(image, folder)}
    raise ValueError(f"{name} has a part that is neither text nor an image: {given!r:.60}")
