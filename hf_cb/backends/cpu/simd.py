"""Vectors of float32 for Numba, whose own vectoriser does not keep a tile of sums in registers.

A vector may have any constant width; LLVM splits it into the processor's registers. Memory is addressed by pointers
to float32 or bfloat16, and nothing checks bounds: the callers check shapes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Pointer = Any  # Numba's, which exists only inside a kernel

LANES = 16
# A register's width, and that of a tile of sums: six rows fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
_REGISTER, PANEL = (16, 64) if binding.get_host_cpu_features().get("avx512f") else (8, 16)
LOWEST = -1e30  # stands in for a softmax's best score so far, where -inf would give NaN

_F32, _I32 = ir.FloatType(), ir.IntType(32)
inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any], parallel: bool = True) -> Any:
    """Compiled on first use, and kept on disk if there is a place for it."""
    try:
        return numba.njit(parallel=parallel, error_model="numpy", cache=True)(function)
    except RuntimeError:
        return numba.njit(parallel=parallel, error_model="numpy")(function)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.width))


def _operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, result type, *values)`. `result` gives its type from the arguments'."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, context.get_value_type(signature.return_type), *values)
            return context.get_dummy_value() if signature.return_type is types.none else value

        typers = [
            lambda _, a: (result(a)(a), generate),
            lambda _, a, b: (result(a, b)(a, b), generate),
            lambda _, a, b, c: (result(a, b, c)(a, b, c), generate),
        ]
        typer = typers[emit.__code__.co_argcount - 3]
        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


def _same(vector: Any, *_: Any) -> Any:
    return vector


def _of_width(*arguments: Any) -> Vector:
    return Vector(arguments[-1].literal_value)


def _at(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, element: ir.Type, count: int
) -> ir.Value:
    return builder.bitcast(
        builder.gep(pointer, [index]), ir.VectorType(element, count).as_pointer()
    )


def _ints(value: int, count: int) -> Any:
    return ir.Constant(ir.VectorType(_I32, count), [value] * count)


def _llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.{name}.v{values[-1].type.count}f32"
    )
    return builder.call(function, values, fastmath=("reassoc", "nsz") if "reduce" in name else ())


@_operation(lambda address: types.CPointer(types.float32))
def floats(builder: ir.IRBuilder, result: ir.Type, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, result)


@_operation(
    lambda address, is_half: types.CPointer(
        types.uint16 if is_half.literal_value else types.float32
    )
)
def pointer(
    builder: ir.IRBuilder, result: ir.Type, address: ir.Value, is_half: ir.Value
) -> ir.Value:
    """To bfloat16 or to float32."""
    return builder.inttoptr(address, result)


@_operation(lambda address: types.CPointer(types.uint32))
def words(builder: ir.IRBuilder, result: ir.Type, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, result)


@_operation(_same)
def advance(builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, count: ir.Value) -> ir.Value:
    return builder.gep(pointer, [count])


@_operation(lambda counter: types.int64)
def claim(builder: ir.IRBuilder, result: ir.Type, counter: ir.Value) -> ir.Value:
    """The next number of a counter that threads share. One that is slowed down then takes less of the work."""
    return builder.zext(builder.atomic_rmw("add", counter, _I32(1), "monotonic"), result)


def _widen(builder: ir.IRBuilder, loaded: ir.Value, result: ir.Type) -> ir.Value:
    """bfloat16 is the upper half of a float32."""
    if getattr(loaded.type, "element", loaded.type) == _F32:
        return loaded
    if isinstance(result, ir.VectorType):
        bits = builder.zext(loaded, ir.VectorType(_I32, result.count))
        return builder.bitcast(builder.shl(bits, _ints(16, result.count)), result)
    return builder.bitcast(builder.shl(builder.zext(loaded, _I32), _I32(16)), result)


@_operation(_of_width)
def load(
    builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, index: ir.Value, width: ir.Value
) -> ir.Value:
    element = pointer.type.pointee
    return _widen(
        builder, builder.load(_at(builder, pointer, index, element, result.count), align=2), result
    )


@_operation(lambda pointer, index: types.float32)
def load_one(
    builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, index: ir.Value
) -> ir.Value:
    return _widen(builder, builder.load(builder.gep(pointer, [index])), result)


@_operation(_of_width)
def load_panel(
    builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, index: ir.Value, width: ir.Value
) -> ir.Value:
    """Like `load`, but bfloat16 lanes `i` and `i + width / 2` lie side by side: they unpack with one instruction."""
    if pointer.type.pointee == _F32:
        return builder.load(_at(builder, pointer, index, _F32, result.count), align=4)
    half = result.count // 2
    pairs = builder.load(_at(builder, pointer, index, _I32, half), align=4)
    low, high = builder.shl(pairs, _ints(16, half)), builder.and_(pairs, _ints(-65536, half))
    return builder.bitcast(_pick(builder, low, high, range(result.count)), result)


@_operation(lambda *_: types.none)
def store(
    builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, index: ir.Value, vector: ir.Value
) -> None:
    builder.store(vector, _at(builder, pointer, index, _F32, vector.type.count), align=4)


@_operation(lambda *_: types.none)
def prefetch(builder: ir.IRBuilder, result: ir.Type, pointer: ir.Value, index: ir.Value) -> None:
    """Into the second-level cache. Any address is safe."""
    address = builder.bitcast(builder.gep(pointer, [index]), ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(2), _I32(1)])


def _spread(builder: ir.IRBuilder, number: ir.Value, result: ir.Type) -> ir.Value:
    if isinstance(number.type, ir.VectorType):
        return number
    if number.type != _F32:
        number = (builder.sitofp if isinstance(number.type, ir.IntType) else builder.fptrunc)(
            number, _F32
        )
    first = builder.insert_element(ir.Constant(result, ir.Undefined), number, _I32(0))
    return builder.shuffle_vector(first, first, _ints(0, result.count))


@_operation(_of_width)
def splat(builder: ir.IRBuilder, result: ir.Type, number: ir.Value, width: ir.Value) -> ir.Value:
    return _spread(builder, number, result)


@_operation(_same)
def fma(builder: ir.IRBuilder, result: ir.Type, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`a * b + c`. Here and below, all arguments but the first may be numbers."""
    return _llvm(
        builder, "fmuladd", result, a, _spread(builder, b, result), _spread(builder, c, result)
    )


@_operation(_same)
def maximum(builder: ir.IRBuilder, result: ir.Type, a: ir.Value, b: ir.Value) -> ir.Value:
    """Keeps a NaN of `a`."""
    b = _spread(builder, b, result)
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@_operation(_same)
def unless_negative(
    builder: ir.IRBuilder, result: ir.Type, a: ir.Value, test: ir.Value, otherwise: ir.Value
) -> ir.Value:
    is_negative = builder.fcmp_ordered("<", test, ir.Constant(result, None))
    return builder.select(is_negative, _spread(builder, otherwise, result), a)


@_operation(lambda vector: types.float32)
def total(builder: ir.IRBuilder, result: ir.Type, vector: ir.Value) -> ir.Value:
    return _llvm(builder, "vector.reduce.fadd", result, _F32(-0.0), vector)


def _pick(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
    """Lanes of `a`, numbered on into `b`."""
    chosen = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(chosen)), chosen))


@_operation(lambda *_: Vector(4))
def four_dots(
    builder: ir.IRBuilder, result: ir.Type, vector: ir.Value, pointer: ir.Value, index: ir.Value
) -> ir.Value:
    """Of `vector` with the four rows that start at `index`. Summing across lanes is slow, so the four share it."""
    width, zeros = vector.type.count, ir.Constant(vector.type, None)

    def registers(whole: ir.Value) -> list[ir.Value]:
        lanes = [
            [min(start + i, width) for i in range(_REGISTER)]
            for start in range(0, width, _REGISTER)
        ]
        return [_pick(builder, whole, zeros, some) for some in lanes]

    def add_neighbours(
        a: ir.Value, b: ir.Value
    ) -> ir.Value:  # within each four lanes, where shuffles are cheap
        even = [
            four + i for four in range(0, _REGISTER, 4) for i in (0, 2, _REGISTER, _REGISTER + 2)
        ]
        return builder.fadd(_pick(builder, a, b, even), _pick(builder, a, b, (i + 1 for i in even)))

    sums = []
    for row in range(4):
        address = _at(
            builder,
            pointer,
            builder.add(index, index.type(row * width)),
            pointer.type.pointee,
            width,
        )
        first, *rest = zip(
            registers(vector),
            registers(_widen(builder, builder.load(address, align=2), vector.type)),
            strict=True,
        )
        sums.append(
            reduce(
                lambda so_far, pair: _llvm(builder, "fmuladd", so_far.type, *pair, so_far),
                rest,
                builder.fmul(*first),
            )
        )
    mixed = add_neighbours(add_neighbours(*sums[:2]), add_neighbours(*sums[2:]))
    return reduce(
        builder.fadd,
        [_pick(builder, mixed, mixed, range(i, i + 4)) for i in range(0, _REGISTER, 4)],
    )


@_operation(lambda vector: types.float32)
def largest(builder: ir.IRBuilder, result: ir.Type, vector: ir.Value) -> ir.Value:
    return _llvm(builder, "vector.reduce.fmax", result, vector)


@_operation(_same)
def _low_bits_as_exponent(builder: ir.IRBuilder, result: ir.Type, vector: ir.Value) -> ir.Value:
    bits = builder.bitcast(vector, ir.VectorType(_I32, result.count))
    return builder.bitcast(builder.shl(bits, _ints(23, result.count)), result)


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    @_operation(_same)
    def arithmetic(builder: ir.IRBuilder, result: ir.Type, a: ir.Value, b: ir.Value) -> ir.Value:
        return getattr(builder, instruction)(a, _spread(builder, b, result))

    overload(symbol, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: arithmetic(a, b)) if isinstance(a, Vector) else None
    )


for _pair in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_arithmetic(*_pair)

_ROUNDER = np.float32(
    1.5 * 2**23 + 127
)  # adding it leaves the nearest integer, plus the exponent's bias, in low bits


@inline
def exp(x: Any) -> Any:
    """For `x` up to 88, within about one unit in the last place: a power of two, times a Taylor series of the rest."""
    bounded = maximum(x, -87.0)
    rounded = fma(bounded, 1.4426950408889634, _ROUNDER)
    power = rounded - _ROUNDER
    r = fma(
        power, 2.12194440e-4, fma(power, -0.693359375, bounded)
    )  # ln 2 in two parts, the first exact
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return unless_negative(series * _low_bits_as_exponent(rounded), x + 87.0, 0.0)


@inline
def silu(x: Any) -> Any:
    return unless_negative(x / (exp(x * -1.0) + 1.0), x + 88.0, 0.0)  # below that, exp overflows
