"""What all runners have in common."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..backends.traces import leaves
from ..cache import Pools
from ..core.job import Job
from ..core.stats import Stats
from ..model.host import Host
from ..scheduling.plan import Keeping, Plan, Segment, Traits
from ..scheduling.tree import Piece
from .accelerators import Accelerators
from .gallery import Gallery


@dataclass
class LengthWatch:
    """Answers a model that asks its cache for the length, which rows do not have in common.

    The probe sees whether the model asks, and if so, whether a false answer changes the logits.
    """

    asked: bool = False
    lie: int = 0

    def answer(self, length: int) -> int:
        self.asked = True
        return length + self.lie


class Runner(ABC):
    name: ClassVar[str]
    refills: ClassVar[bool] = True
    max_rows: ClassVar[int | None] = None
    is_undisturbed = False  # no code of the user's runs between its passes
    can_repeat = True  # whether its rows are still whole after a step that failed
    cuts_typed_prompts = False  # whether it can take a prompt with token types in pieces
    keeps: Keeping = "answers"  # what a later prompt can go on from

    def __init__(self, host: Host, stats: Stats) -> None:
        self.host = host
        self.stats = stats
        self.length_watch = LengthWatch()
        self.accelerators = Accelerators(host)
        self.gallery = Gallery(host)
        self.drop_cache()

    @abstractmethod
    def traits(self, costs: Traits) -> Traits:
        """`costs`, which the probe has measured, with what this runner can do."""

    @abstractmethod
    def run(self, plan: Plan) -> torch.Tensor | None:
        """Fill the plan's pieces, and return the logits of `plan.jobs`, if it has any."""

    @property
    def plans_ahead(self) -> bool:
        """Whether the next step may be planned and prepared before this one's tokens are known."""
        return False

    def prepare(self, plan: Plan) -> None:  # noqa: B027
        """Do now what `run` will need, and what does not depend on the newest tokens."""

    def follow(self, plan: Plan) -> None:
        started = time.perf_counter()
        self.stats.trim_bytes_moved += self.pools.follow(plan.upkeep)
        self.stats.trim_seconds += time.perf_counter() - started

    def drop_cache(self, kept: Pools | None = None) -> None:
        """Go on with empty pools, or with those of an earlier run."""
        self.pools = kept or Pools()
        self._piece_bytes = 0
        self.forget_rows()

    def forget_rows(self) -> None:  # noqa: B027
        """Drop what is held for the running jobs outside the pools."""

    def forget_weights(self) -> None:
        """The model has changed. Drop what was derived from it, but for the keys and values."""
        self.accelerators.forget_weights()
        self.gallery.forget_weights()

    @property
    def has_copies(self) -> bool:
        """Whether it holds anything that was derived from the weights, besides keys and values."""
        return self.accelerators.has_copies or self.gallery.has_features

    def state_of(self, job: Job) -> object:
        """A copy of the recurrent state of a row that has just been through a pass."""
        return None

    def held_bytes(self, pieces: Iterable[Piece] | None) -> int:
        """All that lasts from step to step. `pieces` are the live ones, if they have changed."""
        if pieces is not None:
            self._piece_bytes = bytes_in([(piece.logits, piece.state) for piece in pieces])
        return self.pools.nbytes() + self._piece_bytes

    def check_assumptions(self, text: list[int]) -> None:  # noqa: B027
        """For the probe: raise `Unsupported` on a flaw that rounding could hide in the logits."""

    def inputs_of(self, job: Job, first: int, last: int) -> dict[str, torch.Tensor]:
        """Positions `first` to `last` of one job, which are all embeddings or all ids."""
        if job.embeds is not None and first < job.width:
            return {"inputs_embeds": job.embeds[None, first:last].to(self.host.device)}
        return {"input_ids": self.host.tensor([job.ids(first, last)])}


def mark(segment: Segment, logits: torch.Tensor) -> None:
    """`logits` begin with those of the first position that the segment has to mark, if any."""
    if (marked := segment.marked) and segment.job.marker:
        segment.job.marker(marked.start, logits[: len(marked)])


def step_logits(plan: Plan, decoded: torch.Tensor | None) -> torch.Tensor | None:
    """Those of the rows, then those that the starting jobs' pieces hold."""
    if not plan.starting:
        return decoded
    first = torch.stack([p.logits for p in plan.starting.values() if p.logits is not None])
    return first if decoded is None else torch.cat([decoded, first])


def bytes_in(things: object) -> int:
    """The memory behind the tensors in nested containers, counting each allocation once."""
    storages = (tensor.untyped_storage() for tensor in tensors_in(things))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def tensors_in(thing: object) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(thing) if isinstance(leaf, torch.Tensor))
