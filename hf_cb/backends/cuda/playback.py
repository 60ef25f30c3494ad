"""The launch of a recording's steps: fused kernels, ops' kernels, and PyTorch's operations between them."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from ...model.modes import without_autocast
from ...ops.pack import Pack
from ...ops.recording import Gather, Node, Operation
from ...ops.steps import Lowered, Step
from ...ops.views import Buffer, Constant, View
from ..base import Forward
from ..constants import Constants, addresses_of
from .graphs import (
    IDS,
    POSITIONS,
    WANTED,
    Graph,
    GraphPlayback,
    Graphs,
    Results,
    lasting,
    take_turn,
)
from .kernel import DeviceTables


class FusedPlayback(GraphPlayback):
    """A recording on a GPU. Its graphs read the weights where they lie, so their values may change."""

    def __init__(
        self,
        lowered: Lowered,
        held: list[Tensor],
        tables: int,
        device: torch.device,
        captures: bool,
    ) -> None:
        """The first so many of `held` are `tables`, which may be replaced."""
        self.lowered, self.constants = lowered, Constants(lowered, held)
        addresses = addresses_of(held[tables:])
        if not (lowered.linked and lowered.linked.addresses == addresses):
            lowered.linked = Graphs(device, addresses)
        super().__init__(device, lowered.linked, captures)
        nodes = [pair for step in lowered.steps for pair in step.kernels]
        self.kernels = [kernel for node, kernel in nodes if not node.op.is_tokenwise]
        calls = (step.call.op for step in lowered.steps if isinstance(step.call, Node))
        self.pads = not any(op.needs_host for op in calls)
        self._rounding = lowered.rounding
        self._tables: list[Tensor] = []
        self.frees = _last_uses(lowered)
        self._is_fresh = False

    def refresh(self) -> None:
        self._is_fresh, self._tables = False, []

    def replace_tables(self, tables: list[Tensor]) -> None:
        """Copy them to where the graphs read tables of their sizes."""
        if len(tables) != len(self._tables) or any(map(is_not, tables, self._tables)):
            take_turn(self.device)
            own = [
                self._buffer((index, one.shape), one).copy_(one) for index, one in enumerate(tables)
            ]
            self.constants.replace_first(own)
            self._tables = list(tables)

    @property
    def _variety(self) -> Hashable:
        return tuple(table.shape for table in self._tables)

    def _buffer(self, name: Hashable, like: Tensor) -> Tensor:
        if name not in self.graphs.buffers:
            self.graphs.buffers[name] = lasting(like)
        return self.graphs.buffers[name]

    def _prepare(self) -> None:
        if not self._is_fresh:
            remake = partial(self.constants.remake, self.graphs.buffers, self.device)
            without_autocast(self.device, remake)
            self._is_fresh = True

    def _constant(self, view: View) -> Tensor:
        return self.constants[view.constant]

    def _expected(self, pack: Pack, forward: Forward | None) -> Tensor | None:
        assert forward
        pack.masks = pack.calls = pack.states = 0
        return forward(pack, *pack.tensors(self.device))

    def _launch(self, graph: Graph, pack: Pack, forward: Forward | None) -> Results:
        return without_autocast(self.device, _Pass(self, graph, pack).run)


def _last_uses(lowered: Lowered) -> dict[Step, list[Any]]:
    """List the buffers that can be freed after each step."""
    recording = lowered.recording
    last = {view.base: step for step in lowered.steps for view in (*step.results, *step.inputs)}
    for view in recording.logits, *recording.outputs.values():
        del last[view.base]
    frees: dict[Step, list[Any]] = {step: [] for step in lowered.steps}
    for base, step in last.items():
        frees[step] += [base] * isinstance(base, Buffer)
    return frees


class _Pass:
    """One launch of all steps. Each buffer in use is a contiguous `[tokens, size]` tensor."""

    def __init__(self, playback: FusedPlayback, graph: Graph, pack: Pack) -> None:
        self.playback, self.pack, self.constants = playback, pack, playback.constants
        self.tables: DeviceTables = graph.tables
        recording, tokens = playback.lowered.recording, graph.tables.sizes.tokens
        given = {recording.ids: self.tables[IDS], recording.positions: self.tables[POSITIONS]}
        given |= {view: graph.inputs[name] for name, view in recording.inputs.items()}
        self.buffers = {view.base: tensor.view(tokens, -1) for view, tensor in given.items()}

    def run(self) -> Results:
        tables, recording = self.tables, self.playback.lowered.recording
        tables.made = {}
        for step, frees in self.playback.frees.items():
            count = getattr(tables.sizes, step.count)
            if step.instructions:
                results = step.fused.launch(self._whole, count, self.playback.device, tables.gpu)
                self.buffers.update(zip(step.fused.outputs, results, strict=True))
            else:
                for view in step.inputs[:1]:  # a fill writes to a buffer that nothing has made
                    self._allocate(view, count)
                for view, result in zip(step.results, self._results_of(step), strict=True):
                    self._keep(view, result, count)
            for base in frees:
                self.buffers.pop(base, None)
        tables.made = None
        outputs = {name: self._tensor(view) for name, view in recording.outputs.items()}
        return self._tensor(recording.logits), outputs

    def _results_of(self, step: Step) -> Any:
        if isinstance(step.call, Operation):
            return step.call.run(self._tensor)
        nodes = [step.call] if step.call else [node for node, _ in step.kernels]
        arguments: list[Any] = [
            [view and self._tensor(view) for view in node.arguments] for node in nodes
        ]
        if not step.call:
            kernels = [kernel for _, kernel in step.kernels]
            return kernels[0].launch_group(self.tables, kernels, arguments)
        if isinstance(op := step.call.op, Gather):
            return [arguments[0][0].index_select(op.axis, self.tables[WANTED])]
        choices, self.pack.choices = self.pack.choices, None  # a graph serves all adapters
        result = op.run(self.pack, *arguments[0])
        self.pack.choices = choices
        return [result]

    def _whole(self, base: Buffer | Constant) -> Tensor:
        return self.constants[base] if isinstance(base, Constant) else self.buffers[base]

    def _tensor(self, view: Any) -> Any:
        whole = self._whole(view.base)
        if view.axis is None:
            return whole
        shape, strides = view.layout(len(whole))
        return whole.as_strided(shape, strides, whole.storage_offset() + view.offset)

    def _keep(self, view: View, result: Tensor, count: int) -> None:
        """Make a result its buffer if it has the layout that was recorded, and else copy it."""
        is_as_recorded = (
            view.is_token_major and result.is_contiguous() and result.dtype is view.dtype
        )
        if is_as_recorded and view.base not in self.buffers:
            self.buffers[view.base] = result.view(count, view.step)
        else:
            self._allocate(view, count)
            if (target := self._tensor(view)).data_ptr() != result.data_ptr():
                target.copy_(result)

    def _allocate(self, view: View, count: int) -> None:
        if isinstance(base := view.base, Buffer) and base not in self.buffers:
            device = self.playback.device
            self.buffers[base] = torch.empty(count, base.size, dtype=base.dtype, device=device)
