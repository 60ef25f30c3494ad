"""Passes that are launched from CUDA graphs, which outlast the call.

A pass is padded to a *bucket*. A graph serves all passes of one bucket whose tables have the same sizes.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...model.patches import within
from ...model.record import lru_put
from ...ops.base import CannotReplay
from ...ops.pack import Pack
from ...ops.views import View
from .. import self_check
from ..base import Forward, Playback, PlaybackFailed
from . import capture
from .kernel import CudaKernel, DeviceTables, HostTables, Sizes
from .launches import compile_ahead, power_of_two

MIN_TOKENS, MIN_WANTED = 64, 16  # of a bucket with prompts; fewer would take as long
MAX_TOKENS = 2048  # a larger pass keeps the device busier than its launches keep the host
USES_BEFORE_CAPTURE = 2  # a capture costs about as much as that many passes, and the live one
MAX_GRAPHS = 256  # of one recording
IDS, POSITIONS, WANTED = "ids", "positions", "wanted"
Results = tuple[Tensor, dict[str, Tensor]]  # a pass's logits and its further outputs
_streams: dict[torch.device, torch.cuda.Stream] = {}  # of the latest burst on each device


def bucket_of(tokens: int, wanted: int, has_prompts: bool) -> Sizes:
    """Round rows up to a power of two or, past 64, to one of four sizes between two. Prompts get coarser ones."""
    if has_prompts:
        wanted = power_of_two(wanted, MIN_WANTED)
        return Sizes(_rounded(max(tokens, wanted, MIN_TOKENS), 4), wanted, True, True)
    return Sizes(_rounded(tokens, 8), _rounded(tokens, 8), False, True)


def _rounded(count: int, steps: int) -> int:
    step = power_of_two(count) // (steps if count > 64 else 1)
    return -(-count // step) * step


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whatever its tensors' is."""
    is_other = device.type == "cuda" and torch.cuda.current_device() != device.index
    return torch.cuda.device(device) if is_other else nullcontext()


def take_turn(device: torch.device) -> None:
    """Wait for a burst that another stream may still be running on the same graphs and tables."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        if (last := _streams.get(device, stream)) != stream:
            stream.wait_stream(last)
        _streams[device] = stream


def lasting(like: Tensor, *shape: int) -> Tensor:
    """Allocate what a later call may write to, be that in inference mode or not."""
    with torch.inference_mode(False):
        return torch.empty(shape or like.shape, dtype=like.dtype, device=like.device)


class Graph:
    """The tensors through which passes of one size come and go, and perhaps the graph that reads them."""

    def __init__(self, host: HostTables, first: Tensor) -> None:
        """`first` holds the tables of a first step."""
        self.numbers = lasting(first) if host.sizes.is_padded else first.clone()
        self.tables, start = DeviceTables(host.sizes, host.gpu), 0
        for name, shape in host.shapes():
            self.tables[name] = self.numbers[start : start + math.prod(shape)].view(shape)
            start += math.prod(shape) + math.prod(shape) % 2
        self.inputs: dict[str, Tensor] = {}  # see `Pack.inputs`
        self.outputs: dict[str, Tensor] = {}
        self.uses = 0
        self.replay: Callable[[], None] | None = None


class Graphs:
    """The graphs of one recording, or of one live pass, on weights at certain addresses."""

    def __init__(self, device: torch.device, addresses: Hashable) -> None:
        self.addresses, self.capturer = addresses, capture.capturer_for(device)
        self.by_sizes: dict[Hashable, Graph] = {}
        self.logits: dict[int, Tensor] = {}  # by a power of two of rows; the graphs share them
        self.compiled: set[Sizes] = set()
        self.why_no_capture: str | None = None
        self.buffers: dict[Hashable, Tensor] = {}  # further tensors that the graphs read


class _Burst(NamedTuple):
    graph: Graph
    first: Tensor  # the tables of the first step
    later: Tensor  # `[steps, n]`: the last part of those, for each step


class GraphPlayback(Playback):
    """A pass on static tables. Its first few uses launch it directly, padded all the same, so that they round alike."""

    def __init__(self, device: torch.device, graphs: Graphs, captures: bool) -> None:
        self.device, self.graphs, self.captures = device, graphs, captures
        self.kernels: list[CudaKernel] = []  # that have tables
        self.pads = True

    @abstractmethod
    def _launch(self, graph: Graph, pack: Pack, forward: Forward | None) -> Results:
        """Launch the pass, on the tables and the inputs of this graph."""

    @abstractmethod
    def _constant(self, view: View) -> Tensor:
        """Return an argument of one of its `kernels` that is the same for all tokens."""

    def _prepare(self) -> None:
        """Bring up to date what the graphs read, besides the tables of a pass."""

    def _expected(self, pack: Pack, forward: Forward | None) -> Tensor | None:
        """Compute the logits that a new graph is compared with, besides those of its own launches."""
        return None

    @property
    def _variety(self) -> Hashable:
        """What else tells its graphs apart."""
        return None

    def run(self, pack: Pack, forward: Forward | None = None) -> Tensor:
        with on_device(self.device):
            if pack.step == 0:
                take_turn(self.device)
                self._prepare()
                pack.burst = None
                pack.burst = self._begin(pack)
            elif not pack.burst:
                raise CannotReplay("the first step of its burst ran live")
            graph, self.live_reason = pack.burst.graph, None
            self._load(pack)
            if not graph.tables.sizes.is_padded:
                logits, pack.outputs = self._launch(graph, pack, forward)
                return logits[: len(pack.wanted)]
            if not graph.replay and pack.step == 0:
                self._warm_up(pack, forward)
            (graph.replay or partial(self._launch_into_buffers, graph, pack, forward))()
            pack.outputs = {
                name: t[:, : len(pack.ids)].clone() for name, t in graph.outputs.items()
            }
            logits = self._logits(graph)[: len(pack.wanted)]
            return logits if pack.logits_are_brief else logits.clone()

    def _begin(self, pack: Pack) -> _Burst:
        """Write the tables of all steps, and send them in one copy."""
        count, wanted, graphs = len(pack.ids), len(pack.wanted), self.graphs
        sizes = Sizes(count, max(wanted, 1), pack.has_prompts, False)
        if self.pads and wanted and count <= MAX_TOKENS:
            sizes = bucket_of(count, wanted, pack.has_prompts)
        host = HostTables(pack, count, sizes, self.device, self._constant)
        host.fixed[IDS] = np.array(pack.ids + pack.ids[:1] * (sizes.tokens - count))
        host.fixed[WANTED] = np.array([*pack.wanted] + [0] * (sizes.wanted - wanted))
        host.add_for_tokens(POSITIONS, pack.positions)
        for kernel in self.kernels:
            kernel.bind(host)
        first, later = host.upload()

        key = sizes, self._variety, *host.shapes()
        graph = graphs.by_sizes.get(key) or Graph(host, first)
        if sizes.is_padded:
            lru_put(graphs.by_sizes, key, graph, MAX_GRAPHS)
        for name, tensor in pack.inputs.items():
            if name not in graph.inputs:
                graph.inputs[name] = lasting(tensor, 1, sizes.tokens, *tensor.shape[2:]).zero_()
            graph.inputs[name][:, :count] = tensor
        return _Burst(graph, first, later)

    def _load(self, pack: Pack) -> None:
        graph, first, later = pack.burst
        if pack.step:
            graph.numbers[-later.shape[1] :].copy_(later[pack.step])
        else:
            graph.numbers.copy_(first)
        if (fed := pack.fed) is not None:
            graph.tables[IDS][: fed.shape[0]].copy_(fed)

    def _logits(self, graph: Graph) -> Tensor:
        return self.graphs.logits[power_of_two(graph.tables.sizes.wanted)]

    def _launch_into_buffers(self, graph: Graph, pack: Pack, forward: Forward | None) -> None:
        logits, outputs = self._launch(graph, pack, forward)
        if (rows := power_of_two(len(logits))) not in self.graphs.logits:
            self.graphs.logits[rows] = lasting(logits, rows, logits.shape[1])
        self.graphs.logits[rows][: len(logits)].copy_(logits)
        for name, tensor in outputs.items():
            if name not in graph.outputs:
                graph.outputs[name] = lasting(tensor)
            graph.outputs[name].copy_(tensor)

    def _warm_up(self, pack: Pack, forward: Forward | None) -> None:
        """Compile a bucket's kernels at its first use, and capture its graph once that will pay.

        A first step may be repeated: it writes the same keys and states to the same slots.
        """
        graph, graphs = pack.burst.graph, self.graphs
        if graph.tables.sizes not in graphs.compiled:
            self._compile(graph, pack)
            graphs.compiled.add(graph.tables.sizes)
        graph.uses += len(pack.positions)
        is_due = graph.uses > USES_BEFORE_CAPTURE and not (pack.is_trial or graphs.why_no_capture)
        if self.captures and graphs.capturer and is_due:
            if not self_check.passes("graphs", partial(self._capture, pack, forward)):
                raise PlaybackFailed("its graph failed the check against a live pass")
            self._load(pack)

    def _compile(self, graph: Graph, pack: Pack) -> None:
        compile_ahead(partial(self._launch, graph, pack, None))

    def _capture(self, pack: Pack, forward: Forward | None) -> bool:
        """Return whether all is well, as it is if the pass just cannot be captured."""
        graph, graphs, count = pack.burst.graph, self.graphs, len(pack.wanted)
        assert graphs.capturer
        expected = self._expected(pack, forward)
        launch = partial(self._launch_into_buffers, graph, pack, forward)
        try:
            if not any(other.replay for other in graphs.by_sizes.values()):
                within(watch := capture.ReplayWatch(self.device), launch)
                if not watch.can_replay:
                    raise CannotReplay(f"{capture.WAITS}, or uses tensors that lie elsewhere")
            launch()  # whatever lasts is allocated now, on the caller's stream
            self._load(pack)
            replay = graphs.capturer.capture(launch)
        except CannotReplay as error:
            graphs.why_no_capture = str(error)
            return True
        logits = self._logits(graph)[:count]
        launched = logits.clone()
        logits.zero_()
        self._load(pack)
        replay()
        if not self_check.is_close(logits, launched):
            return False
        if expected is not None and not self_check.logits_agree(logits, expected, self._rounding):
            return False
        graph.replay = replay
        return True

    _rounding = 2  # the size of the smallest dtype in the pass
