"""Free memory, allocation, and copies between the host and a device."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_LAZY_FROM = 1 << 20
LINE = 64  # bytes of a line in the processor's cache
# On these devices a copy from or to pinned memory does not wait, and PyTorch lends that memory again
# only once the copy is done. Others, such as Apple's MPS, may read a temporary after it is gone.
COPIES_BEHIND = {"cuda"}


def free_bytes(device: torch.device) -> int:
    """Measure what we could still allocate. Devices that do not say are taken to share the host's memory."""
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
    """Do what `like.new_zeros` does, but so that on the CPU a page takes no memory until it is written."""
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


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Do what `torch.empty` does. On the CPU, NumPy asks for huge pages, which are quicker to get and to read."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + LINE, np.uint8)
    return torch.from_numpy(room[-room.ctypes.data % LINE :][:size]).view(dtype).view(shape)


def upload(values: np.ndarray | torch.Tensor, to: torch.device | torch.Tensor) -> torch.Tensor:
    """Send values from the host to a device, or copy them into a tensor. The result lies there.

    On CUDA the host does not wait, and each upload has pinned memory of its own.
    """
    source = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    device = to.device if isinstance(to, torch.Tensor) else to
    if is_behind := device.type in COPIES_BEHIND:
        source = _pinned_like(source).copy_(source)
    if isinstance(to, torch.Tensor):
        return to.copy_(source, non_blocking=is_behind)
    return source.to(to, non_blocking=is_behind)


class Download:
    """Copies of some tensors on their way to the host. On CUDA, only reading them waits for the device."""

    def __init__(self, sources: list[torch.Tensor]) -> None:
        self.sources, self._copies = sources, sources.copy()
        devices = {source.device for source in sources if source.device.type in COPIES_BEHIND}
        for index, source in enumerate(sources):
            if source.device in devices:
                self._copies[index] = _pinned_like(source).copy_(source, non_blocking=True)
        self._events = list(map(_event_after_queue, devices))

    def tensors(self) -> list[torch.Tensor]:
        for event in self._events:
            if not event.query():
                event.synchronize()
        return [copy if copy.is_cpu else copy.cpu() for copy in self._copies]

    def arrays(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.tensors()]


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _event_after_queue(device: torch.device) -> Any:
    return getattr(torch, device.type).current_stream(device).record_event()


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
