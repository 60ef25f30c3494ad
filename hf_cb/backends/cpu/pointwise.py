"""This module writes one kernel for a run of small operations: norms, RoPE, gates and residuals.

Each result is rounded as PyTorch rounds it, but what only the run itself reads stays on the stack.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...ops.plain.products import DTYPES
from ...ops.recording import Operation
from ...ops.views import View
from .compiler import processor
from .language import (
    Pointer,
    Value,
    Variable,
    floats,
    integer,
    intrinsic,
    loop,
    maximum,
    minimum,
    scratch,
)
from .maths import fold, sigmoid, softplus, stretches, tanh
from .program import Team, as_float


def _gelu(x: Value) -> Value:
    return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _copy(x: Value) -> Value:
    return x


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: x * -1.0,
    "pow 2.0": lambda x: x * x,
    "pow 3.0": lambda x: x * x * x,
    "pow -0.5": lambda x: 1.0 / intrinsic("sqrt", x),
    "rsqrt": lambda x: 1.0 / intrinsic("sqrt", x),
    "relu": lambda x: maximum(x, 0.0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "tanh": tanh,
    "softplus": softplus,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "rsub": lambda a, b: b - a,
    "total": lambda *parts: sum(parts[1:], parts[0]),
    "gelu tanh": _gelu,
    "clone": _copy,
    "to_copy": _copy,
    "copy": lambda _, x: x,
    "fill": lambda _, x: x,
}
MAX_PARTS = 16  # that a sum adds up one by one, as it does the results of a token's experts
_ONLY_LAYOUT = {"dtype", "layout", "device", "memory_format", "non_blocking"}


class Number(NamedTuple):
    """This stands for one of the numbers that a kernel is given."""

    place: int


class Instruction(NamedTuple):
    """An instruction applies one function to views and numbers.

    For a kernel, the views' bases are replaced by indices of `Place`, and each number by the index of
    an argument. So one kernel serves all values of an epsilon or a scale.
    """

    name: str
    result: View
    inputs: tuple[View | float | Number, ...]


class Place(NamedTuple):
    """A place says where a kernel finds one buffer or constant."""

    token_bytes: int  # 0 for a constant
    is_local: bool


def instructions_for(operation: Operation) -> list[Instruction] | None:
    """None if it is not one that the kernel knows."""
    function, arguments, keywords, (result, *others) = operation
    name = function.overloadpacket.__name__.strip("_")
    if others or any(view.dtype not in DTYPES for view in (result, *operation.inputs)):
        return None
    if name == "cat":
        return _concatenation(result, *arguments)
    if name in ("mean", "sum"):
        return _reduction(name, result, *arguments[:2])
    if name == "clamp" and len(arguments) > 1:
        x, low, high = (*arguments, None)[:3]
        arguments = x, -math.inf if low is None else low, math.inf if high is None else high
    if name == "pow" and isinstance(arguments[1], int | float):
        name, arguments = f"pow {float(arguments[1])}", arguments[:1]
    if name == "gelu":
        name, keywords = f"gelu {keywords.get('approximate')}", {}
    if name not in FUNCTIONS or not _ONLY_LAYOUT.issuperset(keywords):
        return None
    if len(arguments) != FUNCTIONS[name].__code__.co_argcount:
        return None
    return [Instruction(name, result, tuple(_broadcast(one, result) for one in arguments))]


def _reduction(
    name: str, result: View, x: View, axes: Sequence[int] | None = None
) -> list[Instruction] | None:
    """Reduce along the last axis, or else add up the few parts of another one."""
    if not axes or len(axes) > 1 or (axis := axes[0] % len(x.shape)) == x.axis:
        return None
    if len(result.shape) < len(x.shape):
        shape, strides = ((*one[:axis], 1, *one[axis:]) for one in (result.shape, result.strides))
        result = replace(result, shape=shape, strides=strides)
    if axis == len(x.shape) - 1:
        return [Instruction(name, result, (x,))] if x.strides[-1] == 1 else None
    if name != "sum" or x.shape[axis] > MAX_PARTS:
        return None
    offsets = (x.offset + part * x.strides[axis] for part in range(x.shape[axis]))
    parts = (replace(x, shape=result.shape, offset=offset) for offset in offsets)
    return [Instruction("total", result, tuple(parts))]


def _concatenation(result: View, parts: list[View], axis: int = 0) -> list[Instruction]:
    copies, offset = [], result.offset
    for part in parts:
        copies.append(
            Instruction("clone", replace(result, shape=part.shape, offset=offset), (part,))
        )
        offset += part.shape[axis] * result.strides[axis]
    return copies


def _broadcast(argument: Any, result: View) -> View | float:
    if not isinstance(argument, View):
        return float(argument)
    own = [
        stride * (size > 1) for size, stride in zip(argument.shape, argument.strides, strict=True)
    ]
    return replace(
        argument, shape=result.shape, strides=(*[0] * (len(result.shape) - len(own)), *own)
    )


def run_instructions(
    team: Team, tokens: Value, *, places: tuple[Place, ...], instructions: tuple[Instruction, ...]
) -> None:
    """After `tokens`, the arguments are the address of each place, and then the numbers."""
    starts = [
        scratch(-(-size // 4)).address if is_local else team.argument(index)
        for index, (size, is_local) in enumerate(places, 1)
    ]
    numbers = {
        one: as_float(team.argument(1 + len(places) + one.place))
        for *_, inputs in instructions
        for one in inputs
        if isinstance(one, Number)
    }
    for token, _ in team.share(tokens, turns=1):
        own = [
            start if is_local else start + token * size
            for start, (size, is_local) in zip(starts, places, strict=True)
        ]
        for instruction in instructions:
            _write(instruction, own, numbers)


def _write(instruction: Instruction, addresses: list[Any], numbers: dict[Any, Value]) -> None:
    name, result, inputs = instruction
    views = [result, *(view for view in inputs if isinstance(view, View))]
    is_dense = result.strides[-1] == 1 and all(view.strides[-1] <= 1 for view in views)

    def row_of(view: Any, index: list[Value]) -> Pointer:
        offset = sum(
            (i * stride for i, stride in zip(index, view.strides, strict=False)), integer(0)
        )
        return Pointer(addresses[view.base], view.dtype) + offset + view.offset

    def read(view: object, index: list[Value], at: Value, lanes: int) -> Value:
        if not isinstance(view, View):
            return floats(numbers[view], lanes)
        step = view.strides[-1]
        return floats((row_of(view, index) + at * step).load(lanes if step else 1), lanes)

    for index in _indices(result.shape[:-1]):
        if name in ("mean", "sum"):
            total = _sum(row_of(views[1], index), count := views[1].shape[-1])
            row_of(result, index).store(total / count if name == "mean" else total)
            continue
        for at, lanes in stretches(result.shape[-1], 2 * processor().lanes if is_dense else 1):
            value = FUNCTIONS[name](*(read(view, index, at, lanes) for view in inputs))
            (row_of(result, index) + at * result.strides[-1]).store(value)


def _indices(shape: tuple[int, ...]) -> Iterator[list[Value]]:
    if not shape:
        yield []
        return
    for first in loop(0, shape[0]) if shape[0] > 1 else [integer(0)]:
        yield from ([first, *rest] for rest in _indices(shape[1:]))


def _sum(row: Pointer, count: int) -> Value:
    sums = Variable(floats(0, math.gcd(count, 4 * processor().lanes)))
    for at in loop(0, count, sums.lanes):
        sums.set(sums + (row + at).load(sums.lanes))
    return fold(sums)
