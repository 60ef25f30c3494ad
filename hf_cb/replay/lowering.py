"""Lowering: from a recording to the steps that a target runs. PyTorch does what it has no kernel for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import torch

from ..backends.base import Target
from ..ops.instructions import instructions_for
from ..ops.recording import Gather, Node, Operation, Recording
from ..ops.steps import Count, Kernel, Lowered, Step
from ..ops.views import Buffer, Constant, View
from .rewrites import rewritten


def lower(recording: Recording, target: Target) -> Lowered:
    """Group a recording's operations into steps, each with the target's kernel for it, if there is one."""
    steps: list[Step] = []
    read = {view.base for view in (recording.logits, *recording.outputs.values())}  # by later steps
    for step, run in reversed(_steps(recording, target).items()):
        steps += _fused(run, step.count, read, target) if run else [step]
        read |= {view.base for view in step.inputs}
    steps.reverse()
    axes = {constant: axis for constant, axis in _free_axes(steps).items() if axis is not None}
    return Lowered(recording, steps, read, axes)


def _fused(
    run: list[Operation], count: Count, read: set[Buffer | Constant], target: Target
) -> list[Step]:
    """Make steps of a run of small operations, last first. It is halved until the target has a kernel for each part."""
    inputs = [view for one in run for view in one.inputs]
    step = Step(count, inputs, [view for one in run for view in one.results])
    instructions = [each for one in run for each in instructions_for(one, target.dtypes) or ()]
    outputs = [base for base in dict.fromkeys(view.base for view in step.results) if base in read]
    if fused := target.fuse(instructions, outputs):
        step.instructions, step.fused = instructions, fused
    elif len(run) == 1:
        step.call = run[0]
    else:
        first, second = run[: len(run) // 2], run[len(run) // 2 :]
        between = read | {view.base for one in second for view in one.inputs}
        return _fused(second, count, read, target) + _fused(first, count, between, target)
    return [step]


def _needed(
    recording: Recording, target: Target
) -> list[tuple[Operation | Node, Kernel | None, Count]]:
    """Find the operations that lead to a result or have an effect, with their kernels and their tokens."""
    counts: dict[Buffer | Constant, Count] = {recording.logits.base: "wanted"}
    counts |= {view.base: "tokens" for view in recording.outputs.values()}
    needed: list[tuple[Operation | Node, Kernel | None, Count]] = []
    for operation in reversed(rewritten(recording.operations, target)):
        own = {counts[view.base] for view in operation.results if view.base in counts}
        count: Count = "tokens" if "tokens" in own else "wanted"
        first = others = count  # of its first input, and of the others
        found = None
        if isinstance(operation, Node) and isinstance(operation.op, Gather) and own:
            first = "tokens"
        elif isinstance(operation, Node) and (own or not operation.op.is_tokenwise):
            found = target.kernel(operation.op, operation.arguments)
            if operation.has_all_tokens and not operation.op.is_tokenwise:
                others = "tokens"
                first = count = count if found and found.skips_results else others
        elif not own:
            continue
        needed.append((operation, found, count))
        for index, view in enumerate(operation.inputs):
            if counts.get(view.base) != "tokens":
                counts[view.base] = others if index else first
    return needed[::-1]


def _steps(recording: Recording, target: Target) -> dict[Step, list[Operation]]:
    """Group the operations. A step that is a run of small ones comes with those."""
    steps: dict[Step, list[Operation]] = {}
    # The steps that later nodes may still join.
    groups: dict[tuple[tuple[View, ...], Count, Hashable], Step] = {}
    for operation, found, count in _needed(recording, target):
        inputs, step, last = operation.inputs, Step(count), next(reversed(steps), None)
        changed = {view.base for view in operation.results}
        groups = {
            key: one for key, one in groups.items() if changed.isdisjoint(v.base for v in key[0])
        }
        if isinstance(operation, Node) and found:
            if found.group:
                of_tokens = tuple(view for view in inputs if view.axis is not None)
                step = groups.setdefault((of_tokens, count, found.group), step)
            step.kernels.append((operation, found))
        elif isinstance(operation, Operation) and instructions_for(operation, target.dtypes):
            step = last if last and steps[last] and last.count == count else step
            steps.setdefault(step, []).append(operation)
        else:
            step.call = operation
        steps.setdefault(step, [])
        step.inputs += inputs
        step.results += operation.results
    return steps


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
