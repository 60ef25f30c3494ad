"""Log-probabilities, in the layouts of OpenAI's and vLLM's responses."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, repeat
from typing import NamedTuple

from ..core.chat import JsonObject
from ..core.request import Score
from ..decoding.text import Detokenizer

_IMPOSSIBLE = -9999.0  # OpenAI writes this in place of a log-probability of minus infinity
Candidate = tuple[int, float]


class ScoredToken(NamedTuple):
    """A token with its log-probability, and the likeliest ones in its place."""

    own: Candidate
    top: list[Candidate]


def steps_of(
    tokens: list[int],
    logprobs: list[float],
    tops: Iterable[tuple[list[int], list[float]]],
    alternatives: int,
) -> list[ScoredToken]:
    """Make a step of each token, with so many `alternatives` from its entry of `tops`."""

    def paired(ids: list[int], values: list[float]) -> list[Candidate]:
        return [(id, max(value, _IMPOSSIBLE)) for id, value in zip(ids, values, strict=False)]

    places = zip(paired(tokens, logprobs), chain(tops, repeat(([], []))), strict=False)
    return [ScoredToken(own, paired(ids[:alternatives], values)) for own, (ids, values) in places]


class Layouts(NamedTuple):
    """The layouts of one response, which names its tokens by their text or else `by_id`."""

    pieces: Detokenizer
    by_id: bool

    def of_a_chat(self, steps: list[ScoredToken]) -> JsonObject:
        def entry(token: int, logprob: float) -> JsonObject:
            shown = list(self.pieces.shown(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": shown}

        content = [
            entry(*own) | {"top_logprobs": [entry(*one) for one in top]} for own, top in steps
        ]
        return {"content": content, "refusal": None}

    def of_tokens(self, steps: list[ScoredToken]) -> JsonObject:
        """Lay them out for `/inference/v1/generate`. Its older clients read `token`, and newer ones `token_id`."""

        def entry(token: int, logprob: float) -> JsonObject:
            return {"token": self._name(token), "token_id": token, "logprob": logprob}

        content = [
            entry(*own) | {"top_logprobs": [entry(*one) for one in dict([own, *top]).items()]}
            for own, top in steps
        ]
        return {"content": content}

    def of_a_text(self, steps: list[ScoredToken], offsets: list[int]) -> JsonObject:
        return {
            "tokens": [self._name(step.own[0]) for step in steps],
            "token_logprobs": [step.own[1] for step in steps],
            "top_logprobs": [self._by_name([*top, own]) for own, top in steps],
            "text_offset": offsets,
        }

    def of_an_echo(self, first: int, steps: list[ScoredToken], offsets: list[int]) -> JsonObject:
        """Describe a prompt. As at OpenAI, its `first` token has nulls, since nothing comes before it."""
        start = {"tokens": [self._name(first)], "token_logprobs": [None], "top_logprobs": [None]}
        return {
            key: start.get(key, []) + rest for key, rest in self.of_a_text(steps, offsets).items()
        }

    def of_a_prompt(self, steps: list[ScoredToken], score: Score) -> list[JsonObject | None]:
        """Make vLLM's `prompt_logprobs`. At each place, the prompt's own token comes first."""

        def place(step: ScoredToken, rank: int) -> JsonObject:
            return {
                str(token): {"logprob": logprob, "rank": at, "decoded_token": self._text(token)}
                for at, (token, logprob) in [(rank, step.own), *enumerate(step.top, 1)]
            }

        return [None, *map(place, steps, score.ranks or ())]

    def _by_name(self, likeliest_first: list[Candidate]) -> dict[str, float]:
        """Key log-probabilities by name. Of two tokens spelt alike, the likelier is kept."""
        named: dict[str, float] = {}
        for token, logprob in likeliest_first:
            named.setdefault(self._name(token), logprob)
        return named

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.by_id else self._text(token)

    def _text(self, token: int) -> str:
        return self.pieces.piece(token).decode(errors="backslashreplace")
