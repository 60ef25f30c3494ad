"""These functions measure free memory, tune the allocator, and send numbers to a device."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
from pathlib import Path

import numpy as np
import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_LAZY_FROM = 1 << 20
# These devices have read unpinned memory by the time that a copy returns. Others, such as Apple's
# MPS, may read it later, when a temporary is gone.
READS_AT_ONCE = {"cuda"}


def free_bytes(device: torch.device) -> int:
    """What we could still allocate. Devices that do not say are taken to share the host's memory."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "mem_get_info"):
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or one without a limit
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]))
    return free


def zeros(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Like `like.new_zeros`, but on the CPU a page takes no memory until it is written."""
    size = math.prod(shape) * like.dtype.itemsize
    if not like.is_cpu or size < _LAZY_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        return like.new_zeros(shape)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    with contextlib.suppress(AttributeError, OSError):
        # A huge page would take in the unused columns around it.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def upload(values: np.ndarray | torch.Tensor, to: torch.device | torch.Tensor) -> torch.Tensor:
    """Send values from the host to a device, or copy them into a tensor. The result lies there.

    On CUDA, the host does not wait for the copy.
    """
    source = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if isinstance(to, torch.Tensor):
        return to.copy_(source, non_blocking=to.device.type in READS_AT_ONCE)
    return source.to(to, non_blocking=to.type in READS_AT_ONCE)


def reuse_freed_pages() -> None:
    """Spare every step the page faults of its large temporaries.

    glibc gives a freed block back to the system unless it has seen a larger one freed, of under 32 MiB. This one is
    never touched, so it takes no memory.
    """
    with contextlib.suppress(MemoryError):
        np.empty(31 << 20, np.uint8)


def return_freed_pages() -> None:
    """Give the system the holes in glibc's heap, which it would keep for as long as the process lasts."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU and MPS allocators raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(
        s in str(error) for s in ("can't allocate memory", "out of memory")
    )
