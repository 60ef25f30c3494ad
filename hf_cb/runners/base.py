"""What all runners have in common, and the way of their results to pieces and jobs."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..cache import Pools
from ..core.job import Job
from ..core.stats import Stats
from ..core.window import Window
from ..model.compat import tensors_in
from ..model.host import Host
from ..scheduling.plan import Keeping, Plan, PoolUpdate, Traits
from ..scheduling.tree import Piece
from .accelerators import Accelerators
from .image_cache import ImageCache
from .variants import Variants


@dataclass
class LengthWatch:
    """The answer to a model that asks its cache for the length, which rows do not have in common.

    The probe sees whether the model asks, and if so, whether a false answer changes the logits.
    """

    asked: bool = False
    lie: int = 0

    def answer(self, length: int) -> int:
        self.asked = True
        return length + self.lie


@dataclass(frozen=True)
class RunnerKind:
    """A class of runner, with its settings and what it can do. `kinds.py` lists them."""

    key: str  # tells it from the others, as on disk
    name: str  # as `stats.runner` has it
    runner: type[Runner]
    refills: bool = True
    max_rows: int | None = None
    takes_chunks: bool = True  # several tokens can go on top of a cache that is not empty
    cuts_typed_prompts: bool = False  # also those of a prompt with token types
    counts_from_cache: bool = False  # the model adds the cache's length to its positions

    def start(self, host: Host, stats: Stats, accelerators: Accelerators | None = None) -> Runner:
        """Make a runner. Raise `Unsupported` if it is plain already that the model does not fit this kind."""
        return self.runner(self, host, stats, accelerators or Accelerators(host))


class Prefilled(NamedTuple):
    """What a runner has made of one segment of a prompt."""

    logits: torch.Tensor | None = None  # of the positions that the segment wants
    state: object = None  # the model's recurrent state after it


class Results(NamedTuple):
    """What a runner has made of a plan."""

    rows: torch.Tensor | None  # the logits of `plan.decoding`, then of `plan.drafts`
    prompts: list[Prefilled]  # for each of `plan.prompts`
    starting: torch.Tensor | None = None  # those of `plan.starting`, if no piece has them


class Runner(ABC):
    """The passes of each step, and the tensors of the cache."""

    can_repeat = True  # whether its rows are still whole after a step that failed
    keeps = Keeping.ANSWERS  # what a later prompt can go on from

    def __init__(
        self, kind: RunnerKind, host: Host, stats: Stats, accelerators: Accelerators
    ) -> None:
        self.kind, self.host, self.stats, self.accelerators = kind, host, stats, accelerators
        self.length_watch = LengthWatch()
        self.image_cache = ImageCache(host, accelerators)
        self.variants = Variants(host, mixes_adapters=kind.max_rows != 1)
        # Why the latest pass ran the model's own Python, or None if it was replayed.
        self.live_reason: str | None = (
            f"only the packed runner replays passes, and this call takes the {kind.name!r} one"
        )
        self.drop_cache()

    @abstractmethod
    def traits(self, costs: Traits) -> Traits:
        """Add what this runner can do to the `costs` that the probe has measured."""

    @abstractmethod
    def run(self, plan: Plan) -> Results:
        """Put the plan's segments through the model, which writes their keys to the cache."""

    def run_next_step(self, ids: torch.Tensor) -> torch.Tensor:
        """Go on with the burst of the latest plan, whose rows have drawn these ids. Returns their logits."""
        raise NotImplementedError

    def end_burst(self) -> Callable[[], None]:
        """Return what gives the latest plan's captures to their jobs. It may wait for the device."""
        return lambda: None

    @property
    def takes_bursts(self) -> bool:
        """Whether it takes `plan.fed` and `plan.steps`."""
        return False

    @property
    def verifies_drafts(self) -> bool:
        """Whether it runs `plan.drafts`."""
        return False

    def fork(self, parents: dict[Job, Job], updates: dict[Window, PoolUpdate]) -> None:
        """Give these beams the keys and the recurrent state of their parents."""
        self.pools.follow(updates)

    def follow(self, plan: Plan) -> None:
        """Rearrange the cache for a plan, before its passes."""
        started = time.perf_counter()
        self.stats.trim_bytes_moved += self.pools.follow(plan.updates)
        self.stats.trim_seconds += time.perf_counter() - started

    def drop_cache(self, kept: Pools | None = None) -> None:
        """Go on with empty pools, or with those of an earlier run."""
        self.pools = kept or Pools()
        self._piece_bytes = 0
        self.forget_rows()

    def forget_rows(self) -> None:  # noqa: B027
        """Drop what is held for the running jobs outside the pools."""

    def forget_weights(self) -> None:
        """Drop what was derived from a model that has since changed, but for the keys and values."""
        self.accelerators.forget_weights()
        self.image_cache.forget_weights()
        self.variants.forget_weights()

    @property
    def has_copies(self) -> bool:
        """Whether it holds anything that was derived from the weights, besides keys and values."""
        return self.accelerators.target.has_copies or self.image_cache.has_features

    def refresh(self) -> None:  # noqa: B027
        """Make again, in place, what is made from the weights and does not count among its copies."""

    def state_of(self, job: Job) -> object:
        """Return the recurrent state of a row that has just been through a pass, which no later pass changes."""
        return None

    def held_bytes(self, pieces: Iterable[Piece] | None) -> int:
        """Count all that lasts from step to step. `pieces` are the live ones, if they have changed."""
        if pieces is not None:
            self._piece_bytes = bytes_in([(piece.logits, piece.state) for piece in pieces])
        return self.pools.nbytes() + self._piece_bytes

    def check_assumptions(self, text: list[int]) -> None:  # noqa: B027
        """Raise `Unsupported`, in the probe, on a flaw that rounding could hide in the logits."""

    def inputs_of(self, job: Job, first: int, last: int) -> dict[str, torch.Tensor]:
        """Make the model's inputs for positions `first` to `last` of one job: all embeddings, or all ids."""
        if job.prompt.embeds is not None and first < job.prompt.width:
            return {"inputs_embeds": job.prompt.embeds[None, first:last].to(self.host.device)}
        return {"input_ids": self.host.tensor([job.ids(first, last)])}


def bytes_in(things: object) -> int:
    """Count the memory behind the tensors in nested containers, each allocation once."""
    storages = (tensor.untyped_storage() for tensor in tensors_in(things))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def hand_out(plan: Plan, results: Results) -> torch.Tensor | None:
    """Fill the plan's pieces, and return the logits of `plan.jobs`, if it has any."""
    ends = {}
    for segment, (logits, _) in zip(plan.prompts, results.prompts, strict=True):
        job, scored = segment.job, segment.scored
        if logits is not None and scored and job.options.rules.scorer:
            job.options.rules.scorer(job, scored.start, logits[: len(scored)])
        if logits is not None and segment.ends_a_prompt:
            ends[segment.pieces[-1]] = logits[-1]
    if ends:  # a copy, or each piece would hold on to the logits of the whole pass
        for piece, row in zip(ends, torch.stack(list(ends.values())).unbind(), strict=True):
            piece.logits = row
    for segment, (_, state) in zip(plan.prompts, results.prompts, strict=True):
        segment.pieces[-1].state, segment.pieces[-1].filled = state, segment.last

    parts = [] if results.rows is None else [results.rows]
    if results.starting is not None:
        parts.append(results.starting)
    elif plan.starting:
        first = [piece.logits for piece in plan.starting.values() if piece.logits is not None]
        parts.append(torch.stack(first))
    return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)
