"""Chats as OpenAI and datasets write them: checked, brought into one form, and tokenised.

In that form a message's content is a list of parts, each `{"type": "text", "text": ...}` or
`{"type": "image", "source": ...}`. Any other part is refused, since a processor would fetch an
address that it names.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..core.chat import ChatOptions, JsonObject
from ..core.checks import utf8_size
from ..core.request import Encoded
from ..inputs.image_files import ImageFolder, image_source, load_image

if TYPE_CHECKING:
    from ..api.frontend import Frontend

CheckedChat = list[JsonObject]
MAX_PROMPT = 1_500_000  # bytes of UTF-8: some 350,000 tokens
MAX_PARTS = 20_000
ROLES = ("system", "developer", "user", "assistant", "tool")


def read_chat(
    messages: object, folder: ImageFolder | None, images: Sequence[str] = ()
) -> CheckedChat:
    """Check `messages`, and return them in this module's form.

    `images` fill the image parts that name no image. If there are no such parts, they go before the
    text of the first user message.
    """
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"a chat must be a list of messages, not {messages!r:.40}")
    contents = (one.get("content") for one in messages if isinstance(one, dict))
    if len(messages) > MAX_PARTS or sum(len(c) for c in contents if type(c) is list) > MAX_PARTS:
        raise ValueError(f"a chat may have at most {MAX_PARTS:,} messages, and as many parts")
    chat = [_message(one, f"message {i}", folder) for i, one in enumerate(messages)]
    slots = [part for part in _parts(chat, "image") if part["source"] is None]
    if images and not slots:
        slots = [{"type": "image"} for _ in images]
        next((one for one in chat if one["role"] == "user"), chat[0])["content"][:0] = slots
    if len(slots) != len(images):
        raise ValueError(f"the chat has places for {len(slots)} images, and the row {len(images)}")
    for slot, source in zip(slots, images, strict=True):
        slot["source"] = source
    others = [one[key] for one in chat for key in one.keys() - {"role", "content"}]
    check_size(text_of(chat) + "".join(json.dumps(one, ensure_ascii=False) for one in others))
    return chat


def has_template(frontend: Frontend) -> bool:
    return bool(
        frontend.tokenizer.chat_template or getattr(frontend.processor, "chat_template", None)
    )


def encode(chat: CheckedChat, options: ChatOptions | None, frontend: Frontend) -> Encoded:
    """Tokenise a chat through the chat template, or without `options` as plain text."""
    from ..inputs.model_inputs import reads_images

    images, has_parts = [*map(load_image, images_of(chat))], reads_images(frontend.model.config)
    if images and not has_parts:
        raise ValueError("it has an image, and the model reads only text")
    if options is None and images:
        try:
            return Encoded(
                dict(frontend.processor(text=text_of(chat), images=images, return_tensors="pt"))
            )
        except Exception as error:  # each processor has errors of its own
            raise ValueError(f"the prompt cannot be tokenised: {error}") from error
    if options is None:
        return Encoded(frontend.encode(text_of(chat), ChatOptions(), frontend.tokenizer).ids)
    if not has_template(frontend):
        raise ValueError("it is a chat, and the model has no chat template")
    left = iter(images)
    messages = [_with_images(one, left) if has_parts else _as_sent(one) for one in chat]
    # A row of text gets the same ids whether or not other rows have made us load the processor.
    needs_processor = images or not frontend.tokenizer.chat_template
    encoder = frontend.processor if needs_processor else frontend.tokenizer
    encoded = frontend.encode(messages, options, encoder)
    return encoded if images else Encoded(encoded.ids, encoded.chat_encoder)


def _as_sent(message: JsonObject) -> JsonObject:
    """Return the message with a single text part as a string, which text models expect."""
    parts = message["content"]
    return message if len(parts) > 1 else message | {"content": text_of([message])}


def _with_images(message: JsonObject, images: Iterator[object]) -> JsonObject:
    parts = [
        {"type": "image", "image": next(images)} if part["type"] == "image" else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def check_size(prompt: str) -> None:
    if (size := utf8_size(prompt, "the prompt")) > MAX_PROMPT:
        raise ValueError(f"the prompt takes {size:,} bytes; the limit is {MAX_PROMPT:,}")


def text_of(chat: CheckedChat) -> str:
    return "".join(part["text"] for part in _parts(chat, "text"))


def images_of(chat: CheckedChat) -> list[str]:
    return [part["source"] for part in _parts(chat, "image")]


def _parts(chat: CheckedChat, kind: str) -> list[JsonObject]:
    return [part for message in chat for part in message["content"] if part["type"] == kind]


def _message(given: object, name: str, folder: ImageFolder | None) -> JsonObject:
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
    return message | {"role": role, "content": parts}


def _part(given: object, name: str, folder: ImageFolder | None) -> JsonObject:
    part = {"type": "text", "text": given} if isinstance(given, str) else given
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
        named = (part.get(key) for key in ("image_url", "image", "url", "path"))
        image = next((value for value in named if value is not None), None)
        return {"type": "image", "source": None if image is None else image_source(image, folder)}
    raise ValueError(f"{name} has a part that is neither text nor an image: {given!r:.60}")
