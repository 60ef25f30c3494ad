"""A recording in steps, each of which a target runs as a whole."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from .instructions import Instruction
from .recording import Node, Operation, Recording
from .views import Buffer, Constant, View

# The tokens that a step works on: all, or those whose logits are wanted.
Count = Literal["tokens", "wanted"]


class Kernel:
    """What lowering must know of a kernel. Each target adds how it is run. It holds no tensor."""

    # Nodes of one group that have the same first argument share a step.
    group: Hashable = None
    # The constants in which it only looks things up, each with the axis that may have any length.
    free_axes: Mapping[View, int] = MappingProxyType({})
    # For an op that is not tokenwise: it can leave out the results that nobody reads, and then
    # reads its first argument only for the other tokens.
    skips_results = False


@dataclass(eq=False)
class Step:
    """A group of nodes with kernels, a run of instructions, or one call for PyTorch."""

    count: Count
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    kernels: list[tuple[Node, Any]] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    fused: Any = None  # the target's kernel for the instructions
    call: Operation | Node | None = None


@dataclass(eq=False)
class Lowered:
    """A recording with its steps. It holds no tensor of the model, so it outlasts a training step."""

    recording: Recording
    steps: list[Step]
    constants: set[Buffer | Constant]  # that steps read
    free_axes: dict[Constant, int]  # of those in which a pass only looks things up
    linked: Any = None  # what the target has made of it, for later runs

    @property
    def rounding(self) -> int:
        """The size of the smallest float in a pass."""
        dtypes = {view.dtype for step in self.steps for view in step.results}
        return min(dtype.itemsize for dtype in dtypes if dtype.is_floating_point)
