"""The playback of a recording on the weights, buffers and cache of one run."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import numpy as np
import torch

from ...model import compat
from ...model.modes import without_autocast
from ...ops.pack import Pack
from ...ops.recording import Node, Operation
from ...ops.steps import Count, Lowered, Step
from ...ops.views import Buffer, Constant, View
from ..base import Forward, Playback, Target
from ..constants import Constants
from . import halves, product
from .kernel import SCRATCH, Binding
from .linking import Linked, ProgramKey, Slot
from .program import Program

# So many narrow passes earn back the pass over all weights that half-size copies need in each run.
PASSES_BEFORE_HALVES = 16
CPU = torch.device("cpu")


class CpuPlayback(Playback):
    """The memory of a recording's passes, with checks of all that the kernels rely on.

    The wanted tokens come first in every buffer, so what leads only to logits is done for them
    alone: most of the last layer, for most tokens of a prompt.
    """

    def __init__(self, lowered: Lowered, held: list[torch.Tensor], target: Target) -> None:
        lowered.linked = lowered.linked or Linked(lowered)
        self.recording, self.linked = lowered.recording, lowered.linked
        self.constants = Constants(lowered, held)
        self.memory: dict[Hashable, torch.Tensor] = {}  # of the slots
        self.values: dict[Hashable, int] = {}  # of the programs' late arguments
        self.halved: frozenset[Constant] = frozenset()
        self._has_tried_halves = False
        work = target.work  # narrow passes count whether they are done or expected
        self._narrow_passes = work.passes if work and work.rows <= product.FEW_ROWS else 0
        self._capacity: dict[Count, int] = {"tokens": -1, "wanted": -1}
        self._with_addresses: set[ProgramKey] = set()
        self._target, self._kept = target, target.kept.setdefault("copies", {})
        halves.drop_others(self._kept, held)
        self._use_kept_casts(lowered)

    @property
    def has_copies(self) -> bool:
        return bool(self.halved) or self.constants.has_large_copies

    def refresh(self) -> None:
        without_autocast(CPU, self.constants.remake_small)

    def replace_tables(self, tables: list[torch.Tensor]) -> None:
        if self.constants.replace_first(tables):
            self._with_addresses.clear()

    def _use_kept_casts(self, lowered: Lowered) -> None:
        """Take autocast's casts of the weights from the kept copies."""
        read = (one for one in lowered.constants if isinstance(one, Constant))
        casts = {cast: self.constants[cast.parts[0]] for one in read for cast in _casts_in(one)}
        casts = {cast: weight for cast, weight in casts.items() if halves.can_copy(weight)}
        found = halves.refreshed(self._kept, list(casts.values()), False) if casts else []
        for cast, copy in zip(casts, found, strict=True):
            if copy is not None:
                self.constants[cast] = copy

    def use_halves(self) -> None:
        """Let narrow passes read half-size copies from now on, of the weights that have exact ones."""
        weights = {w: t for w in self.linked.weights if halves.may_halve(t := self.constants[w])}
        found = halves.refreshed(self._kept, list(weights.values()), True)
        exact = {name: copy for name, copy in zip(weights, found, strict=True) if copy is not None}
        self.memory |= {("half", name): copy for name, copy in exact.items()}  # for our lifetime
        self.values |= {("half", name): copy.data_ptr() for name, copy in exact.items()}
        self.halved, self._has_tried_halves = frozenset(exact), True

    def run(self, pack: Pack, forward: Forward | None = None) -> torch.Tensor:
        return without_autocast(CPU, partial(self._run, pack))

    def _run(self, pack: Pack) -> torch.Tensor:
        ids, positions, wanted = np.array(pack.ids), pack.positions[pack.step], pack.wanted
        if pack.fed is not None:
            ids[: len(pack.fed)] = pack.fed.numpy()
        self._narrow_passes += len(ids) <= product.FEW_ROWS
        is_due = self._narrow_passes > PASSES_BEFORE_HALVES and not self._has_tried_halves
        # An encoder's passes want no logits.
        if is_due and wanted and self._target.may_copy and not pack.is_trial:
            self.use_halves()
        recording, order = self.recording, np.arange(len(ids))
        if wanted and wanted[-1] >= len(wanted):
            order = np.concatenate([wanted, np.delete(order, wanted)])
        self._make_room({"tokens": len(ids), "wanted": len(wanted)})
        for view, numbers in (recording.ids, ids), (recording.positions, positions):
            self._memory_of(view).numpy().view(np.int64)[: len(ids)] = np.take(numbers, order)
        for name, view in recording.inputs.items():
            self._put(view, pack.inputs[name], order)
        binding = Binding(pack, order, self.values, lambda view: self.constants[view.constant], {})
        for kernel, tokens in self.linked.to_bind:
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
        key = ProgramKey(frozenset(few), self.halved)
        parts = self.linked.programs(key)
        if key not in self._with_addresses:
            names = (name for part in parts if isinstance(part, Program) for name in part.names)
            self.values |= {
                n: self.constants[n].data_ptr() for n in names if isinstance(n, Constant)
            }
            self._with_addresses.add(key)
        return parts

    def _make_room(self, counts: dict[Count, int]) -> None:
        for name, count in counts.items():
            if count > self._capacity[name]:
                for slot in {slot for slot in self.linked.slots.values() if slot.tokens == name}:
                    self._allocate(slot, count * slot.token_bytes)
                if name == "tokens":
                    sizes = (kernel.scratch_bytes(count) for kernel in self.linked.kernels)
                    self._allocate(SCRATCH.name, max(sizes, default=0))
                self._capacity[name] = count
            self.values[name] = count
        logits = self._slot_of(self.recording.logits)  # they are the caller's to keep
        self._allocate(logits, counts[logits.tokens] * logits.token_bytes)

    def _allocate(self, name: Hashable, size: int) -> None:
        self.memory[name] = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.values[name] = self.memory[name].data_ptr()

    def _run_operation(self, operation: Operation, count: int) -> None:
        made = operation.run(lambda view: self._tensor(view, count))
        for view, result in zip(operation.results, made, strict=True):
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
            return self.constants[view.base]
        shape, strides = view.layout(count)
        return self._memory_of(view).view(view.dtype).as_strided(shape, strides, view.offset)

    def _slot_of(self, view: View) -> Slot:
        assert isinstance(view.base, Buffer)
        return self.linked.slots[view.base]

    def _memory_of(self, view: View) -> torch.Tensor:
        return self.memory[self._slot_of(view)]


def _casts_in(constant: Constant) -> list[Constant]:
    """Find what it is made from that is one of the model's tensors in bfloat16, as autocast makes it."""
    is_cast = constant.source is compat.CAST and constant.keywords == {"dtype": torch.bfloat16}
    if is_cast and type(constant.parts[0].source) is int:
        return [constant]
    return [cast for part in constant.parts for cast in _casts_in(part)]
