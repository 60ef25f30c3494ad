"""The kernels of `ops/recurrent.py`, on float32 states, for rows and prompts alike.

The parts of a state do not depend on each other. So a unit of work is one part in one *run* of
transitions: a row's single one, or all those of prompts, of which one may go on from another.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cache.memory import LINE
from ...cache.states import StateTable, Transition
from ...ops.base import CannotReplay
from ...ops.linear import DTYPES
from ...ops.recurrent import Convolution, Scan
from ...ops.views import View
from .compiler import processor
from .kernel import KERNELS, Binding, CpuKernel, StageContext
from .language import Pointer, Value, Variable, floats, fma, loop, where
from .maths import exp, fold, four_sums, stretches
from .program import Late, Stage, Team, kernel

CHANNELS = 512  # of a convolution, in one unit of work
VALUES = 32  # of a recurrence, in one unit of work
AHEAD = 1024  # floats of a state that are fetched before they are needed


def table_for(table: StateTable, order: np.ndarray) -> np.ndarray:
    """Lay out the counts of rows and transitions, the transitions, and then each token's place in the buffers."""
    counts = [table.rows, len(table.transitions)]
    return np.concatenate([counts, table.numbers.ravel(), order.argsort()]).astype(np.int64)


class _Token(NamedTuple):
    place: Value  # in the buffers
    source: Value  # the slot with the state before it
    target: Value  # and that for the state after it


def _work(team: Team, table: Value, parts: int) -> Iterator[tuple[Value, Iterator[_Token]]]:
    """Go through this thread's units, each with its part and a loop over its tokens. Prompts come first."""
    numbers, size = Pointer(table, torch.int64), len(Transition._fields)
    rows, transitions = numbers[0], numbers[1]
    places = numbers + 2 + transitions * size

    def tokens(start: Value, stop: Value) -> Iterator[_Token]:
        for transition in loop(start, stop):
            first, last, source, target = (numbers[2 + transition * size + i] for i in range(size))
            for token in loop(first, last):
                yield _Token(places[token], where(token.equals(first), source, target), target)

    for unit, _ in team.share((rows + 1) * parts, turns=64):
        run, is_prompts = unit // parts, unit < parts
        yield (
            unit % parts,
            tokens(where(is_prompts, rows, run - 1), where(is_prompts, transitions, run)),
        )


class ConvolutionForm(NamedTuple):
    """All that a convolution's kernel is compiled for."""

    dtype: torch.dtype  # of the input and the result
    channels: int
    width: int
    has_bias: bool


def _convolve(
    team: Team,
    table: Value,
    states: Value,
    x: Value,
    x_step: Value,
    taps: Value,
    bias: Value,
    out: Value,
    *,
    form: ConvolutionForm,
) -> None:
    """Convolve each channel with its last inputs. The taps and the bias are float32."""
    channels, size = form.channels, math.gcd(form.channels, CHANNELS)
    slot = (form.width - 1) * channels
    for part, tokens in _work(team, table, channels // size):
        for place, source, target in tokens:
            for offset, lanes in stretches(size, processor().lanes):
                at = part * size + offset
                before, after = (Pointer(states) + one * slot + at for one in (source, target))
                window = [(before + i * channels).load(lanes) for i in range(form.width - 1)]
                window.append((Pointer(x, form.dtype) + place * x_step + at).load(lanes))
                total = (Pointer(bias) + at).load(lanes) if form.has_bias else floats(0, lanes)
                for i, value in enumerate(window):
                    total = fma(value, (Pointer(taps) + i * channels + at).load(lanes), total)
                for i, value in enumerate(window[1:]):
                    (after + i * channels).store(value)
                (Pointer(out, form.dtype) + place * channels + at).store(total)


class ScanForm(NamedTuple):
    """All that a recurrence's kernel is compiled for. All its tensors are float32."""

    heads: int
    shared: int  # heads of the query and the key
    values: int
    keys: int
    decays: tuple[int, int]  # a head's, along its values and its keys
    has_strength: bool
    has_rates: bool


def _scan(
    team: Team,
    table: Value,
    states: Value,
    query: Value,
    key: Value,
    value: Value,
    decay: Value,
    strength: Value,
    rates: Value,
    out: Value,
    *,
    form: ScanForm,
) -> None:
    """Run the recurrence. A part of a state stays in the first-level cache while a prompt goes through it."""
    heads, shared, values, keys = form[:4]
    size, decays = math.gcd(values, VALUES), math.prod(form.decays)
    for part, tokens in _work(team, table, heads * values // size):
        head = part // (values // size)
        for place, source, target in tokens:
            own = (place * shared + head // (heads // shared)) * keys
            fading = Pointer(decay) + (place * heads + head) * decays
            scale = exp(fading[0]) if decays == 1 and not form.has_rates else None
            for row in loop(part * size, (part + 1) * size, 4):
                before, after = (
                    Pointer(states) + (slot * heads * values + row) * keys
                    for slot in (source, target)
                )
                decays_of_row = fading + row % form.decays[0]
                step = _Step(form, before, scale, decays_of_row, Pointer(rates) + row * keys)
                new = (Pointer(value) + place * heads * values + row).load(4)
                if form.has_strength:
                    known = step.product(Pointer(key) + own)
                    new = (new - known) * Pointer(strength)[place * heads + head]
                result = step.advance(after, new, Pointer(key) + own, Pointer(query) + own)
                (Pointer(out) + place * heads * values + row).store(result)


class _Step(NamedTuple):
    """One token's work on four rows of a state."""

    form: ScanForm
    before: Pointer
    scale: Value | None  # if the whole head decays alike
    decay: Pointer
    rates: Pointer

    @property
    def lanes(self) -> int:
        return math.gcd(self.form.keys, processor().lanes)

    def faded(self, row: int, at: Value) -> Value:
        form, lanes = self.form, self.lanes
        state = (self.before + row * form.keys + at).load(lanes)
        if self.scale is not None:
            return state * self.scale
        is_by_key = form.decays[1] > 1
        decay = (self.decay + at).load(lanes) if is_by_key else self.decay[row % form.decays[0]]
        if form.has_rates:
            decay = decay * (self.rates + row * form.keys + at).load(lanes)
        return state * exp(decay)

    def product(self, vector: Pointer) -> Value:
        """Multiply the faded rows by a vector."""
        sums = [Variable(floats(0, self.lanes)) for _ in range(4)]
        for at in loop(0, self.form.keys, self.lanes):
            for row, own in enumerate(sums):
                own.set(fma(self.faded(row, at), (vector + at).load(self.lanes), own))
        return fold(four_sums(*sums), 4)

    def advance(self, after: Pointer, new: Value, key: Pointer, query: Pointer) -> Value:
        """Write the rows with the `new` values added, and multiply those by the query."""
        lanes, keys = self.lanes, self.form.keys
        sums = [Variable(floats(0, lanes)) for _ in range(4)]
        for at in loop(0, keys, lanes):
            for line in range(0, 4 * lanes, LINE // 4):
                (self.before + AHEAD + 4 * at + line).prefetch()
                (after + AHEAD + 4 * at + line).prefetch()
            for row, own in enumerate(sums):
                state = fma((key + at).load(lanes), new.pick([row]), self.faded(row, at))
                (after + row * keys + at).store(state)
                own.set(fma(state, (query + at).load(lanes), own))
        return fold(four_sums(*sums), 4)


TABLE = "state table"


@KERNELS.add(Convolution)
def convolution_kernel_for(
    op: Convolution, x: View, taps: View, bias: View | None
) -> CpuKernel | None:
    if not (op.is_regular(x, taps, bias) and x.dtype in DTYPES):
        return None
    width, channels = taps.shape
    form = ConvolutionForm(x.dtype, channels, width, bias is not None)
    compiled = kernel(_convolve, form=form)
    return CpuRecurrent(op.layer, (width - 1, channels), compiled, (x, x.step, taps, bias))


@KERNELS.add(Scan)
def scan_kernel_for(op: Scan, *views: Any) -> CpuKernel | None:
    _, key, value, decay, strength, rates = views
    (_, heads, values), (_, shared, keys) = value.shape, key.shape
    if not op.is_regular(*views) or values % 4 or keys % 4:
        return None
    form = ScanForm(heads, shared, values, keys, decay.shape[2:], bool(strength), bool(rates))
    return CpuRecurrent(op.layer, (heads, values, keys), kernel(_scan, form=form), views)


class CpuRecurrent(CpuKernel):
    """The stage that takes each segment of a pass from one slot of the pool to another."""

    def __init__(
        self,
        layer: int,
        shape: tuple[int, ...],
        kernel: int,
        arguments: Sequence[View | int | None],
    ) -> None:
        """Note a compiled `kernel`, which takes the table, the states, these `arguments` and the result."""
        self.layer, self.shape, self.kernel, self.arguments = layer, shape, kernel, arguments

    def stages(self, context: StageContext) -> list[Stage]:
        given = (*self.arguments, context.result)
        own = (one if isinstance(one, int) else context.address(one) for one in given)
        return [Stage(self.kernel, (Late(TABLE), Late(("states", self.layer)), *own))]

    def bind(self, binding: Binding, tokens: Late) -> None:
        pack, order, values, _, built = binding
        table = pack.state_table
        states = pack.pools.states.layer(self.layer, self.shape, torch.float32, torch.device("cpu"))
        if TABLE not in built:
            built[TABLE] = table_for(table, order), table.numbers.max(0)
            values[TABLE] = built[TABLE][0].ctypes.data
        _, end, *slots = built[TABLE][1]
        if end != len(order) or max(slots) >= len(states):
            raise CannotReplay("the pass does not fit its pool of states")
        values["states", self.layer] = states.data_ptr()
