"""Finds stop strings where stock finds them, without its table of the vocabulary for each string."""

from __future__ import annotations

from functools import lru_cache
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.job import Job
from ..model import compat


class Spelling:
    """The text of each token: bytes, if a token can hold part of a character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.texts = compat.token_texts(tokenizer)
        self.empty = next(iter(self.texts.values()))[:0]
        self.alphabet = set(self.empty.join(self.texts.values()))

    def spell(self, given: Any) -> tuple[str | bytes, ...]:
        """The option `stop_strings`, checked, and in the form that `stopped` reads."""
        strings = (given,) if isinstance(given, str) else tuple(given)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(
                f"`stop_strings` must be a string or a list of strings, none empty, not {given!r}"
            )
        spelt = tuple(s.encode() if isinstance(self.empty, bytes) else s for s in strings)
        if not any(string[-1] in self.alphabet for string in spelt):
            raise ValueError(f"no token can end any of the `stop_strings` {given!r}")
        return spelt

    def stopped(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if any(self._ends(job, one) for one in job.stop_strings)]

    def _ends(self, job: Job, string: Any) -> bool:
        """Whether the string ends within the newest token."""
        newest = self.texts.get(job.tokens[-1], self.empty)
        if string[-1:] not in newest:
            return False
        # An id that the tokenizer lacks breaks a match.
        known = takewhile(self.texts.__contains__, reversed(job.history(len(string))))
        text = self.empty.join(self.texts[token] for token in reversed(list(known)))
        return string in text[-(len(string) + len(newest) - 1) :]


def spelling_of(tokenizer: PreTrainedTokenizerBase) -> Spelling:
    return _spelling(tokenizer, len(tokenizer))


@lru_cache(maxsize=4)
def _spelling(tokenizer: PreTrainedTokenizerBase, size: int) -> Spelling:
    """The size is in the key since tokens can be added."""
    return Spelling(tokenizer)
