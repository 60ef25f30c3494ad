"""This module writes one kernel for a run of small operations: norms, RoPE, gates and residuals.

Each result is rounded as PyTorch rounds it, but what only the run itself reads stays on the stack.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.cpu.compiler import processor
from ..backends.cpu.language import (
    Pointer,
    Value,
    Variable,
    floats,
    integer,
    intrinsic,
    loop,
    maximum,
    scratch,
)
from ..backends.cpu.maths import fold, sigmoid, stretches, tanh
from ..backends.cpu.program import Team, as_float
from ..backends.products import DTYPES
from ..ops.views import View
from .graph import Operation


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
    "gelu tanh": _gelu,
    "clone": _copy,
    "to_copy": _copy,
}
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
    if name == "mean":
        axes = [axis % len(arguments[0].shape) for axis in (arguments[1:] or [()])[0] or ()]
        fits = axes == [len(result.shape) - 1] and len(result.shape) == len(arguments[0].shape)
        fits = fits and arguments[0].strides[-1] == 1
        return [Instruction(name, result, arguments[:1])] if fits else None
    if name == "pow" and isinstance(arguments[1], int | float):
        name, arguments = f"pow {float(arguments[1])}", arguments[:1]
    if name == "gelu":
        name, keywords = f"gelu {keywords.get('approximate')}", {}
    if name not in FUNCTIONS or not _ONLY_LAYOUT.issuperset(keywords):
        return None
    if len(arguments) != FUNCTIONS[name].__code__.co_argcount:
        return None
    return [Instruction(name, result, tuple(_broadcast(one, result) for one in arguments))]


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
        if name == "mean":
            row_of(result, index).store(_mean(row_of(views[1], index), views[1].shape[-1]))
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


def _mean(row: Pointer, count: int) -> Value:
    sums = Variable(floats(0, math.gcd(count, 4 * processor().lanes)))
    for at in loop(0, count, sums.lanes):
        sums.set(sums + (row + at).load(sums.lanes))
    return fold(sums) / count
