"""The conventions for sampling and for reporting a completion, which `hf-cb generate` shares."""

from __future__ import annotations

from typing import Any

from ..core.chat import JsonObject
from ..core.request import Completion, Score


def sampling(temperature: float, top_p: float) -> dict[str, Any]:
    """Return the options that sample so, whatever the model's generation config says."""
    if not temperature:
        return {"do_sample": False, "temperature": 1.0}  # the log-probabilities are scaled by it
    return {"do_sample": True, "temperature": float(temperature), "top_p": float(top_p), "top_k": 0}


def alternatives(done: Completion | Score) -> list[list[tuple[int, float]]]:
    """Return, for each step, the likeliest tokens and their log-probabilities, if asked for."""
    tokens, logprobs = done.top_tokens, done.top_logprobs
    if not (tokens and logprobs):
        return [[] for _ in done.tokens]
    return [list(zip(*step, strict=True)) for step in zip(tokens, logprobs, strict=True)]


def is_more_than_text(message: JsonObject) -> bool:
    """Return whether a message has reasoning or tool calls."""
    return any(value for name, value in message.items() if name not in ("role", "content"))
