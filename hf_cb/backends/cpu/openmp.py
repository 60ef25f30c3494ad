"""PyTorch's own OpenMP. Threads of another pool would fight with its threads, which spin while idle."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

_HARD_PAUSE = 2


@cache
def _library() -> ctypes.CDLL:
    path = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"))
    library = ctypes.CDLL(str(path))  # a look-up goes on into what it depends on
    library.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    library.GOMP_parallel.restype = None
    # A child of `fork` would wait for threads that it does not have. Ended ones start again.
    if hasattr(library, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_HARD_PAUSE))
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    return library


def team_functions() -> list[int]:
    """The addresses of those that give a thread its number, count the threads, and wait for all."""
    names = "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"
    return [ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value or 0 for name in names]


def in_parallel(function: int, argument: int) -> None:
    _library().GOMP_parallel(function, argument, torch.get_num_threads(), 0)
