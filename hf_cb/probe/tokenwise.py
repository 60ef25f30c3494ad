"""This module tells which of a pass's operations do not act on every token alone.

The pass is given rows and a width that are primes, and that divide no other size in the model.
However a tensor is then reshaped, an axis runs over tokens just if one of them divides its size.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model import compat
from ..model.host import Host

PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)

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
    log_sigmoid_forward prelu_kernel""".split()
)
_REDUCING = frozenset(
    """sum mean amax amin aminmax max min var std var_mean std_mean linalg_vector_norm logsumexp
    cumsum softmax log_softmax""".split()
)
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Fault(enum.IntEnum):
    """A fault says what is wrong with an operation, or with a value that follows from it."""

    NONE = 0
    DOUBT = 1  # it may treat tokens differently by their place, as experts that sort them do
    MIXES = 2  # it sums up numbers of different tokens


def free_primes(host: Host, count: int) -> list[int]:
    """The smallest ones that divide no size of the model's tensors, and no number of its config."""
    sizes = {size for tensor in host.identity.tensors for size in tensor.shape}
    sizes |= {n for n in vars(host.text_config).values() if type(n) is int and n < 1024}
    return [prime for prime in PRIMES if all(size % prime for size in sizes if size)][:count]


class TokenAxes:
    """This judges operations by what they do to the axes that run over tokens."""

    def __init__(self, primes: Iterable[int]) -> None:
        self.primes = tuple(primes)

    def runs_over_tokens(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self.primes)

    def tokens_in(self, tensor: Tensor) -> int:
        return math.gcd(math.prod(filter(None, tensor.shape)), math.prod(self.primes) ** 2)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation's result. The tokens' numbers do not matter, so their products are skipped."""
        if func in _PRODUCTS and self.tokens_in(args[-2]) > 1:
            return args[-2].new_zeros((len(args[-2]), args[-1].shape[1]))
        return func(*args, **kwargs)

    def fault_of(self, func: Any, args: Any, kwargs: dict[str, Any], result: object) -> Fault:
        defaults = compat.arguments_of(func)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        name = func.__name__.partition(".")[0].strip("_")
        inputs = compat.tensors_in(given)
        if self._is_even(name, func, given, inputs, compat.tensors_in(result)):
            return Fault.NONE
        return Fault.MIXES if name in _REDUCING and inputs[0].is_floating_point() else Fault.DOUBT

    def _is_even(
        self, name: str, func: Any, given: dict[str, Any], inputs: list[Tensor], made: list[Tensor]
    ) -> bool:
        if torch.Tag.nondeterministic_seeded in func.tags:
            return False
        held = math.lcm(*map(self.tokens_in, inputs))
        if name in _UNIFORM or all(self.tokens_in(tensor) == 1 for tensor in inputs + made):
            return True
        if (name == "slice" and not made[0].numel()) or (name == "cat" and len(inputs) == 1):
            return (
                True  # a delta rule's layer splits nothing off its prompt, and joins the one part
            )
        if any(self.tokens_in(tensor) != held for tensor in made):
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
            shape = (made if name == "stack" else inputs)[0].shape
            axes = compat.tree_leaves(given.get("dim", given.get("dims")))
            sizes = [shape[axis] for axis in axes if axis is not None]
            return bool(sizes) and not any(map(self.runs_over_tokens, sizes))
        is_view = func.is_view and name != "as_strided"
        return is_view or torch.Tag.pointwise in func.tags or name in _EVEN

    def _indexes_evenly(self, tensor: Tensor, indices: Sequence[Tensor | None]) -> bool:
        """Along an axis of tokens, only a mask may index."""
        return all(
            index is None or index.dtype is torch.bool or not self.runs_over_tokens(size)
            for index, size in zip(indices, tensor.shape, strict=False)
        )


def _keeps_place(prime: int, before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a reshape can leave the step from token to token as it is. `[n, d]` to `[d, n]` cannot."""

    def steps(shape: Sequence[int]) -> tuple[int, int]:
        axis = next((axis for axis, size in enumerate(shape) if size % prime == 0), None)
        if axis is None:
            return 0, 0
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:]) // prime

    lows, highs = zip(steps(before), steps(after), strict=True)
    return max(lows) <= min(highs)
