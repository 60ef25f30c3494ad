"""A job is our record of one request, from its prompt to its last token."""

from __future__ import annotations

import copy
import time
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .beams import BeamSearch
from .media import Media
from .request import FinishReason
from .rules import Penalties, Rules
from .source import Source
from .variant import Variant

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False, slots=True)
class Job:
    """A job holds all of a request that must outlast a fault.

    Rows, pieces and the cache can be rebuilt from it.
    """

    id: Hashable
    prompt: tuple[int, ...]
    budget: int
    rules: Rules = field(default_factory=Rules)
    noise_key: int = 0  # decides its samples
    embeds: Tensor | None = None  # fed in place of `prompt`, which may then be empty
    negative_prompt: tuple[int, ...] | None = None
    source: Source | None = None  # of an encoder-decoder model, whose decoder gets the `prompt`
    # Values in which it may differ from the other jobs of its rules, at no cost.
    row_options: dict[str, float] = field(default_factory=dict)  # such as `temperature`
    callbacks: dict[str, Any] = field(default_factory=dict)  # by their option
    stop_strings: tuple[str | bytes, ...] = ()
    penalties: Penalties | None = None
    arrived: float = field(default_factory=time.monotonic)
    width: int = field(init=False)  # positions that the prompt takes, with the source
    source_size: int = field(init=False, default=0)
    # What the tree knows the prompt by: two jobs may share as many positions as these agree in.
    # They are the ids, unless those do not tell all. Positions past them are never shared.
    keys: tuple[int, ...] = field(init=False)
    media: Media | None = None
    variant: Variant | None = None
    search: BeamSearch | None = None  # of which it is a beam
    scored: range = range(0)  # positions of the prompt whose logits go to `rules.scorer`
    runs_alone: bool = False  # only stock's steps can run it, though the model's other jobs refill

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    tops: list[tuple[list[int], list[float]]] = field(default_factory=list)  # tokens, logprobs
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    activations: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by site and position
    guesses: Sequence[int] = ()  # of its next tokens, while a pass checks them
    awaited: int = 0  # 1 while the next step is planned, and the newest token is on the device
    finish_reason: FinishReason | None = None
    error: str | None = None  # if a pass sets it, the job fails in place of its next token

    # Stock's processors that cannot serve several rows, built on demand.
    own_processors: dict[int, Callable[[Tensor, Tensor], Tensor]] = field(default_factory=dict)
    # What each of the user's callbacks said last, and at how many tokens. They may keep state, so
    # a step that is repeated after a fault must not ask them again.
    answers: dict[Hashable, tuple[int, Tensor]] = field(default_factory=dict)
    _history: tuple[list[int], array[int]] | None = None  # made from that list of tokens

    def __post_init__(self) -> None:
        self.width = len(self.prompt) if self.embeds is None else len(self.embeds)
        self.keys = self.prompt if self.embeds is None else ()
        if source := self.source:
            self.source_size, self.width = source.size, source.size + self.width
            self.keys = (source.key,) * source.size + self.keys

    @property
    def length(self) -> int:
        return self.width + len(self.tokens) + self.awaited

    @property
    def cached(self) -> int:
        """The positions of a running job that have keys. Its newest token has yet to go through the model."""
        return self.length - 1

    @property
    def decoder_width(self) -> int:
        return self.width - self.source_size

    @property
    def decoder_length(self) -> int:
        return self.length - self.source_size

    @property
    def is_keyed(self) -> bool:
        """Whether all of its prompt can be shared, and so its answer too."""
        return len(self.keys) == self.width

    def all_keys(self) -> tuple[int, ...]:
        return (*self.keys, *self.tokens) if self.is_keyed else self.keys

    def next_cut(self, position: int) -> int:
        """The first position from this one on at which its prompt may be cut."""
        block = self.media and self.media.block_at(position)
        # An encoder takes a source whole, and the decoder's first token need not wait.
        return block.stop if block else max(position, self.source_size + 1)

    def positions(self, first: int, last: int, axis: int = -1) -> Sequence[int]:
        """As the model counts them."""
        return self.media.positions(first, last, axis) if self.media else range(first, last)

    def ids(self, first: int, last: int) -> list[int]:
        """The tokens at positions `first` to `last`, exclusive, of which none is the source's."""
        first, last, width = (at - self.source_size for at in (first, last, self.width))
        new = self.tokens[max(first - width, 0) : max(last - width, 0)]
        end = width + len(self.tokens)
        guessed = self.guesses[max(first - end, 0) : last - end] if last > end else ()
        return [*self.prompt[first:last], *new, *guessed]

    def with_tokens(self, tokens: list[int]) -> Job:
        """Make a stand-in, which a processor or a stopper treats as it would this job with those tokens."""
        other = copy.copy(self)
        other.tokens = tokens
        return other

    @property
    def beams(self) -> Sequence[Job]:
        """The jobs that must start, run and end with this one, itself included."""
        return self.search.jobs if self.search else (self,)

    def history(self, last: int | None = None) -> list[int]:
        """What stock would show a processor of this prompt alone, or the `last` tokens of that."""
        if last is None:
            return [*self.prompt, *self.tokens]
        return [*self.prompt[-last:], *self.tokens[-last:]][-last:]

    def history_array(self) -> array[int]:
        """The whole `history`, for reading only. Unlike that, it costs only the tokens that are new."""
        if not (self._history and self._history[0] is self.tokens):
            self._history = self.tokens, array("i", self.prompt)
        known = self._history[1]
        known.extend(self.tokens[len(known) - len(self.prompt) :])
        return known

    def ask_once(self, callback: Hashable, ask: Callable[[], Tensor]) -> Tensor:
        step = len(self.tokens)
        if callback not in self.answers or self.answers[callback][0] != step:
            self.answers[callback] = step, ask()
        return self.answers[callback][1]

    def forget_half_a_token(self) -> None:
        """A token is recorded last, so what is there beyond it comes from a step that was cut off."""
        for kept in (self.logprobs, self.tops, self.scores, self.logits, self.weight_versions):
            del kept[len(self.tokens) :]
        self.own_processors.clear()
        self.awaited = 0

    def fail(self, error: str) -> None:
        self.error, self.finish_reason = error, "error"


def by_rules(jobs: list[Job]) -> dict[Rules, list[Job]]:
    groups: dict[Rules, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.rules, []).append(job)
    return groups
