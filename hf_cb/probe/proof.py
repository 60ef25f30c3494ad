"""The proof that a model can be packed, whatever its weights are.

If every operation that leads to the logits, outside our ops, acts on each token alone, and none
reads a value, then no weight can make rows affect each other. The probe's numbers cannot show that:
a fresh adapter is zero, and passes any comparison.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..cache.memory import is_out_of_memory
from ..model import compat
from ..ops import quantised
from ..ops.base import Op
from ..replay.trace import Event, PackedTrace, TensorRef
from ..runners.packed import PackedRunner

# ATen's operations, by name. These fill a tensor of any shape with one value, or with copies.
_UNIFORM = frozenset(
    """zeros ones full empty empty_strided new_zeros new_ones new_full new_empty zeros_like ones_like
    full_like empty_like expand fill zero""".split()
)
# These name axes, but only to rearrange them.
_REARRANGING = frozenset("unsqueeze squeeze permute transpose".split())
# These name none, and cannot mix tokens without changing how many there are.
_EVEN = frozenset(
    """mm addmm bmm baddbmm mv addmv int_mm scaled_mm weight_int8pack_mm weight_int4pack_mm
    weight_int4pack_mm_for_cpu gemv_4bit gemm_4bit clone to_copy copy masked_fill where native_layer_norm fused_rms_norm
    embedding isin floor_divide rsub gelu softplus leaky_relu threshold hardtanh hardswish
    log_sigmoid_forward prelu_kernel int8_vectorwise_quant int8_scaled_mm polar""".split()
)
_REDUCING = frozenset(
    """sum mean amax amin aminmax max min var std var_mean std_mean linalg_vector_norm logsumexp
    cumsum softmax log_softmax""".split()
)


class Fault(enum.IntEnum):
    """What keeps an operation from being tokenwise."""

    NONE = 0
    DOUBT = 1  # it may treat tokens differently by their place, as experts that sort them do
    MIXES = 2  # it sums up numbers of different tokens


def fault_in_packing(runner: PackedRunner) -> Fault:
    """Trace a packed pass, and find its worst fault. `Fault.NONE` is the proof."""
    host = runner.host
    if host.rope:
        return Fault.DOUBT
    trace = PackedTrace(host.identity.tensors, device=host.device)
    trace.pack.windows = runner.windows
    products = quantised.live_patches(host.modules, quantised.through_pack)
    given = trace.pack, {"input_ids": trace.ids}, trace.positions, trace.keep
    try:
        logits = trace.value_of(trace.run(partial(runner.run_model, *given, patches=products)))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Fault.DOUBT
    axes = TokenAxes(trace.tokens, trace.wanted)
    events = (event for event in trace.leading_to([logits]) if not trace.picks_wanted(event))
    doubt = Fault.DOUBT if any(trace.unseen_launches([logits])) else Fault.NONE
    return max(doubt, *map(axes.fault_of, events))


class TokenAxes:
    """The axes that run over the tokens of a trace, known by the primes that divide their lengths."""

    def __init__(self, *primes: int) -> None:
        self.primes = primes

    def runs_over_tokens(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self.primes)

    def tokens_in(self, value: TensorRef) -> int:
        return math.gcd(math.prod(filter(None, value.shape)), math.prod(self.primes) ** 2)

    def fault_of(self, event: Event) -> Fault:
        """Judge an event by what it does to these axes. Our own ops keep the rows apart."""
        if isinstance(event.function, Op):
            return Fault.NONE
        if event.is_read or event.is_random:
            return Fault.DOUBT
        if self._is_even(event):
            return Fault.NONE
        is_sum = event.name in _REDUCING and event.inputs[0].dtype.is_floating_point
        return Fault.MIXES if is_sum else Fault.DOUBT

    def _is_even(self, event: Event) -> bool:
        name, func, inputs, made = event.name, event.function, event.inputs, event.results
        if name in _UNIFORM or all(self.tokens_in(value) == 1 for value in inputs + made):
            return True
        held = math.lcm(*map(self.tokens_in, inputs))
        given: dict[str, Any] = compat.arguments_of(func)
        given |= dict(zip(given, event.arguments, strict=False)) | event.keywords
        # A delta rule's layer splits nothing off its prompt, and joins the one part.
        if (name == "slice" and not made[0].size) or (name == "cat" and len(inputs) == 1):
            return True
        if any(self.tokens_in(value) != held for value in made):
            return False
        if name in _REARRANGING or (name == "slice" and made[0].shape == inputs[0].shape):
            return True
        if name in ("index", "index_put"):
            return self._indexes_evenly(inputs[0], given["indices"])
        if name == "repeat":
            pairs = zip(reversed(inputs[0].shape), reversed(given["repeats"]), strict=False)
            return all(times == 1 for size, times in pairs if self.runs_over_tokens(size))
        if name in ("view", "unsafe_view"):
            return all(_keeps_place(prime, inputs[0].shape, made[0].shape) for prime in self.primes)
        if "dim" in given or "dims" in given:
            shape = (made if name in ("stack", "cat") else inputs)[0].shape
            axes = compat.tree_leaves(given.get("dim", given.get("dims")))
            sizes = [shape[axis] for axis in axes if axis is not None and shape]
            return bool(sizes) and not any(map(self.runs_over_tokens, sizes))
        is_view = func.is_view and name != "as_strided"
        return is_view or torch.Tag.pointwise in func.tags or name in _EVEN

    def _indexes_evenly(self, value: TensorRef, indices: Sequence[TensorRef | None]) -> bool:
        """Tell whether only masks index along axes of tokens."""
        return all(
            index is None or index.dtype is torch.bool or not self.runs_over_tokens(size)
            for index, size in zip(indices, value.shape, strict=False)
        )


def _keeps_place(prime: int, before: Sequence[int], after: Sequence[int]) -> bool:
    """Tell whether a reshape leaves the step from token to token as it is. `[n, d]` to `[d, n]` cannot."""

    def steps(shape: Sequence[int]) -> tuple[int, int]:
        axis = next((axis for axis, size in enumerate(shape) if size % prime == 0), None)
        if axis is None:
            return 0, 0
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:]) // prime

    lows, highs = zip(steps(before), steps(after), strict=True)
    return max(lows) <= min(highs)
