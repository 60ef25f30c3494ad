"""A playback runs a recording on the weights, buffers and cache of one run."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import torch

from ..backends.cpu import halves, product
from ..backends.cpu.program import Program
from ..cache.memory import free_bytes
from ..model import compat
from ..ops.cpu.base import Binding
from ..ops.errors import CannotReplay
from ..ops.pack import Pack
from ..ops.views import Buffer, Constant, View
from .graph import Node, Operation
from .lowering import SCRATCH, Count, Lowered, Regime, Slot, Step

CHANGED = "its tensors no longer have the forms that were recorded"
CPU = torch.device("cpu")


class Playback:
    """A playback holds the memory of a recording's passes, and checks all that the kernels rely on.

    A tensor of the model's that has not the form of the recorded one raises `CannotReplay`, here or
    in any method. Keys that were cached in another form raise a `ValueError`.
    """

    def __init__(self, lowered: Lowered, held: list[torch.Tensor]) -> None:
        """`held` are the model's tensors, as the recorder had them."""
        if len(held) != len(lowered.recording.held):
            raise CannotReplay(CHANGED)
        self.lowered, self.held = lowered, list(held)
        self.constants: dict[Constant, torch.Tensor] = {}
        self.memory: dict[Hashable, torch.Tensor] = {}  # of the slots
        self.values: dict[Hashable, int] = {}  # of the programs' late arguments
        self.halved: frozenset[Constant] = frozenset()
        self.has_tried_halves = False
        self._capacity: dict[Count, int] = {"tokens": -1, "wanted": -1}
        self._linked: set[Regime] = set()
        for constant, tensor in zip(lowered.recording.held, held, strict=True):
            assert isinstance(constant.source, int)
            if tensor is not held[constant.source]:  # the two were tied
                raise CannotReplay(CHANGED)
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
            raise CannotReplay(CHANGED)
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
            self.has_tried_halves = True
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
        self.has_tried_halves = True

    def run(
        self, pack: Pack, ids: list[int], positions: list[int], wanted: list[int]
    ) -> torch.Tensor:
        """Return the logits of the `wanted` tokens, which begin with all rows, and fill `pack.outputs`."""
        recording, order = self.lowered.recording, np.arange(len(ids))
        if wanted and wanted[-1] >= len(wanted):
            order = np.concatenate([wanted, np.delete(order, wanted)])
        self._make_room({"tokens": len(ids), "wanted": len(wanted)})
        for view, numbers in (recording.ids, ids), (recording.positions, positions):
            self._memory_of(view).numpy().view(np.int64)[: len(ids)] = np.take(numbers, order)
        for name, view in recording.inputs.items():
            self._put(view, pack.inputs[name], order)
        binding = Binding(pack, order, self.values, lambda view: self._value(view.constant), {})
        for kernel, tokens in self.lowered.to_bind:
            kernel.bind(binding, tokens)
        for part in self._programs():
            if isinstance(part, Program):
                part.run(self.values)
            elif isinstance(part.call, Node):
                self._run_node(part.call, self.values[part.count], binding)
            elif part.call:
                self._run_operation(part.call, self.values[part.count])
        pack.outputs |= {name: self._take(view, order) for name, view in recording.outputs.items()}
        return self._tensor(recording.logits, len(wanted))

    def _programs(self) -> list[Program | Step]:
        few = (count for count in self._capacity if self.values[count] <= product.FEW_ROWS)
        regime = Regime(frozenset(few), self.halved)
        parts = self.lowered.programs(regime)
        if regime not in self._linked:
            names = (name for part in parts if isinstance(part, Program) for name in part.names)
            self.values |= {n: self._value(n).data_ptr() for n in names if isinstance(n, Constant)}
            self._linked.add(regime)
        return parts

    def _make_room(self, counts: dict[Count, int]) -> None:
        for name, count in counts.items():
            if count > self._capacity[name]:
                for slot in {slot for slot in self.lowered.slots.values() if slot.tokens == name}:
                    self._allocate(slot, count * slot.token_bytes)
                if name == "tokens":
                    sizes = (kernel.scratch_bytes(count) for kernel in self.lowered.kernels)
                    self._allocate(SCRATCH.name, max(sizes, default=0))
                self._capacity[name] = count
            self.values[name] = count
        logits = self._slot_of(self.lowered.recording.logits)  # they are the caller's to keep
        self._allocate(logits, counts[logits.tokens] * logits.token_bytes)

    def _allocate(self, name: Hashable, size: int) -> None:
        self.memory[name] = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.values[name] = self.memory[name].data_ptr()

    def _run_operation(self, operation: Operation, count: int) -> None:
        function, *given, results = operation
        arguments, keywords = compat.tree_map_only(View, lambda v: self._tensor(v, count), given)
        made = compat.tree_leaves(function(*arguments, **keywords))
        for view, result in zip(results, made, strict=True):
            self._tensor(view, count).copy_(result)

    def _run_node(self, node: Node, count: int, binding: Binding) -> None:
        """Run an op's plain form. Unless it is tokenwise, it gets its tokens in the pack's order."""
        op, arguments, (result,), has_all_tokens = node
        if op.is_tokenwise or not has_all_tokens:
            tensors = (view and self._tensor(view, count) for view in arguments)
            self._tensor(result, count).copy_(op.run(binding.pack, *tensors))
        else:
            tensors = (view and self._take(view, binding.order) for view in arguments)
            self._put(result, op.run(binding.pack, *tensors), binding.order)

    def _take(self, view: View, order: np.ndarray) -> torch.Tensor:
        """Copy all tokens out of a buffer, into the pack's order."""
        tensor = self._tensor(view, len(order))
        if view.axis is None:
            return tensor
        return tensor.index_select(view.axis, torch.from_numpy(order.argsort()))

    def _put(self, view: View, tensor: torch.Tensor, order: np.ndarray) -> None:
        """Copy all tokens from the pack's order into a buffer."""
        ordered = tensor.index_select(view.axis or 0, torch.from_numpy(order))
        self._tensor(view, len(order)).copy_(ordered)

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
            given = constant.arguments, constant.keywords
            arguments, keywords = compat.tree_map_only(Constant, self._value, given)
            results = compat.tree_leaves(constant.source(*arguments, **keywords))
            self._bind(constant, results[constant.part])
        return self.constants[constant]
