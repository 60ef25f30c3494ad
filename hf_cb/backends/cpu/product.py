"""The kernels of `x @ weight.T + bias`, on weights where they lie, so that no copy can go stale.

Only `x` is laid out anew. A register holds four 32-bit words each of several rows, and is multiplied
by four words of one output's weights, repeated. With few rows, a register holds one row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...cache.memory import LINE
from ...ops.linear import DTYPES, Scaling
from .compiler import processor
from .language import (
    Pointer,
    Value,
    Variable,
    floats,
    fma,
    loop,
    maximum,
    minimum,
    scratch,
    when,
    where,
)
from .maths import dot_pairs, fold, four_sums
from .program import Team

MAX_DEPTH = 1 << 16  # a unit's weights must fit on a thread's stack
DEPTH_STEP = 32  # the inputs of a layer must be a multiple of this
FEW_ROWS = 9  # up to so many, memory sets the pace
REGISTERS_OF_X = 3  # in the inner loop
BLOCK_BYTES = 3 << 17  # of x, which stay in the second-level cache while the weights pass
MIN_BLOCK_ROWS = 48  # with fewer, reading the weights again for each block would set the pace


class Form(NamedTuple):
    """All that the kernels of a product are compiled for."""

    dtype: torch.dtype  # of x, the bias and the result
    weights: torch.dtype
    is_few: bool
    scales: torch.dtype | None = None  # of a quantised weight, whose integers are int8

    @property
    def rows(self) -> int:
        """The number of rows in one register."""
        return 1 if self.is_few else processor().lanes // 4

    @property
    def words(self) -> int:
        """The number of one row's words in one register."""
        return processor().lanes // self.rows

    @property
    def outputs(self) -> int:
        """The number of outputs in one unit of work."""
        return processor().sums // REGISTERS_OF_X

    @property
    def in_pairs(self) -> bool:
        """Whether the processor multiplies two bfloat16 in a word at once."""
        return self.dtype is self.weights is torch.bfloat16 and processor().has("avx512bf16")

    def as_words(self, start: Pointer) -> Pointer:
        """Point to words: to pairs as they are, or else to each element as a float32."""
        return Pointer(start.address) if self.in_pairs else start


def serves(dtype: torch.dtype, depth: int, is_few: bool) -> bool:
    """Tell whether the kernels can read such a weight, and no library is faster, as on Intel's matrix unit."""
    has_better = dtype is torch.bfloat16 and processor().has("amx-bf16") and not is_few
    return not (has_better or depth % DEPTH_STEP or depth > MAX_DEPTH)


def serves_quantised(integers: torch.Tensor, scaling: Scaling) -> bool:
    """Tell whether the kernels can read this quantised weight."""
    scales, zeros = scaling
    if integers.dtype is not torch.int8 or scales.dtype not in DTYPES or scales.ndim != 2:
        return False
    if zeros is not None and (zeros.dtype is not torch.int8 or zeros.shape != scales.shape):
        return False
    (width, depth), (rows, groups) = integers.shape, scales.shape
    fits = rows == width and 0 < depth <= MAX_DEPTH and depth % (groups * DEPTH_STEP) == 0
    return fits and all(t is None or (t.is_cpu and t.is_contiguous()) for t in (integers, *scaling))


def room_for(rows: int, depth: int) -> int:
    """Count the bytes that `lay_out` may write."""
    return (rows + processor().lanes // 4 - 1) * depth * 4


def lay_out(
    team: Team, x: Value, step: Value, rows: Value, depth: Value, to: Value, *, form: Form
) -> None:
    """Copy the rows of `x`, which lie `step` elements apart, into the order in which `multiply` reads them."""
    words = depth // (1 + form.in_pairs)
    for group, _ in team.share((rows + form.rows - 1) // form.rows, turns=1):
        target = Pointer(to) + group * words * form.rows
        members = [minimum(group * form.rows + i, rows - 1) for i in range(form.rows)]
        for word in loop(0, words, form.words):
            for i, row in enumerate(members):
                source = form.as_words(Pointer(x, form.dtype) + row * step) + word
                (target + word * form.rows + i * form.words).store(source.load(form.words))


def multiply(
    team: Team,
    x: Value,
    rows: Value,
    width: Value,
    depth: Value,
    weight: Value,
    bias: Value,
    out: Value,
    scales: Value,
    zeros: Value,
    row_groups: Value,
    *,
    form: Form,
) -> None:
    """Multiply `x`, as `lay_out` left it, by a contiguous `[width, depth]` weight.

    `bias`, `scales` and `zeros` are at address 0 if there are none. A quantised weight has `row_groups`
    scales in each row. A unit of work is a block of rows times a few outputs.
    """
    words, matrix = depth // (1 + form.in_pairs), form.as_words(Pointer(weight, form.weights))
    # Weights are widened once for all of a unit's rows, unless that costs more than to do it often.
    widens = form.scales or (matrix.dtype is not torch.float32 and not form.is_few)
    wide = scratch(words * form.outputs if widens else 0)
    group_size = words * form.rows
    groups = (rows + form.rows - 1) // form.rows
    columns = (width + form.outputs - 1) // form.outputs
    tiles = (groups + REGISTERS_OF_X - 1) // REGISTERS_OF_X
    most = maximum(BLOCK_BYTES // (group_size * 4), MIN_BLOCK_ROWS // form.rows)
    blocks = (groups + most - 1) // most
    for unit, later in team.share(blocks * columns, turns=1 if form.is_few else 16):
        block, column = unit // columns, unit % columns * form.outputs
        first, last = tiles * block // blocks, tiles * (block + 1) // blocks
        count = minimum(width - column, form.outputs)
        own = matrix + column * words
        if form.scales:
            span = column * row_groups, (column + count) * row_groups
            _expand(matrix, Pointer(scales, form.scales), zeros, span, depth // row_groups, wide)
        elif widens:
            for at in loop(0, count * words, DEPTH_STEP):
                (wide + at).store((own + at).load(DEPTH_STEP))
        own = wide if widens else own
        weights = [own + minimum(count - 1, i) * words for i in range(form.outputs)]
        start = load_biases(Pointer(bias, form.dtype), column, count, form.outputs)
        ahead = Variable((matrix + later % columns * form.outputs * words).address)
        for tile in loop(first, last):
            group = tile * REGISTERS_OF_X
            for registers in range(1, REGISTERS_OF_X + 1):
                with when(minimum(groups - group, REGISTERS_OF_X).equals(registers)):
                    inputs = [Pointer(x) + (group + i) * group_size for i in range(registers)]
                    results = _tile(inputs, weights, words, ahead, last - first, form)
                    for row, result in enumerate(results):
                        at = group * form.rows + row
                        with when(at < rows):
                            target = Pointer(out, form.dtype) + at * width + column
                            store_first(target, result + start, count)


def _expand(
    integers: Pointer,
    scales: Pointer,
    zeros: Value,
    span: tuple[Value, Value],
    size: Value,
    wide: Pointer,
) -> None:
    """Write the numbers of this span of a quantised weight's groups, each of `size` integers."""
    for has_zeros in (False, True):
        with when(zeros.differs(0) if has_zeros else zeros.equals(0)):
            for group in loop(*span):
                source, target = integers + group * size, wide + (group - span[0]) * size
                scale = scales[group]
                zero = Pointer(zeros, torch.int8)[group] if has_zeros else None
                for at in loop(0, size, DEPTH_STEP):
                    numbers = (source + at).load(DEPTH_STEP)
                    (target + at).store((numbers if zero is None else numbers - zero) * scale)


def _tile(
    inputs: list[Pointer],
    weights: list[Pointer],
    words: Value,
    ahead: Variable,
    tiles: Value,
    form: Form,
) -> list[Value]:
    """Compute the outputs of each row. Meanwhile, fetch one of `tiles` shares of the next unit's weights."""
    lanes = processor().lanes
    sums = [[Variable(floats(0, lanes)) for _ in weights] for _ in inputs]
    size = len(weights) * form.words * (4 if form.in_pairs else form.weights.itemsize)
    lines = -(-size // LINE)
    pace = (tiles + size // lines - 1) // tiles
    for word in loop(0, words, form.words):
        xs = [(x + word * form.rows).load(lanes) for x in inputs]
        for output, weight in enumerate(weights):
            w = (weight + word).load(form.words).pick([*range(form.words)] * form.rows)
            for x, own in zip(xs, sums, strict=True):
                own[output].set((dot_pairs if form.in_pairs else fma)(x, w, own[output]))
        for line in range(lines):
            Pointer(ahead + pace * line).prefetch()
        ahead.set(ahead + pace * lines)
    results = []
    for own in sums:
        fours = [fold(four_sums(*own[i : i + 4]), 4 * form.rows) for i in range(0, len(own), 4)]
        for row in range(form.rows):
            chosen = [i * 4 * form.rows + 4 * row + j for i in range(len(fours)) for j in range(4)]
            results.append(fours[0].pick(chosen, fours[-1]))
    return results


def load_biases(bias: Pointer, column: Value, count: Value, lanes: int) -> Value:
    """Load `count` biases into a vector, or zeros if they are at address 0."""
    found = scratch(lanes)
    found.store(floats(0, lanes))
    for i in loop(0, where(bias.address.equals(0), 0, count)):
        (found + i).store(bias[column + i])
    return found.load(lanes)


def store_first(target: Pointer, vector: Value, count: Value) -> None:
    """Store the first `count` lanes of a vector."""
    with when(count.equals(vector.lanes)):
        target.store(vector)
    with when(count < vector.lanes):
        whole = scratch(vector.lanes)
        whole.store(vector)
        for i in loop(0, count):
            (target + i).store(whole[i])
