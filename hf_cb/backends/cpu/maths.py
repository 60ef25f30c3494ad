"""Functions of vectors for kernels, such as `exp` and sums across lanes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from .language import (
    BFLOAT,
    FLOAT,
    INT32,
    Value,
    call,
    fma,
    integer,
    intrinsic,
    loop,
    maximum,
    minimum,
    where,
)

LOWEST = -1e30  # stands in for a softmax's best score so far, where -inf would give NaN
# Adding this leaves the nearest integer, as an exponent, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def exp(x: Value) -> Value:
    """Compute it as a power of two, times a Taylor series of the rest. It levels off at 88."""
    bounded = minimum(maximum(x, -87.0), 88.0)
    rounded = fma(bounded, 1.4426950408889634, _ROUNDER)
    power = rounded - _ROUNDER
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, bounded))  # ln 2, in two parts
    series = _polynomial(rest, 1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1)
    return where(x < -87.0, 0.0, series * (rounded.as_type(INT32) << 23).as_type(FLOAT))


def softplus(x: Value) -> Value:
    """Compute it from `log(1 + y)`, which for `y` up to 1 is a series in `y / (2 + y)`."""
    y = exp(intrinsic("fabs", x) * -1.0)
    z = y / (y + 2.0)
    return maximum(x, 0.0) + z * _polynomial(z * z, *(2 / n for n in range(15, 0, -2)))


def dot_pairs(a: Value, b: Value, sums: Value) -> Value:
    """Multiply the two bfloat16 in each word, and add both products to the sums."""
    pairs = (vector.as_type(BFLOAT).raw for vector in (a, b))
    return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.raw.type, sums.raw, *pairs)


def sigmoid(x: Value) -> Value:
    return where(x < -88.0, 0.0, 1.0 / (exp(x * -1.0) + 1.0))


def tanh(x: Value) -> Value:
    near_zero = x * _polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
    return where(intrinsic("fabs", x) < 0.3, near_zero, 1.0 - 2.0 / (exp(x + x) + 1.0))


def capped(scores: Value, softcap: Value) -> Value:
    return tanh(scores / softcap) * softcap


def _polynomial(x: Value, first: float, second: float, *rest: float) -> Value:
    result = fma(x, first, second)
    for coefficient in rest:
        result = fma(result, x, coefficient)
    return result


def fold(
    vector: Value, lanes: int = 1, combine: Callable[[Value, Value], Value] = operator.add
) -> Value:
    """Combine its halves until so many lanes are left. Its own are a power of two."""
    while vector.lanes > lanes:
        half = vector.lanes // 2
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector


def four_sums(a: Value, b: Value, c: Value, d: Value) -> Value:
    """Sum each four lanes of each vector, into those four lanes of one result. Shuffles are cheap within them."""

    def neighbours(x: Value, y: Value) -> Value:
        even = [four + i for four in range(0, x.lanes, 4) for i in (0, 2, x.lanes, x.lanes + 2)]
        return x.pick(even, y) + x.pick((i + 1 for i in even), y)

    return neighbours(neighbours(a, b), neighbours(c, d))


def stretches(count: int, most: int) -> Iterator[tuple[Value, int]]:
    """Cover `count` elements with (start, lanes), where lanes are a power of two up to `most`."""
    done = count // most * most
    for start in loop(0, done, most) if done else ():
        yield start, most
    while done < count:
        lanes = 1 << (count - done).bit_length() - 1
        yield integer(done), lanes
        done += lanes


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose four vectors of four lanes."""
    upper, lower = rows[0].pick(range(8), rows[1]), rows[2].pick(range(8), rows[3])
    return [upper.pick(range(column, 16, 4), lower) for column in range(4)]
