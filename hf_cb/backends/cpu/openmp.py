"""The way to run kernels on PyTorch's own OpenMP threads.

Threads of another pool would fight with those, which spin while they are idle.
"""

from __future__ import annotations

import ctypes
from functools import cache

import torch

from .. import fork


@cache
def _library() -> ctypes.CDLL:
    if (library := fork.torch_library()) is None:
        raise OSError("PyTorch's library for the CPU was not found")
    library.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    library.GOMP_parallel.restype = None
    return library


def team_functions() -> list[int]:
    """Return the addresses of the functions that number a thread, count the threads, and wait for all."""
    names = "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"
    return [ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value or 0 for name in names]


def in_parallel(function: int, argument: int) -> None:
    _library().GOMP_parallel(function, argument, torch.get_num_threads(), 0)
