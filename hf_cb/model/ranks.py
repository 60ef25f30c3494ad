"""Keeps processes that share a sharded model at equally many forward passes."""

from __future__ import annotations

import torch
import torch.distributed as dist
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from .compat import Model


def needs_sync(model: Model, synced_gpus: bool | None) -> bool:
    """Stock's reading of `synced_gpus`."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    return (
        bool(is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))
        if synced_gpus is None
        else synced_gpus
    )


class Ranks:
    """Before every pass, each process says whether it has work of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def announce_pass(self) -> None:
        self._count_busy(1)

    def others_are_busy(self) -> bool:
        return bool(self._count_busy(0).item())

    def _count_busy(self, mine: int) -> torch.Tensor:
        count = torch.full((1,), mine, device=self.device)
        dist.all_reduce(count)
        return count
