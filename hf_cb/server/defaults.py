"""A server's default options. Those that a body has fields for must apply there, or its own would hide them."""

from __future__ import annotations

import json
import secrets
from itertools import count
from typing import Any

from ..api.options import whole_number
from ..core.chat import ChatOptions, JsonObject
from ..decoding import penalties
from ..decoding.tools import read_tools
from ..openai.bodies import Body, ChatBody

_OF_A_CHAT = (*ChatOptions._fields, "tool_choice", "parallel_tool_calls")
_OF_A_BODY = ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens", *penalties.OPTIONS)


class Defaults:
    """The keywords of `serve`, sorted into fields of a body and options `of_the_generator`."""

    def __init__(self, given: dict[str, Any]) -> None:
        options = {name: value for name, value in given.items() if value is not None}
        if "max_length" in options:
            raise ValueError("a server takes `max_new_tokens`, and not `max_length`")
        if "tools" in options:
            options["tools"] = read_tools(options["tools"])
        fields = {name: options.pop(name) for name in (*_OF_A_CHAT, *_OF_A_BODY) if name in options}
        if options.get("do_sample") is False:
            fields["temperature"] = 0
        self._fields = json.loads(json.dumps(fields))
        ChatBody.read(self._fields)  # a wrong one raises now
        budget = options.get("max_new_tokens")
        self.budget = None if budget is None else whole_number("`max_new_tokens`", budget, 1)
        self._seed, self._arrivals = options.get("seed"), count()
        self.of_the_generator = {
            "keep_cache": True,
            "num_beams": 1,
            "num_return_sequences": 1,
        } | options

    def under(self, given: JsonObject, kind: type[Body]) -> JsonObject:
        """Return a body with the defaults for what it leaves out."""
        fields = self._fields.items()
        own = {name: one for name, one in fields if kind.kind == "chat" or name not in _OF_A_CHAT}
        return own | {name: value for name, value in given.items() if value is not None}

    def next_seed(self) -> list[int]:
        """Return the seed of a body that has none. torch's generator is the trainer's, so it is not asked."""
        return [secrets.randbits(64)] if self._seed is None else [self._seed, next(self._arrivals)]
