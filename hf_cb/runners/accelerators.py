"""The target of one run, which stays plain PyTorch until there is work enough for a faster one."""

from __future__ import annotations

import torch

from ..backends.base import Target, WorkEstimate
from ..backends.cpu.target import CpuTarget
from ..backends.cuda.target import CudaTarget
from ..backends.switches import VARIABLE, Switches, read_switches
from ..cache.memory import is_out_of_memory
from ..core.job import Job
from ..model.host import Host
from ..model.patches import Patch
from ..model.record import record_of

SMALL_CALL = f"the call is too small to earn back a recording ({VARIABLE}=always makes one anyway)"
MIN_PAUSE = 16  # steps


class Accelerators:
    """A runner's `target`, and the reason if that is the portable one."""

    def __init__(self, host: Host) -> None:
        self.host, self.target, self._switches = host, Target(host.device), read_switches()
        self._kind = target_for(host.device, self._switches)  # that may yet start
        self._work: WorkEstimate | None = None
        self._paused: type[Target] | None = None
        self._pause = self._steps_to_wait = 0
        self._why_off = SMALL_CALL
        if not self._switches.on:
            self._why_off = f"{VARIABLE} is set to off"
        elif not self._kind:
            self._why_off = f"no kernels are on for {host.device.type} (see {VARIABLE})"

    @property
    def patches(self) -> list[Patch]:
        """The target's patches for the model's layers in a live pass."""
        return self.target.patches

    @property
    def why_no_replay(self) -> str | None:
        """The reason why no pass can be replayed, whatever the model is, if that is so."""
        if not self.target.names:
            return self._why_off
        if self.host.ranks:
            return "its weights are sharded over several processes"
        return self.target.why_no_replay

    @property
    def has_bursts(self) -> bool:
        switches = self._switches
        return "bursts" in (switches.on if self.target.has_bursts else switches.named)

    @property
    def names(self) -> tuple[str, ...]:
        return self.target.names + ("bursts",) * self.has_bursts

    def expect(self, jobs: list[Job], rows: int) -> None:
        """Start the device's target once there is enough work."""
        if not self._kind:
            return
        self._work = self._work or WorkEstimate(self.host.weights)
        self._work.add(jobs, rows)
        if "always" in self._switches.on or self._kind.repays(self._work):
            self._start(self._kind)

    def _start(self, kind: type[Target]) -> None:
        # A sharded model's weights come and go.
        barred = {"products", "fusion", "graphs"} if self.host.ranks else set()
        try:
            target = kind(self.host.device, self._work, record_of(self.host.model).copies)
            target.start(self._switches.on - barred)
            target.patch_layers(self.host.modules)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.pause(kind)
            return
        self.switch_off(str(target.why_no_replay))
        if target.names:
            self.target = target

    def forget_weights(self) -> None:
        """Note that the model's layers or weights have changed."""
        self.target.patch_layers(self.host.modules)

    def pause(self, kind: type[Target] | None = None) -> None:
        """Give up the target and its memory, for twice as many good steps as the last time."""
        if kind := kind or (type(self.target) if self.target.names else None):
            self.switch_off("memory ran out, so the accelerators were dropped for a while")
            self._pause = 2 * self._pause or MIN_PAUSE
            self._paused, self._steps_to_wait = kind, self._pause

    def ease(self) -> bool:
        """Count a good step. Returns whether the target has come back."""
        self._steps_to_wait -= 1
        if not (kind := self._paused) or self._steps_to_wait > 0:
            return False
        self._paused = None
        self._start(kind)
        return True

    def switch_off(self, reason: str) -> None:
        """Go on in plain PyTorch, for a reason that `stats.live_reason` will give."""
        if self._kind or self.target.names:
            self._why_off = reason
        self.target, self._kind = Target(self.host.device), None


def target_for(device: torch.device, switches: Switches) -> type[Target] | None:
    """Choose a device's target, or None if only plain PyTorch is left. On a CPU, the CUDA one must be named."""
    if device.type == "cuda" or switches.named & {"triton", "graphs"}:
        return CudaTarget if "triton" in switches.on else None
    return CpuTarget if device.type == "cpu" and switches.on else None
