"""These functions make a job of a prompt, and check that it fits the model and its device."""

from __future__ import annotations

from ..core.job import Job
from ..engine import Engine


def check_tokens(ids: tuple[int, ...], vocabulary: int, name: str) -> None:
    if not 0 <= min(ids) <= max(ids) < vocabulary:
        token = next(token for token in ids if not 0 <= token < vocabulary)
        raise ValueError(
            f"{name} has token id {token}; the model's vocabulary is 0 to {vocabulary - 1}"
        )


def check_job(engine: Engine, job: Job, name: str) -> None:
    """Raise if the job, which errors call `name`, cannot run."""
    positions = engine.host.max_positions
    if not job.prompt.width:
        raise ValueError(f"{name} is empty; a prompt needs at least one token")
    if job.prompt.embeds is None:
        check_tokens(job.prompt.ids, engine.host.vocabulary, name)
    pools = engine.choice.costs.token_bytes.items()
    needed = sum(
        size * min(job.prompt.width, pool.size or job.prompt.width) for pool, size in pools
    )
    if needed > engine.free_bytes:
        raise ValueError(
            f"{name} does not fit in memory: its {job.prompt.width} tokens need a cache of "
            f"{needed >> 20} MiB, and {engine.free_bytes >> 20} MiB are free"
        )
    width = job.prompt.decoder_width
    surely_needed = width if job.options.rules.can_end_early else width + job.options.budget - 1
    if positions is not None and surely_needed > positions:
        raise ValueError(
            f"{name} has {width} tokens and a budget of {job.options.budget}, but the model has only "
            f"{positions} positions; shorten the prompt or lower max_new_tokens"
        )
