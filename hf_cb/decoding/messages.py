"""The one reader of answers, which tells a thought, the content and the tool calls apart as tokens come."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ..core.chat import CALLS, REASONING, JsonObject
from .calls import CONTENT, FramedBody, ParsedBody, PlainBody
from .control import Speller
from .formats import AnswerFormat


class Delta(NamedTuple):
    """What some tokens add to a message. Nothing of it is taken back, and each call is whole."""

    reasoning: str
    content: str
    calls: list[JsonObject]


class AnswerReader:
    """The reader of one answer. Call `read` as its tokens come, and then `finish`.

    The deltas add up to `message`, however the tokens are grouped.
    """

    def __init__(self, format: AnswerFormat) -> None:
        chat, self._format = format.chat, format
        # At the "start", as after a thought, a marker may yet come.
        self.phase: Literal["start", "thought", "answer"] = (
            "thought" if format.is_thinking else "answer" if format.prefill else "start"
        )
        self.thought_tokens = 0
        self.held = ""  # text that may be the start of a marker
        self._speller = Speller(chat.control, not (format.is_thinking or format.prefill))
        self._eos: int | None = None
        self._follows_marker = False

        parser = None if format.is_constrained else chat.parser
        self._body = (
            FramedBody(format) if format.frame else ParsedBody(format) if parser else PlainBody()
        )
        thought = format.thought
        markers = [thought.opening, thought.after] if thought else []
        markers += [] if parser else [chat.content_opening]
        self._markers = [marker.strip() for marker in markers if marker.strip()]

        arguments = parser["fields"].get(CONTENT, {}).get("content_args", {}) if parser else {}
        strips = bool(parser and arguments.get("strip", True))
        self._content, self._reasoning = _Text(strips, not format.prefill), _Text(True, True)
        self._calls: list[JsonObject] = []
        self._others: JsonObject = {}
        self._told = 0, 0, 0

    def read(self, tokens: Iterable[int]) -> Delta:
        """Take the next tokens, of which the last may be the EOS."""
        for token in tokens:
            self.thought_tokens += self.phase == "thought"
            if token in self._format.eos:
                self._eos = token
            else:
                self.held += self._speller.spell(token)
                self._advance()
        return self._delta()

    def finish(self) -> Delta:
        """Give out what was held back. Without an EOS, half a marker or half a call is dropped."""
        if self._eos is not None and self.phase == "thought":
            self._add([(REASONING[0], self.held)])
        elif self._eos is not None:
            self._begin_answer()
            self._advance()
        self._add(self._body.finish(self._eos))
        return self._delta()

    @property
    def message(self) -> JsonObject:
        """The sum of the deltas so far, as a chat template takes it."""
        more = {self._format.chat.reasoning_field: self._reasoning.text, CALLS: self._calls}
        message = {"role": "assistant", CONTENT: self._content.text} | self._others
        return message | {name: value for name, value in more.items() if value}

    def _advance(self) -> None:
        thought = self._format.thought
        while self.held:
            if thought and self.phase == "thought":
                text, closing, rest = self.held.partition(thought.closing)
                end = len(text) if closing else start_of(thought.closing, text)
                self._add([(REASONING[0], text[:end])])
                self.held = rest if closing else text[end:]
                if not closing:
                    return
                self.phase, self._follows_marker = "start", True
            elif self.phase == "answer":
                text, self.held = self.held, ""
                self._add(self._body.feed(text))
            else:
                start = self.held.lstrip()
                if marker := next(filter(start.startswith, self._markers), None):
                    self.held = start.removeprefix(marker)
                    if thought and marker == thought.opening.strip():
                        self.phase = "thought"
                elif any(marker.startswith(start) for marker in self._markers):
                    return
                else:
                    self._begin_answer()

    def _begin_answer(self) -> None:
        if self.phase == "start" and self._follows_marker:  # a pattern may ask for other blanks
            self.held = self.held.lstrip("\n" if self._format.is_constrained else None)
        self.phase = "answer"

    def _add(self, parts: Iterable[tuple[str, Any]]) -> None:
        for field, value in parts:
            if field == CALLS:
                self._calls += [] if self._calls and self._format.choice.is_single else [value]
            elif field == CONTENT or field in REASONING:
                text = self._content if field == CONTENT else self._reasoning
                text.add(self._format.chat.control.shown(value))
            else:
                self._others[field] = value

    def _delta(self) -> Delta:
        reasoning, content, calls = self._reasoning.text, self._content.text, self._calls
        told, self._told = self._told, (len(reasoning), len(content), len(calls))
        return Delta(reasoning[told[0] :], content[told[1] :], calls[told[2] :])


def message_of(format: AnswerFormat, tokens: list[int]) -> JsonObject:
    """Read an answer that has ended."""
    reader = AnswerReader(format)
    reader.read(tokens)
    reader.finish()
    return reader.message


class _Text:
    """A text that only grows. If it `strips`, blanks wait for what follows them."""

    def __init__(self, strips: bool, is_new: bool) -> None:
        self.text, self._blanks, self._strips, self._is_new = "", "", strips, is_new

    def add(self, more: str) -> None:
        if self._strips:
            whole = self._blanks + (more.lstrip() if self._is_new and not self.text else more)
            more = whole.rstrip()
            self._blanks = whole[len(more) :]
        self.text += more


def start_of(marker: str, text: str) -> int:
    """Return the place from which the text's end may be the start of a marker."""
    at = text.find(marker[0], max(len(text) - len(marker), 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
