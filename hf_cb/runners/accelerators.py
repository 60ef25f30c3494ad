"""Accelerators are all that only makes a runner faster.

Each checks itself and has a switch, so that plain PyTorch can always take its place.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module

from ..backends.checks import (
    Checked,
    expert_product_agrees,
    is_close,
    noise,
    passes,
    product_agrees,
    quantised_product_agrees,
)
from ..backends.payoff import WorkEstimate
from ..backends.switches import VARIABLE, read_switches
from ..cache.memory import is_out_of_memory
from ..core.job import Job
from ..model.checksum import Checksum, Kernel
from ..model.experts import layers_in as layers_of_experts
from ..model.host import Host
from ..model.patches import Patch, owner
from ..ops import quantised
from ..ops.linear import FastLinears
from ..ops.plain.attention import Portable
from ..ops.plain.call import Backend
from ..ops.plain.products import Multiply, library_product

SMALL_CALL = f"the call is too small to earn back a recording ({VARIABLE}=always makes one anyway)"


class Accelerators:
    """This gives a runner `patches` for the model, a `backend`, and the `names` of what is on."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.switches = read_switches()
        self.work: WorkEstimate | None = None
        self._why_off = SMALL_CALL if self.switches else f"{VARIABLE} is set to off"
        self.clear()

    def clear(self) -> None:
        self.names: tuple[str, ...] = ()
        self.patches: list[Patch] = []
        self._linears: FastLinears | None = None
        self.backend: Backend = Portable()

    @property
    def tunes_cpu(self) -> bool:
        return "numba" in self.names

    @property
    def checksum_kernel(self) -> Kernel | None:
        return _checked_sums() if self.tunes_cpu else None

    @property
    def why_no_replay(self) -> str | None:
        """Say why no pass can be replayed, whatever the model is. None if that is not so."""
        if "fusion" in self.names or "graphs" in self.names:
            has_declined = isinstance(self.backend, Checked) and self.backend.has_declined
            return "our attention kernels do not serve all of its layers" if has_declined else None
        return self._why_not_switched_on() if self.names else self._why_off

    def _why_not_switched_on(self) -> str:
        device = self.host.device.type
        if self.host.ranks:
            return "its weights are sharded over several processes"
        if device == "cuda" and "graphs" not in self.switches:
            return f"CUDA graphs are off (set {VARIABLE}=graphs)"
        if device not in ("cpu", "cuda"):
            return f"passes are replayed only on a CPU or with CUDA, and the model is on {device}"
        if off := sorted({"numba", "attention", "fusion"} - self.switches):
            return f"{VARIABLE} has no-{off[0]}"
        return "our kernels failed their self-check on this machine (see the warning)"

    @property
    def runs_behind(self) -> bool:
        """Whether a pass is only launched, and the host is free while the device works on it."""
        return "graphs" in self.names

    def expect(self, jobs: list[Job], rows: int) -> None:
        """Switch on once there is enough work."""
        if self.names or not self.switches:
            return
        self.work = self.work or WorkEstimate(self.host.weights)
        self.work.add(jobs, rows)
        if "always" in self.switches or self.work.repays_accelerators:
            try:
                self.names = (*self._for_cpu(), *self._for_cuda())
                if not self.names:
                    self.switch_off(self._why_not_switched_on())
            except BaseException as error:
                self.switch_off()
                if not is_out_of_memory(error):
                    raise

    @property
    def has_copies(self) -> bool:
        return bool(self._linears and self._linears.has_copies)

    def forget_weights(self) -> None:
        """The model's layers or weights have changed."""
        if linears := self._linears:
            self.patches, self._linears = [], None
            self._patch_layers(linears.multiply)

    def switch_off(self, reason: str = "memory ran out, so the accelerators were dropped") -> None:
        self.clear()
        if self.switches:
            self._why_off = reason
        self.switches = set()

    def _for_cpu(self) -> list[str]:
        host, switches = self.host, self.switches
        if host.device.type != "cpu":
            return []
        names, multiply = [], library_product
        if "numba" in switches and passes("numba", _start_kernels):
            from ..backends.cpu.attention import CpuBackend
            from ..backends.cpu.multiply import multiply

            names.append("numba")
            if "attention" in switches:
                self.backend = Checked("attention", CpuBackend())
                names.append("attention")
        if host.ranks is None:  # a sharded model's weights come and go
            if "products" in switches and self._patch_layers(multiply):
                names.append("products")
            if "fusion" in switches and "attention" in names:
                names.append("fusion")
        return names

    def _patch_layers(self, multiply: Multiply) -> bool:
        if agrees := product_agrees(multiply, self.host.model.dtype):
            self._linears = FastLinears(self.host.modules, multiply)
            self.patches = (
                self._linears.patches + self._quantised_patches() + self._expert_patches()
            )
        return agrees

    def _quantised_patches(self) -> list[Patch]:
        if self._linears and self._linears.multiply is library_product:
            return []
        from ..backends.cpu.multiply import multiply_quantised

        patches = quantised.live_patches(self.host.modules, multiply_quantised)
        agrees = patches and quantised_product_agrees(multiply_quantised, self.host.model.dtype)
        return patches if agrees else []

    def _expert_patches(self) -> list[Patch]:
        if self._linears and self._linears.multiply is library_product:
            return []
        from ..backends.cpu.experts import multiply

        is_due = bool(layers_of_experts(self.host.modules))
        agrees = is_due and expert_product_agrees(multiply, self.host.model.dtype)
        return [(vars(owner), "multiply_experts", multiply)] if agrees else []

    def _for_cuda(self) -> list[str]:
        if "triton" not in self.switches or not passes(
            "triton", lambda: bool(import_module("triton"))
        ):
            return []
        from ..backends.cuda.attention import CudaBackend

        self.backend = Checked("triton", CudaBackend())
        return (
            ["triton", "graphs"]
            if "graphs" in self.switches and self.host.ranks is None
            else ["triton"]
        )


@cache
def _checked_sums() -> Kernel | None:
    from ..backends.cpu.checksum import sums

    tensors = [noise(3, 2500), noise(7, seed=1)]
    agrees = passes("numba", lambda: Checksum(tensors, sums).equals(Checksum(tensors)))
    return sums if agrees else None


def _start_kernels() -> bool:
    from ..backends.cpu.sampling import log_sums

    scores = noise(3, 2, 256)
    return is_close(log_sums(scores), scores.logsumexp(-1))
