"""The end of a row: at EOS, by one of its stoppers, at its budget, or by the clock."""

from __future__ import annotations

import time

from ..core.job import Job, by_rules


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
        if job.tokens[-1] in job.options.rules.eos:
            job.finish_reason = "eos"
        elif job in stopped:
            job.finish_reason = "stop"
        elif len(job.tokens) == job.options.budget:
            job.finish_reason = "length"
        elif job.options.rules.max_time is not None and is_overdue(job):
            job.finish_reason = "time"


def is_overdue(job: Job) -> bool:
    limit = job.options.rules.max_time
    return limit is not None and time.monotonic() - job.arrived > limit
