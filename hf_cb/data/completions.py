"""What both kinds of job read from a `Completion`."""

from __future__ import annotations

from ..core.request import Completion


def error_of(done: Completion) -> str:
    """Without the request's id, which differs from run to run and means nothing to the user."""
    return (done.error or "").replace(f"request {done.id!r}", "the prompt")


def alternatives(done: Completion) -> list[list[tuple[int, float]]]:
    """For each token, the likeliest ones and their log-probabilities, if they were asked for."""
    tokens, logprobs = done.top_tokens, done.top_logprobs
    if not (tokens and logprobs):
        return [[] for _ in done.tokens]
    return [list(zip(*step, strict=True)) for step in zip(tokens, logprobs, strict=True)]
