"""This module captures a function's launches as a CUDA graph."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...model.compat import TorchDispatchMode, reads_data, tensors_in
from ...model.patches import undoing
from ...ops.errors import CannotReplay


class Capturer:
    """A capturer makes graphs that share one pool of memory, so they must take turns and return nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Also runs it once, which compiles kernels and allocates workspaces."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        collects = gc.isenabled()

        def record() -> None:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                _run_without_waiting(function)
                gc.disable()  # freeing another graph meanwhile would spoil this one
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()

        def finish() -> None:
            current.wait_stream(self.stream)
            if collects:
                gc.enable()

        self.stream.wait_stream(current)
        undoing(record, finish)
        return graph.replay


def _run_without_waiting(function: Callable[[], None]) -> None:
    """A capture that fails halfway can leave CUDA's state broken, so find out beforehand."""
    mode = torch.cuda.get_sync_debug_mode()

    def watched() -> None:
        torch.cuda.set_sync_debug_mode("warn")
        function()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        undoing(watched, lambda: torch.cuda.set_sync_debug_mode(mode))
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise CannotReplay("it waits for the device in the middle of a pass")


def check_replayable(function: Callable[[], None], device: torch.device) -> None:
    """Runs it, and raises `CannotReplay` if it reads data back, or uses more than its device's memory."""
    with _Trace(device) as trace:
        function()
    if not trace.can_replay:
        raise CannotReplay(
            "it reads values back from the device, as routed experts do, or uses tensors that are "
            "of a subclass or lie on another device"
        )


class _Trace(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.can_replay = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in([args, kwargs])
        if func is torch.ops.aten.lift_fresh.default:  # a new constant, from Python's numbers
            self.can_replay &= tensors[0].is_cpu and not tensors[0].ndim
        self.can_replay &= not (types or reads_data(func, tensors))
        self.can_replay &= all(t.device == self.device or not t.ndim for t in tensors)
        return func(*args, **kwargs or {})
