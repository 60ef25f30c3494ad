"""The target of one run, which stays plain PyTorch until there is work enough for a faster one."""

from __future__ import annotations

from ..backends.base import Target
from ..backends.choice import target_for
from ..backends.payoff import WorkEstimate
from ..backends.switches import VARIABLE, read_switches
from ..cache.memory import is_out_of_memory
from ..core.job import Job
from ..model.host import Host
from ..model.patches import Patch

SMALL_CALL = f"the call is too small to earn back a recording ({VARIABLE}=always makes one anyway)"


class Accelerators:
    """A runner's `target`, and the reason if that is the portable one."""

    def __init__(self, host: Host) -> None:
        self.host, self.target, self._switches = host, Target(host.device), read_switches()
        self._kind = target_for(host.device, self._switches)  # that may yet start
        self._work: WorkEstimate | None = None
        self._why_off = SMALL_CALL
        if not self._switches.on:
            self._why_off = f"{VARIABLE} is set to off"
        elif not self._kind:
            self._why_off = f"no kernels are on for {host.device.type} (see {VARIABLE})"

    @property
    def patches(self) -> list[Patch]:
        """For the model's layers in a live pass."""
        return self.target.patches

    @property
    def why_no_replay(self) -> str | None:
        """Say why no pass can be replayed, whatever the model is, if that is so."""
        if not self.target.names:
            return self._why_off
        if self.host.ranks:
            return "its weights are sharded over several processes"
        return self.target.why_no_replay

    def expect(self, jobs: list[Job], rows: int) -> None:
        """Start the device's target once there is enough work."""
        if not self._kind:
            return
        self._work = self._work or WorkEstimate(self.host.weights)
        self._work.add(jobs, rows)
        if "always" in self._switches.on or self._kind.repays(self._work):
            try:
                self._start(self._kind(self.host.device, self._work))
            except BaseException as error:
                self.switch_off()
                if not is_out_of_memory(error):
                    raise

    def _start(self, target: Target) -> None:
        # A sharded model's weights come and go.
        barred = {"products", "fusion", "graphs"} if self.host.ranks else set()
        target.start(self._switches.on - barred)
        target.patch_layers(self.host.modules)
        self.switch_off(str(target.why_no_replay))
        if target.names:
            self.target = target

    def forget_weights(self) -> None:
        """Note that the model's layers or weights have changed."""
        self.target.patch_layers(self.host.modules)

    def switch_off(self, reason: str = "memory ran out, so the accelerators were dropped") -> None:
        if self._kind or self.target.names:
            self._why_off = reason
        self.target, self._kind = Target(self.host.device), None
