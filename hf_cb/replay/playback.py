"""Runs a recording on the weights, buffers and cache of one run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
import torch

from ..backends.base import has_distances
from ..backends.cpu import halves, product
from ..backends.cpu.program import Program
from ..backends.cpu.tables import Heads, Tables, tables_of
from ..backends.traces import CannotReplay, leaves, replaced
from ..cache import Pools
from ..cache.memory import free_bytes
from ..cache.pools import HeadForm, LayerForm
from ..core.source import Visibility
from ..scheduling.block_table import BlockTable
from .lowering import Count, Lowered, Slot, Step, Variant
from .recorder import Buffer, Constant, Operation, View

CPU = torch.device("cpu")


class Playback:
    """Checks all that the kernels rely on before they run.

    A tensor of the model's that has not the form of the recorded one raises `CannotReplay`, here or
    in any method. Keys that were cached in another form raise a `ValueError`.
    """

    def __init__(self, lowered: Lowered, held: list[torch.Tensor]) -> None:
        """`held` are the model's tensors, as the recorder had them."""
        if len(held) != len(lowered.recording.held):
            raise CannotReplay
        self.lowered, self.held = lowered, list(held)
        self.constants: dict[Constant, torch.Tensor] = {}
        self.memory: dict[Hashable, torch.Tensor] = {}  # of the slots
        self.values: dict[Hashable, int] = {}  # of the programs' late arguments
        self.halved: frozenset[Constant] = frozenset()
        self._capacity: dict[Count, int] = {"tokens": -1, "wanted": -1}
        self._linked: set[Variant] = set()
        for constant, tensor in zip(lowered.recording.held, held, strict=True):
            assert isinstance(constant.source, int)
            if tensor is not held[constant.source]:  # the two were tied
                raise CannotReplay
            self._bind(constant, tensor)

    def hold_first(self, tensors: list[torch.Tensor]) -> None:
        """In the place of the first ones. No constant may have been made from those."""
        for index, tensor in enumerate(tensors):
            if tensor is not self.held[index]:
                self._linked.clear()
                self._bind(self.lowered.recording.held[index], tensor)
                self.held[index] = tensor

    def _bind(self, constant: Constant, tensor: torch.Tensor) -> None:
        """Keep a view of our own, whose form and memory outlast an assignment to `tensor.data`."""
        if constant.form and not constant.form.fits(tensor, self.lowered.free_axes.get(constant)):
            raise CannotReplay
        self.constants[constant] = tensor.detach()

    def use_halves(self, copies: dict[Constant, torch.Tensor]) -> None:
        """`copies` are kept from run to run. They are compared with the weights, so none is stale."""
        weights = {
            w: self._value(w) for w in self.lowered.weights if halves.may_halve(self._value(w))
        }
        self.halved = frozenset()
        new = {
            name: weight
            for name, weight in weights.items()
            if name not in copies or not halves.is_room_for(copies[name], weight)
        }
        if sum(weight.nbytes for weight in new.values()) > free_bytes(CPU) * 0.8:
            return
        copies |= zip(new, halves.room_for(list(new.values())), strict=True)
        exact = halves.refresh(list(weights.values()), [copies[name] for name in weights])
        self.halved = frozenset(
            name for name, is_exact in zip(weights, exact, strict=True) if is_exact
        )
        for name in copies.keys() - self.halved:
            del copies[name]
        self.memory |= {("half", name): copy for name, copy in copies.items()}  # for our lifetime
        self.values |= {("half", name): copy.data_ptr() for name, copy in copies.items()}

    def run(
        self,
        block_table: Callable[[Visibility], BlockTable],
        pools: Pools,
        ids: list[int],
        positions: list[int],
        wanted: list[int],
    ) -> torch.Tensor:
        """The logits of the `wanted` tokens, among which are all rows, first."""
        recording, tokens = self.lowered.recording, np.arange(len(ids))
        if wanted and wanted[-1] >= len(wanted):
            tokens = np.concatenate([wanted, np.delete(tokens, wanted)])
        self._make_room({"tokens": len(ids), "wanted": len(wanted)})
        for view, numbers in (recording.ids, ids), (recording.positions, positions):
            self._memory_of(view).numpy().view(np.int64)[: len(ids)] = np.take(numbers, tokens)
        tables = self._find_cache(block_table, pools, tokens)
        for part in self._programs():
            if isinstance(part, Program):
                part.run(self.values)
            else:
                self._by_pytorch(part)
        del tables  # the kernels knew only their addresses
        return self._tensor(recording.logits, len(wanted))

    def _programs(self) -> list[Program | Step]:
        few = (count for count in self._capacity if self.values[count] <= product.FEW_ROWS)
        variant = Variant(frozenset(few), self.halved)
        parts = self.lowered.programs(variant)
        if variant not in self._linked:
            names = (name for part in parts if isinstance(part, Program) for name in part.names)
            self.values |= {n: self._value(n).data_ptr() for n in names if isinstance(n, Constant)}
            self._linked.add(variant)
        return parts

    def _make_room(self, counts: dict[Count, int]) -> None:
        for name, count in counts.items():
            if count > self._capacity[name]:
                for slot in {slot for slot in self.lowered.slots.values() if slot.tokens == name}:
                    self._allocate(slot, count * slot.token_bytes)
                if name == "tokens":
                    self._allocate("laid out", product.room_for(count, self.lowered.depth))
                self._capacity[name] = count
            self.values[name] = count
        logits = self._slot_of(self.lowered.recording.logits)  # they are the caller's to keep
        self._allocate(logits, counts["wanted"] * logits.token_bytes)

    def _allocate(self, name: Hashable, size: int) -> None:
        self.memory[name] = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.values[name] = self.memory[name].data_ptr()

    def _find_cache(
        self, block_table: Callable[[Visibility], BlockTable], pools: Pools, tokens: np.ndarray
    ) -> object:
        values, built = self.values, dict[Hashable, tuple[Tables, np.ndarray]]()
        for (index, window, heads, *_, bias), count in self.lowered.attentions:
            seen = block_table(window)
            if bias:
                if not has_distances(self._value(bias), seen):
                    raise CannotReplay
                values["distances", bias] = self._value(bias).shape[1]
            if (name := (window, heads, count)) not in built:
                same = window, heads, values[count]
                if same not in built:
                    tables = tables_of(seen, heads, tokens, values[count])
                    built[same] = tables, tables.header()
                built[name] = built[same]
                values[name] = built[name][1].ctypes.data
            layer = pools.layer_of(index, seen, _layer_form(heads))
            slots = layer.keys.shape[1]
            if seen.tokens != len(tokens) or seen.end > slots:
                raise CannotReplay
            values["keys", index] = layer.keys.data_ptr()
            values["values", index] = layer.values.data_ptr()
            values["slots", index] = slots
        return built

    def _by_pytorch(self, step: Step) -> None:
        assert isinstance(step.operation, Operation)
        function, arguments, keywords, results = step.operation
        count = self.values[step.count]

        def tensor(thing: View | Constant) -> torch.Tensor:
            return self._tensor(thing, count) if isinstance(thing, View) else self._value(thing)

        arguments, keywords = replaced((arguments, keywords), View | Constant, tensor)
        for view, result in zip(results, leaves(function(*arguments, **keywords)), strict=True):
            tensor(view).copy_(result)

    def _tensor(self, view: View, count: int) -> torch.Tensor:
        if isinstance(view.base, Constant):
            return self._value(view.base)
        shape, strides = list(view.shape), list(view.strides)
        shape[view.axis or 0], strides[view.axis or 0] = count, view.base.size
        return self._memory_of(view).view(view.dtype).as_strided(shape, strides, view.offset)

    def _slot_of(self, view: View) -> Slot:
        assert isinstance(view.base, Buffer)
        return self.lowered.slots[view.base]

    def _memory_of(self, view: View) -> torch.Tensor:
        return self.memory[self._slot_of(view)]

    def _value(self, constant: Constant) -> torch.Tensor:
        if constant not in self.constants:
            assert callable(constant.source)
            given = replaced((constant.arguments, constant.keywords), Constant, self._value)
            results = list(leaves(constant.source(*given[0], **given[1])))
            self._bind(constant, results[constant.part])
        return self.constants[constant]


@cache
def _layer_form(heads: Heads) -> LayerForm:
    parts = (
        HeadForm(heads.shared, dim, heads.dtype, CPU) for dim in (heads.key_dim, heads.value_dim)
    )
    return LayerForm(*parts)
