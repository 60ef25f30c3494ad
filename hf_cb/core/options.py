"""The options of a job: how its tokens are chosen, and when it ends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .beams import BeamOptions
from .variant import Variant

if TYPE_CHECKING:
    import torch

# Each takes jobs first. A job holds its rules, so their type cannot be named here.
Stage = Callable[[Any, "torch.Tensor"], "torch.Tensor"]  # scores to scores, perhaps in place
Stopper = Callable[[list[Any]], list[Any]]  # picks the jobs that stop at their newest token
Scorer = Callable[[Any, int, "torch.Tensor"], None]  # takes logits, with the first one's position


class Penalties(NamedTuple):
    """One job's penalties and `logit_bias`, as OpenAI defines them."""

    presence: float
    frequency: float
    bias: dict[int, float]


@dataclass(frozen=True, eq=False)
class Rules:
    """The logits processors and the stop conditions of some jobs.

    Jobs with the same object are sampled as one batch.
    """

    device: torch.device | None = None  # of the scores
    stages: Sequence[Stage] = ()
    scorer: Scorer | None = None
    do_sample: bool = False
    temperature: float = 1.0  # of the log-probabilities, unless a job has its own
    beams: BeamOptions | None = None
    may_draft: bool = False  # its stages keep no state, and drafts are on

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


@dataclass(slots=True)
class JobOptions:
    """How one prompt is to be answered.

    Jobs with the same `rules` are sampled as one batch, and may differ in all the other fields.
    """

    budget: int  # of new tokens
    rules: Rules = field(default_factory=Rules)
    noise_key: int = 0  # decides its samples
    stop_strings: tuple[str | bytes, ...] = ()
    row_options: Mapping[str, float] = field(default_factory=dict)  # such as `temperature`
    penalties: Penalties | None = None
    guide: Any = None  # holds the answer to a grammar; `decoding/` defines it
    callbacks: Mapping[str, Any] = field(default_factory=dict)  # by their option
    variant: Variant | None = None
    scored: range = range(0)  # positions of the prompt whose logits go to `rules.scorer`
    runs_alone: bool = False  # only stock's steps can run it, though the model's other jobs refill
