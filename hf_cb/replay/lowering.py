"""Lowering: from a recording to the steps that a target runs. PyTorch does what it has no kernel for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import torch

from ..backends.base import Target
from ..ops.instructions import instructions_for
from ..ops.linear import Linear
from ..ops.recording import Gather, Node, Operation, Recording
from ..ops.steps import Count, Kernel, Lowered, Step
from ..ops.views import Buffer, Constant, View

aten = torch.ops.aten


def lower(recording: Recording, target: Target) -> Lowered:
    steps = _steps(recording, target)
    last_use = {view.base: step for step in steps for view in step.inputs}
    results = {view.base for view in (recording.logits, *recording.outputs.values())}
    for step in (step for step in steps if step.instructions):
        made = dict.fromkeys(view.base for view in step.results)
        outputs = [base for base in made if base in results or last_use.get(base, step) is not step]
        step.fused = target.fuse(step.instructions, outputs)
    axes = {constant: axis for constant, axis in _free_axes(steps).items() if axis is not None}
    return Lowered(recording, steps, set(last_use), axes)


def _needed(
    recording: Recording, target: Target
) -> list[tuple[Operation | Node, Kernel | None, Count]]:
    """Find the operations that lead to a result or have an effect, with their kernels and their tokens."""
    counts: dict[Buffer | Constant, Count] = {recording.logits.base: "wanted"}
    counts |= {view.base: "tokens" for view in recording.outputs.values()}
    needed: list[tuple[Operation | Node, Kernel | None, Count]] = []
    for operation in reversed(recording.operations):
        operation = _rewritten(operation, target)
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


def _steps(recording: Recording, target: Target) -> list[Step]:
    steps: list[Step] = []
    groups: dict[tuple[View, Count, Hashable], Step] = {}  # that later nodes may still join
    for operation, found, count in _needed(recording, target):
        inputs, step = operation.inputs, Step(count)
        changed = {view.base for view in operation.results}
        groups = {key: one for key, one in groups.items() if key[0].base not in changed}
        if isinstance(operation, Node) and found:
            if found.group and all(view.axis is None for view in inputs[1:]):
                step = groups.setdefault((inputs[0], count, found.group), step)
            step.kernels.append((operation, found))
        elif isinstance(operation, Operation) and (
            instructions := instructions_for(operation, target.dtypes)
        ):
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


def _rewritten(operation: Operation | Node, target: Target) -> Operation | Node:
    if isinstance(operation, Operation):
        return (target.serves(Linear) and _as_linear(operation, target)) or operation
    if isinstance(operation.op, Gather) and target.puts_wanted_first:
        return Operation(aten.clone.default, operation.arguments, {}, operation.results)
    return operation


def _as_linear(operation: Operation, target: Target) -> Node | None:
    """Return the node for a product of each token with a constant matrix, or None for all else."""
    if operation.keywords or operation.function not in (aten.mm.default, aten.addmm.default):
        return None
    *biases, x, matrix = operation.arguments
    if not x.has_dense_rows or x.dtype not in target.dtypes or matrix.axis is not None:
        return None
    if x.shape[1] != matrix.shape[0] or any(one.dtype is not x.dtype for one in (matrix, *biases)):
        return None  # the recorder skips the product, and so has not met PyTorch's error
    if any(bias.shape != matrix.shape[1:] or bias.strides != (1,) for bias in biases):
        return None
    by_output = Constant(_by_output, (matrix.base,))
    if matrix.constant.source is aten.t.default and matrix.strides == (1, matrix.shape[0]):
        (by_output,) = matrix.constant.arguments  # as in `nn.Linear`, which has it that way already
    weight = View(by_output, matrix.dtype, matrix.shape[::-1], (matrix.shape[0], 1))
    return Node(Linear(), (x, weight, biases[0] if biases else None), operation.results)


def _by_output(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.contiguous()
