"""A playback runs a recording on the weights, buffers and cache of one run."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import torch

from ...model import compat
from ...ops.cpu.base import Binding
from ...ops.errors import CannotReplay
from ...ops.pack import Pack
from ...ops.recording import Node, Operation
from ...ops.views import Buffer, Constant, View
from ...replay.lowering import SCRATCH, Count, Lowered, Regime, Slot, Step
from . import copies, halves, product
from .program import Program

CHANGED = "its tensors no longer have the forms that were recorded"


class Playback:
    """A playback holds the memory of a recording's passes, and checks all that the kernels rely on.

    A tensor of the model's that has not the form of the recorded one raises `CannotReplay`, here or
    in any method. Keys that were cached in another form raise a `ValueError`.
    """

    def __init__(
        self,
        lowered: Lowered,
        held: list[torch.Tensor],
        kept: dict[Hashable, torch.Tensor] | None = None,
    ) -> None:
        """`held` are the model's tensors, as the recorder had them. For `kept`, see `copies.py`."""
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
        self._kept = {} if kept is None else kept
        copies.drop_others(self._kept, held)
        self._use_kept_casts()

    @property
    def has_copies(self) -> bool:
        """Whether it has made anything from the model's tensors that is more than a view of one."""
        plain = (tensor for tensor in self.held if not compat.inner_tensors(tensor))
        held = {tensor.untyped_storage().data_ptr() for tensor in plain}
        made = (t for constant, t in self.constants.items() if _is_made_from_the_model(constant))
        return bool(self.halved) or any(t.untyped_storage().data_ptr() not in held for t in made)

    def hold_first(self, tensors: list[torch.Tensor]) -> None:
        """In the place of the first ones. No constant may have been made from those."""
        for index, tensor in enumerate(tensors):
            if tensor is not self.held[index]:
                self._linked.clear()
                self._bind(self.lowered.recording.held[index], tensor)
                self.held[index] = tensor

    def _bind(self, constant: Constant, tensor: torch.Tensor) -> None:
        """Keep a view of our own, whose form and memory outlast an assignment to `tensor.data`."""
        _check(constant, tensor, self.lowered.free_axes.get(constant))
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        self.constants[constant] = tensor.detach() if is_plain else tensor

    def _use_kept_casts(self) -> None:
        """Take autocast's casts of the weights from the kept copies."""
        casts = {c: self.constants[c.arguments[0]] for c in self.lowered.casts}
        casts = {cast: weight for cast, weight in casts.items() if halves.can_copy(weight)}
        found = copies.refreshed(self._kept, list(casts.values()), False) if casts else []
        for cast, copy in zip(casts, found, strict=True):
            if copy is not None:
                self._bind(cast, copy)

    def use_halves(self) -> None:
        """In narrow passes from now on, read half-size copies of the weights that have exact ones."""
        weights = {w: t for w in self.lowered.weights if halves.may_halve(t := self._value(w))}
        found = zip(
            weights, copies.refreshed(self._kept, list(weights.values()), True), strict=True
        )
        exact = {name: copy for name, copy in found if copy is not None}
        self.memory |= {("half", name): copy for name, copy in exact.items()}  # for our lifetime
        self.values |= {("half", name): copy.data_ptr() for name, copy in exact.items()}
        self.halved, self.has_tried_halves = frozenset(exact), True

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
        shape[view.axis or 0], strides[view.axis or 0] = (
            count * view.rows,
            view.base.size // view.rows,
        )
        return self._memory_of(view).view(view.dtype).as_strided(shape, strides, view.offset)

    def _slot_of(self, view: View) -> Slot:
        assert isinstance(view.base, Buffer)
        return self.lowered.slots[view.base]

    def _memory_of(self, view: View) -> torch.Tensor:
        return self.memory[self._slot_of(view)]

    def _value(self, constant: Constant) -> torch.Tensor:
        if constant not in self.constants:
            self._compute(constant, {})
        return self.constants[constant]

    def _compute(self, constant: Constant, between: dict[Constant, torch.Tensor]) -> torch.Tensor:
        """Keep only what passes read. The results `between` may be as large as weights, as DoRA's are."""
        if (known := self.constants.get(constant, between.get(constant))) is not None:
            return known
        assert callable(constant.source)
        given = constant.arguments, constant.keywords
        arguments, keywords = compat.tree_map_only(
            Constant, lambda part: self._compute(part, between), given
        )
        tensor = compat.tree_leaves(constant.source(*arguments, **keywords))[constant.part]
        if constant in self.lowered.constants:
            self._bind(constant, tensor)
        else:
            _check(constant, tensor, None)
        return between.setdefault(constant, tensor)


def _check(constant: Constant, tensor: torch.Tensor, free_axis: int | None) -> None:
    if constant.form and not constant.form.fits(tensor, free_axis):
        raise CannotReplay(CHANGED)


def _is_made_from_the_model(constant: Constant) -> bool:
    parts = constant.parts
    return any(isinstance(one.source, int) or _is_made_from_the_model(one) for one in parts)
