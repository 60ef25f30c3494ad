"""Ways to multiply by a weight on a CPU. Which is fastest depends on the processor and the rows, so we measure."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...model import compat
from ..checks import is_close, noise, passes

Product = Callable[
    [torch.Tensor], Sequence[torch.Tensor]
]  # one contiguous input -> a result for each weight
Weights = list[torch.Tensor]
Biases = list[torch.Tensor | None]
Method = Callable[[Weights, Biases], Product]

ROWS_MEASURED = (2, 24, 96)
ROW_LIMITS = (8, 48)  # up to the first, the first measurement counts, and so on
SAMPLE_BYTES = (
    48 << 20
)  # enough weights to be read from memory, as in a real step, and not from a cache
NOISE_MARGIN = 1.15  # a method must win by this much against one that is listed before it


def plain(weights: Weights, biases: Biases) -> Product:
    return lambda x: [
        F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)
    ]


def swapped(weights: Weights, biases: Biases) -> Product:
    """`weight @ x.T`: BLAS then repacks the small operand on each call, not the large one."""

    def one(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = (weight @ x.view(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)

    return lambda x: [one(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def onednn(weights: Weights, biases: Biases) -> Product:
    products = list(map(compat.onednn_product, weights, biases))
    return lambda x: [product(x) for product in products]


@dataclass(frozen=True)
class Choice:
    """The method for each range of rows."""

    methods: tuple[Method, ...]

    def __call__(self, weights: Weights, biases: Biases) -> Product:
        built = {method: method(weights, biases) for method in set(self.methods)}
        if len(built) == 1:
            return built[self.methods[0]]
        products = [built[method] for method in self.methods]
        return lambda x: products[bisect_left(ROW_LIMITS, x.numel() // x.shape[-1])](x)


_choices: dict[tuple[Any, ...], Choice] = {}


def choose(weights: Weights, dtype: torch.dtype, packing: list[Method]) -> Choice:
    """The best of the methods that copy nothing, plus at most one of `packing`. Measured once in a process."""
    key = (frozenset(weight.shape for weight in weights), dtype, torch.get_num_threads(), *packing)
    if key not in _choices:
        sample, size = [], 0
        for weight in weights:
            if size < SAMPLE_BYTES:
                sample.append(weight[: max(SAMPLE_BYTES // 2 // weight[0].nbytes, 1)].to(dtype))
                size += sample[-1].nbytes
        with torch.autocast("cpu", enabled=False):
            seconds = _measure([*packing, plain, swapped], sample)
        options = [
            [method for method in (packed, plain, swapped) if method in seconds]
            for packed in packing or [plain]
        ]
        rows = range(len(ROWS_MEASURED))
        picks = [
            tuple(min(methods, key=lambda method: seconds[method][i]) for i in rows)
            for methods in options
        ]
        _choices[key] = Choice(min(picks, key=lambda pick: sum(seconds[pick[i]][i] for i in rows)))
    return _choices[key]


def _measure(methods: list[Method], sample: Weights) -> dict[Method, list[float]]:
    products = {
        m: [m([weight], [None]) for weight in sample]
        for m in methods
        if m is plain or _works(m, sample[0])
    }
    seconds = {method: [torch.inf] * len(ROWS_MEASURED) for method in products}
    for index, rows in enumerate(ROWS_MEASURED):
        inputs = [noise(rows, weight.shape[1]).to(weight.dtype) for weight in sample]
        for attempt in range(3):  # interleaved, so that a busy moment hits all alike
            best = min(times[index] for times in seconds.values())
            for rank, (method, times) in enumerate(seconds.items()):
                if attempt < 2 or times[index] < 2 * best:
                    started = time.perf_counter()
                    for product, x in zip(products[method], inputs, strict=True):
                        product(x)
                    times[index] = min(
                        times[index], (time.perf_counter() - started) * NOISE_MARGIN ** min(rank, 1)
                    )
    return seconds


def _works(method: Method, like: torch.Tensor) -> bool:
    if method is onednn and not _has_onednn(like.dtype):
        return False

    def check() -> bool:
        exact = noise(70, 48).to(like.dtype)
        for weights in ([exact, exact[:3]], [exact.bfloat16().to(like.dtype).T.contiguous().T] * 2):
            biases = [noise(70, seed=1).to(like.dtype), None]
            for rows in (1, 13):
                x = noise(1, rows, 48, seed=2).to(like.dtype)
                pairs = zip(method(weights, biases)(x), plain(weights, biases)(x), strict=True)
                if not all(is_close(ours, expected, like.dtype) for ours, expected in pairs):
                    return False
        return True

    return passes(f"products ({method.__name__})", check)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype is torch.float32 or compat.onednn_has_bfloat16()
