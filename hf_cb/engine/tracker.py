"""The open jobs, and how much of each the caller has been told."""

from __future__ import annotations

import warnings

from ..core.job import Job
from ..decoding.stopping import mark_finished


class JobTracker:
    """Every job whose end is not yet reported.

    Each method is safe to repeat after a fault.
    """

    def __init__(self) -> None:
        self.reported: dict[Job, int] = {}  # the tokens of each job that the caller has
        self.arrivals: dict[Job, None] = {}  # an ordered set of the jobs not yet scheduled
        self.news: dict[Job, None] = {}  # and of those with a token or an end to report

    def add(self, job: Job) -> None:
        self.reported[job] = 0
        (self.news if job.finish_reason else self.arrivals)[job] = None

    def has_new_token(self, job: Job) -> bool:
        """Tell whether the caller lacks one of its tokens. A beam search has none before its end."""
        return len(job.tokens) > self.reported[job] and not job.search

    def acknowledge(self, jobs: list[Job]) -> None:
        """Note that the caller has the news of these jobs."""
        self.reported.update({job: len(job.tokens) for job in jobs if not job.finish_reason})
        for job in [job for job in jobs if job.finish_reason]:
            self.reported.pop(job, None)
        told = set(jobs)
        self.news = {job: None for job in self.news if job not in told}

    def note_tokens(self, jobs: list[Job], max_positions: int | None) -> None:
        """Decide which of these jobs end with their newest token, and add them all to the news."""
        running = [job for job in jobs if not job.finish_reason]
        mark_finished(running)
        for job in running:
            if max_positions and not job.finish_reason and job.decoder_length > max_positions:
                job.finish_reason = "length"  # stock would crash in the next step
                notice = f"row {job.id} was cut short: the model has only {max_positions} positions"
                warnings.warn(notice, stacklevel=2)
        self.news |= dict.fromkeys(jobs)

    def repair(self, max_positions: int | None) -> list[Job]:
        """Work out the news and the arrivals from the jobs alone. Returns the jobs that were running."""
        for job in self.reported:
            job.details.truncate(len(job.tokens))  # a token is recorded last
            job.processors.own.clear()
            if job.search and not job.finish_reason:
                job.search.restart()
        self.news = {}
        self.note_tokens(list(filter(self.has_new_token, self.reported)), max_positions)
        self.news |= dict.fromkeys(job for job in self.reported if job.finish_reason)
        open_jobs = [job for job in self.reported if not job.finish_reason]
        self.arrivals = dict.fromkeys(job for job in open_jobs if not job.tokens)
        return [job for job in open_jobs if job.tokens]
