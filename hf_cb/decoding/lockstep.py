"""Stock's batch for a user's callbacks: all rows, in input order, with padded ids."""

from __future__ import annotations

from itertools import compress
from typing import cast

import torch
from transformers import LogitsProcessor, StoppingCriteriaList

from ..core.job import Job


class Lockstep:
    """Stock's batch, rebuilt from the jobs, whose ids are their rows.

    Ended rows get pad tokens and scores of zero.
    """

    def __init__(self, ids: torch.Tensor, pad: int) -> None:
        self.ids = ids
        self.pad = pad
        self.scores: tuple[torch.Tensor, ...] = ()

    def process(
        self, processor: LogitsProcessor, jobs: list[Job], scores: torch.Tensor
    ) -> torch.Tensor:
        ids = self.ids.to(scores.device)
        processed: torch.Tensor = processor(ids, self._spread(jobs, scores, 0))
        return processed[_rows(jobs)]

    def stopped(self, criteria: StoppingCriteriaList, jobs: list[Job]) -> list[Job]:
        """Take in the step's tokens, then ask the criteria."""
        tokens = self.ids.new_tensor([job.tokens[-1] for job in jobs])
        self.ids = torch.cat([self.ids, self._spread(jobs, tokens, self.pad)[:, None]], dim=1)
        if jobs[0].details.scores:
            newest = torch.stack([job.details.scores[-1] for job in jobs])
            self.scores += (self._spread(jobs, newest, 0),)
        return list(compress(jobs, criteria(self.ids, self.scores or None)[_rows(jobs)].tolist()))

    def _spread(self, jobs: list[Job], values: torch.Tensor, filler: int) -> torch.Tensor:
        spread = values.new_full((len(self.ids), *values.shape[1:]), filler)
        spread[_rows(jobs)] = values
        return spread


def _rows(jobs: list[Job]) -> list[int]:
    return [cast(int, job.id) for job in jobs]
