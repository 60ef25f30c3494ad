"""The small operations of a recording, in the form from which a target writes one kernel for a run of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .recording import Operation
from .views import Buffer, Constant, View

# The functions that every target has, by their number of operands. There are three more: "mean" and
# "sum" along the last axis, and "total", which adds up all its operands.
_UNARY = (
    "neg,pow 2.0,pow 3.0,pow -0.5,rsqrt,relu,sigmoid,silu,tanh,softplus,gelu tanh,clone,to_copy"
)
_BINARY = "add,sub,rsub,mul,div,copy,fill"
OPERANDS = dict.fromkeys(_UNARY.split(","), 1) | dict.fromkeys(_BINARY.split(","), 2) | {"clamp": 3}
REDUCTIONS = ("mean", "sum")
MAX_PARTS = 16  # that a sum adds up one by one, as it does the results of a token's experts
_ONLY_LAYOUT = {"dtype", "layout", "device", "memory_format", "non_blocking"}


class Instruction(NamedTuple):
    """One function of views and numbers. It computes in float32, and rounds to its result's dtype."""

    name: str
    result: View
    inputs: tuple[View | float, ...]


class Number(NamedTuple):
    """The stand-in for one of the numbers that a kernel is given."""

    place: int


Body = tuple[tuple[str, Any, tuple[Any, ...]], ...]


class Numbered:
    """A run of instructions in a form that all layers have in common, whatever their epsilon or scale.

    In its `body`, each view's base is an index of `bases`, and each number a `Number`.
    """

    def __init__(self, instructions: list[Instruction]) -> None:
        self.bases: list[Buffer | Constant] = []
        self.numbers: list[float] = []
        self.body: Body = tuple(
            (name, self._numbered(result), tuple(map(self._numbered, inputs)))
            for name, result, inputs in instructions
        )

    def _numbered(self, operand: Any) -> View | Number:
        if not isinstance(operand, View):
            self.numbers.append(operand)
            return Number(len(self.numbers) - 1)
        if operand.base not in self.bases:
            self.bases.append(operand.base)
        return replace(operand, base=self.bases.index(operand.base))  # type: ignore[arg-type]


def instructions_for(
    operation: Operation, dtypes: Collection[torch.dtype]
) -> list[Instruction] | None:
    """Return None unless it is such an operation, on these `dtypes` alone."""
    function, arguments, keywords, (result, *others) = operation
    name = function.overloadpacket.__name__.strip("_")
    if others or any(view.dtype not in dtypes for view in (result, *operation.inputs)):
        return None
    if name == "cat":
        return _concatenation(result, *arguments)
    if name in REDUCTIONS:
        return _reduction(name, result, *arguments[:2])
    if name == "clamp" and len(arguments) > 1:
        x, low, high = (*arguments, None)[:3]
        arguments = x, -math.inf if low is None else low, math.inf if high is None else high
    if name == "pow" and isinstance(arguments[1], int | float):
        name, arguments = f"pow {float(arguments[1])}", arguments[:1]
    if name == "gelu":
        name, keywords = f"gelu {keywords.get('approximate')}", {}
    if name not in OPERANDS or not _ONLY_LAYOUT.issuperset(keywords):
        return None
    if len(arguments) != OPERANDS[name]:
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
        target = replace(result, shape=part.shape, offset=offset)
        copies.append(Instruction("clone", target, (part,)))
        offset += part.shape[axis] * result.strides[axis]
    return copies


def _broadcast(argument: Any, result: View) -> View | float:
    if not isinstance(argument, View):
        return float(argument)
    own = [step * (size > 1) for size, step in zip(argument.shape, argument.strides, strict=True)]
    missing = [0] * (len(result.shape) - len(own))
    return replace(argument, shape=result.shape, strides=(*missing, *own))
