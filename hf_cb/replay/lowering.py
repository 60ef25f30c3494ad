"""Turns a recording into programs of our kernels. What they cannot do is left to PyTorch, between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from ..backends.cpu import product
from ..backends.cpu.attention import Cached, NewStates, attention_stages
from ..backends.cpu.program import Argument, Late, Program, Stage, float_bits, kernel
from ..backends.products import DTYPES, library_product
from ..backends.traces import leaves
from .pointwise import Instruction, Number, Place, instructions_for, run_instructions
from .recorder import Attention, Buffer, Constant, Operation, Recording, View, aten

# The tokens that a step works on. The wanted ones come first in every buffer, and what leads only to
# logits is done for them alone: most of the last layer, for most tokens of a prompt.
Count = Literal["tokens", "wanted"]
MAX_LOCAL = 1 << 18  # bytes of a thread's stack


class Slot(NamedTuple):
    """Memory that buffers use in turn."""

    token_bytes: int
    tokens: Count
    number: int


class Product(NamedTuple):
    weight: Constant  # a contiguous [outputs, inputs]
    bias: Constant | None
    result: View


@dataclass(eq=False)
class Step:
    """Products of one input, a run of instructions, attention, or an operation for PyTorch."""

    count: Count
    inputs: list[View]
    results: list[View]
    products: list[Product] | None = None
    instructions: list[Instruction] | None = None
    operation: Operation | Attention | None = None


class Variant(NamedTuple):
    """What the kernels of a pass depend on."""

    few: frozenset[Count]
    halved: frozenset[Constant]  # weights to read from their copies


class Lowered:
    def __init__(self, recording: Recording, has_products: bool) -> None:
        self.recording = recording
        self.steps = _steps(recording, has_products)
        self.slots = _slots(recording, self.steps)
        self.attentions = [
            (step.operation, step.count)
            for step in self.steps
            if isinstance(step.operation, Attention)
        ]
        products = [(step.inputs[0], one) for step in self.steps for one in step.products or ()]
        self.weights = [one.weight for _, one in products]
        self.depth = max((x.shape[1] for x, _ in products), default=0)
        self.free_axes = _free_axes(recording)
        self._programs: dict[Variant, list[Program | Step]] = {}

    def programs(self, variant: Variant) -> list[Program | Step]:
        if variant not in self._programs:
            parts: list[Any] = [part for step in self.steps for part in self._lower(step, variant)]
            runs = [(kind, list(run)) for kind, run in groupby(parts, type)]
            self._programs[variant] = [
                whole for kind, run in runs for whole in ([Program(run)] if kind is Stage else run)
            ]
        return self._programs[variant]

    def _lower(self, step: Step, variant: Variant) -> list[Stage] | list[Step]:
        if step.instructions:
            return [self._pointwise(step, step.instructions)]
        if isinstance(step.operation, Attention):
            return self._attention(step, step.operation)
        if not step.products:
            return [step]
        (x,), depth, rows = step.inputs, step.inputs[0].shape[1], Late(step.count)
        is_few = step.count in variant.few
        if not product.serves(x.dtype, depth, is_few):
            return [
                replace(step, operation=Operation(library_product, (x, weight, bias), {}, [result]))
                for weight, bias, result in step.products
            ]
        is_halved = is_few and all(one.weight in variant.halved for one in step.products)
        form = product.Form(x.dtype, torch.bfloat16 if is_halved else x.dtype, is_few)
        stages = [product.lay_out(form, self._address(x), _size(x), rows, depth, Late("laid out"))]
        for weight, bias, result in step.products:
            operands = Late(("half", weight) if is_halved else weight), Late(bias) if bias else 0
            shape, out = (result.shape[1], depth), self._address(result)
            stage = product.multiply(form, Late("laid out"), rows, shape, *operands, out)
            stages.append(stage._replace(waits=len(stages) == 1))
        return stages

    def _pointwise(self, step: Step, instructions: list[Instruction]) -> Stage:
        bases = list(dict.fromkeys(view.base for view in (*step.inputs, *step.results)))
        places = [
            Place(_bytes(base), base not in self.slots)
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

        body = [(name, numbered(out), tuple(map(numbered, ins))) for name, out, ins in instructions]
        addresses = [
            0 if p.is_local else Late(self._name(b)) for b, p in zip(bases, places, strict=True)
        ]
        compiled = kernel(run_instructions, places=tuple(places), instructions=tuple(body))
        return Stage(compiled, (Late(step.count), *addresses, *numbers))

    def _attention(self, step: Step, attention: Attention) -> list[Stage]:
        layer, window, heads, scale, softcap, inputs, (result,), bias = attention
        header = Late((window, heads, step.count))
        cached = Cached(*(Late((name, layer)) for name in ("keys", "values", "slots")))
        new = [NewStates(self._address(view), _size(view), view.strides[1]) for view in inputs[:3]]
        sinks = self._address(inputs[3]) if len(inputs) > 3 else 0
        out = self._address(result)
        terms = (Late(bias), Late(("distances", bias))) if bias else (0, 0)
        factor, cap = float_bits(scale), float_bits(softcap or 0)
        return attention_stages(heads, header, cached, new, factor, sinks, out, terms, cap)

    def _name(self, base: Buffer | Constant) -> Hashable:
        return self.slots[base] if isinstance(base, Buffer) else base

    def _address(self, view: View) -> Argument:
        return Late(self._name(view.base), view.offset * view.dtype.itemsize)


def _size(view: View) -> int:
    assert isinstance(view.base, Buffer)
    return view.base.size


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _free_axes(recording: Recording) -> dict[Constant, int]:
    """The tensors in which a pass only looks things up, each with the axis that may have any length.

    PyTorch checks the indices of an embedding, and the playback checks the distances of a bias.
    """
    axes: dict[Constant, set[int | None]] = defaultdict(set)

    def note(thing: object, axis: int | None = None) -> None:
        constant = thing.base if isinstance(thing, View) else thing
        if isinstance(constant, Constant):
            is_new = constant not in axes
            axes[constant].add(axis)
            for source in leaves([constant.arguments, constant.keywords]) if is_new else ():
                note(source)

    for operation in recording.operations:
        is_lookup = getattr(operation, "function", None) is aten.embedding.default
        for index, view in enumerate(operation.inputs):
            note(view, 0 if is_lookup and index == 0 else None)
        if isinstance(operation, Attention):
            note(operation.bias, 1)
    return {
        constant: axis
        for constant, (axis, *others) in axes.items()
        if axis is not None and not others
    }


def _needed(recording: Recording) -> list[tuple[Operation | Attention, Count]]:
    """The operations that lead to a logit or a key, and for which tokens."""
    counts: dict[Buffer | Constant, Count] = {recording.logits.base: "wanted"}
    needed: list[tuple[Operation | Attention, Count]] = []
    for operation in reversed(recording.operations):
        own = {counts[view.base] for view in operation.results if view.base in counts}
        is_attention = isinstance(operation, Attention)
        if own or is_attention:
            count: Count = "tokens" if "tokens" in own else "wanted"
            needed.append((operation, count))
            for index, view in enumerate(operation.inputs):
                is_all = (is_attention and index > 0) or counts.get(view.base) == "tokens"
                counts[view.base] = "tokens" if is_all else count
    return needed[::-1]


def _steps(recording: Recording, has_products: bool) -> list[Step]:
    steps: list[Step] = []
    sharing: dict[tuple[View, Count], Step] = {}  # a product joins an earlier one of the same input
    for operation, count in _needed(recording):
        inputs, results = operation.inputs, list(operation.results)
        changed = {view.base for view in results}
        sharing = {key: step for key, step in sharing.items() if key[0].base not in changed}
        if isinstance(operation, Attention):
            steps.append(Step(count, inputs, results, operation=operation))
        elif found := has_products and _as_product(operation):
            x, one = found
            if (x, count) not in sharing:
                steps.append(sharing.setdefault((x, count), Step(count, [x], [], products=[])))
            step = sharing[x, count]
            step.products = [*(step.products or ()), one]
            step.results += results
        elif instructions := instructions_for(operation):
            if not (steps and steps[-1].instructions and steps[-1].count == count):
                steps.append(Step(count, [], []))
            steps[-1].instructions = [*(steps[-1].instructions or ()), *instructions]
            steps[-1].inputs += inputs
            steps[-1].results += results
        else:
            steps.append(Step(count, inputs, results, operation=operation))
    return steps


def _as_product(operation: Operation) -> tuple[View, Product] | None:
    if operation.function not in (aten.mm.default, aten.addmm.default) or operation.keywords:
        return None
    *biases, x, weight = operation.arguments
    if x.axis != 0 or x.strides[1] != 1 or x.dtype not in DTYPES or weight.axis is not None:
        return None
    if x.shape[1] != weight.shape[0] or any(one.dtype is not x.dtype for one in (weight, *biases)):
        return None  # the recorder skips the product, and so has not met PyTorch's error
    if any(bias.shape != weight.shape[1:] or bias.strides != (1,) for bias in biases):
        return None
    by_output = Constant(lambda matrix: matrix.T.contiguous(), (weight.base,))
    return x, Product(by_output, biases[0].base if biases else None, operation.results[0])


def _slots(recording: Recording, steps: list[Step]) -> dict[Buffer, Slot]:
    """A buffer that is missing here is on the stack of the one kernel that uses it."""
    given = Step("tokens", [], [recording.ids, recording.positions])
    steps = [given, *steps, Step("wanted", [recording.logits], [])]
    last_use = {view.base: step for step in steps for view in (*step.inputs, *step.results)}
    slots: dict[Buffer, Slot] = {}
    free: dict[tuple[int, Count], list[Slot]] = defaultdict(list)
    for step in steps:
        views, local = (*step.results, *step.inputs), 0
        buffers = [b for b in dict.fromkeys(view.base for view in views) if isinstance(b, Buffer)]
        for buffer in (buffer for buffer in buffers if buffer not in slots):
            size = _bytes(buffer)
            if step.instructions and last_use[buffer] is step and local + size <= MAX_LOCAL:
                local += size
            else:
                unused = free[size, step.count]
                slots[buffer] = unused.pop() if unused else Slot(size, step.count, len(slots))
        for buffer in buffers:
            if last_use[buffer] is step and buffer in slots and step is not given:
                free[slots[buffer][:2]].append(slots[buffer])
    return slots
