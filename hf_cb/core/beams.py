"""These records hold a beam search, whose beams are jobs that run side by side."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .request import FinishReason

if TYPE_CHECKING:
    from torch import Tensor


class BeamOptions(NamedTuple):
    """These are stock's options of the same names."""

    num_beams: int
    length_penalty: float
    early_stopping: bool | str
    candidates: int  # that each step looks at: enough to go on if every beam's best tokens are EOS


class Hypothesis(NamedTuple):
    """A hypothesis is one token, on top of those of its parent."""

    score: float
    parent: Hypothesis | None = None
    token: int = -1
    beam: int = -1  # the place of its parent among the running beams
    logprob: float = 0.0
    top: tuple[list[int], list[float]] | None = None
    reason: FinishReason | None = None  # why it has ended

    def path(self) -> list[Hypothesis]:
        """List the hypotheses that lead here, one for each token."""
        steps, step = [], self
        while step.parent:
            steps.append(step)
            step = step.parent
        return steps[::-1]


@dataclass(eq=False)
class BeamSearch:
    """A search belongs to one job, its `leader`, and the caller hears only of that.

    It reports nothing before its end. So after a fault, or if memory runs short, it just starts again.
    """

    leader: Any  # a job holds its search, so the type cannot be named here
    jobs: list[Any]  # one for each running beam, best first; the leader is among them
    running: list[Hypothesis] = field(default_factory=list)  # empty before the first step
    finished: list[Hypothesis] = field(default_factory=list)  # best first
    scores: list[Tensor] = field(default_factory=list)  # `[beams, vocabulary]` for each step
    logits: list[Tensor] = field(default_factory=list)

    def restart(self) -> None:
        self.running, self.finished, self.scores, self.logits = [], [], [], []
        for job in self.jobs:
            job.tokens, job.finish_reason, job.error = [], None, None
