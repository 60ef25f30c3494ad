"""A request that the front end has read, and the making of its updates and its completion."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..core.chat import JsonObject
from ..core.job import Job
from ..core.request import Completion, FinishReason, Score, Update
from ..decoding import noise_key
from ..decoding.formats import AnswerFormat
from ..decoding.messages import message_of
from ..decoding.scores import scorer_of, unzipped
from ..decoding.text import TextStream
from .seeds import fresh_seed
from .settings import Settings
from .variant_maker import VariantOptions
from .variants import activations_of


class Progress(NamedTuple):
    """An answer so far. Its other lists may run ahead of its `tokens`."""

    tokens: list[int]
    logprobs: list[float]
    tops: list[tuple[list[int], list[float]]]  # the likeliest tokens, and their log-probabilities
    message: JsonObject | None
    finish_reason: FinishReason | None
    weight_versions: list[int] | None = None

    @classmethod
    def of(cls, done: Completion) -> Progress:
        tops = list(zip(done.top_tokens or (), done.top_logprobs or (), strict=True))
        return cls(done.tokens, done.logprobs or [], tops, done.message, done.finish_reason)


@dataclass(eq=False)
class PreparedRequest:
    """A job, with what its admission needs, and what reads its tokens as text and as a message."""

    job: Job
    settings: Settings
    variant: VariantOptions = field(default_factory=VariantOptions)
    seed: int | None = None  # its own
    text_stream: TextStream | None = None
    format: AnswerFormat | None = None  # for an `AnswerReader`
    salt: str | None = None  # it shares keys only with requests that have the same

    def set_noise(self, arrival: int) -> None:
        """Decide its samples. That may draw from torch's generator, so do it in order of arrival."""
        options, common = self.job.options, self.settings.seed
        if self.seed is not None:
            options.noise_key = noise_key(self.seed, 0, 0)
        else:
            seed = fresh_seed(self.settings) if common is None else common
            options.noise_key = noise_key(seed, arrival, 0)

    def update(self, has_token: bool) -> Update:
        """Say what the last step has done. The same text comes again until its stream is acknowledged."""
        job, text = self.job, None
        completion = self.completion() if job.finish_reason else None
        if self.text_stream and completion:
            text = self.text_stream.rest_of(completion.text or "")
        elif self.text_stream:
            text = self.text_stream.delta(job.tokens)
        return Update(job.id, job.tokens[-1] if has_token else None, completion, text)

    def completion(self) -> Completion:
        job, details, rules = self.job, self.job.details, self.job.options.rules
        assert job.finish_reason
        top_tokens, top_logprobs = unzipped(details.tops) if rules.top_count else (None, None)
        return Completion(
            job.id,
            job.tokens,
            details.logprobs if rules.keeps_logprobs else None,
            job.finish_reason,
            job.error,
            text=self.text_stream.whole(job.tokens) if self.text_stream else None,
            top_tokens=top_tokens,
            top_logprobs=top_logprobs,
            weight_versions=details.weight_versions,
            activations=activations_of(job),
            message=message_of(self.format, job.tokens) if self.format and not job.error else None,
            prompt_tokens=list((job.prompt.source or job.prompt).ids),
        )

    def score(self) -> Score:
        """Return the result of a pair."""
        return replace(scorer_of(self.job).score(), activations=activations_of(self.job))
