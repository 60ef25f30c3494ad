"""The probability of each of a row's `--choices`, from the scores of them all."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..core.request import Completion, Score
from .file_job import Pair

if TYPE_CHECKING:
    from ..decoding.text import Detokenizer


def label_pairs(
    labels: list[str], prompt: list[int], done: Completion, detokenizer: Detokenizer
) -> list[Pair]:
    """Put each label behind the prompt, and behind the answer's thought if it has one."""
    spelt = [
        list(detokenizer.tokenizer.encode(label, add_special_tokens=False)) for label in labels
    ]
    if any(
        longer.startswith(label)
        for label, longer in zip(sorted(labels), sorted(labels)[1:], strict=False)
    ):
        # One label begins another, so only the end of the answer tells them apart.
        end = done.tokens[-1] if done.finish_reason == "eos" else detokenizer.tokenizer.eos_token_id
        spelt = [[*tokens, end] for tokens in spelt]
    return [(prompt + _thought(done, detokenizer), tokens) for tokens in spelt]


def _thought(done: Completion, detokenizer: Detokenizer) -> list[int]:
    """Return the answer's tokens up to its label."""
    label = (done.message or {}).get("content")
    if label is None:
        return []
    tokens, size = done.tokens[: -1 if done.finish_reason == "eos" else None], len(label.encode())
    while size > 0 and tokens:
        size -= len(detokenizer.shown(tokens.pop()))
    return tokens


def probabilities(labels: list[str], scores: list[Score]) -> dict[str, float]:
    """Share out a probability of 1 among the labels, by the model's own odds."""
    totals = [sum(score.logprobs) for score in scores]
    weights = [math.exp(total - max(totals)) for total in totals]
    return {label: weight / sum(weights) for label, weight in zip(labels, weights, strict=True)}
