"""The guide of one answer: it leaves a thought free within its budget, and holds the rest to a grammar."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .constraints import Constraint, call_rules, quoted
from .formats import AnswerFormat
from .messages import AnswerReader
from .schema import Schemas
from .stop_strings import Spelling, spelling_of

if TYPE_CHECKING:
    from llguidance import LLMatcher

_NEWLINES = r"/\n{1,2}/?"


class _Branch(NamedTuple):
    """One way in which an answer may go on: as a thought, as content or as calls.

    Each has a grammar of its own, since one lexer for all could not go back from a shared start.
    """

    matcher: LLMatcher
    banned: frozenset[int] = frozenset()


class _Place(NamedTuple):
    reader: AnswerReader | None
    branches: list[_Branch]  # none within a thought
    read: int  # tokens


class Guide:
    """The place of one answer in its thought or its grammar.

    That follows from the tokens, so it outlasts a fault.
    """

    def __init__(
        self,
        schemas: Schemas,
        constraint: Constraint | None,
        format: AnswerFormat | None = None,
        budget: int | None = None,
    ) -> None:
        """Compile the constraint, which raises if it is wrong. `budget` is in tokens of thought."""
        self._schemas, self._format, self._budget = schemas, format, budget
        self._thought = thought = format.thought if format else None
        self._place: _Place | None = None
        self._closing: list[int] = []
        self._closed_at = 0  # the count of tokens with which a forced closing ends
        if format and thought and budget is not None:
            # If only content can follow, it is begun too, or the model could just think again.
            is_open = constraint or format.choice.tools or not format.chat.content_opening
            more = "" if is_open else thought.after + format.chat.content_opening
            encode = format.chat.control.detokenizer.tokenizer.encode
            self._closing = encode(
                thought.before + thought.closing + more, add_special_tokens=False
            )
        self._first = self._branches(constraint, None) if constraint else []
        self._later = self._branches(constraint, thought.after) if constraint and thought else []
        if constraint and thought:
            grammar = rf"start: {self._spell(thought.opening)} /\s+/?"
            self._first.append(_Branch(schemas.compile(grammar)))

    def forced_token(self, tokens: list[int]) -> int | None:
        """Return the next token of the closing marker, once the thought has spent its budget."""
        if self._budget is None or not (reader := self._after(tokens).reader):
            return None
        is_spent = reader.phase == "thought" and reader.thought_tokens >= self._budget
        if is_spent and len(tokens) >= self._closed_at:
            self._closed_at = len(tokens) + len(self._closing)
        left = self._closed_at - len(tokens)
        return self._closing[-left] if 0 < left <= len(self._closing) else None

    def allow(self, tokens: list[int], mask: np.ndarray) -> None:
        """Set the bits of the tokens that may follow these."""
        reader, branches, _ = self._after(tokens)
        if reader and not branches:
            mask[:] = 0xFF
            _ban([*self._schemas.eos, *self._past_the_marker(reader.held)], mask)
        for matcher, banned in branches:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(mask)].copy()
            mask[: len(bits)] |= _ban(banned, bits)

    def matchers(self, tokens: list[int]) -> list[LLMatcher]:
        """Return those that the tokens fit, or else those that they have just left."""
        return [branch.matcher for branch in self._after(tokens).branches]

    def _after(self, tokens: list[int]) -> _Place:
        place, self._place = self._place, None  # if a Ctrl-C lands below, start again
        if not place or place.read > len(tokens):
            format = self._format if self._thought else None
            first = [] if format and format.is_thinking else _copies(self._first)
            place = _Place(AnswerReader(format) if format else None, first, 0)
        reader, branches, read = place
        for token in tokens[read:]:
            was_thinking = reader and reader.phase == "thought"
            if reader and reader.phase != "answer":
                reader.read([token])
            if reader and reader.phase == "thought":
                branches = []
            elif was_thinking:
                branches = _copies(self._later)
            else:
                branches = [one for one in branches if one.matcher.consume_token(token)] or branches
        self._place = place = _Place(reader, branches, len(tokens))
        return place

    def _branches(self, constraint: Constraint, gap: str | None) -> list[_Branch]:
        """Compile the content and the calls that may come at the start, or after a thought's `gap`."""
        format, schemas, branches = self._format, self._schemas, []
        # Before content, the blanks are the model's choice. Calls keep to the template.
        loose = "" if gap is None else self._spell(gap) if gap.strip() else _NEWLINES
        if constraint.rules:
            opening = self._spell(
                format.chat.content_opening if format and not format.prefill else ""
            )
            grammar = f"start: {loose} {opening} answer\n{constraint.rules}"
            branches.append(_Branch(schemas.compile(grammar)))
        if format and (frame := format.frame):
            rules = call_rules(format.choice, frame, self._spell)
            grammar = f"start: {self._spell(gap) if gap else loose} answer\n{rules}"
            banned = schemas.eos - {frame.eos} if frame.eos in schemas.ends else frozenset()
            branches.append(_Branch(schemas.compile(grammar), banned))
        return branches

    def _spell(self, text: str) -> str:
        """Write literal text in Lark, which knows control tokens by their ids."""
        if not self._format:
            return ""
        control, is_special = self._format.chat.control, self._schemas.vocabulary.is_special_token
        return " ".join(
            f"<[{id}]>"
            if (id := control.ids.get(part)) is not None and is_special(id)
            else quoted(part)
            for part in filter(None, control.pattern.split(text))
        )

    def _past_the_marker(self, held: str) -> list[int]:
        """List the tokens that would end a marker of plain text, and begin the answer unchecked."""
        assert self._format and self._thought
        if self._thought.closing in self._format.chat.control.ids:
            return []
        spelling = spelling_of(self._format.chat.control.detokenizer.tokenizer)
        return _longer_than(self._thought.closing.removeprefix(held), spelling)


@lru_cache(maxsize=64)
def _longer_than(start: str, spelling: Spelling) -> list[int]:
    wanted, newline = spelling.spelt(start), spelling.spelt("\n")
    return [
        token
        for token, text in spelling.texts.items()
        if text.startswith(wanted) and text[len(wanted) :].strip(newline)
    ]


def _copies(branches: list[_Branch]) -> list[_Branch]:
    return [one._replace(matcher=one.matcher.deep_copy()) for one in branches]


def _ban(tokens: Iterable[int], mask: np.ndarray) -> np.ndarray:
    for token in tokens:
        mask[token // 8 : token // 8 + 1] &= 0xFF ^ 1 << token % 8
    return mask
