"""The votes that keep processes which share a sharded model at equally many forward passes."""

from __future__ import annotations

import torch
import torch.distributed as dist
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..core.fallback import Fallback
from .compat import Model

TO_STOCK = 1 << 20  # a vote that outweighs those of all processes


def needs_sync(model: Model, synced_gpus: bool | None) -> bool:
    """Tell whether processes must keep in step, by stock's reading of `synced_gpus`."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    if synced_gpus is not None:
        return synced_gpus
    return bool(is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))


class Ranks:
    """The processes of a sharded model. Between passes, each says whether it has work of its own.

    It does so just as stock does, since another process may be in stock's loop, with a picture:
    never before the first pass, twice before the second, then once before each.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.passes = 0

    def announce_pass(self) -> None:
        self._vote(1)
        self.passes += 1

    def needs_idle_pass(self) -> bool:
        """Tell whether a process with no work left must run a pass, because others are still busy."""
        others_are_busy = self._vote(0)
        self.passes = self.passes + 1 if others_are_busy else 0
        return others_are_busy

    def call_all_to_stock(self) -> None:
        """Send the other processes to stock too. Stock starts with a pass, so it cannot join them."""
        if self.passes:
            self._sum(TO_STOCK)
            self.passes = 0

    def _vote(self, mine: int) -> bool:
        """Return whether a pass follows."""
        if not self.passes:
            return True
        for vote in (1, mine) if self.passes == 1 else (mine,):
            if (total := self._sum(vote)) >= TO_STOCK:
                self.passes = 0
                raise Fallback("another process that shares the model has a hook that needs it")
        return total > 0

    def _sum(self, mine: int) -> float:
        total = torch.tensor(float(mine), device=self.device)
        dist.all_reduce(total)
        return total.item()
