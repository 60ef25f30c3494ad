"""The options that only requests have: how a chat is put, and what its answer may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.chat import ChatOptions, Thought
from ..core.request import Encoded
from ..decoding import constraints, penalties
from ..decoding.messages import ForcedFormat, OwnFormat, can_parse
from ..decoding.tools import NO_PARSER, forced_tools, read_tools
from ..inputs.templates import thought_of

OF_REQUESTS = (
    *ChatOptions._fields,
    "tool_choice",
    "parallel_tool_calls",
    *constraints.OPTIONS,
    *penalties.OPTIONS,
)
Format = OwnFormat | ForcedFormat


class AnswerOptions:
    """A request's `OF_REQUESTS`, merged with the generator's defaults and checked."""

    def __init__(
        self, own: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int
    ) -> None:
        replaced = constraints.OPTIONS if own.keys() & set(constraints.OPTIONS) else ()
        options = {name: value for name, value in defaults.items() if name not in replaced}
        options.update(own)
        chat = ChatOptions._make(map(options.get, ChatOptions._fields))
        self.chat = chat._replace(tools=read_tools(chat.tools))
        self._choice = options.get("tool_choice")
        if (is_parallel := options.get("parallel_tool_calls")) not in (None, True, False):
            raise ValueError(
                f"`parallel_tool_calls` must be True or False, not {is_parallel!r:.40}"
            )
        self._forced = forced_tools(self.chat.tools, self._choice)
        self._is_single = is_parallel is False or bool(self._forced and self._choice != "required")
        self.constraint = constraints.read_constraint(options, self._forced, self._is_single)
        self.penalties = penalties.read_penalties(options, vocabulary)

    def thought_after(self, prompt: Encoded) -> Thought | None:
        """Find the thought that may come before a constrained answer."""
        encoder = prompt.chat_encoder
        return thought_of(encoder, self.chat) if self.constraint and encoder is not None else None

    def format_of(
        self, prompt: Encoded, ids: tuple[int, ...], tokenizer: Any, thought: Thought | None
    ) -> Format | None:
        """Choose what makes the `message` of the answer, if anything can."""
        is_a_chat, tools = prompt.chat_encoder is not None, self.chat.tools
        # With token ids, `tools` still tell how to read the answer.
        unfit = [name for name in self.chat.given if name != "tools" or prompt.is_plain_text]
        if unfit and not is_a_chat:
            raise ValueError(
                f"`{unfit[0]}` goes to the chat template, so the prompt must be a list of messages"
            )
        if self.constraint:
            forced = ForcedFormat(tokenizer, thought, bool(self._forced))
            return forced if is_a_chat or tools else None
        if not can_parse(tokenizer):
            if tools and self._choice != "none":
                raise ValueError(NO_PARSER)
            return None
        most = 0 if self._choice == "none" else 1 if self._is_single else None
        return OwnFormat(tokenizer, list(ids), tools, most) if is_a_chat or tools else None
