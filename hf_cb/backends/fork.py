"""The preparation for a `fork`, so that its child can compute whatever the parent's other threads were doing.

Those threads do not exist in the child, which would wait for ever for them or for their locks.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import torch

_HARD_PAUSE = 2
compiling = threading.RLock()  # a `fork` waits for it, since LLVM cannot be left halfway


@cache
def torch_library() -> ctypes.CDLL | None:
    """Open PyTorch's library for the CPU. A look-up in it goes on into what it depends on, such as OpenMP."""
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    return None


@cache
def guard() -> None:
    """Prepare for every later `fork` of this process. A second call does nothing."""
    if not hasattr(os, "register_at_fork"):
        return
    os.register_at_fork(before=_finish_imports)  # the first to be registered runs last
    release = compiling.release
    os.register_at_fork(before=compiling.acquire, after_in_parent=release, after_in_child=release)
    if pause := getattr(torch_library(), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_HARD_PAUSE))  # ended threads start again
    elif hasattr(torch_library(), "GOMP_parallel"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _finish_imports() -> None:
    """Wait for any thread that is importing one of our modules, as some are on first use.

    A thread that has begun with the CPU kernels is about to import the rest of them.
    """
    names = [name for name in list(sys.modules) if name.startswith("hf_cb.")]
    if kernels := sys.modules.get(f"{__package__}.cpu"):
        names += [module.name for module in iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    for name in names:
        with contextlib.suppress(ImportError):
            import_module(name)
