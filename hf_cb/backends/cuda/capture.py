"""The capture of a function's launches as a CUDA graph."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ...model.compat import TorchDispatchMode, reads_data, tensors_in
from ...model.patches import undoing
from ...ops.base import CannotReplay

WAITS = "it waits for the device in the middle of a pass"
# The streams, and torch's switch for warnings, belong to the process.
_capturing = threading.RLock()


class Capturer:
    """A maker of graphs that share one pool of memory, so that they must take turns and return nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only while a graph holds it

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Return what replays a function. It also runs once, which allocates the stream's workspaces."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        stream, collects = _side_stream(self.device), gc.isenabled()

        def record() -> None:
            stream.wait_stream(current)
            with torch.cuda.device(self.device), torch.cuda.stream(stream):
                _run_without_waiting(function)
                gc.disable()  # freeing another graph meanwhile would spoil this one
                pool = self._first.pool() if self._first else None
                # torch makes tensors here that later captures write to.
                with torch.inference_mode(False):
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()

        def finish() -> None:
            current.wait_stream(stream)
            if collects:
                gc.enable()

        with _capturing:
            undoing(record, finish)
        self._first = self._first or graph
        return graph.replay


def capturer_for(device: torch.device) -> Capturer | None:
    """Return None under Triton's interpreter."""
    return Capturer(device) if device.type == "cuda" else None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures share one, since cuBLAS keeps a workspace for each stream for as long as the process lasts."""
    return torch.cuda.Stream(device)


def _run_without_waiting(function: Callable[[], object]) -> None:
    """Raise if a function waits for the device. A capture that fails halfway can leave CUDA's state broken.

    torch warns of the waits of all threads, each in the thread that waits. Only ours count.
    """
    mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning
    waiting: set[int] = set()

    def note(message: Warning | str, *others: Any) -> None:
        if "synchronizing" in str(message):
            waiting.add(threading.get_ident())
        else:
            show(message, *others)

    def watched() -> None:
        torch.cuda.set_sync_debug_mode("warn")
        function()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        undoing(watched, lambda: torch.cuda.set_sync_debug_mode(mode))
    if threading.get_ident() in waiting:
        raise CannotReplay(WAITS)


class ReplayWatch(TorchDispatchMode):
    """A watch for what a graph would miss: a read of data, or memory that is not its device's."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.can_replay = device, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a quantised weight turns it into operations on plain tensors
        tensors = tensors_in([args, kwargs])
        if func is torch.ops.aten.lift_fresh.default:  # a new constant, from Python's numbers
            self.can_replay &= tensors[0].is_cpu and not tensors[0].ndim
        self.can_replay &= not reads_data(func, tensors)
        self.can_replay &= all(t.device == self.device or not t.ndim for t in tensors)
        return func(*args, **kwargs or {})
