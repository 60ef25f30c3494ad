"""When a row ends: EOS, a stop string or criterion, its budget, or the clock."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import compress

import torch
from transformers import PreTrainedTokenizerBase, StoppingCriteriaList, StopStringCriteria

from ..core.job import Job, by_rules


def stop_string_criteria(
    stop_strings: str | Iterable[str] | None, tokenizer: PreTrainedTokenizerBase
) -> StopStringCriteria | None:
    if stop_strings is None:
        return None
    strings = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(
            f"`stop_strings` must be a string or a list of strings, none empty, not {stop_strings!r}"
        )
    if strings and tokenizer is None:
        raise ValueError("`stop_strings` needs the model's tokenizer; pass `tokenizer=` too")
    return _build_criteria(strings, tokenizer, len(tokenizer)) if strings else None


@lru_cache(maxsize=8)
def _build_criteria(
    strings: tuple[str, ...], tokenizer: PreTrainedTokenizerBase, vocabulary: int
) -> StopStringCriteria:
    """Building one reads the whole vocabulary, whose size is in the key since tokens can be added."""
    return StopStringCriteria(tokenizer, list(strings))


def mark_finished(jobs: list[Job]) -> None:
    """Set `finish_reason` on those jobs that end with the token they just got."""
    stopped = {
        job
        for rules, alike in by_rules(jobs).items()
        for stopper in rules.stoppers
        for job in stopper(alike)
    }
    for job in jobs:
        if job.finish_reason:
            continue
        if job.tokens[-1] in job.rules.eos:
            job.finish_reason = "eos"
        elif job in stopped:
            job.finish_reason = "stop"
        elif len(job.tokens) == job.budget:
            job.finish_reason = "length"
        elif is_overdue(job):
            job.finish_reason = "time"


def is_overdue(job: Job) -> bool:
    limit = job.rules.max_time
    return limit is not None and time.monotonic() - job.arrived > limit


@lru_cache(maxsize=256)
def _endings(criteria: StopStringCriteria) -> frozenset[int]:
    """The tokens in which a stop string can end. After any other, there is nothing to ask."""
    first = criteria.max_valid_positions * criteria.num_stop_strings
    return frozenset((criteria.embedding_vec[:, first:-1] > 0).any(1).nonzero()[:, 0].tolist())


def met_stop_strings(criteria: StopStringCriteria, jobs: list[Job]) -> list[Job]:
    """Stock's criteria reads only a short tail, so all rows that are at least that long make one batch."""
    batches: dict[int, dict[Job, list[int]]] = defaultdict(dict)
    endings, unknown = _endings(criteria), len(criteria.embedding_vec) - 1
    for job in jobs:
        if min(job.tokens[-1], unknown) in endings:
            tail = job.history(criteria.maximum_token_len)
            batches[len(tail)][job] = tail
    stopped: list[Job] = []
    for tails in batches.values():
        stopped += compress(
            tails, criteria(torch.tensor(list(tails.values()), device="cpu"), None).tolist()
        )
    return stopped


def met_criteria(criteria: StoppingCriteriaList, jobs: list[Job]) -> list[Job]:
    """The user's criteria see each job alone."""
    stopped = []
    for job in jobs:
        try:
            ids = torch.tensor([job.history()], device=job.rules.device)
            if job.ask_once("stopping_criteria", partial(criteria, ids, None)):
                stopped.append(job)
        except Exception as error:
            if not job.rules.fails_alone:
                raise
            job.fail(f"its stopping criterion raised {error!r}")
    return stopped
