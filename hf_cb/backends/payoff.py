"""The estimate of a run's work, by which a target decides whether it will earn back its set-up.

It depends on the run and the model alone. Kernels round differently, so a choice by the clock, by
earlier calls or by what is on disk would change tokens in half precision.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.job import Job


@dataclass
class WorkEstimate:
    """The most that the jobs of one run may need."""

    weights: int  # of the model
    passes: float = 0.0  # of decoding
    tokens: int = 0  # of prompts and answers
    rows: int = 0  # at once

    def add(self, jobs: list[Job], rows: int) -> None:
        budgets = [job.options.budget for job in jobs]
        self.passes += max(sum(budgets) / rows, *budgets)
        self.tokens += sum(budgets) + sum(job.prompt.width for job in jobs)
        self.rows = min(self.rows + len(jobs), rows)
