# mypy: allow-untyped-defs
"""The one way to launch a kernel, and what kernels share.

With *dependent launches*, on Hopper and later, a kernel starts while the one before it still runs.
Until its `wait` returns, it may read only weights and the pass's tables, and may write nothing.
Every program must call `wait`, or the next kernel could overtake the one before this.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import triton
import triton.language as tl

from ...cache.memory import is_out_of_memory
from ...model.patches import with_patches
from ..base import PlaybackFailed
from ..self_check import warn_of_loss
from .gpu import Gpu

MAX_COMPILERS = 8  # threads
INTERPRETS = bool(triton.knobs.runtime.interpret)


class _Mode(threading.local):
    only_compiles = False


_mode = _Mode()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel on the current device and stream. Raises `PlaybackFailed` if Triton cannot build it."""
    try:
        kernel.run(*arguments, grid=grid, warmup=_mode.only_compiles, **options)
    except (triton.TritonError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        problem = f"a kernel could not be built: {type(error).__name__}: {str(error)[-200:]}"
        warn_of_loss("triton", problem)
        raise PlaybackFailed(problem) from error


def overlap(gpu: Gpu) -> dict[str, bool]:
    """Return the options of a kernel that calls `let_next_start` and `wait`."""
    return {"OVERLAP": True, "launch_pdl": True} if gpu.overlaps else {"OVERLAP": False}


def compile_ahead(action: Callable[[], object]) -> None:
    """Compile, side by side, all kernels that an action would launch. Its results are nonsense."""

    def in_threads() -> None:
        threads = min(os.cpu_count() or 1, MAX_COMPILERS)
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            with_patches([(vars(_mode), "only_compiles", True)], action)

    if not INTERPRETS:
        with suppress(triton.TritonError, RuntimeError):  # the launch itself will fail again
            copy_context().run(in_threads)  # after a failure, Triton would stay in that mode


def power_of_two(size: int, least: int = 1) -> int:
    return max(1 << (size - 1).bit_length(), least)


def parts(size: int, part: int) -> int:
    return -(-size // part)


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def pick(member, first, second, third):
    return tl.where(member == 0, first, tl.where(member == 1, second, third))


@triton.jit
def pointer_at(place, dtype: tl.constexpr):
    """Read the address of a whole tensor from a table. `address_of` has checked its alignment."""
    return tl.multiple_of(tl.load(place).to(tl.pointer_type(dtype)), 16)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def softplus(x):
    """Above 20 it is `x`, as in PyTorch. The quotient restores the bits that `1 + small` loses."""
    small = tl.exp(tl.minimum(x, 20.0, propagate_nan=tl.PropagateNan.ALL))
    more = 1 + small
    return tl.where(
        x > 20, x, tl.where(more == 1, small, tl.log(more) * small / tl.maximum(more - 1, 1e-30))
    )
