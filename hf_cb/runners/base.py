"""What all runners have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ..backends.accelerators import Accelerators
from ..core.job import Job
from ..core.stats import Stats
from ..model.host import Host
from ..scheduling.prefixes import Sharing
from ..scheduling.scheduler import Plan


class Unsupported(ValueError):
    """The model does something that this runner cannot reproduce."""


class WindowOnlyInCache(Unsupported):
    """No mask has the window: it comes from the cache forgetting, so how a prompt is cut up changes the result."""


@dataclass
class LengthWatch:
    """Answers a model that asks its cache for the length, which means nothing for a row that starts elsewhere.

    The probe sees whether the model asks, and if so, whether a false answer changes the logits.
    """

    asked: bool = False
    lie: int = 0

    def answer(self, length: int) -> int:
        self.asked = True
        return length + self.lie


class Runner(ABC):
    name: ClassVar[str]
    dense: ClassVar[bool] = False  # see Scheduler
    refills: ClassVar[bool] = True
    max_rows: ClassVar[int | None] = None

    def __init__(self, host: Host, stats: Stats) -> None:
        self.host = host
        self.stats = stats
        self.chunk_size = 512 if host.device.type == "cpu" else 4096  # the most prompt tokens in one pass
        self.length_watch = LengthWatch()
        self.accelerators = Accelerators(host)
        self.drop_cache()

    @abstractmethod
    def sharing(self) -> Sharing: ...

    @abstractmethod
    def run(self, plan: Plan) -> torch.Tensor:
        """The next token's logits, `[len(plan.jobs), vocabulary]`."""

    @abstractmethod
    def drop_cache(self) -> None: ...

    def check_assumptions(self, text: list[int]) -> None:  # noqa: B027
        """For the probe: raise `Unsupported` on a flaw that rounding could hide from a comparison of logits."""

    def inputs_of(self, job: Job, first: int, last: int) -> dict[str, Any]:
        """Positions `first` to `last` of one job, which are all embeddings or all ids."""
        if job.embeds is not None and first < job.width:
            return {"inputs_embeds": job.embeds[None, first:last].to(self.host.device)}
        return {"input_ids": self.host.tensor([job.ids(first, last)])}
