"""This module decides when a row ends: at EOS, by one of its stoppers, at its budget, or by the clock."""

from __future__ import annotations

import time
from functools import partial

import torch
from transformers import StoppingCriteriaList

from ..core.job import Job, by_rules


class OnHost(partial[torch.Tensor]):
    """This marks a stopping criterion that needs no device.

    Its ids stay on the host, so it reads nothing back.
    """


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


def met_criteria(criteria: StoppingCriteriaList, jobs: list[Job]) -> list[Job]:
    """The user's criteria see each job alone."""
    stopped, on_host = [], all(isinstance(criterion, OnHost) for criterion in criteria)
    for job in jobs:
        try:
            ids = torch.tensor([job.history()], device="cpu" if on_host else job.rules.device)
            if job.ask_once("stopping_criteria", partial(criteria, ids, None)):
                stopped.append(job)
        except Exception as error:
            if not job.rules.fails_alone:
                raise
            job.fail(f"its stopping criterion raised {error!r}")
    return stopped
