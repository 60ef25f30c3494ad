"""Every accelerator proves itself against plain PyTorch before it is used."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ..cache.memory import is_out_of_memory
from ..model.compat import TorchDispatchMode
from .portable import Attention, Call, Reach, Shared

_RESHAPING = frozenset(
    "view _unsafe_view reshape t transpose unsqueeze expand slice alias detach clone _to_copy".split()
)


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """Leaves the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def is_close(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Within rounding, relative to the largest value in each row."""
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-4 if dtype.itemsize >= 4 else 4e-2
    allowed = tolerance * expected.float().abs().amax(-1, keepdim=True)
    return bool(((actual.float() - expected.float()).abs() <= allowed).all())


def passes(name: str, check: Callable[[], bool]) -> bool:
    """Run the self-check of one of our kernels. If it fails, say so: the call goes on, but slower."""
    try:
        problem = None if check() else "its result differs from PyTorch's"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"{type(error).__name__}: {str(error)[:200]}"
    if problem:
        warnings.warn(f"the accelerator {name!r} is off, and plain PyTorch takes its place: {problem}", stacklevel=2)
    return problem is None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__.rstrip("_"))
        return func(*args, **kwargs or {})


def does_the_same(
    original: Callable[..., Any], ours: Callable[..., Any], inputs: Iterable[Any], operations: str
) -> bool:
    """Whether a piece of the model gives our result, using only the named operations.

    Numbers alone would miss a clamp that the test inputs do not reach.
    """
    inputs = tuple(inputs)
    try:
        with _Recorder() as recorder:
            expected = original(*inputs)
    except Exception:  # it takes other arguments, so it is something else
        return False
    if not recorder.names <= _RESHAPING.union(operations.split()):
        return False
    actual = ours(*inputs)
    if torch.is_tensor(actual):
        return torch.is_tensor(expected) and is_close(actual, expected)
    return isinstance(expected, tuple) and len(actual) == len(expected) and all(map(is_close, actual, expected))


def attention_agrees(kernel: Attention, like: Call) -> bool:
    """On the shapes of a real layer: a decode with a hole and a prefix, a prompt, and a prefix to merge."""
    heads, shared, key_dim, value_dim = like.query.shape[1], like.key.shape[1], like.key.shape[3], like.value.shape[3]
    tokens, results = np.arange(30), []

    def sample(seed: int, *shape: int) -> torch.Tensor:
        return noise(*shape, seed=seed).to(like.value)

    for attention in (kernel, Attention()):
        new = sample(1, 1, heads, 30, key_dim), sample(2, 1, shared, 30, key_dim), sample(3, 1, shared, 30, value_dim)
        output, log_sum = (
            like.value.new_zeros(s, dtype=torch.float32) for s in ((1, 30, heads, value_dim), (30, heads))
        )
        call = Call(*new, key_dim**-0.5, like.softcap, output, log_sum)
        keys, values = sample(4, 4, shared, 150, key_dim), sample(5, 4, shared, 150, value_dim)
        prefix = Shared(keys[3:], values[3:], Reach(tokens[1:2], np.array([5]), np.array([40])))
        own = Reach(tokens[:2], np.array([3, 139]), np.full(2, 141), np.array([0, 2]))
        attention.decode(call, keys, values, own, [prefix])
        attention.block(call, keys[1], values[1], Reach(tokens[2:], tokens[2:] // 2, tokens[2:] + 110), merge=False)
        attention.block(call, keys[3], values[3], Reach(tokens[1:9], tokens[1:9], np.full(8, 150)), merge=True)
        results.append((output, log_sum, keys, values))
    return all(is_close(ours, plain, like.value.dtype) for ours, plain in zip(*results, strict=True))


class CheckedAttention(Attention):
    """Uses `fast` for the layer shapes on which it has agreed with the plain kernel."""

    _verdicts: dict[tuple[Any, ...], bool] = {}  # noqa: RUF012

    def __init__(self, name: str, fast: Attention) -> None:
        self.name, self.fast = name, fast
        self.output_dtype = fast.output_dtype
        if all(self._verdicts.values()):
            self.min_tokens_in_place = fast.min_tokens_in_place

    def for_call(self, call: Call) -> Attention:
        query, value = call.query, call.value
        key = (type(self.fast), query.shape[1::2], value.shape[1::2], value.dtype, value.device, call.softcap)
        if key not in self._verdicts:
            self._verdicts[key] = passes(self.name, lambda: attention_agrees(self.fast, call))
        return self.fast if self._verdicts[key] else Attention()
