"""The target: all that a device does faster than plain PyTorch, behind one interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.job import Job
from ..model.patches import Patch
from ..ops.base import CannotReplay, Op
from ..ops.instructions import Instruction
from ..ops.pack import Pack
from ..ops.sampling import BurstSampler, Sampling
from ..ops.steps import Kernel, Lowered
from ..ops.views import Buffer, Constant, View, form_of, view_of
from . import fork, self_check
from .switches import VARIABLE

# The model's pass over a pack, from ids, positions, and the tokens whose logits are wanted.
Forward = Callable[[Pack, dict[str, Tensor], Tensor, Tensor], Tensor]
Launch = Callable[..., Tensor]  # runs one op, from a pack and the op's arguments
F = TypeVar("F", bound=Callable[..., Kernel | None])
MAX_LAUNCHES = 4096  # that a target keeps for live passes

fork.guard()  # on import, since a `fork` may come while another thread is starting the first run


class Registry(dict[type[Op], tuple[Callable[..., Kernel | None], str | None]]):
    """A device's kernels, by their op, each with the switch that it needs."""

    def add(self, op: type[Op], switch: str | None = None) -> Callable[[F], F]:
        """Register a function that makes a kernel from an op and its arguments' views, or returns None."""

        def register(make: F) -> F:
            self[op] = make, switch
            return make

        return register


@dataclass
class WorkEstimate:
    """The most that the jobs of one run may need, by which a target decides whether it will earn back its start.

    It depends on the run and the model alone. Kernels round differently, so a choice by the clock, by
    earlier calls or by what is on disk would change tokens in half precision.
    """

    weights: int  # of the model
    passes: float = 0.0  # of decoding
    tokens: int = 0  # of prompts and answers
    rows: int = 0  # at once

    def add(self, jobs: list[Job], rows: int) -> None:
        budgets = [job.options.budget for job in jobs]
        self.passes += max(sum(budgets) / rows, *budgets)
        self.tokens += sum(budgets) + sum(job.prompt.width for job in jobs)
        self.rows = min(self.rows + len(jobs), rows)


class PlaybackFailed(CannotReplay):
    """The error of a playback that has failed a check, so that the next slower one takes its place for good."""


class Playback(ABC):
    """A recording, bound to the weights of one run."""

    live_reason: str | None = None  # if the latest pass ran the model's own Python after all

    @abstractmethod
    def run(self, pack: Pack, forward: Forward | None = None) -> Tensor:
        """Run the pack's current step: return its wanted logits, and fill `pack.outputs`.

        `forward` is the live pass, for a playback that checks itself against that.
        Raises `CannotReplay` if this pass has to run live, and a `ValueError` if the cached keys
        have another form.
        """

    @property
    def has_copies(self) -> bool:
        """Whether it reads copies of some weights, which a write to the weights does not reach."""
        return False

    def refresh(self) -> None:  # noqa: B027
        """Make again what is made from the weights, but for the copies."""

    def replace_tables(self, tables: list[Tensor]) -> None:  # noqa: B027
        """Read these in the place of the first tensors that it was linked to."""


class Target:
    """The portable target, which is plain PyTorch on any device. Each faster one is a subclass.

    A target serves one run. A kernel's file registers it in its device's `Registry`.
    """

    dense = True  # see `Traits`
    min_tokens_in_place = 128  # likewise
    tokens_per_step = 4096  # of prompts
    has_bursts = False  # by default
    dtypes: tuple[torch.dtype, ...] = ()  # in which it computes
    puts_wanted_first = False  # it orders the tokens of a pass, so that a `Gather` is a copy

    def __init__(
        self,
        device: torch.device,
        work: WorkEstimate | None = None,
        kept: dict[Hashable, Any] | None = None,
    ) -> None:
        """Make the target of one run. What it puts in `kept` outlasts the run, and must not refer to the model."""
        self.device, self.work, self.kept = device, work, {} if kept is None else kept
        self.may_copy = True  # the weights, for speed; not if each step had to check the copies
        self.names: tuple[str, ...] = ()  # of the switches that it has started
        self.patches: list[Patch] = []  # for the model's layers in a live pass
        self._makers: dict[type[Op], tuple[Callable[..., Kernel | None], str]] = {}
        self._launches: dict[Hashable, Launch] = {}

    @classmethod
    def repays(cls, work: WorkEstimate) -> bool:
        """Tell whether so much work earns back the time that it takes to start."""
        return False

    def start(self, switches: frozenset[str]) -> None:
        """Load the kernels that these switches allow, and set `names`."""

    def _load(self, package: str, kernels: Registry, switches: frozenset[str], name: str) -> None:
        """Import all files of a device. `name` stands for the kernels that have no switch of their own."""
        for module in iter_modules(import_module(package).__path__, f"{package}."):
            import_module(module.name)
        own = {op: (make, switch or name) for op, (make, switch) in kernels.items()}
        self._makers = {op: entry for op, entry in own.items() if entry[1] in switches}

    # Ops

    def serves(self, op: type[Op]) -> bool:
        """Tell whether it has a kernel for some forms of this op."""
        return op in self._makers

    def kernel(self, op: Op, views: Sequence[View | None]) -> Kernel | None:
        """Make a kernel for arguments of just these forms, if there is one that has failed no check."""
        if type(op) not in self._makers or self_check.has_failed(self._topic(op, views)):
            return None
        return self._makers[type(op)][0](op, *views)

    def apply(self, op: Op, pack: Any, *tensors: Any) -> Tensor:
        """Run an op in a live pass: as a program of one node, or else in its plain form."""
        if type(op) not in self._makers:
            return op.run(pack, *tensors)
        tensors = op.arranged(*tensors)
        key = op, *[None if tensor is None else form_of(tensor) for tensor in tensors]
        if not (launch := self._launches.get(key)):
            if len(self._launches) >= MAX_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._checked(op, tensors)
        return launch(pack, *tensors)

    def _checked(self, op: Op, tensors: Sequence[Any]) -> Launch:
        def unchecked(pack: Any, *given: Any) -> Tensor:
            return (self._launch_for(op, given) or op.run)(pack, *given)

        launch, switch = self._launch_for(op, tensors), self._makers[type(op)][1]
        check = partial(self_check.op_agrees, op, tensors, unchecked)
        topic = self._topic(op, views_of(op, tensors))
        return launch if launch and self_check.passes_once(topic, switch, check) else op.run

    def _launch_for(self, op: Op, tensors: Sequence[Any]) -> Launch | None:
        forms = [form_of(tensor) for tensor in tensors if tensor is not None]
        if any((form.kind, form.device) != (Tensor, forms[0].device) for form in forms):
            return None
        if not self.takes(forms[0].device):
            return None
        counts = {t.shape[axis] for t, axis in zip(tensors, op.axes, strict=False) if t is not None}
        if len(counts) != 1 or not (tokens := counts.pop()):
            return None
        views = views_of(op, tensors)
        kernel = self.kernel(op, views)
        return self.link_node(op, kernel, views, op.blank(*tensors), tokens) if kernel else None

    def takes(self, device: torch.device) -> bool:
        """Tell whether its kernels run on this device too."""
        return device == self.device

    def _topic(self, op: Op, views: Sequence[View | None]) -> Hashable:
        """Name what one check of a kernel stands for."""
        forms = (view and (view.dtype, view.axis is not None and view.shape) for view in views)
        return type(self).__name__, self.device, type(op), op.variety, *forms

    def link_node(
        self, op: Op, kernel: Any, views: list[View | None], blank: Tensor, tokens: int
    ) -> Launch | None:
        """Make the launch of one kernel, whose result is like `blank`. None leaves it to the plain form."""
        return None

    def patch_layers(self, modules: list[nn.Module]) -> None:
        """Set `patches`, for the model as it is now."""

    @property
    def has_copies(self) -> bool:
        """Whether its `patches` read copies of some weights."""
        return False

    # Replay

    @property
    def key(self) -> Hashable:
        """All of it that a lowered recording depends on."""
        return type(self).__name__, self.names

    @property
    def why_no_replay(self) -> str | None:
        """The reason why it replays no pass, whatever the model is, if that is so."""
        return f"{VARIABLE} is set to off"

    def fuse(self, instructions: list[Instruction], outputs: list[Buffer | Constant]) -> Any:
        """Make one kernel for a run of instructions, of whose results only `outputs` are read later.

        Returns None if the run has to be split.
        """
        raise NotImplementedError

    def link(self, lowered: Lowered, held: list[Tensor], tables: int = 0) -> Playback:
        """Bind a recording to the model's tensors, of which the first so many are `tables`."""
        raise NotImplementedError

    def link_live(self, held: list[Tensor], kept: dict[Hashable, Any]) -> Playback | None:
        """Make a playback of the model's own pass, where there is no recording. `kept` outlasts the run."""
        return None

    # Around the pass

    def can_sample(self, logits: Tensor) -> bool:
        """Tell whether it has a `sampler` for such logits."""
        return False

    def sampler(self, sampling: Sampling, steps: int, logits: Tensor) -> BurstSampler:
        """Make the sampler of a burst with such logits, if it `can_sample` them."""
        raise NotImplementedError

    def sampler_variety(self, sampling: Sampling) -> Hashable:
        """Name the settings that lead to other code in its sampler."""
        raise NotImplementedError

    def argmax(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1)

    def log_sums(self, blocks: Tensor) -> Tensor:
        """Compute `logsumexp` over the last axis."""
        return blocks.logsumexp(-1)


def views_of(op: Op, tensors: Sequence[Tensor | None]) -> list[View | None]:
    axes = dict(enumerate(op.axes))
    return [None if t is None else view_of(t, axes.get(i), i) for i, t in enumerate(tensors)]
