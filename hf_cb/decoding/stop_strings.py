"""Stop strings, found where stock finds them, but without its table of the vocabulary for each string."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.job import Job
from ..core.lazy import cached_property
from ..model import compat


class AnswerStop(str):
    """A stop string that counts only in the text of the answer, as OpenAI's do.

    Stock's also match in special tokens, and may begin in the prompt. Where the tokens seem to
    spell this one, `confirm` is given the answer's tokens, and has the last word. With
    `in_special_tokens`, those count as text too, as they do in lm-evaluation-harness.
    """

    confirm: Callable[[list[int]], bool]
    in_special_tokens: bool

    def __new__(
        cls, text: str, confirm: Callable[[list[int]], bool], in_special_tokens: bool = False
    ) -> AnswerStop:
        stop = super().__new__(cls, text)
        stop.confirm, stop.in_special_tokens = confirm, in_special_tokens
        return stop


class Spelling:
    """The text of each token, as bytes if a token can hold part of a character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.texts = compat.token_texts(tokenizer)
        self.empty = next(iter(self.texts.values()))[:0]
        self.alphabet = set(self.empty.join(self.texts.values()))

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The special tokens, which a text leaves out."""
        tokenizer = self._tokenizer
        added = {*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}
        decode = partial(tokenizer.decode, skip_special_tokens=True)
        return frozenset(token for token in added if not decode([token]))

    def shown(self, token: int) -> Any:
        """Return what the token adds to a text."""
        return self.empty if token in self.hidden else self.texts.get(token, self.empty)

    def spell(self, given: Any) -> tuple[str | bytes, ...]:
        """Check the option `stop_strings`, and bring it into the form that `stopped` reads."""
        strings = (given,) if isinstance(given, str) else tuple(given)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(
                f"`stop_strings` must be a string or a list of strings, none empty, not {given!r}"
            )
        if not any(self.spelt(string)[-1] in self.alphabet for string in strings):
            raise ValueError(f"no token can end any of the `stop_strings` {given!r}")
        return tuple(one if isinstance(one, AnswerStop) else self.spelt(one) for one in strings)

    def stopped(self, jobs: list[Job]) -> list[Job]:
        return [
            job
            for job in jobs
            if self.has_ended(job.prompt.ids, job.tokens, job.options.stop_strings)
        ]

    def has_ended(
        self, prompt: Sequence[int], tokens: list[int], strings: tuple[str | bytes, ...]
    ) -> bool:
        """Tell whether one of the strings, from `spell`, ends within the newest token."""
        return any(
            self._ends_in_answer(tokens, one)
            if isinstance(one, AnswerStop)
            else self._ends(prompt, tokens, one)
            for one in strings
        )

    def spelt(self, string: str) -> Any:
        return string.encode() if isinstance(self.empty, bytes) else string

    def _ends(self, prompt: Sequence[int], tokens: list[int], string: Any) -> bool:
        newest, size = self.texts.get(tokens[-1], self.empty), len(string)
        if string[-1:] not in newest:
            return False
        history = [*prompt[-size:], *tokens[-size:]][-size:]
        # An id that the tokenizer lacks breaks a match.
        known = takewhile(self.texts.__contains__, reversed(history))
        text = self.empty.join(self.texts[token] for token in reversed(list(known)))
        return string in text[-(size + len(newest) - 1) :]

    def _ends_in_answer(self, tokens: list[int], stop: AnswerStop) -> bool:
        text_of = self.texts.get if stop.in_special_tokens else self.shown
        string, newest = self.spelt(stop), text_of(tokens[-1]) or self.empty
        if string[-1:] not in newest:
            return False
        pieces = list(islice(filter(None, map(text_of, reversed(tokens))), len(string)))
        text = self.empty.join(reversed(pieces))
        return string in text[-(len(string) + len(newest) - 1) :] and stop.confirm(tokens)


def spelling_of(tokenizer: PreTrainedTokenizerBase) -> Spelling:
    return _spelling(tokenizer, len(tokenizer))


@lru_cache(maxsize=4)
def _spelling(tokenizer: PreTrainedTokenizerBase, size: int) -> Spelling:
    """Make a spelling once. The size is in the key since tokens can be added."""
    return Spelling(tokenizer)
