"""These functions make a job of a prompt, and check that it fits the model and its device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ..core.job import Job
from ..core.prompt import Prompt
from ..core.rules import Penalties, Rules
from ..decoding.schema import Guide, GuidedJob
from ..engine import Engine


@dataclass(frozen=True)
class JobOptions:
    """These options say how a prompt is to be answered.

    Jobs with the same `rules` are sampled as one batch, and may differ in all the other fields.
    """

    budget: int  # of new tokens
    rules: Rules
    stop_strings: tuple[str | bytes, ...] = ()
    row_options: Mapping[str, float] = field(default_factory=dict)  # such as `temperature`
    guide: Guide | None = None  # holds the answer to a grammar
    penalties: Penalties | None = None
    callbacks: Mapping[str, object] = field(default_factory=dict)


def make_job(id: Hashable, prompt: Prompt, options: JobOptions, noise_key: int = 0) -> Job:
    """Make the job that answers a prompt. Its `noise_key` decides its samples."""
    job = (GuidedJob if options.guide else Job)(
        id,
        prompt.ids,
        options.budget,
        options.rules,
        noise_key,
        embeds=prompt.embeds,
        negative_prompt=prompt.negative_ids,
        source=prompt.source,
        row_options=dict(options.row_options),
        stop_strings=options.stop_strings,
        penalties=options.penalties,
        callbacks=dict(options.callbacks),
    )
    if isinstance(job, GuidedJob):
        job.guide = options.guide
    copy_media(prompt, job)
    return job


def copy_media(prompt: Prompt, job: Job) -> None:
    """Give a job its prompt's images and keys. Those are known only after the job has been checked."""
    job.media = prompt.media
    if prompt.keys is not None:
        job.keys = prompt.keys


def check_tokens(ids: tuple[int, ...], vocabulary: int, name: str) -> None:
    if not 0 <= min(ids) <= max(ids) < vocabulary:
        token = next(token for token in ids if not 0 <= token < vocabulary)
        raise ValueError(
            f"{name} has token id {token}; the model's vocabulary is 0 to {vocabulary - 1}"
        )


def check_job(engine: Engine, job: Job, name: str) -> None:
    """Raise if the job, which errors call `name`, cannot run."""
    positions = engine.host.max_positions
    if not job.width:
        raise ValueError(f"{name} is empty; a prompt needs at least one token")
    if job.embeds is None:
        check_tokens(job.prompt, engine.host.vocabulary, name)
    pools = engine.choice.costs.token_bytes.items()
    needed = sum(size * min(job.width, pool.size or job.width) for pool, size in pools)
    if needed > engine.free_bytes:
        raise ValueError(
            f"{name} does not fit in memory: its {job.width} tokens need a cache of "
            f"{needed >> 20} MiB, and {engine.free_bytes >> 20} MiB are free"
        )
    width = job.decoder_width
    surely_needed = width if job.rules.can_end_early else width + job.budget - 1
    if positions is not None and surely_needed > positions:
        raise ValueError(
            f"{name} has {width} tokens and a budget of {job.budget}, but the model has only "
            f"{positions} positions; shorten the prompt or lower max_new_tokens"
        )
