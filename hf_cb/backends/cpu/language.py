"""The language of kernels, which are Python functions that write LLVM's instructions as they run.

A `Value` stands for a number that only the kernel will know, so it takes `loop` and `when`.
Python's own `for` and `if` act while compiling: they unroll, and choose. Nothing checks bounds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
_ELEMENTS = {
    torch.float32: FLOAT,
    torch.bfloat16: INT16,
    torch.int8: INT8,
    torch.int64: INT64,
    torch.int32: INT32,
}


class _BFloat(ir.Type):
    width = 16

    def __str__(self) -> str:
        return "bfloat"

    __repr__ = __str__


BFLOAT = _BFloat()


class _Writing(threading.local):
    builder: ir.IRBuilder


writing = _Writing()


def _operator(whole: str, real: str = "", swapped: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Number) -> Value:
        a, b = _alike(other, self) if swapped else _alike(self, other)
        return Value(getattr(writing.builder, real if _is_float(a) else whole)(a, b))

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def compare(self: Value, other: Number) -> Value:
        (a, b), builder = _alike(self, other), writing.builder
        return Value((builder.fcmp_ordered if _is_float(a) else builder.icmp_signed)(symbol, a, b))

    return compare


class Value:
    """An int64, a truth, or a vector. A lone float is a vector of one lane, and fits any other."""

    def __init__(self, raw: ir.Value) -> None:
        self._raw = raw

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def lanes(self) -> int:
        return int(self._raw.type.count)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swapped=True)
    __mod__, __lshift__, __rshift__ = _operator("urem"), _operator("shl"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("only the kernel knows this value; use `when` or `where`")

    def any(self) -> Value:
        """Tell whether any lane of a vector of truths is true."""
        return Value(writing.builder.bitcast(self.raw, ir.IntType(self.lanes))).differs(0)

    def as_type(self, element: ir.Type) -> Value:
        """Read the same bits as a vector of other elements."""
        bits = self.lanes * getattr(self._raw.type.element, "width", 32)
        kind = ir.VectorType(element, bits // getattr(element, "width", 32))
        return Value(writing.builder.bitcast(self.raw, kind))

    def converted(self, instruction: str, element: ir.Type) -> Value:
        convert = getattr(writing.builder, instruction)
        return Value(convert(self.raw, ir.VectorType(element, self.lanes)))

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Make a vector of these lanes, which are numbered on into `other`."""
        chosen, raw = list(lanes), self.raw
        order = ir.Constant(ir.VectorType(INT32, len(chosen)), chosen)
        second = raw if other is None else other.raw
        return Value(writing.builder.shuffle_vector(raw, second, order))


Number = Value | int | float


class Variable(Value):
    """A value that the kernel can `set` again, as in a loop."""

    def __init__(self, first: Value | int) -> None:
        super().__init__(_alike(first)[0])
        self._place = _on_stack(self._raw.type, 1)
        self.set(first)

    @property
    def raw(self) -> ir.Value:
        return writing.builder.load(self._place)

    def now(self) -> Value:
        return Value(self.raw)

    def set(self, value: Number) -> None:
        writing.builder.store(_alike(value, Value(self._raw))[0], self._place)


@dataclass(frozen=True)
class Pointer:
    """A typed address. A load widens bfloat16 and int8 to float32, and a store rounds to bfloat16."""

    address: Value
    dtype: torch.dtype = torch.float32

    def __add__(self, count: Value | int) -> Pointer:
        return Pointer(self.address + count * self.dtype.itemsize, self.dtype)

    def __getitem__(self, index: Value | int) -> Value:
        if self.dtype is torch.int64:
            return Value(writing.builder.load((self + index).to(INT64)))
        return (self + index).load(1)

    def to(self, kind: ir.Type) -> ir.Value:
        return writing.builder.inttoptr(self.address.raw, kind.as_pointer())

    def load(self, lanes: int) -> Value:
        kind = ir.VectorType(_ELEMENTS[self.dtype], lanes)
        loaded = Value(writing.builder.load(self.to(kind), align=1))
        if self.dtype is torch.int8:
            return loaded.converted("sitofp", FLOAT)
        if self.dtype is torch.bfloat16:  # it is the upper half of a float32
            return (loaded.converted("zext", INT32) << 16).as_type(FLOAT)
        return loaded

    def store(self, value: Value) -> None:
        """Write a vector, or one int64."""
        if self.dtype is torch.bfloat16:
            value = bfloat16_bits(value).converted("trunc", INT16)
        raw = value.raw
        writing.builder.store(raw, self.to(raw.type), align=2)

    def increment(self) -> Value:
        """Add one to an int64, atomically, and return what it was."""
        return Value(writing.builder.atomic_rmw("add", self.to(INT64), INT64(1), "monotonic"))

    def prefetch(self) -> None:
        """Fetch a line into the second-level cache. Any address is safe."""
        call("llvm.prefetch.p0", ir.VoidType(), self.to(INT16), INT32(0), INT32(2), INT32(1))


def bfloat16_bits(value: Value) -> Value:
    """Round floats as PyTorch does. Each result is the lower half of an int32."""
    bits = value.as_type(INT32)
    return where(value.equals(value), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)


def scratch(count: Value | int) -> Pointer:
    """Allocate floats on the thread's stack. Within a loop, their number must be known beforehand."""
    return Pointer(Value(writing.builder.ptrtoint(_on_stack(FLOAT, count), INT64)))


def integer(number: Value | int) -> Value:
    return Value(_alike(number)[0])


def floats(number: Number, lanes: int = 1) -> Value:
    """Put a number into every lane, as a float."""
    zeros = Value(ir.Constant(ir.VectorType(FLOAT, lanes), None))
    if isinstance(number, Value) and number.raw.type == INT64:
        one = ir.VectorType(INT64, 1)
        number = Value(writing.builder.bitcast(number.raw, one)).converted("sitofp", FLOAT)
    return Value(_alike(number, zeros)[0])


def where(condition: Value, then: Number, otherwise: Number) -> Value:
    return Value(writing.builder.select(condition.raw, *_alike(then, otherwise)))


def minimum(a: Value, b: Number) -> Value:
    """Return the smaller in each lane. A NaN in `a` is kept."""
    return where(a > b, b, a)


def maximum(a: Value, b: Number) -> Value:
    """Return the larger in each lane. A NaN in `a` is kept."""
    return where(a < b, b, a)


def fma(a: Value, b: Number, c: Number) -> Value:
    """Compute `a * b + c`."""
    return intrinsic("fmuladd", a, b, c)


def intrinsic(name: str, *numbers: Number) -> Value:
    raws = _alike(*numbers)
    return call(f"llvm.{name}.v{raws[0].type.count}f32", raws[0].type, *raws)


def call(function: str | Value, result: ir.Type, *arguments: ir.Value) -> Value:
    """Call one of LLVM's functions by its name, or any by its address."""
    builder = writing.builder
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    if isinstance(function, Value):
        return Value(builder.call(builder.inttoptr(function.raw, kind.as_pointer()), arguments))
    if function not in builder.module.globals:
        ir.Function(builder.module, kind, function)
    return Value(builder.call(builder.module.globals[function], arguments))


def when(condition: Value) -> AbstractContextManager[Any]:
    return writing.builder.if_then(condition.raw)


def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    builder = writing.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    index = Variable(start)
    for _ in as_long_as(lambda: index < stop):
        yield index.now()
        index.set(index + step)


def _on_stack(kind: ir.Type, count: Value | int) -> ir.Value:
    with nullcontext() if isinstance(count, Value) else writing.builder.goto_entry_block():
        place = writing.builder.alloca(kind, integer(count).raw)
    place.align = 64
    return place


def _is_float(raw: ir.Value) -> bool:
    return bool(getattr(raw.type, "element", None) == FLOAT)


def _alike(*numbers: Number) -> list[ir.Value]:
    """Convert all to the type of the widest."""
    raws = [number.raw if isinstance(number, Value) else number for number in numbers]
    kinds = [raw.type for raw in raws if isinstance(raw, ir.Value)]
    kind = max(kinds, key=lambda kind: getattr(kind, "count", 0), default=INT64)

    def fitted(raw: Any) -> ir.Value:
        if isinstance(raw, ir.Value):
            return raw if raw.type == kind else Value(raw).pick([0] * kind.count).raw
        if not isinstance(kind, ir.VectorType):
            return ir.Constant(kind, raw)
        return ir.Constant(kind, [float(raw) if kind.element == FLOAT else raw] * kind.count)

    return list(map(fitted, raws))
