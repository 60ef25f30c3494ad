"""The record of one request while we work on it."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .request import FinishReason
from .rules import Rules

if TYPE_CHECKING:
    import torch


@dataclass(eq=False, slots=True)
class Job:
    id: Hashable
    prompt: tuple[int, ...]
    budget: int
    rules: Rules = field(default_factory=Rules)
    noise_key: int = 0  # decides its samples
    embeds: torch.Tensor | None = None  # fed in place of `prompt`, which may then be empty
    negative_prompt: tuple[int, ...] | None = None
    arrived: float = field(default_factory=time.monotonic)

    row: int | None = None  # None while it waits
    prefix: Any = None  # the longest one that it shares with other jobs
    own_processors: list[Any] | None = None  # built on demand, for processors that cannot serve several rows

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def width(self) -> int:
        """Positions that the prompt takes."""
        return len(self.prompt) if self.embeds is None else len(self.embeds)

    @property
    def length(self) -> int:
        return self.width + len(self.tokens)

    @property
    def span_floor(self) -> int:
        """The first position in its row. Earlier ones are read from a shared prefix, in place."""
        return self.prefix.end_in_place if self.prefix else 0

    @property
    def span_length(self) -> int:
        return self.length - self.span_floor

    def ids(self, first: int, last: int) -> list[int]:
        """The tokens at positions `first` to `last`, exclusive."""
        width = self.width
        return [*self.prompt[first:last], *self.tokens[max(first - width, 0) : max(last - width, 0)]]

    def history(self, last: int | None = None) -> list[int]:
        """What stock `generate` would show a processor of this prompt alone, or the `last` tokens of that."""
        if last is None:
            return [*self.prompt, *self.tokens]
        return [*self.prompt[-last:], *self.tokens[-last:]][-last:]

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "error", error


def by_rules(jobs: list[Job]) -> dict[Rules, list[Job]]:
    groups: dict[Rules, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.rules, []).append(job)
    return groups
