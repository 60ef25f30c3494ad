"""The record of one request: its prompt, its options and its progress."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .beams import BeamSearch
from .options import JobOptions, Rules
from .prompt import Prompt
from .request import FinishReason

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Details:
    """What a job keeps beside its tokens. A list has an entry for each token, or none at all."""

    logprobs: list[float] = field(default_factory=list)
    tops: list[tuple[list[int], list[float]]] = field(default_factory=list)  # tokens, logprobs
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    activations: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by site and position

    def truncate(self, tokens: int) -> None:
        for kept in (self.logprobs, self.tops, self.scores, self.logits, self.weight_versions):
            del kept[tokens:]


@dataclass(slots=True)
class ProcessorState:
    """What logits processors and callbacks remember of one job."""

    # Stock's processors that cannot serve several rows, built on demand.
    own: dict[int, Callable[[Tensor, Tensor], Tensor]] = field(default_factory=dict)
    # What each of the user's callbacks said last, and at how many tokens. They may keep state, so
    # a step that is repeated after a fault must not ask them again.
    answers: dict[Hashable, tuple[int, Tensor]] = field(default_factory=dict)
    history: tuple[list[int], array[int]] | None = None  # made from that list of tokens


@dataclass(eq=False, slots=True)
class Job:
    """All of a request that must outlast a fault. Its row and its cache can be rebuilt from this."""

    id: Hashable
    prompt: Prompt
    options: JobOptions

    tokens: list[int] = field(default_factory=list)
    details: Details = field(default_factory=Details)
    # The positions that have keys, or will once the device is done. It is 0 until the job is prefilled.
    cached: int = 0
    draft: Sequence[int] = ()  # proposed tokens after `tokens`, which a pass is verifying
    finish_reason: FinishReason | None = None
    error: str | None = None  # if a pass sets it, the job fails in place of its next token
    search: BeamSearch | None = None  # of which it is a beam
    processors: ProcessorState = field(default_factory=ProcessorState)
    arrived: float = field(default_factory=time.monotonic)

    @property
    def length(self) -> int:
        """The positions of its source, its prompt and its tokens so far."""
        return self.prompt.width + len(self.tokens)

    @property
    def decoder_length(self) -> int:
        return len(self.tokens) + self.prompt.decoder_width

    @property
    def beams(self) -> Sequence[Job]:
        """The jobs that must start, run and end with this one, itself included."""
        return self.search.jobs if self.search else (self,)

    def all_keys(self) -> tuple[int, ...]:
        """Return what the radix tree knows its prompt and its answer by."""
        return (*self.prompt.keys, *self.tokens) if self.prompt.is_keyed else self.prompt.keys

    def ids(self, first: int, last: int) -> list[int]:
        """Return the tokens at positions `first` to `last`, exclusive, of which none is the source's."""
        prompt = self.prompt
        own = prompt.ids[first - prompt.source_size : last - prompt.source_size]
        first, last = max(first - prompt.width, 0), max(last - prompt.width, 0)
        end = len(self.tokens)
        drafted = self.draft[max(first - end, 0) : last - end] if last > end else ()
        return [*own, *self.tokens[first:last], *drafted]

    def history(self, last: int | None = None) -> list[int]:
        """Return what stock would show a processor of this prompt alone, or the `last` tokens of that."""
        if last is None:
            return [*self.prompt.ids, *self.tokens]
        return [*self.prompt.ids[-last:], *self.tokens[-last:]][-last:]

    def history_array(self) -> array[int]:
        """Return the whole `history`, for reading only. Unlike that, it costs only the new tokens."""
        state = self.processors
        if not (state.history and state.history[0] is self.tokens):
            state.history = self.tokens, array("i", self.prompt.ids)
        known = state.history[1]
        known.extend(self.tokens[len(known) - len(self.prompt.ids) :])
        return known

    def ask_once(self, callback: Hashable, ask: Callable[[], Tensor]) -> Tensor:
        """Return a callback's answer for the next token, and `ask` only if there is none yet."""
        answers, step = self.processors.answers, len(self.tokens)
        if callback not in answers or answers[callback][0] != step:
            answers[callback] = step, ask()
        return answers[callback][1]

    def fail(self, error: str) -> None:
        """End the job with an error."""
        self.error, self.finish_reason = error, "error"


def by_rules(jobs: list[Job]) -> dict[Rules, list[Job]]:
    """Group the jobs that can be sampled as one batch."""
    groups: dict[Rules, list[Job]] = {job.options.rules: [] for job in jobs}
    for job in jobs:
        groups[job.options.rules] += [job]
    return groups
