"""The recurrent state of hybrid models, in a pool of slots that are written once.

A pass reads each row's state from one slot, and writes the next to another. So a step that fails has
spoilt nothing, and rows that go on from one prompt all read the same slot. Nothing is ever copied
but for a pool that changes its size.
"""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..core.lazy import cached_property
from .memory import empty, upload

MIN_SHRUNK = 32  # slots; a few rows with drafts need nearly as many


class State:
    """A handle on one row's state, in all layers, at one position. Its slot is free once nobody holds it."""

    def __init__(self, slot: int, freed: list[int]) -> None:
        self.slot, self._freed = slot, freed

    def __del__(self) -> None:
        self._freed.append(self.slot)


class StatePool:
    """A `[slots, ...]` tensor for each recurrent op. Slot 0 stays zero, for new prompts."""

    def __init__(self) -> None:
        self.layers: dict[int, torch.Tensor] = {}
        self.size = 1
        self.expected = 0  # slots, to which it grows at once, since growing copies all
        self._free: list[int] = []  # a heap, so that the same memory is used again
        self._freed: list[int] = []  # since the last `take`
        self._held: weakref.WeakSet[State] = weakref.WeakSet()

    @property
    def slot_bytes(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers.values())

    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers.values())

    def take(self, count: int) -> list[State]:
        """Hand out free slots."""
        while self._freed:
            heapq.heappush(self._free, self._freed.pop())
        if count > len(self._free):
            needed, expected = self.size + count - len(self._free), self.expected
            size = expected if expected >= needed else needed + self.size // 4
            self.expected = 0  # it may be more than there is memory for
            for index, layer in self.layers.items():
                if len(layer) < size:
                    larger = empty((size, *layer.shape[1:]), layer.dtype, layer.device)
                    larger[: self.size] = layer[: self.size]
                    self.layers[index] = larger
            self._free, self.size = [*self._free, *range(self.size, size)], size
        states = [State(heapq.heappop(self._free), self._freed) for _ in range(count)]
        self._held.update(states)
        return states

    def is_bloated(self, jobs: int) -> bool:
        """Whether three quarters of it are more than so many jobs could use."""
        return self.size > max(4 * (len(self._held) + 2 * jobs), MIN_SHRUNK)

    def shrink(self) -> None:
        """Give back the memory of all free slots."""
        held = sorted(self._held, key=lambda state: state.slot)
        slots = np.array([0, *(state.slot for state in held)])
        self.layers = {i: layer[upload(slots, layer.device)] for i, layer in self.layers.items()}
        self._free, self._freed[:], self.size = [], [], len(slots)
        for slot, state in enumerate(held, 1):
            state.slot = slot

    def layer(
        self, index: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Return an op's tensor, which is allocated on first use. Raises if a slot has another form."""
        if index not in self.layers:
            layer = empty((self.size, *shape), dtype, device)
            layer[0] = 0
            self.layers[index] = layer
        layer = self.layers[index]
        if (layer.shape[1:], layer.dtype, layer.device) != (shape, dtype, device):
            raise ValueError(
                f"recurrent layer {index} now has a state of the shape {list(shape)}, in {dtype} on "
                f"{device}, but the running requests began with another; undo that change, or call reset()"
            )
        return layer


class Transition(NamedTuple):
    """One segment of a pass, which goes from the state in the slot `source` to that in `target`."""

    first: int  # among the tokens of the pass
    last: int
    source: int
    target: int


class StateTable:
    """The transitions of one pass. A prompt's source may be the target of an earlier one."""

    def __init__(self, transitions: Sequence[Transition], rows: int) -> None:
        """Take the first `rows` transitions to have one token each, and not to depend on each other."""
        self.transitions, self.rows = transitions, rows
        self._slots: dict[torch.device, tuple[torch.Tensor, ...]] = {}

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.array(self.transitions, np.int64).reshape(-1, len(Transition._fields))

    def in_place(self) -> StateTable:
        """Make the table of a burst's later steps, in which each row stays in the slot that it has reached."""
        return StateTable(
            [transition._replace(source=transition.target) for transition in self.transitions],
            self.rows,
        )

    def slots_of_rows(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Return the rows' sources and their targets."""
        if device not in self._slots:
            slots = np.ascontiguousarray(self.numbers[: self.rows, 2:].T)
            self._slots[device] = upload(slots, device).unbind()
        return self._slots[device]
