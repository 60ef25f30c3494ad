"""Every accelerator proves itself against plain PyTorch before it is used."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import torch

from ..cache.memory import is_out_of_memory
from ..core.window import FULL, Window
from ..ops.plain.attention import Portable
from ..ops.plain.call import Backend, Call
from ..ops.plain.products import DTYPES, Multiply, Scaling
from ..scheduling.block_table import BlockTable


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """Leaves the global generator alone."""
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
    )


def is_close(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype = torch.float32
) -> bool:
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
        warnings.warn(
            f"the accelerator {name!r} is off, and plain PyTorch takes its place: {problem}",
            stacklevel=2,
        )
    return problem is None


def product_agrees(multiply: Multiply, dtype: torch.dtype) -> bool:
    """With few rows and with many. It is asked once in a process."""

    def check() -> bool:
        weight, bias = noise(70, 96).to(dtype), noise(70, seed=1).to(dtype)
        inputs = [noise(1, rows, 96, seed=2).to(dtype) for rows in (1, 5, 13)]
        expected = (x.float() @ weight.float().T + bias for x in inputs)
        with torch.autocast("cpu", enabled=False):
            return all(is_close(multiply(x, weight, bias), next(expected), dtype) for x in inputs)

    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype
    if (multiply, dtype) not in _verdicts:
        _verdicts[multiply, dtype] = dtype in DTYPES and passes("products", check)
    return _verdicts[multiply, dtype]


def quantised_product_agrees(multiply: Callable[..., torch.Tensor], dtype: torch.dtype) -> bool:
    """Check it as `product_agrees` does a plain one, once in a process."""

    def check() -> bool:
        integers, zeros = ((noise(70, depth) * 20).to(torch.int8) for depth in (96, 3))
        scaling = Scaling(noise(70, 3, seed=1).to(dtype), zeros)
        inputs = [noise(rows, 96, seed=2).to(dtype) for rows in (5, 13)]
        expected = (x.float() @ scaling.expand(integers).T for x in inputs)
        results = (multiply(x, integers, None, scaling) for x in inputs)
        with torch.autocast("cpu", enabled=False):
            return all(is_close(result, next(expected), dtype) for result in results)

    if (multiply, dtype) not in _verdicts:
        _verdicts[multiply, dtype] = dtype in DTYPES and passes("products", check)
    return _verdicts[multiply, dtype]


def expert_product_agrees(multiply: Callable[..., torch.Tensor], dtype: torch.dtype) -> bool:
    """Check the product of routed experts likewise."""

    def check() -> bool:
        x, weight = noise(13, 1, 96).to(dtype), noise(3, 64, 96, seed=1).to(dtype)
        index = noise(13, 3, seed=2).topk(2).indices
        with torch.autocast("cpu", enabled=False):
            expected = (weight[index].float() @ x.float()[..., None])[..., 0]
            return is_close(multiply(x, index, weight, None), expected, dtype)

    if (multiply, dtype) not in _verdicts:
        _verdicts[multiply, dtype] = dtype in DTYPES and passes("products", check)
    return _verdicts[multiply, dtype]


def attention_agrees(backend: Backend, like: Call) -> bool:
    """On the shapes of a real layer, with and without a window."""
    _, heads, _, key_dim = like.query.shape
    _, shared, _, value_dim = like.value.shape

    def sample(seed: int, *shape: int) -> torch.Tensor:
        return noise(*shape, seed=seed).to(like.value)

    def results(some: Backend, block_table: BlockTable) -> tuple[torch.Tensor, ...]:
        count = len(block_table.positions)
        query, key = sample(1, 1, heads, count, key_dim), sample(2, 1, shared, count, key_dim)
        value, sinks = sample(3, 1, shared, count, value_dim), like.sinks
        bias = None if like.bias is None else noise(heads, 321, seed=6).to(like.bias)
        call = Call(query, key, value, key_dim**-0.5, like.softcap, sinks, bias)
        keys, values = sample(4, shared, 400, key_dim), sample(5, shared, 400, value_dim)
        return some.attend(call, keys, values, block_table), keys, values

    pairs = (
        pair
        for block_table in map(_sample_block_table, (FULL, Window(150)))
        for pair in zip(
            results(backend, block_table), results(Portable(), block_table), strict=True
        )
    )
    return all(is_close(ours, plain, like.value.dtype) for ours, plain in pairs)


def _sample_block_table(window: Window) -> BlockTable:
    """A row alone, two rows behind one piece, a new prompt, and one that goes on from that piece."""
    piece = (200, 0, 140)
    extents = [(3, 0, 70), piece, (80, 140, 1), piece, (90, 140, 9), (100, 0, 25), piece]
    tables = [0, 1, 2, 3, 28, 48], [0, 1, 3, 5, 6, 8], [*extents, (360, 140, 20)]
    token_bounds, extent_bounds, table = map(np.array, tables)
    return BlockTable(window, window, 3, token_bounds, extent_bounds, table, rectangle=None)


_verdicts: dict[tuple[object, ...], bool] = {}


class Checked:
    """This back end uses `fast` for the layers on whose shape it agrees with the portable one."""

    def __init__(self, name: str, fast: Backend) -> None:
        self.name, self.fast = name, fast
        self.has_declined = False
        self.dense, self.tokens_per_step = fast.dense, fast.tokens_per_step
        self.min_tokens_in_place = fast.min_tokens_in_place
        self.serves_encoders = True

    def attend(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, block_table: BlockTable
    ) -> torch.Tensor:
        if not (self.fast.serves_encoders or (block_table.is_causal and call.bias is None)):
            return Portable().attend(call, keys, values, block_table)
        query, value = call.query, call.value
        shape = query.shape[1::2], value.shape[1::2], value.dtype, value.device
        key = type(self.fast), *shape, call.softcap, call.sinks is None, call.bias is None
        if key not in _verdicts:
            _verdicts[key] = passes(self.name, lambda: attention_agrees(self.fast, call))
        if _verdicts[key]:
            return self.fast.attend(call, keys, values, block_table)
        self.has_declined = True
        return Portable().attend(call, keys, values, block_table)
