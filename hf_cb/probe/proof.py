"""This module proves that a model can be packed, whatever its weights are.

One packed pass is recorded, with our ops left out. If every other operation that leads to the
logits acts on each token alone, and none reads a value, then no weight can make rows affect each
other. The probe's numbers cannot show that: a fresh adapter is zero, and passes any comparison.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..cache.memory import is_out_of_memory
from ..core.window import Window
from ..model import compat
from ..model.patches import within
from ..ops.base import Op
from ..ops.pack import Pack, Pattern
from ..runners.packed import PackedRunner
from .tokenwise import Fault, TokenAxes, free_primes

_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # they read without an operation


def fault_in_packing(runner: PackedRunner) -> Fault:
    """`Fault.NONE` is the proof."""
    host = runner.host
    if host.rope or not (primes := free_primes(host, 1)):
        return Fault.DOUBT
    ids, positions = host.tensor([[0] * primes[0]]), host.tensor([list(range(primes[0]))])
    recorder = _FaultTracker(TokenAxes(primes), keep=positions[0].clone())
    pack = _TracedPack(recorder, runner.windows)
    forward = partial(runner.run_model, pack, {"input_ids": ids}, positions, recorder.keep)
    try:
        logits = within(_Exports(recorder), partial(within, recorder, forward))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Fault.DOUBT
    return max(recorder.fault, recorder.fault_in([logits]))


class _FaultTracker(compat.TorchDispatchMode):
    """This mode passes each operation's fault on to all that is computed from its result."""

    def __init__(self, axes: TokenAxes, keep: Tensor) -> None:
        """`keep` picks the tokens whose logits are wanted."""
        super().__init__()
        self.axes, self.keep = axes, keep
        self.fault = Fault.NONE  # of the pass itself
        self._faults: weakref.WeakKeyDictionary[object, Fault] = weakref.WeakKeyDictionary()

    def fault_in(self, tensors: list[Tensor]) -> Fault:
        faults = (self._faults.get(tensor.untyped_storage(), Fault.NONE) for tensor in tensors)
        return max(faults, default=Fault.NONE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a quantised weight turns it into operations on plain tensors
        kwargs = kwargs or {}
        given, result = compat.tensors_in([args, kwargs]), self.axes.run(func, args, kwargs)
        if compat.reads_data(func, given):
            self.fault = max(self.fault, Fault.DOUBT)
        fault = self.fault_in(given)
        if not (func is torch.ops.aten.index.Tensor and given[-1] is self.keep):
            fault = max(fault, self.axes.fault_of(func, args, kwargs, result))
        for tensor in compat.tensors_in(result) if fault else ():
            self._faults[tensor.untyped_storage()] = max(fault, self.fault_in([tensor]))
        return result


class _Exports(TorchFunctionMode):
    def __init__(self, recorder: _FaultTracker) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            self.recorder.fault = max(self.recorder.fault, Fault.DOUBT)
        return func(*args, **kwargs or {})


class _TracedPack(Pack):
    """This pack skips our ops, which keep the rows apart. Only what they are given needs a proof."""

    is_live = False

    def __init__(self, recorder: _FaultTracker, windows: list[Window]) -> None:
        self.begin(windows)
        self.recorder = recorder

    def mask(self, pattern: Pattern, read: Callable[[], Window]) -> Window | Pattern:
        """It is we who read values here."""
        fault = self.recorder.fault
        window = super().mask(pattern, read)
        self.recorder.fault = fault
        return window

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensor:
        recorder = self.recorder
        recorder.fault = max(recorder.fault, recorder.fault_in(compat.tensors_in(tensors)))
        return op.blank(*tensors)
