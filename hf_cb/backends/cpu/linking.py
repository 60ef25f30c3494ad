"""Linking: a place in memory for each buffer of a recording, and programs for its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.base import CannotReplay, Op
from ...ops.pack import Pack
from ...ops.recording import Recording
from ...ops.steps import Count, Lowered, Step
from ...ops.views import Buffer, Constant, View, view_of
from ..base import Launch
from .kernel import SCRATCH, Binding, CpuKernel, StageContext
from .product import FEW_ROWS
from .program import Argument, Late, Program, Stage

MAX_LOCAL = 1 << 18  # bytes of a thread's stack


class Slot(NamedTuple):
    """Memory that buffers use in turn."""

    token_bytes: int
    tokens: Count
    number: int


class ProgramKey(NamedTuple):
    """Key of the cache of programs: whether the pass has few tokens, and which weights have bfloat16 copies."""

    few: frozenset[Count]
    halved: frozenset[Constant]


class Linked:
    """The slots and the programs of a lowered recording. Programs are made on demand."""

    def __init__(self, lowered: Lowered) -> None:
        self.steps = lowered.steps
        self.slots = _slots(lowered.recording, self.steps)
        placed = [(*pair, step.count) for step in self.steps for pair in step.kernels]
        self.kernels: list[CpuKernel] = [one for _, one, _ in placed]
        self.to_bind = [
            (one, Late(count)) for node, one, count in placed if not node.op.is_tokenwise
        ]
        self.weights = [one.weight.constant for one in self.kernels if one.weight]
        self._programs: dict[ProgramKey, list[Program | Step]] = {}

    def programs(self, key: ProgramKey) -> list[Program | Step]:
        if key not in self._programs:
            parts: list[Any] = [part for step in self.steps for part in self._stages(step, key)]
            runs = [(kind, list(run)) for kind, run in groupby(parts, type)]
            self._programs[key] = [
                whole for kind, run in runs for whole in ([Program(run)] if kind is Stage else run)
            ]
        return self._programs[key]

    def _stages(self, step: Step, key: ProgramKey) -> list[Stage | Step]:
        if step.instructions:
            return [step.fused.stage(Late(step.count), self._start_of)]
        parts: list[Stage | Step] = [step] if step.call else []
        for node, one in step.kernels:
            weight = one.weight and one.weight.constant
            context = StageContext(
                node.results[0],
                Late(step.count),
                step.count in key.few,
                self._address,
                is_first=not (parts and isinstance(parts[-1], Stage)),
                half=Late(("half", weight)) if weight in key.halved else None,
            )
            parts += one.stages(context) or [Step(step.count, call=node)]
        return parts

    def _start_of(self, base: Buffer | Constant) -> Late | None:
        name: Hashable = self.slots.get(base) if isinstance(base, Buffer) else base
        return Late(name) if name else None

    def _address(self, view: View | None) -> Argument:
        if not (view and (start := self._start_of(view.base))):
            return 0
        return start + view.offset * view.dtype.itemsize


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


def link_node(
    op: Op, kernel: CpuKernel, views: list[View | None], blank: torch.Tensor, tokens: int
) -> Launch | None:
    """Make a program of one node, for a live pass. Its late arguments are named by their index."""
    result = view_of(blank, op.result_axis, len(views))
    indices = {view.base: index for index, view in enumerate([*views, result]) if view}
    count = Late(("asking", op.has_result))
    context = StageContext(
        result, count, tokens <= FEW_ROWS, lambda view: Late(indices[view.base]) if view else 0
    )
    if not (stages := kernel.pays(tokens) and kernel.stages(context)):
        return None
    program, scratch_bytes, shape = Program(stages), kernel.scratch_bytes(tokens), blank.shape
    dtype, order = blank.dtype, np.arange(tokens)

    def launch(pack: Pack, *tensors: Any) -> torch.Tensor:
        out = torch.empty(shape, dtype=dtype, device="cpu")
        scratch = out.new_empty(scratch_bytes, dtype=torch.uint8)
        values: dict[Hashable, int] = {} if op.is_tokenwise else pack.built.setdefault("late", {})
        values |= {i: t.data_ptr() for i, t in enumerate([*tensors, out]) if t is not None}
        values |= {count.name: tokens * op.has_result, SCRATCH.name: scratch.data_ptr()}
        if not op.is_tokenwise:
            binding = Binding(pack, order, values, lambda v: tensors[indices[v.base]], pack.built)
            try:
                kernel.bind(binding, count)
            except CannotReplay:
                return op.run(pack, *tensors)
        program.run(values)
        return out

    return launch
