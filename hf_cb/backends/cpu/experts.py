"""The kernels that multiply each token by the weights of its experts, where those lie.

A choice is one token with one of its experts. The first stage sorts the choices into blocks, each of
one expert. In the second, a unit of work is a block times a few outputs, so all threads have work
even if all tokens choose alike. An expert that nobody chooses is not read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...ops.experts import ExpertProduct
from ...ops.linear import DTYPES
from ...ops.views import View
from .compiler import processor
from .expert_panels import SIZE_STEP, STRETCH, Ahead, PanelForm, add_products, copy_panel
from .kernel import KERNELS, SCRATCH, CpuKernel, StageContext
from .language import Pointer, Value, Variable, floats, integer, loop, minimum, scratch, when, where
from .program import Argument, Stage, Team, kernel

BLOCK_WORDS = 3 << 16  # of a block's inputs, which stay in the second-level cache
MAX_BLOCK_ROWS = 192
MAX_DEPTH = 1 << 15
RUN_BYTES = 1024  # of a transposed weight's row, which one unit reads; memory is slow on less
MATRIX_UNIT_ROWS = 32  # with more for each expert, Intel's matrix unit outruns vectors


class ExpertOperands(NamedTuple):
    """The arguments of `ExpertProduct`, as addresses and counts of elements."""

    x: Argument
    x_step: Argument  # from one token to the next
    choice_step: Argument  # from one of a token's inputs to the next; 0 if it has only one
    chosen: Argument  # the `index`
    index_step: Argument
    weight: Argument
    bias: Argument  # 0 for none
    out: Argument
    room: Argument  # for the `_Table`
    tokens: Argument
    choices: Argument  # of each token
    experts: Argument
    width: Argument
    depth: Argument


def panel_form_of(
    dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> PanelForm | None:
    """Return None if the kernels cannot read an `[experts, outputs, inputs]` weight of this form."""
    _, width, depth = shape
    if dtype not in DTYPES or width % SIZE_STEP or depth % SIZE_STEP:
        return None
    if not (all(shape) and depth <= MAX_DEPTH and strides[0] == width * depth):
        return None
    is_transposed = strides[1:] == (1, width)
    return PanelForm(dtype, is_transposed) if is_transposed or strides[1:] == (depth, 1) else None


class _Block(NamedTuple):
    expert: Value
    choices: Pointer  # their numbers, which count on from token to token
    rows: Value


@dataclass(frozen=True)
class _Table:
    """What the first stage leaves for the second, in int64s."""

    count: Pointer  # of the blocks
    places: Pointer  # for each expert, where in `order` its next choice goes
    order: Pointer  # the choices, sorted by expert
    blocks: Pointer  # an expert, a first place in `order` and a number of rows for each

    @classmethod
    def at(cls, room: Value, choices: Value, experts: Value) -> _Table:
        start = Pointer(room, torch.int64)
        return cls(start, start + 1, start + 1 + experts, start + 1 + experts + choices)

    def block(self, number: Value) -> _Block:
        entry = self.blocks + 3 * number
        return _Block(entry[0], self.order + entry[1], entry[2])


class _Given:
    """A stage's `ExpertOperands`, as typed pointers, and what follows from them."""

    def __init__(self, team: Team, form: PanelForm) -> None:
        given = team.arguments(ExpertOperands)
        x, self.x_step, self.choice_step, index, self.index_step, *rest = given
        weight, bias, out, room, self.tokens, self.choices, self.experts, *sizes = rest
        self.x, self.weight, self.bias, self.out = (
            Pointer(address, form.dtype) for address in (x, weight, bias, out)
        )
        self.index, (self.width, self.depth) = Pointer(index, torch.int64), sizes
        self.table = _Table.at(room, self.tokens * self.choices, self.experts)
        self.words = self.depth // (1 + form.in_pairs)  # of a row
        whole_stretches = (self.words + STRETCH - 1) // STRETCH * STRETCH
        self.most_rows = minimum(BLOCK_WORDS // whole_stretches, MAX_BLOCK_ROWS)


def _sort(team: Team, *, form: PanelForm) -> None:
    """Sort the choices by counting, on one thread. A choice of an expert that does not exist gives zeros."""
    given = _Given(team, form)
    table, places = given.table, given.table.places

    def go_through_choices(puts: bool) -> None:
        for token in loop(0, given.tokens):
            for rank in loop(0, given.choices):
                expert = given.index[token * given.index_step + rank]
                choice = token * given.choices + rank
                with when((expert >= 0) & (expert < given.experts)):
                    if puts:
                        (table.order + places[expert]).store(choice)
                    (places + expert).store(places[expert] + 1)
                with when((expert < 0) | (expert >= given.experts)):
                    for at in loop(0, given.width, SIZE_STEP):
                        (given.out + choice * given.width + at).store(floats(0, SIZE_STEP))

    with when(team.thread.equals(0)):
        for expert in loop(0, given.experts):
            (places + expert).store(integer(0))
        go_through_choices(puts=False)
        place, count = Variable(0), Variable(0)
        for expert in loop(0, given.experts):
            rows = places[expert]
            (places + expert).store(place)
            blocks = (rows + given.most_rows - 1) // given.most_rows
            for block in loop(0, blocks):
                first, end = rows * block // blocks, rows * (block + 1) // blocks
                for i, number in enumerate([expert, place + first, end - first]):
                    (table.blocks + 3 * count + i).store(number)
                count.set(count + 1)
            place.set(place + rows)
        table.count.store(count)
        go_through_choices(puts=True)


def _multiply(team: Team, *, form: PanelForm) -> None:
    given, outputs, size = _Given(team, form), form.outputs, form.dtype.itemsize
    span = RUN_BYTES // size if form.is_transposed else outputs  # of a unit's outputs
    spans = (given.width + span - 1) // span
    step = (given.width if form.is_transposed else given.depth) * size  # between a weight's rows
    x, panel = scratch(BLOCK_WORDS), scratch(STRETCH * outputs)
    sums, gathered = scratch(MAX_BLOCK_ROWS * span), Variable(-1)

    def weights_of(unit: Value, word: Value | int = 0, output: Value | int = 0) -> Value:
        start = given.weight + given.table.block(unit // spans).expert * given.width * given.depth
        output = unit % spans * span + output
        if form.is_transposed:
            return start.address + word * step + output * size
        return start.address + output * step + word * form.word_bytes

    def ahead_of(unit: Value, later: Value, word: Value, output: Value) -> Ahead:
        """Fetch as many weights as this panel has: of the next unit, or of the next stretch."""
        if not form.is_transposed:
            return Ahead(weights_of(later), Variable(word * outputs * form.word_bytes))
        is_last = word + STRETCH >= given.words
        start = where(is_last, weights_of(later), weights_of(unit, word + STRETCH))
        return Ahead(start, Variable(output * STRETCH * size), RUN_BYTES, step)

    for unit, later in team.share(given.table.count[0] * spans, turns=32):
        block, column = given.table.block(unit // spans), unit % spans * span
        rows, tiles = block.rows, (block.rows + form.rows - 1) // form.rows
        with when(gathered.differs(unit // spans)):
            _gather(given, block, x, form)
            gathered.set(unit // spans)
        for word in loop(0, given.words, STRETCH):
            words = minimum(given.words - word, STRETCH)
            for output in loop(0, minimum(given.width - column, span), outputs):
                ahead, own = ahead_of(unit, later, word, output), sums + output * rows
                copy_panel(weights_of(unit, word, output), step, words, panel, ahead, form)
                with when(word.equals(0)):
                    _start_sums(given, block, column + output, own, outputs)
                size_of_tile = (rows + tiles - 1) // tiles
                for first in loop(0, rows, size_of_tile):
                    count = minimum(rows - first, size_of_tile)
                    inputs, totals = x + word * rows + first * STRETCH, own + first * outputs
                    add_products(inputs, count, panel, words, totals, ahead, tiles, form)
                    for row in loop(first, where(word + STRETCH < given.words, 0, first + count)):
                        target = given.out + block.choices[row] * given.width + column + output
                        target.store((own + row * outputs).load(outputs))


def _gather(given: _Given, block: _Block, x: Pointer, form: PanelForm) -> None:
    """Write the block's inputs as words, in the shape `[stretches, rows, STRETCH]`."""
    lanes = processor().lanes
    for row in loop(0, block.rows):
        token, rank = block.choices[row] // given.choices, block.choices[row] % given.choices
        own = given.x + token * given.x_step + rank * given.choice_step
        for word in loop(0, given.words, lanes):
            target = x + (word // STRETCH * block.rows + row) * STRETCH + word % STRETCH
            target.store((form.words_at(own.address) + word).load(lanes))


def _start_sums(given: _Given, block: _Block, column: Value, sums: Pointer, outputs: int) -> None:
    start = Variable(floats(0, outputs))
    with when(given.bias.address.differs(0)):
        start.set((given.bias + block.expert * given.width + column).load(outputs))
    for row in loop(0, block.rows):
        (sums + row * outputs).store(start)


@KERNELS.add(ExpertProduct, "products")
def kernel_for(
    op: ExpertProduct, x: View, index: View, weight: View, bias: View | None
) -> CpuKernel | None:
    form = panel_form_of(weight.dtype, weight.shape, weight.strides)
    count, width, depth = weight.shape
    if not form or weight.axis is not None or not index.has_dense_rows:
        return None
    if x.axis != 0 or x.dtype is not weight.dtype or x.strides[2] != 1:
        return None
    if x.shape[1:] not in ((1, depth), (index.shape[1], depth)):
        return None
    if bias and (bias.dtype, bias.shape, bias.strides) != (x.dtype, (count, width), (width, 1)):
        return None
    return CpuExperts(form, x, index, weight, bias)


class CpuExperts(CpuKernel):
    """The stages that sort the tokens by expert, and multiply by the weights where they lie."""

    def __init__(
        self, form: PanelForm, x: View, index: View, matrices: View, bias: View | None
    ) -> None:
        self.form, self.x, self.index, self.matrices, self.bias = form, x, index, matrices, bias

    def stages(self, context: StageContext) -> list[Stage]:
        x, index, address = self.x, self.index, context.address
        inputs = address(x), x.step, x.strides[1], address(index), index.step
        others = address(self.matrices), address(self.bias), address(context.result), SCRATCH
        operands = ExpertOperands(
            *inputs, *others, context.tokens, index.shape[1], *self.matrices.shape
        )
        return [Stage(kernel(body, form=self.form), operands) for body in (_sort, _multiply)]

    def pays(self, tokens: int) -> bool:
        has_unit = self.form.dtype is torch.bfloat16 and processor().has("amx-bf16")
        per_expert = tokens * self.index.shape[1] / self.matrices.shape[0]
        return not (has_unit and per_expert > MATRIX_UNIT_ROWS)

    def scratch_bytes(self, tokens: int) -> int:
        return 8 * (1 + self.matrices.shape[0] + 4 * tokens * self.index.shape[1])  # a `_Table`
