"""The state of a beam search, whose beams are jobs that run side by side."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .request import FinishReason

if TYPE_CHECKING:
    from torch import Tensor


class BeamOptions(NamedTuple):
    """Stock's options of the same names."""

    num_beams: int
    length_penalty: float
    early_stopping: bool | str
    candidates: int  # that each step looks at: enough to go on if every beam's best tokens are EOS


class Hypothesis(NamedTuple):
    """A sequence in a beam search, as its last token and a link to the sequence before that."""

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
    """The beam search of one job, its `leader`, which is the only one that the caller hears of.

    It reports nothing before its end. So after a fault, or if memory runs short, it just starts again.
    """

    leader: Any  # a job holds its search, so the type cannot be named here
    jobs: list[Any]  # one for each running beam, best first; the leader is among them
    running: list[Hypothesis] = field(default_factory=list)  # empty before the first step
    finished: list[Hypothesis] = field(default_factory=list)  # best first
    scores: list[Tensor] = field(default_factory=list)  # `[beams, vocabulary]` for each step
    logits: list[Tensor] = field(default_factory=list)

    def restart(self) -> None:
        """Forget all progress, so that the search begins again from its prompt."""
        self.running, self.finished, self.scores, self.logits = [], [], [], []
        for job in self.jobs:
            job.tokens, job.finish_reason, job.error = [], None, None
