"""What the kernels must know of a GPU."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

MIN_CAPABILITY = 80  # before Ampere there is no bfloat16, and Triton uses no tensor cores


class Gpu(NamedTuple):
    """The properties of a device on which the choice of kernels depends."""

    capability: int  # such as 90; 0 for one that is not NVIDIA's
    shared_bytes: int  # of memory, that one program may have

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before it still runs."""
        return self.capability >= 90


INTERPRETED = Gpu(80, 166_912)  # on a CPU, Triton's interpreter stands in for an A100


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETED
    if torch.version.hip:
        return Gpu(0, 0)
    properties: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)
