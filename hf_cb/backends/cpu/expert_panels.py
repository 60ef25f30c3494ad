"""The inner loops of the experts' product, which is quick for any number of rows.

A panel is a small part of a weight, copied to the first-level cache so that a register holds
neighbouring outputs. The copy costs as much as three rows do. In return no row is padded, nothing is
summed across lanes, and the weight may lie either way round.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...cache.memory import LINE
from .compiler import processor
from .language import FLOAT, INT32, Pointer, Value, Variable, floats, fma, loop, when
from .maths import dot_pairs

STRETCH = 128  # the words of each output in a panel
SIZE_STEP = 32  # a weight's inputs and outputs must be multiples of this
UNROLL = 4  # words in one turn of the inner loop
COPY_SHARE = 4  # one in so many of the coming weights is fetched while a panel is copied


class PanelForm(NamedTuple):
    """All that these loops are compiled for."""

    dtype: torch.dtype
    is_transposed: bool  # the weight is `[inputs, outputs]`

    @property
    def outputs(self) -> int:
        """The number of outputs in a panel."""
        return 2 * processor().lanes

    @property
    def rows(self) -> int:
        """The most rows whose sums fit in the registers."""
        return processor().sums // 2

    @property
    def in_pairs(self) -> bool:
        """Whether a word is two bfloat16, which the processor multiplies at once, or one float32."""
        has_pairs = self.dtype is torch.bfloat16 and not self.is_transposed
        return has_pairs and processor().has("avx512bf16")

    @property
    def word_bytes(self) -> int:
        """The bytes of the weight from which one word comes."""
        return 4 if self.in_pairs else self.dtype.itemsize

    def words_at(self, address: Value) -> Pointer:
        """Point to numbers of this dtype, so that a load gives words."""
        return Pointer(address, torch.float32 if self.in_pairs else self.dtype)


@dataclass(frozen=True)
class Ahead:
    """The prefetch of the weights that come next, a few lines at a time, so that memory never idles.

    They lie in one piece, or else in runs of `run` bytes that start `step` bytes apart.
    """

    start: Value
    done: Variable  # bytes
    run: int = 0
    step: Value | int = 0

    def fetch(self, size: int, parts: Value | int = 1) -> None:
        """Fetch one of so many `parts` of `size` bytes."""
        lines = -(-size // LINE)
        pace = (parts + size // lines - 1) // parts
        for _ in range(lines):
            done = self.done.now()
            offset = done // self.run * self.step + done % self.run if self.run else done
            Pointer(self.start + offset).prefetch()
            self.done.set(done + pace)


def copy_panel(
    weight: Value, step: Value, words: Value, panel: Pointer, ahead: Ahead, form: PanelForm
) -> None:
    """Write `[words, outputs]`, from a weight whose rows are `step` bytes apart."""
    lanes, outputs = processor().lanes, form.outputs
    if form.is_transposed:
        for word in loop(0, words):
            (panel + word * outputs).store(form.words_at(weight + word * step).load(outputs))
            ahead.fetch(outputs * form.word_bytes // COPY_SHARE)
        return
    # Two bfloat16 go through the shuffles together, and are parted afterwards.
    together = 4 // form.word_bytes
    for output in loop(0, outputs, lanes):
        for word in loop(0, words, lanes * together):
            first = weight + output * step + word * form.word_bytes
            square = [Pointer(first + i * step).load(lanes) for i in range(lanes)]
            for i, column in enumerate(_transposed(square)):
                for j, part in enumerate(_parted(column) if together == 2 else [column]):
                    (panel + (word + i * together + j) * outputs + output).store(part)
                if i % COPY_SHARE == 0:
                    ahead.fetch(4 * lanes)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swap each bit of a vector's number with that bit of a lane's."""
    size, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        lower = [size + lane - bit if lane & bit else lane for lane in range(size)]
        for i in (i for i in range(size) if not i & bit):
            a, b = vectors[i], vectors[i + bit]
            vectors[i], vectors[i + bit] = a.pick(lower, b), a.pick((n + bit for n in lower), b)
    return vectors


def _parted(pairs: Value) -> list[Value]:
    bits = pairs.as_type(INT32)
    return [(bits << 16).as_type(FLOAT), (bits & -0x10000).as_type(FLOAT)]


def add_products(
    x: Pointer,
    rows: Value,
    panel: Pointer,
    words: Value,
    sums: Pointer,
    ahead: Ahead,
    tiles: Value,
    form: PanelForm,
) -> None:
    """Add `x @ panel` to `sums`, for one of so many `tiles` of at most `form.rows` rows.

    `x` is `[rows, STRETCH]`, and `sums` is `[rows, outputs]`.
    """
    lanes, outputs = processor().lanes, form.outputs
    multiply_add = dot_pairs if form.in_pairs else fma
    coming = UNROLL * outputs * form.word_bytes * (COPY_SHARE - 1) // COPY_SHARE
    for count in range(1, form.rows + 1):
        with when(rows.equals(count)):
            places = [sums + i * lanes for i in range(2 * count)]
            totals = [Variable(place.load(lanes)) for place in places]
            for word in loop(0, words, UNROLL):
                inputs, weights = x + word, panel + word * outputs
                for turn in range(UNROLL):
                    halves = [(weights + (2 * turn + i) * lanes).load(lanes) for i in (0, 1)]
                    for row in range(count):
                        number = floats(inputs[row * STRETCH + turn], lanes)
                        for half, total in zip(halves, totals[2 * row :], strict=False):
                            total.set(multiply_add(number, half, total))
                ahead.fetch(coming, tiles)
            for place, total in zip(places, totals, strict=True):
                place.store(total)
