"""Records of how a chat is put to a model, and of what its answer may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

JsonObject = dict[str, Any]
Tool = JsonObject  # as OpenAI declares one: {"type": "function", "function": {...}}


class ChatOptions(NamedTuple):
    """The options of a request that go to the chat template."""

    tools: list[Tool] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in zip(self._fields, self, strict=True) if value]

    def as_options(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


class Thought(NamedTuple):
    """The markers around what a reasoning model writes before its answer."""

    opening: str  # empty if the prompt has opened it already
    closing: str
