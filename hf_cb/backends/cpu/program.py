"""Programs: lists of kernels that all of PyTorch's threads go through, with no Python between them."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from . import openmp
from .compiler import Processor, compiled, digest_of, processor
from .language import (
    INT32,
    INT64,
    Pointer,
    Value,
    Variable,
    as_long_as,
    call,
    loop,
    maximum,
    minimum,
    when,
    writing,
)

_HEAD = 4  # numbers before a stage's arguments: its length, kernel, `waits`, and a shared counter


@dataclass(frozen=True, slots=True)
class Late:
    """An argument that is known only when the program runs: the value of that name, plus `offset`."""

    name: Hashable
    offset: int = 0

    def __add__(self, offset: int) -> Late:
        return Late(self.name, self.offset + offset)


Argument = int | Late


class Stage(NamedTuple):
    """One call of a kernel, which every thread makes."""

    kernel: int
    arguments: Sequence[Argument]
    waits: bool = True  # for every thread to have left the stages before it


@dataclass(frozen=True)
class Team:
    """The threads of a stage, as one of them sees it."""

    stage: Pointer
    thread: Value
    threads: Value

    def argument(self, index: Value | int) -> Value:
        return self.stage[_HEAD + index]

    def arguments(self, record: Any) -> Any:
        """Read the stage's first arguments into the named tuple from which they came."""
        return record._make(map(self.argument, range(len(record._fields))))

    def share(self, units: Value, turns: int) -> Iterator[tuple[Value, Value]]:
        """Go through this thread's units of work, each with its next, so that it can fetch ahead.

        A thread comes for more about `turns` times, so one that is slowed down does less.
        """
        size = maximum(units // (self.threads * turns), 1)
        start, counter = Variable(self.thread * size), self.stage + (_HEAD - 1)
        for _ in as_long_as(lambda: start < units):
            end = minimum(start + size, units)
            for unit in loop(start.now(), end):
                start.set(unit + 1)
                with when(start.equals(end)):
                    start.set((counter.increment() + self.threads) * size)
                yield unit, minimum(start.now(), units - 1)


def kernel(body: Callable[..., None], **fixed: Hashable) -> int:
    """Compile `body(team, *arguments, **fixed)` for these `fixed` values, and return its address."""
    return _kernel(body, processor(), *fixed.items())


@cache
def _kernel(body: Callable[..., None], _: Processor, *fixed: tuple[str, Hashable]) -> int:
    def write(stage: Value, thread: Value, threads: Value) -> None:
        team = Team(Pointer(stage, torch.int64), thread, threads)
        count = len(inspect.signature(body).parameters) - len(fixed) - 1
        body(team, *map(team.argument, range(count)), **dict(fixed))

    source = Path(body.__code__.co_filename)  # it may lie outside this folder
    return compiled(write, 3, (digest_of(source), body.__name__, fixed))


class Program:
    """Stages that run in order, in one parallel region."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        numbers: list[Argument] = [*openmp.team_functions()]
        for index, (address, arguments, waits) in enumerate(stages):
            numbers += [_HEAD + len(arguments), address, bool(waits and index), 0, *arguments]
        numbers.append(0)
        self.names = list(dict.fromkeys(n.name for n in numbers if isinstance(n, Late)))
        places = {name: place for place, name in enumerate(self.names, 1)}
        self._places = np.array([places[n.name] if isinstance(n, Late) else 0 for n in numbers])
        offsets = [n.offset if isinstance(n, Late) else n for n in numbers]
        self._numbers = np.array(offsets, np.int64)

    def run(self, values: Mapping[Hashable, int]) -> None:
        """Run it with these values of its `Late` arguments. The caller keeps alive what they point to."""
        late = np.array([0, *map(values.__getitem__, self.names)], np.int64)
        table = self._numbers + late.take(self._places)
        openmp.in_parallel(_walker(), table.ctypes.data)


def float_bits(number: float) -> int:
    """Turn a float into an argument, which `as_float` reads."""
    return int.from_bytes(ctypes.c_float(number), "little")


def as_float(argument: Value) -> Value:
    low = writing.builder.trunc(argument.raw, INT32)
    return Value(writing.builder.bitcast(low, ir.VectorType(ir.FloatType(), 1)))


@cache
def _walker() -> int:
    def walk(address: Value) -> None:
        table = Pointer(address, torch.int64)
        thread, threads = (writing.builder.zext(call(table[i], INT32).raw, INT64) for i in (0, 1))
        at = Variable(3)
        for _ in as_long_as(lambda: table[at] > 0):
            stage = table + at
            with when(stage[2] > 0):
                call(table[2], ir.VoidType())
            call(stage[1], ir.VoidType(), stage.address.raw, thread, threads)
            at.set(at + stage[0])

    return compiled(walk, 1, "walk")
