"""When a row ends: EOS, a stop string or criterion, its budget, or the clock."""

from __future__ import annotations

import time
from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from transformers import StopStringCriteria

from ..core.job import Job


def stop_string_criteria(stop_strings: Any, tokenizer: Any) -> StopStringCriteria | None:
    if stop_strings is None:
        return None
    strings = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"`stop_strings` must be a string or a list of strings, none empty, not {stop_strings!r}")
    if strings and tokenizer is None:
        raise ValueError("`stop_strings` needs the model's tokenizer; pass `tokenizer=` too")
    return _build_criteria(strings, tokenizer, len(tokenizer)) if strings else None


@lru_cache(maxsize=8)
def _build_criteria(strings: tuple[str, ...], tokenizer: Any, vocabulary: int) -> StopStringCriteria:
    """Building one reads the whole vocabulary, whose size is in the key since tokens can be added."""
    return StopStringCriteria(tokenizer, list(strings))


def mark_finished(jobs: list[Job]) -> None:
    """Set `finish_reason` on those jobs that end with the token they just got."""
    stopped = _met_stop_strings(jobs) | _met_criteria(jobs)
    for job in jobs:
        if job.finish_reason:
            continue
        if job.tokens[-1] in job.settings.eos:
            job.finish_reason = "eos"
        elif job in stopped:
            job.finish_reason = "stop"
        elif len(job.tokens) == job.budget:
            job.finish_reason = "length"
        elif is_overdue(job):
            job.finish_reason = "time"


def is_overdue(job: Job) -> bool:
    limit = job.settings.config.max_time
    return limit is not None and time.monotonic() - job.arrived > limit


def _met_stop_strings(jobs: list[Job]) -> set[Job]:
    """Stock's criteria reads only a short tail, so all rows that are at least that long make one batch."""
    batches: dict[tuple[StopStringCriteria, int], dict[Job, list[int]]] = defaultdict(dict)
    for job in jobs:
        if criteria := job.settings.stop_strings:
            tail = job.history(criteria.maximum_token_len)
            batches[criteria, len(tail)][job] = tail
    stopped = set()
    for (criteria, _), tails in batches.items():
        met = criteria(torch.tensor(list(tails.values()), device="cpu"), None)
        stopped |= {job for job, done in zip(tails, met.tolist(), strict=True) if done}
    return stopped


def _met_criteria(jobs: list[Job]) -> set[Job]:
    if jobs and (lockstep := jobs[0].settings.lockstep):
        return {job for job, done in zip(jobs, lockstep.stops(jobs[0].settings.criteria, jobs), strict=True) if done}
    stopped = set()
    for job in jobs:
        if job.settings.criteria:
            try:
                if job.settings.criteria(torch.tensor([job.history()], device=job.settings.pipeline.device), None):
                    stopped.add(job)
            except Exception as error:
                if not job.settings.fails_alone:
                    raise
                job.fail(f"its stopping criterion raised {error!r}")
    return stopped
