"""Lowering turns a recording into programs of our kernels. PyTorch does the rest, between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from ..backends.cpu.pointwise import Instruction, Number, Place, instructions_for, run_instructions
from ..backends.cpu.program import Argument, Late, Program, Stage, float_bits, kernel
from ..ops.cpu.base import Kernel, Site
from ..ops.recording import Node, Operation, Recording
from ..ops.views import Buffer, Constant, View
from .rewrites import as_linear, is_cast_of_weight

# The tokens that a step works on. The wanted ones come first in every buffer, and what leads only to
# logits is done for them alone: most of the last layer, for most tokens of a prompt.
Count = Literal["tokens", "wanted"]
MAX_LOCAL = 1 << 18  # bytes of a thread's stack
SCRATCH = Late("scratch")


class Slot(NamedTuple):
    """A slot is memory that buffers use in turn."""

    token_bytes: int
    tokens: Count
    number: int


@dataclass(eq=False)
class Step:
    """A step is a group of nodes with kernels, a run of instructions, or one call for Python."""

    count: Count
    inputs: list[View] = field(default_factory=list)
    results: list[View] = field(default_factory=list)
    kernels: list[tuple[Node, Kernel]] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    call: Operation | Node | None = None


class Regime(NamedTuple):
    """A regime is all that the choice of kernels depends on, and that differs from pass to pass."""

    few: frozenset[Count]
    halved: frozenset[Constant]  # weights to read from their copies


class Lowered:
    """This is a recording in steps, with a place for each buffer. It makes programs on demand."""

    def __init__(self, recording: Recording, has_products: bool) -> None:
        self.recording = recording
        self.steps = _steps(recording, has_products)
        self.slots = _slots(recording, self.steps)
        placed = [(*pair, step.count) for step in self.steps for pair in step.kernels]
        self.kernels = [one for _, one, _ in placed]
        self.to_bind = [
            (one, Late(count)) for node, one, count in placed if not node.op.is_tokenwise
        ]
        self.weights = [one.weight.constant for one in self.kernels if one.weight]
        axes = _free_axes(self.steps)
        self.free_axes = {constant: axis for constant, axis in axes.items() if axis is not None}
        self.casts = list(filter(is_cast_of_weight, axes))
        self.constants = {
            view.base for step in self.steps for view in step.inputs
        }  # that steps read
        self._programs: dict[Regime, list[Program | Step]] = {}

    def programs(self, regime: Regime) -> list[Program | Step]:
        if regime not in self._programs:
            parts: list[Any] = [part for step in self.steps for part in self._lower(step, regime)]
            runs = [(kind, list(run)) for kind, run in groupby(parts, type)]
            self._programs[regime] = [
                whole for kind, run in runs for whole in ([Program(run)] if kind is Stage else run)
            ]
        return self._programs[regime]

    def _lower(self, step: Step, regime: Regime) -> list[Stage | Step]:
        if step.instructions:
            return [self._pointwise(step)]
        parts: list[Stage | Step] = [step] if step.call else []
        for node, one in step.kernels:
            weight = one.weight and one.weight.constant
            site = Site(
                node.results[0],
                Late(step.count),
                step.count in regime.few,
                self._address,
                SCRATCH,
                is_first=not (parts and isinstance(parts[-1], Stage)),
                half=Late(("half", weight)) if weight in regime.halved else None,
            )
            parts += one.stages(site) or [Step(step.count, call=node)]
        return parts

    def _pointwise(self, step: Step) -> Stage:
        bases = list(dict.fromkeys(view.base for view in (*step.inputs, *step.results)))
        places = [
            Place(base.nbytes, base not in self.slots)
            if isinstance(base, Buffer)
            else Place(0, False)
            for base in bases
        ]

        numbers: list[int] = []

        def numbered(operand: Any) -> View | Number:
            if isinstance(operand, View):
                return replace(operand, base=bases.index(operand.base))  # type: ignore[arg-type]
            numbers.append(float_bits(operand))
            return Number(len(numbers) - 1)

        body = [
            (name, numbered(out), tuple(map(numbered, ins))) for name, out, ins in step.instructions
        ]
        addresses = [
            0 if p.is_local else Late(self._name(b)) for b, p in zip(bases, places, strict=True)
        ]
        compiled = kernel(run_instructions, places=tuple(places), instructions=tuple(body))
        return Stage(compiled, (Late(step.count), *addresses, *numbers))

    def _name(self, base: Buffer | Constant) -> Hashable:
        return self.slots[base] if isinstance(base, Buffer) else base

    def _address(self, view: View | None) -> Argument:
        return Late(self._name(view.base), view.offset * view.dtype.itemsize) if view else 0


def _free_axes(steps: list[Step]) -> dict[Constant, int | None]:
    """List all constants. One in which a pass only looks things up has an axis of any length.

    PyTorch checks the indices of an embedding, and a kernel checks its own when it is bound.
    """
    axes: dict[Constant, set[int | None]] = defaultdict(set)

    def note(constant: Buffer | Constant, axis: int | None = None) -> None:
        if isinstance(constant, Constant):
            is_new = constant not in axes
            axes[constant].add(axis)
            for source in constant.parts if is_new else ():
                note(source)

    for step in steps:
        free = {view: axis for _, one in step.kernels for view, axis in one.free_axes.items()}
        if getattr(step.call, "function", None) is torch.ops.aten.embedding.default:
            free[step.inputs[0]] = 0
        for view in step.inputs:
            note(view.base, free.get(view))
    return {constant: None if others else axis for constant, (axis, *others) in axes.items()}


def _needed(
    recording: Recording, has_products: bool
) -> list[tuple[Operation | Node, Kernel | None, Count]]:
    """Find the operations that lead to a result or have an effect, and for which tokens."""
    counts: dict[Buffer | Constant, Count] = {recording.logits.base: "wanted"}
    counts |= {view.base: "tokens" for view in recording.outputs.values()}
    needed: list[tuple[Operation | Node, Kernel | None, Count]] = []
    for operation in reversed(recording.operations):
        operation = (has_products and as_linear(operation)) or operation
        own = {counts[view.base] for view in operation.results if view.base in counts}
        count: Count = "tokens" if "tokens" in own else "wanted"
        others, found = count, None  # the count of all inputs but the first; its kernel
        if isinstance(operation, Node) and (own or not operation.op.is_tokenwise):
            found = operation.op.kernel(*operation.arguments)
            if operation.has_all_tokens and not operation.op.is_tokenwise:
                others = "tokens"
                count = count if found and found.skips_results else others
        elif not own:
            continue
        needed.append((operation, found, count))
        for index, view in enumerate(operation.inputs):
            if counts.get(view.base) != "tokens":
                counts[view.base] = others if index else count
    return needed[::-1]


def _steps(recording: Recording, has_products: bool) -> list[Step]:
    steps: list[Step] = []
    groups: dict[tuple[View, Count, Hashable], Step] = {}  # that later nodes may still join
    for operation, found, count in _needed(recording, has_products):
        inputs, step = operation.inputs, Step(count)
        changed = {view.base for view in operation.results}
        groups = {key: one for key, one in groups.items() if key[0].base not in changed}
        if isinstance(operation, Node) and found:
            if found.group and all(view.axis is None for view in inputs[1:]):
                step = groups.setdefault((inputs[0], count, found.group), step)
            step.kernels.append((operation, found))
        elif isinstance(operation, Operation) and (instructions := instructions_for(operation)):
            if steps and steps[-1].instructions and steps[-1].count == count:
                step = steps[-1]
            step.instructions += instructions
        else:
            step.call = operation
        if not step.results:
            steps.append(step)
        step.inputs += inputs
        step.results += operation.results
    return steps


def _slots(recording: Recording, steps: list[Step]) -> dict[Buffer, Slot]:
    """Give each buffer a slot, but for those that lie on the stack of the one kernel that uses them."""
    given = Step("tokens", results=[recording.ids, recording.positions, *recording.inputs.values()])
    steps = [given, *steps, Step("wanted", [recording.logits, *recording.outputs.values()])]
    last_use = {view.base: step for step in steps for view in (*step.inputs, *step.results)}
    slots: dict[Buffer, Slot] = {}
    free: dict[tuple[int, Count], list[Slot]] = defaultdict(list)
    for step in steps:
        views, local = (*step.results, *step.inputs), 0
        buffers = [b for b in dict.fromkeys(view.base for view in views) if isinstance(b, Buffer)]
        for buffer in (buffer for buffer in buffers if buffer not in slots):
            size = buffer.nbytes
            if step.instructions and last_use[buffer] is step and local + size <= MAX_LOCAL:
                local += size
            else:
                unused = free[size, step.count]
                slots[buffer] = unused.pop() if unused else Slot(size, step.count, len(slots))
        for buffer in buffers:
            if last_use[buffer] is step and buffer in slots and step is not given:
                free[slots[buffer][:2]].append(slots[buffer])
    return slots
