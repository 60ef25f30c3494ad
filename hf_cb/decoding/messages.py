"""The chat message in an answer's tokens, with its reasoning and its tool calls.

The model's own format is read by transformers' `parse_response`. We know only the format that our
own grammars force.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..core.chat import Thought, Tool

Message = dict[str, Any]
CALLS, REASONING = "tool_calls", "reasoning_content"
MAX_MARKER = 16  # tokens that open a call


def can_parse(tokenizer: object) -> bool:
    return getattr(tokenizer, "response_template", None) is not None


def reasoning_in(message: Message) -> str | None:
    """Return a message's reasoning, whatever its response template calls it."""
    return next(filter(None, map(message.get, (REASONING, "reasoning", "thinking"))), None)


@dataclass(frozen=True)
class OwnFormat:
    """The reader of the answers to one prompt that follow no grammar of ours."""

    tokenizer: Any
    prompt: list[int]
    tools: list[Tool] | None
    most_calls: int | None = None  # 0 leaves what looks like a call in the content

    def message(self, tokens: list[int], is_whole: bool) -> Message:
        """Parse `tokens`, which come without their EOS. A call that was cut off is left out."""
        text = {
            "role": "assistant",
            "content": self.tokenizer.decode(tokens, skip_special_tokens=True),
        }
        try:
            message = self._parsed(tokens) if is_whole else self._without_half_a_call(tokens)
        except (ValueError, LookupError, TypeError):  # the model has not kept to its format
            return text
        if message.get(CALLS) and self.most_calls is not None:
            return message | {CALLS: message[CALLS][: self.most_calls]} if self.most_calls else text
        return message

    def _parsed(self, tokens: list[int]) -> Message:
        if not tokens:
            return {"role": "assistant", "content": ""}
        parsed = self.tokenizer.parse_response(tokens, prefix=self.prompt, tools=self.tools)
        if not all(isinstance(call["function"]["name"], str) for call in parsed.get(CALLS) or ()):
            raise TypeError("a call has no name")
        return {"content": ""} | dict(parsed)

    def _without_half_a_call(self, tokens: list[int]) -> Message:
        parser = self.tokenizer.get_response_parser(
            prefix=self.prompt, tools=self.tools, token_ids=True
        )
        end, content = None, ""
        for place, token in enumerate(tokens):
            for event in parser.feed([token]):
                if event["field"] == CALLS and event["type"] != "region_chunk":
                    end = place if event["type"] == "region_open" else None
                elif event["field"] == "content":
                    content += event.get("text", "")
        # The parser reports a call only when it is past the marker that opens it. So go back.
        end = len(tokens) if end is None else end
        for cut in range(end, max(end - MAX_MARKER, 0), -1):
            with suppress(ValueError):
                message = self._parsed(tokens[:cut])
                return message | {"content": content.strip()} if cut < len(tokens) else message
        return self._parsed(tokens[: max(end - MAX_MARKER, 0)])


@dataclass(frozen=True)
class ForcedFormat:
    """The reader of answers that follow a grammar of `constraints.py`."""

    tokenizer: Any
    thought: Thought | None
    has_calls: bool

    def message(self, tokens: list[int], is_whole: bool) -> Message:
        reasoning, text = self._split(tokens)
        message: Message = {"role": "assistant"} | ({REASONING: reasoning} if reasoning else {})
        if not self.has_calls:
            return message | {"content": text}
        calls = [{"type": "function", "function": call} for call in _whole_calls(text)]
        return message | {"content": ""} | ({CALLS: calls} if calls else {})

    def _split(self, tokens: list[int]) -> tuple[str, str]:
        """Return the thought and the answer. Their markers may be special tokens."""
        text = self.tokenizer.decode(tokens)
        if not (self.thought and text.startswith(self.thought.opening)):
            return "", self.tokenizer.decode(tokens, skip_special_tokens=True)
        marker = self.thought.closing.rstrip()
        reasoning, _, answer = text.removeprefix(self.thought.opening).partition(marker)
        return reasoning.strip(), answer.removeprefix(self.thought.closing[len(marker) :] or "\n\n")


def _whole_calls(text: str) -> list[Any]:
    """Read a JSON list of calls, as far as it goes."""
    calls, at, decoder = [], len("["), json.JSONDecoder()
    with suppress(ValueError):
        while True:
            call, end = decoder.raw_decode(text, at)
            calls.append(call)
            at = end + len(", ")
    return calls
