"""The options that only requests have: how a chat is put, and what its answer may be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.chat import CALLS, JSON_LIST, CallFrame, ChatOptions
from ..core.request import Encoded
from ..decoding import constraints, penalties
from ..decoding.formats import AnswerFormat, ChatFormat
from ..decoding.tools import read_choice, read_tools
from ..inputs.formats import after_prompt, format_of
from ..inputs.reader import chat_encoder, tokenizer_in
from ..inputs.templates import NotInTemplate, name_of
from .options import whole_number

BUDGET = "thinking_token_budget"
OF_REQUESTS = (
    *ChatOptions._fields,
    "tool_choice",
    "parallel_tool_calls",
    BUDGET,
    "skip_special_tokens",
    "cache_salt",
    *constraints.OPTIONS,
    *penalties.OPTIONS,
)
_OR_REQUIRE = "or pass `tool_choice='required'`"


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
        self._choice = read_choice(
            self.chat.tools, options.get("tool_choice"), options.get("parallel_tool_calls")
        )
        self.constraint = constraints.read_constraint(options, self._choice)
        self.penalties = penalties.read_penalties(options, vocabulary)
        budget = options.get(BUDGET)
        self.budget = None if budget is None else whole_number(f"`{BUDGET}`", budget, 0)
        self.skips_special = options.get("skip_special_tokens", True)
        if self.skips_special not in (True, False):
            raise ValueError("`skip_special_tokens` must be True or False")
        self.salt = options.get("cache_salt")
        if not isinstance(self.salt, str | None):
            raise ValueError(f"`cache_salt` must be a string, not {self.salt!r:.40}")

    def format_of(
        self, prompt: Encoded, ids: tuple[int, ...], processor: Any, eos: frozenset[int]
    ) -> AnswerFormat | None:
        """Say how the answer is read into a message. None if there is nothing to tell apart."""
        is_a_chat, has_budget = prompt.chat_encoder is not None, self.budget is not None
        # With token ids, `tools` still tell how to read the answer.
        unfit = [name for name in self.chat.given if name != "tools" or prompt.is_plain_text]
        if unfit and not is_a_chat:
            raise ValueError(
                f"`{unfit[0]}` goes to the chat template, so the prompt must be a list of messages"
            )
        if not isinstance(tokenizer_in(processor), PreTrainedTokenizerBase):
            if has_budget or self._choice.tools:
                name = BUDGET if has_budget else "tools"
                raise ValueError(f"`{name}` needs the model's tokenizer; give it to the generator")
            return None
        if not (is_a_chat or self.chat.tools or has_budget):
            return None
        encoder = prompt.chat_encoder if is_a_chat else chat_encoder(processor)
        chat = format_of(encoder, self.chat)
        if not self.skips_special:
            chat = chat._replace(control=chat.control.with_special())
        if has_budget and not chat.thought:
            why = (
                f"{name_of(encoder)} has no markers for a thought; name them in a response template"
            )
            raise NotInTemplate(BUDGET, why)
        frame = self._frame(chat, eos, name_of(encoder)) if self._choice.tools else None
        if not (self.constraint or chat.parser or chat.thought):
            return None
        format = AnswerFormat(
            chat, self._choice, eos, is_constrained=bool(self.constraint), frame=frame
        )
        return after_prompt(format, ids, not is_a_chat or bool(self.chat.continue_final_message))

    def _frame(self, chat: ChatFormat, eos: frozenset[int], name: str) -> CallFrame | None:
        """Choose the frame of calls under a constraint. Raises if the calls could not be read."""
        if self.constraint and (frame := chat.frame):
            for found in chat.control.pattern.finditer(frame.closing):
                if (token := chat.control.ids[found[0]]) in eos:
                    return frame._replace(closing=frame.closing[: found.start()], eos=token)
            return frame
        if self._choice.is_required:
            return JSON_LIST
        if self.constraint:
            raise ValueError(
                f"the chat template of {name} does not write calls as JSON, so under "
                f"`{self.constraint.option}` none could come; pass `tool_choice='none'`, or drop one"
            )
        if CALLS not in (chat.parser or {}).get("fields", ()):
            raise ValueError(
                f"{name} cannot parse tool calls, so `tool_choice` cannot be 'auto'. Set "
                "`tokenizer.response_template`, as TRL's `add_response_schema(tokenizer)` does for "
                f"known families, {_OR_REQUIRE}"
            )
        if chat.misread:
            raise ValueError(
                f"the response template of {name} reads the argument {chat.misread[0]!r} as "
                f"{chat.misread[1]!r}, so `tool_choice` cannot be 'auto'. Set another "
                f"`tokenizer.response_template`, as docs/chats.md shows, {_OR_REQUIRE}"
            )
        return None
