"""This module decides whether a run will earn back the time that accelerators take to set up.

It depends on the run and the model alone. Kernels round differently, so a choice by the clock, by
earlier calls or by what is on disk would change tokens in half precision.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..core.job import Job

# Rough rates of plain PyTorch on a small CPU. Only their order of magnitude matters.
SECONDS_PER_WEIGHT_READ = 4e-10
SECONDS_PER_WEIGHT_USED = 2e-11

MIN_PASSES = 8  # recording a pass and checking it cost a few
MIN_SECONDS = 1.0  # less is not worth loading kernels and recording a pass for


@dataclass
class WorkEstimate:
    """This adds up the seconds that the jobs of one run could take in plain PyTorch."""

    weights: int
    seconds: float = 0.0
    passes: float = 0.0
    rows: int = 0  # at once

    def add(self, jobs: list[Job], rows: int) -> None:
        new_tokens = sum(job.options.budget for job in jobs)
        passes = max(new_tokens / rows, *(job.options.budget for job in jobs))
        self.passes += passes
        self.rows = min(self.rows + len(jobs), rows)
        tokens = new_tokens + sum(job.prompt.width for job in jobs)
        self.seconds += self.weights * (
            passes * SECONDS_PER_WEIGHT_READ + tokens * SECONDS_PER_WEIGHT_USED
        )

    @property
    def repays_accelerators(self) -> bool:
        return self.seconds >= max(MIN_SECONDS, MIN_PASSES * self.weights * SECONDS_PER_WEIGHT_READ)
