"""The source of one Triton kernel for a run of instructions: norms, RoPE, gates and residuals.

Triton has no addressable stack, so a result is never read back: it is inlined where it is used.
Indices are worked out by example. NumPy follows the offset of every element through the views, and an
affine formula is fitted to the result. A program computes one *tile* of an output, for a few tokens.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.instructions import REDUCTIONS, Body, Number
from ...ops.views import View
from .launches import parts, power_of_two

FUNCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "pow 2.0": "{0} * {0}",
    "pow 3.0": "{0} * {0} * {0}",
    "pow -0.5": "tl.rsqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "sigmoid": "tl.sigmoid({0})",
    "silu": "{0} * tl.sigmoid({0})",
    "tanh": "tanh({0})",
    "softplus": "softplus({0})",
    "clamp": "tl.where({0} > {2}, {2}, tl.where({0} < {1}, {1}, {0}))",
    "gelu tanh": "{0} * tl.sigmoid(({0} + 0.044715 * {0} * {0} * {0}) * 1.5957691216057308)",
    "clone": "{0}",
    "to_copy": "{0}",
    "copy": "{0}",  # of these two, only the second operand is read
    "fill": "{0}",
}
TYPES = {torch.float32: "tl.float32", torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}
ELEMENTS = 1024  # of one program
MAX_WIDTH = 1 << 15  # of a tile
MAX_TILES = 65535  # the second axis of a grid


class CannotFuse(Exception):
    """The run has to be split."""


class KernelSource(NamedTuple):
    """A kernel that takes `inputs`, the outputs, the numbers, `tables`, and the count of tokens."""

    text: str
    inputs: tuple[int, ...]  # among the bases
    tables: tuple[np.ndarray, ...]  # of offsets and masks, where no formula fits
    tokens: int  # of one program
    tiles: int
    warps: int


@lru_cache(maxsize=1024)
def source_of(body: Body, sizes: tuple[int, ...], outputs: tuple[int, ...]) -> KernelSource | None:
    """Write the kernel, or return None. `sizes` has each buffer's elements for a token, and 0 for a constant."""
    try:
        return _Writer(body, sizes).write(outputs)
    except CannotFuse:
        return None


class _Writer:
    """The lines of one kernel. `offsets` are always `[tiles, lanes]`, of which only the `live` ones count."""

    def __init__(self, body: Body, sizes: tuple[int, ...]) -> None:
        self.body, self.sizes = body, sizes
        self.inputs: list[int] = []
        self.tables: list[np.ndarray] = []
        self.lines: list[str] = []
        self._names: dict[object, str] = {}  # of the expressions and values of one branch
        self._tile = ""

    def write(self, outputs: tuple[int, ...]) -> KernelSource:
        tilings: dict[tuple[int, int], list[int]] = {}
        for base in outputs:
            tilings.setdefault((self.sizes[base], self._tile_width(base)), []).append(base)
        widest, tiles = power_of_two(max(width for _, width in tilings)), 0
        for (size, width), members in tilings.items():
            tiles += self._write_branch(tiles, size, width, members)
        if widest > MAX_WIDTH or tiles > MAX_TILES:
            raise CannotFuse
        tokens = max(ELEMENTS // widest, 1)
        numbers = {one.place for *_, inputs in self.body for one in inputs if type(one) is Number}
        names = [f"in{base}" for base in self.inputs] + [f"out{base}" for base in outputs]
        names += [f"number{i}" for i in sorted(numbers)]
        names += [f"table{i}" for i in range(len(self.tables))]
        head = [
            f"def fused({', '.join(names)}, count, OVERLAP: tl.constexpr):",
            "let_next_start(OVERLAP)",
            f"token = tl.program_id(0).to(tl.int64) * {tokens} + tl.arange(0, {tokens})[:, None]",
            "program, is_real = tl.program_id(1), token < count",
            "wait(OVERLAP)",
        ]
        text, warps = "\n    ".join(head + self.lines) + "\n", 8 if widest > 2048 else 4
        return KernelSource(text, tuple(self.inputs), tuple(self.tables), tokens, tiles, warps)

    def _write_branch(self, first: int, size: int, width: int, outputs: list[int]) -> int:
        """Write the programs from the `first` on, which compute outputs of one size. Returns their count."""
        tiles, self._names = parts(size, width), {}
        self.lines.append(f"if (program >= {first}) & (program < {first + tiles}):")
        self._tile = self._let(f"program - {first}")
        every = np.arange(tiles * width).reshape(tiles, width)
        live = every < size
        for base in outputs:
            value = self._value(base, every * live, live, len(self.body))
            at = f"out{base} + token * {size} + {self._index(every, live)}"
            self.lines.append(f"    tl.store({at}, {value}, mask=is_real & {self._mask(live)})")
        return tiles

    def _tile_width(self, output: int) -> int:
        """Return the length of the reduction that an output depends on, or else a part of its last axis."""
        needed, size = {output}, self.sizes[output]
        for name, result, inputs in reversed(self.body):
            if result.base in needed:
                if name in REDUCTIONS and result.base != output:
                    if size % inputs[0].shape[-1]:
                        raise CannotFuse
                    return int(inputs[0].shape[-1])
                needed |= {one.base for one in inputs if type(one) is not Number}
        last = max(result.shape[-1] for _, result, _ in self.body if result.base == output)
        last = last if size % last == 0 else size
        common = math.gcd(last, ELEMENTS)
        return last if last <= ELEMENTS else common if common >= 128 or last < size else ELEMENTS

    def _value(self, base: int, offsets: np.ndarray, live: np.ndarray, before: int) -> str:
        """Name these elements of a base, as they are `before` that instruction."""
        writer = next((i for i in reversed(range(before)) if self.body[i][1].base == base), None)
        key = base, writer, live.shape, (offsets * live).tobytes(), live.tobytes()
        if key not in self._names:
            if writer is None:
                self._names[key] = self._load(base, offsets, live)
            else:
                self._names[key] = self._compute(writer, offsets, live)
        return self._names[key]

    def _compute(self, writer: Any, offsets: np.ndarray, live: np.ndarray) -> str:
        """Inline an instruction. What it does not write comes from those before it."""
        name, result, inputs = self.body[writer]
        order = np.full(self.sizes[result.base], -1)
        order[_offsets_of(result)] = np.arange(math.prod(result.shape))
        places = order[offsets * live]
        own, rest = live & (places >= 0), live & (places < 0)
        if not own.any():
            return self._value(result.base, offsets, live, writer)
        if name in REDUCTIONS:
            text = self._reduce(name, inputs[0], places, own, writer)
        else:
            used = inputs[1:] if name in ("copy", "fill") else inputs
            operands = [self._operand(one, places, own, writer) for one in used]
            text = " + ".join(operands) if name == "total" else FUNCTIONS[name].format(*operands)
        value = self._let(f"tl.cast({text}, {TYPES[result.dtype]}).to(tl.float32)")
        if rest.any():
            others = self._value(result.base, offsets, rest, writer)
            value = self._let(f"tl.where({self._mask(own)}, {value}, {others})")
        return value

    def _operand(self, one: Any, places: np.ndarray, live: np.ndarray, before: int) -> str:
        if type(one) is Number:
            return f"number{one.place}"
        return self._value(one.base, _offsets_of(one)[places], live, before)

    def _reduce(
        self, name: str, view: Any, places: np.ndarray, live: np.ndarray, before: int
    ) -> str:
        row, length = np.where(live, places, 0).max(1), view.shape[-1]
        if (live & (places != row[:, None])).any() or length > MAX_WIDTH:
            raise CannotFuse  # the lanes of a tile need different sums
        lanes = live.any(1, keepdims=True).repeat(length, 1)
        terms = self._value(view.base, _offsets_of(view).reshape(-1, length)[row], lanes, before)
        total = f"tl.sum(tl.where({self._mask(lanes)}, {terms}, 0.0), 1, keep_dims=True)"
        return total + (f" / {length}" if name == "mean" else "")

    def _load(self, base: int, offsets: np.ndarray, live: np.ndarray) -> str:
        if base not in self.inputs:
            self.inputs.append(base)
        start, mask = f"in{base}", self._mask(live)
        if size := self.sizes[base]:
            start, mask = f"{start} + token * {size}", f"is_real & {mask}"
        at = f"{start} + {self._index(offsets, live)}"
        return self._let(f"tl.load({at}, mask={mask}, other=0.0).to(tl.float32)")

    def _lane(self, live: np.ndarray) -> str:
        return self._let(f"tl.arange(0, {power_of_two(live.shape[1])})[None, :]")

    def _index(self, offsets: np.ndarray, live: np.ndarray) -> str:
        (tiles, lanes), wanted = np.nonzero(live), offsets[live]

        def slope(along: np.ndarray, across: np.ndarray) -> int:
            other = np.flatnonzero((across == across[0]) & (along != along[0]))[:1]
            return int(((wanted[other] - wanted[0]) // (along[other] - along[0])).sum())

        per_tile, per_lane = slope(tiles, lanes), slope(lanes, tiles)
        first = wanted[0] - per_tile * tiles[0] - per_lane * lanes[0]
        if (first + per_tile * tiles + per_lane * lanes != wanted).any():
            return self._looked_up(offsets * live)
        return self._let(f"{first} + {self._tile} * {per_tile} + {self._lane(live)} * {per_lane}")

    def _mask(self, live: np.ndarray) -> str:
        tiles = np.flatnonzero(live.any(1))
        lanes = np.flatnonzero(live.any(0))
        lane = self._lane(live)
        step, count = lanes[1] - lanes[0] if len(lanes) > 1 else 1, int(live.sum())
        terms = [f"({lane} < {lanes[-1] + 1})"]
        if count == (tiles[-1] - tiles[0] + 1) * len(lanes) and (np.diff(lanes) == step).all():
            terms += [f"({lane} >= {lanes[0]})"] * bool(lanes[0])
            terms += [f"({lane} % {step} == {lanes[0] % step})"] * bool(step > 1)
            tile = f"{self._tile} + {lane} * 0"  # the interpreter cannot broadcast a scalar's truth
            if len(tiles) < len(live):
                terms.append(f"({tile} >= {tiles[0]}) & ({tile} <= {tiles[-1]})")
        elif live.ravel()[:count].all():  # the last tile is not full
            terms.append(f"({self._tile} * {live.shape[1]} + {lane} < {count})")
        else:
            terms = [f"{self._looked_up(live)} > 0"]
        return self._let(" & ".join(terms))

    def _looked_up(self, values: np.ndarray) -> str:
        """Read a table where no formula fits, as in an interleaved RoPE."""
        if (key := ("table", values.shape, values.tobytes())) not in self._names:
            lane, width, table = self._lane(values), values.shape[1], f"table{len(self.tables)}"
            self.tables.append(values.astype(np.int32))
            at = f"{table} + {self._tile} * {width} + {lane}"
            self._names[key] = self._let(f"tl.load({at}, mask={lane} < {width}, other=0)")
        return self._names[key]

    def _let(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"v{len(self.lines)}"
            self.lines.append(f"    {self._names[text]} = {text}")
        return self._names[text]


def _offsets_of(view: View) -> np.ndarray:
    axes = zip(np.indices(view.shape, sparse=True), view.strides, strict=True)
    start = np.full(view.shape, view.offset)
    return sum((axis * stride for axis, stride in axes), start).ravel()
