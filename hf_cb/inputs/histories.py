"""The earlier calls and thoughts of a chat, in the form that its template reads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count, product
from typing import Any, NamedTuple

from ..core.chat import CALLS, ID, NAME, JsonObject, reasoning_in
from .templates import NotInTemplate

_NO_ARGUMENTS = {"type": "object", "properties": {}, "required": []}
MADE_UP_TOOL = {
    "type": "function",
    "function": {"name": "tool", "description": "?", "parameters": _NO_ARGUMENTS},
}


class _Form(NamedTuple):
    """How a template departs from the usual form of a call."""

    has_short_ids: bool = False  # of nine letters and digits
    has_text_arguments: bool = False


def as_history(
    chat: Sequence[Mapping[str, Any]], encoder: Any, template: str | None
) -> list[JsonObject]:
    """Return a copy of the chat whose calls and thoughts the template can read."""
    has_calls = template and any(message.get(CALLS) for message in chat)
    return _in_form(chat, _form_of(encoder, template) if has_calls else _Form())


def made_up_call(arguments: JsonObject) -> JsonObject:
    return {"id": ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}


@lru_cache(maxsize=16)
def _form_of(encoder: Any, template: str) -> _Form:
    """Find the first form in which the template writes a made-up call, and not as Python prints it."""
    call = made_up_call({"k": 1}) | {"id": "call_0"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "?"}
    chat: Any = [{"role": "user", "content": "?"}, {"role": "assistant", CALLS: [call]}, result]
    arguments, drops_them = {"chat_template": template, "tools": [MADE_UP_TOOL]}, False
    for form in map(_Form._make, product((False, True), repeat=len(_Form._fields))):
        with suppress(Exception):  # a template may raise anything
            text = encoder.apply_chat_template(_in_form(chat, form), tokenize=False, **arguments)
            if NAME in text and "{'k': 1}" not in text:
                return form
            drops_them = NAME not in text
    if drops_them or CALLS not in template:
        raise NotInTemplate(CALLS, "the chat template would leave them out")
    return _Form()


def _in_form(chat: Sequence[Mapping[str, Any]], form: _Form) -> list[JsonObject]:
    messages, calls, results = [dict(message) for message in chat], count(), count()
    for index, message in enumerate(messages):
        if reasoning := reasoning_in(message):  # older transformers leave this to the caller
            message |= {"thinking": reasoning} | message | {"reasoning_content": reasoning}
        if form.has_short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id"), next(results))
        if not (given := message.pop(CALLS, None)):
            continue
        message["content"] = message.get("content") or ""
        try:
            message[CALLS] = [_call(call, form, next(calls)) for call in given]
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"the `tool_calls` of message {index} must each have a function whose "
                f"`arguments` are a JSON object: {error}"
            ) from None
    return messages


def _call(given: Mapping[str, Any], form: _Form, number: int) -> JsonObject:
    function = dict(given.get("function", given))
    arguments = function.get("arguments")
    if form.has_text_arguments and not isinstance(arguments, str):
        function["arguments"] = json.dumps(arguments or {}, ensure_ascii=False)
    elif isinstance(arguments, str) and not form.has_text_arguments:
        function["arguments"] = {**json.loads(arguments or "{}")}
    call = {**given, "function": function} if "function" in given else function
    return call | {"id": _short_id(call.get("id"), number)} if form.has_short_ids else call


def _short_id(id: object, number: int) -> str:
    """Shorten an id, so that a call and its result still agree. Without one, they pair by order."""
    if isinstance(id, str) and len(id) == len(ID) and id.isalnum():
        return id
    return hashlib.sha256(ascii(id or number).encode()).hexdigest()[: len(ID)]
