"""The choice of a target for a device."""

from __future__ import annotations

import torch

from .base import Target
from .cpu.target import CpuTarget
from .cuda.target import CudaTarget
from .switches import Switches


def target_for(device: torch.device, switches: Switches) -> type[Target] | None:
    """Return None if only plain PyTorch is left. On a CPU, the CUDA code runs only if it is named."""
    if device.type == "cuda" or switches.named & {"triton", "graphs"}:
        return CudaTarget if "triton" in switches.on else None
    return CpuTarget if device.type == "cpu" and switches.on else None
