"""The kernels in a live pass: one node at a time, or the whole pass as a graph, for a model that has no recording."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...cache.memory import upload
from ...model.modes import without_cached_casts
from ...ops.base import CannotReplay, Op
from ...ops.pack import Pack
from ...ops.views import View
from ..base import Forward, Launch, PlaybackFailed, Target, views_of
from ..constants import addresses_of
from .gpu import gpu_of
from .graphs import (
    IDS,
    MAX_TOKENS,
    POSITIONS,
    WANTED,
    Graph,
    GraphPlayback,
    Graphs,
    Results,
    on_device,
)
from .kernel import CudaKernel, DeviceTables, HostTables, Sizes

WARMING_UP = "the first few passes of each size run live, before their graph is captured"
MAX_REMEMBERED = 4  # numbers of a table that is uploaded once for many passes


def link_node(op: Op, kernel: CudaKernel, views: list[View | None], tokens: int) -> Launch:
    """Make the launch of one kernel. The kernels of a step share its tables."""
    has_failed = False

    def by_kernel(pack: Any, *tensors: Any) -> Tensor:
        device = tensors[0].device
        if op.is_tokenwise:
            tables = DeviceTables(Sizes(tokens, tokens, True, False), gpu_of(device))
        else:
            tables = _bound(kernel, pack, tokens, device, lambda v: tensors[views.index(v)])
        with on_device(device):
            return kernel.launch(tables, *tensors)

    def launch(pack: Any, *tensors: Any) -> Tensor:
        nonlocal has_failed
        try:
            return (op.run if has_failed else by_kernel)(pack, *tensors)
        except CannotReplay as error:
            has_failed = isinstance(error, PlaybackFailed)
            return op.run(pack, *tensors)

    return launch


def _bound(
    kernel: CudaKernel,
    pack: Pack,
    tokens: int,
    device: torch.device,
    constant: Callable[[View], Tensor],
) -> DeviceTables:
    if (key := ("cuda", device, tokens)) not in pack.built:
        sizes = Sizes(tokens, len(pack.wanted) or tokens, pack.has_prompts, False)
        host = HostTables(pack, tokens, sizes, device, constant)
        pack.built[key] = host, DeviceTables(sizes, host.gpu)
    host, tables = pack.built[key]
    host.constant, host.pack = constant, pack
    try:
        kernel.bind(host)
    finally:
        host.pack = None  # or the pack would hold itself
    for name in host.fixed.keys() - tables.keys():
        lines = host.fixed[name]
        is_small = lines.ndim == 1 and len(lines) <= MAX_REMEMBERED
        tables[name] = _uploaded(tuple(lines), device) if is_small else upload(lines, device)
    for name in host.stepped.keys() - tables.keys():
        tables[name] = upload(host.stepped[name][pack.step], device)
    return tables


@lru_cache(maxsize=1024)
def _uploaded(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(np.array(numbers, np.int64), device)


class LiveGraphs(GraphPlayback):
    """The model's own pass in graphs, around our kernels for the ops that keep rows apart."""

    def __init__(self, target: Target, held: list[Tensor], kept: dict[Hashable, Any]) -> None:
        addresses = addresses_of(held)
        if not (kept and kept[Graphs].addresses == addresses):
            kept.update({Graphs: Graphs(target.device, addresses), CudaKernel: {}})
        super().__init__(target.device, kept[Graphs], captures=True)
        self.target = target
        self.by_op: dict[Op, CudaKernel] = kept[CudaKernel]
        self.kernels = list(self.by_op.values())

    def run(self, pack: Pack, forward: Forward | None = None) -> Tensor:
        assert forward
        if reason := self.graphs.why_no_capture:
            raise CannotReplay(reason)
        if not self.kernels:
            return self._find_kernels(pack, forward)
        if not pack.wanted or len(pack.ids) > MAX_TOKENS:
            raise CannotReplay(
                f"a pass of more than {MAX_TOKENS} tokens, or without logits, gets no graph"
            )
        logits = super().run(pack, forward)
        self.live_reason = None if pack.burst.graph.replay else WARMING_UP
        return logits

    def _find_kernels(self, pack: Pack, forward: Forward) -> Tensor:
        """Run a pass live, and note the kernel of each op that has a state."""
        found, apply = {}, pack.kernels

        def noting(op: Op, pack: Pack, *tensors: Any) -> Tensor:
            if not op.is_tokenwise:
                found[op] = self.target.kernel(op, views_of(op, op.arranged(*tensors)))
            return apply(op, pack, *tensors)

        pack.kernels = noting
        try:
            logits = forward(pack, *pack.tensors(self.device))[: len(pack.wanted)]
        finally:
            pack.kernels = apply
        if not all(found.values()):
            self.graphs.why_no_capture = (
                "it has an op that runs Python in each pass, which a graph cannot do"
            )
        else:
            self.by_op.update(found)  # type: ignore[arg-type]
            self.kernels = list(self.by_op.values())
        self.live_reason = WARMING_UP
        return logits

    def _constant(self, view: View) -> Tensor:
        raise CannotReplay("its attention has a bias, which only a recording can give to a graph")

    def _compile(self, graph: Graph, pack: Pack) -> None:
        """It has few kernels of ours, which its first pass has compiled."""

    def _launch(self, graph: Graph, pack: Pack, forward: Forward | None) -> Results:
        assert forward
        static, tables = _StaticPack(pack, graph, self), graph.tables
        given = {"input_ids": tables[IDS][None]}, tables[POSITIONS][None], tables[WANTED]
        return without_cached_casts(partial(forward, static, *given)), static.outputs


class _StaticPack(Pack):
    """The pack of a graph, which knows a pass only through tensors that stay where they are."""

    def __init__(self, like: Pack, graph: Graph, playback: LiveGraphs) -> None:
        self.begin(like.windows, like)
        self.inputs, self.tables, self.playback = graph.inputs, graph.tables, playback

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensor:
        if op.is_tokenwise:
            return self.playback.target.apply(op, self, *tensors)
        return self.playback.by_op[op].launch(self.tables, *op.arranged(*tensors))
