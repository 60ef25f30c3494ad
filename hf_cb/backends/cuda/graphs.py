"""Captures a function's launches as a CUDA graph, and tells whether a graph of it still holds."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from ...model.compat import TorchDispatchMode
from ...model.patches import undoing

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CannotReplay(Exception):
    """What the function launches depends on its data, or on more than its device's memory."""


class Capturer:
    """Its graphs share one pool of memory, so they must take turns, and return nothing."""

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
        raise CannotReplay


def signature(function: Callable[[], None], device: torch.device) -> int:
    """Runs it, and hashes all that a graph would fix: operations, numbers, and weights' addresses."""
    with _Trace(device) as trace:
        function()
    if not trace.can_replay:
        raise CannotReplay
    return hash(tuple(trace.facts))


class _Trace(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.facts: list[Hashable] = []
        self.can_replay = True
        self.is_outside: dict[int, bool] = {}  # for each allocation, whether it was there before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(_leaves([args, list((kwargs or {}).values())]))
        tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
        if func is torch.ops.aten.index.Tensor:  # its shape depends on the data only with a mask
            self.can_replay &= all(tensor.dtype is not torch.bool for tensor in tensors[1:])
        elif func is torch.ops.aten.lift_fresh.default:  # a new constant, from Python's numbers
            self.can_replay &= tensors[0].is_cpu and not tensors[0].ndim
        else:
            self.can_replay &= _READS_DATA.isdisjoint(func.tags)
        self.facts += [func, *map(self._describe, given)]
        result = func(*args, **kwargs or {})
        for leaf in _leaves([result]):
            if isinstance(leaf, torch.Tensor) and self._is_plain(leaf):
                self.is_outside.setdefault(leaf.untyped_storage().data_ptr(), False)
        return result

    def _describe(self, argument: object) -> Hashable:
        if not isinstance(argument, torch.Tensor):
            return "storage" if isinstance(argument, torch.UntypedStorage) else repr(argument)
        if argument.is_cpu and not argument.ndim:
            return argument.item()
        if not self._is_plain(argument):
            return None
        is_outside = self.is_outside.setdefault(argument.untyped_storage().data_ptr(), True)
        return is_outside and (
            argument.data_ptr(),
            argument.shape,
            argument.stride(),
            argument.dtype,
        )

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        self.can_replay &= is_plain and (tensor.device == self.device or not tensor.ndim)
        return is_plain


def _leaves(things: list[Any] | tuple[Any, ...]) -> Iterator[object]:
    for thing in things:
        if isinstance(thing, list | tuple):
            yield from _leaves(thing)
        else:
            yield thing
