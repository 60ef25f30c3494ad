"""Records of how a chat is put to a model, and of what its answer may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

JsonObject = dict[str, Any]
Tool = JsonObject  # as OpenAI declares one: {"type": "function", "function": {...}}

CALLS = "tool_calls"
REASONING = ("reasoning_content", "thinking", "reasoning")  # the names of that field of a message
NAME, ID = "f709130001", "709130002"  # of a made-up call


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

    opening: str  # with any blank before it
    closing: str
    before: str = ""  # the blank that the template writes before the closing marker
    after: str = ""  # what it writes between that marker and the answer


class CallFrame(NamedTuple):
    """The text around calls whose arguments are JSON, in which `NAME` and `ID` stand for a call's."""

    opening: str  # up to the first call's arguments
    separator: str | None  # from those to the next call's; None if a turn has only one
    closing: str  # after the last call's
    separators: tuple[str, str] | None = None  # within the arguments, as `json.dumps` takes them
    eos: int | None = None  # the token that ends such a turn


# The frame of a forced call, if the template has none of its own. It is vLLM's.
JSON_LIST = CallFrame(
    f'[{{"name": "{NAME}", "arguments": ', f'}}, {{"name": "{NAME}", "arguments": ', "}]"
)


def reasoning_in(message: Mapping[str, Any]) -> str | None:
    """Return a message's reasoning, whatever its template calls it."""
    return next(filter(None, map(message.get, REASONING)), None)
