"""This module reads from a `Completion` what both kinds of job write about it."""

from __future__ import annotations

from ..core.request import Completion, Score


def error_of(done: Completion) -> str:
    """Return the error without the request's id, which differs from run to run."""
    return (done.error or "").replace(f"request {done.id!r}", "the prompt")


def alternatives(done: Completion | Score) -> list[list[tuple[int, float]]]:
    """Return, for each step, the likeliest tokens and their log-probabilities, if asked for."""
    tokens, logprobs = done.top_tokens, done.top_logprobs
    if not (tokens and logprobs):
        return [[] for _ in done.tokens]
    return [list(zip(*step, strict=True)) for step in zip(tokens, logprobs, strict=True)]
