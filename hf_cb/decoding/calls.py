"""Readers of the part of an answer that follows its thought: the content, and the tool calls.

Each takes a `Speller`'s text as it comes. It yields pairs of a message's field and what that gains:
a piece of text, or one whole call.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from ..core.chat import CALLS, ID, NAME, REASONING, JsonObject
from .control import MARK
from .formats import AnswerFormat

Parts = Iterator[tuple[str, Any]]
CONTENT = "content"
_END = "\ufdd1"  # a noncharacter. A call that takes it in was never closed
_MALFORMED = (ValueError, LookupError, TypeError, RecursionError)


class PlainBody:
    """Content alone."""

    def feed(self, text: str) -> Parts:
        yield CONTENT, text

    def finish(self, eos: int | None) -> Parts:
        """Yield what was held back. Without an `eos`, the answer was cut off."""
        yield from ()


class FramedBody(PlainBody):
    """Calls that a grammar holds to a `CallFrame`, or else content."""

    def __init__(self, format: AnswerFormat) -> None:
        frame = format.frame
        assert frame
        self._names, self._may_be_text = format.choice.names, not format.choice.is_required
        ends = [frame.closing, frame.separator or frame.closing]
        self._end = commonprefix(ends)  # what follows every call  # noqa: RUF071
        self._lead = frame.opening.lstrip().removeprefix(format.chat.content_opening.lstrip())
        self._next_lead = (frame.separator or "").removeprefix(self._end).lstrip()
        self._text: str | None = ""  # since the last call; None once it is known to be content

    def feed(self, text: str) -> Parts:
        if self._text is None:
            yield CONTENT, text
            return
        self._text += text.replace(MARK, "")
        if self._may_be_text:
            start = self._text.lstrip()
            leads = (self._lead.replace(NAME, name) for name in self._names)
            if not any(lead[: len(start)] == start[: len(lead)] for lead in leads):
                yield CONTENT, self._text
                self._text = None
        while self._text and "}" in self._text[-len(text + self._end) :] and (call := self._take()):
            yield CALLS, call

    def finish(self, eos: int | None) -> Parts:
        if self._may_be_text and self._text and eos is not None:
            yield CONTENT, self._text

    def _take(self) -> JsonObject | None:
        """Take a call off the start of the text, if it is whole."""
        text = (self._text or "").lstrip()
        for name in self._names:
            if text.startswith((lead := self._lead.replace(NAME, name)) + "{"):
                break
        else:
            return None
        try:
            arguments, end = json.JSONDecoder().raw_decode(text, len(lead))
        except _MALFORMED:
            return None
        if len(rest := text[end:]) < len(self._end):
            return None
        self._text, self._lead, self._may_be_text = rest[len(self._end) :], self._next_lead, False
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return call | {"id": rest[self._end.index(ID) :][: len(ID)]} if ID in self._end else call


class ParsedBody(PlainBody):
    """A free answer, which transformers' parser reads by the response template.

    From a malformed call on, all is content. A call that was cut off is left out.
    """

    def __init__(self, format: AnswerFormat) -> None:
        self._chat, self._choice, given = format.chat, format.choice, format.chat.parser
        assert given
        fields = {n: one for n, one in given["fields"].items() if n != CALLS or self._choice.tools}
        self._template = load_response_template(given | {"fields": fields or {CONTENT: {}}})
        self._new_parser = partial(ResponseParser, self._template, "", tools=self._choice.tools)
        self._parser: Any = self._new_parser()
        self._unread = ""  # since the last content or call
        self._call: str | None = None  # the inside of the open one
        self._has_said = self._follows_call = False
        self._repeated = 0  # characters of `_unread` that are the prompt's
        for _ in self.feed(format.prefill):
            pass
        self._repeated = len(self._unread) * (self._call is None)

    def feed(self, text: str) -> Parts:
        self._unread += text
        if self._parser:
            yield from self._parse(lambda: self._parser.feed(text), True)
        if not self._parser:
            yield self._text(CONTENT, self._unread)

    def finish(self, eos: int | None) -> Parts:
        if not self._parser:
            return
        is_in_call, ending = self._call is not None, self._chat.control.names.get(eos or -1)
        if is_in_call and eos is not None:  # it may close the call, or stand for one that does
            closing = self._template.fields[CALLS].close_re
            is_known = ending and closing and ending in closing.pattern.replace("\\", "")
            yield from self.feed(ending if ending and is_known else self._chat.ending)
        wants_text = eos is not None or (not is_in_call and self._is_no_call())
        for step in (lambda: self._parser.feed(_END), lambda: self._parser.finalize()[1]):
            if self._parser:
                yield from self._parse(step, wants_text)
        if eos is not None and not (self._parser and self._has_said):
            yield self._text(CONTENT, self._unread)

    def _parse(self, step: Any, wants_text: bool) -> Parts:
        try:
            for event in step():
                kind, field = event["type"].removeprefix("region_"), event["field"]
                if field in (CONTENT, *REASONING):
                    if kind == "chunk" and wants_text:
                        yield self._text(field, event["text"].replace(_END, ""))
                elif field != CALLS:
                    yield from [(field, event["value"])] if kind == "close" else ()
                elif kind == "open" and self._is_no_call():
                    yield self._text(CONTENT, self._unread)
                    self._parser = self._new_parser()
                    return
                elif kind == "close":
                    yield from self._close(event["value"])
                else:
                    self._call = (self._call or "") + event.get("text", "")
        except _MALFORMED:
            self._parser = None

    def _is_no_call(self) -> bool:
        """Tell whether the unread text lacks the control token with which a turn's calls begin."""
        controls = self._chat.control.pattern
        needs_one = controls.match(self._chat.call_opening.strip()) and not self._follows_call
        return not self._choice.tools or bool(needs_one and not controls.search(self._unread))

    def _text(self, field: str, text: str) -> tuple[str, str]:
        if not text:
            return field, text
        self._unread, self._has_said = self._unread.partition(text)[2], True
        self._follows_call &= text.isspace()
        repeated, self._repeated = self._repeated, max(self._repeated - len(text), 0)
        return field, text[repeated:]

    def _close(self, value: Any) -> Parts:
        inside, written = self._call or "", json.dumps(value, ensure_ascii=False)
        if _END in inside + written:
            raise ValueError("it was cut off")
        calls = json.loads(written.replace(MARK, ""))
        calls = calls if isinstance(calls, list) else [calls]
        for function in (call["function"] for call in calls):
            is_barred = self._choice.is_exclusive and function["name"] not in self._choice.names
            if is_barred or not isinstance(function["name"], str):
                raise ValueError("it is no call of ours")
            self._mend(function, inside.replace(MARK, ""))
        closing = self._template.fields[CALLS].close_re
        found = closing and closing.search(self._unread, self._unread.find(inside) + len(inside))
        self._unread = self._unread[found.end() :] if found else ""
        self._call, self._has_said, self._follows_call, self._repeated = None, True, True, 0
        yield from ((CALLS, call) for call in calls)

    def _mend(self, function: JsonObject, written: str) -> None:
        """Mend what parsers of tags do to values.

        They strip a string's blanks, such as code's indentation, and leave Python's lists as text.
        """
        arguments = function.setdefault("arguments", {})
        if not (self._chat.around_value and isinstance(arguments, dict)):
            return
        before, after = self._chat.around_value
        for key, value in arguments.items():
            if not isinstance(value, str):
                continue
            if self._choice.types_of(function["name"], key) - {"null"} in ({"array"}, {"object"}):
                with suppress(*_MALFORMED, SyntaxError, MemoryError):
                    arguments[key] = json.loads(json.dumps(ast.literal_eval(value)))
            elif (whole := written.partition(key + before)[2].partition(after)[0]).strip() == value:
                arguments[key] = whole
