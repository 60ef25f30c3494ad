"""How a job's tokens are chosen, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from .job import Job

Stage = Callable[
    [list["Job"], "torch.Tensor"], "torch.Tensor"
]  # scores to scores, perhaps in place
Stopper = Callable[[list["Job"]], list["Job"]]  # picks the jobs that stop at their newest token


@dataclass(frozen=True, eq=False)
class Rules:
    """Jobs that have the same object are sampled as one batch."""

    device: torch.device | None = None  # of the scores
    stages: Sequence[Stage] = ()
    do_sample: bool = False
    temperature: float = 1.0  # of the log-probabilities, unless a job has its own

    eos: frozenset[int] = frozenset()
    stoppers: Sequence[Stopper] = ()
    max_time: float | None = None
    can_end_early: bool = False

    keeps_logprobs: bool = False
    top_count: int = 0  # of the likeliest tokens, which are kept with their log-probabilities
    keeps_scores: bool = False
    keeps_logits: bool = False

    in_lockstep: bool = False  # the user's callbacks see all rows at once
    fails_alone: bool = False  # an error in a callback ends one job, and not the run
