"""One kernel for a run of small operations: norms, RoPE, gates and residuals.

Each result is rounded as PyTorch rounds it, but what only the run itself reads stays on the stack.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...ops.instructions import REDUCTIONS, Body, Number, Numbered
from ...ops.views import Buffer, Constant, View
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
from .program import Late, Stage, Team, as_float, float_bits, kernel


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


class Place(NamedTuple):
    """Where a kernel finds one buffer or constant."""

    token_bytes: int  # 0 for a constant
    is_local: bool


class CpuPointwise(Numbered):
    """The kernel for a run of instructions."""

    def stage(self, tokens: Late, address: Callable[[Buffer | Constant], Late | None]) -> Stage:
        """Compile the kernel, and make its stage. A buffer without an `address` lies on the stack."""
        addresses = list(map(address, self.bases))
        places = tuple(
            Place(base.nbytes if isinstance(base, Buffer) else 0, found is None)
            for base, found in zip(self.bases, addresses, strict=True)
        )
        compiled = kernel(run_instructions, places=places, instructions=self.body)
        arguments = tokens, *(found or 0 for found in addresses), *map(float_bits, self.numbers)
        return Stage(compiled, arguments)


def run_instructions(
    team: Team, tokens: Value, *, places: tuple[Place, ...], instructions: Body
) -> None:
    """Run them for each token. After `tokens`, the arguments are the address of each place, and the numbers."""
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


def _write(instruction: Any, addresses: list[Any], numbers: dict[Any, Value]) -> None:
    name, result, inputs = instruction
    views = [result, *(view for view in inputs if isinstance(view, View))]
    is_dense = result.strides[-1] == 1 and all(view.strides[-1] <= 1 for view in views)

    def row_of(view: Any, index: list[Value]) -> Pointer:
        steps = (i * stride for i, stride in zip(index, view.strides, strict=False))
        return Pointer(addresses[view.base], view.dtype) + sum(steps, integer(view.offset))

    def read(view: object, index: list[Value], at: Value, lanes: int) -> Value:
        if not isinstance(view, View):
            return floats(numbers[view], lanes)
        step = view.strides[-1]
        return floats((row_of(view, index) + at * step).load(lanes if step else 1), lanes)

    for index in _indices(result.shape[:-1]):
        if name in REDUCTIONS:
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
