"""Everything that only makes a runner faster. Each part checks itself, has a switch, and can be deleted.

A runner sees `patches` to apply to the model, a `backend`, and the `names` of what is on.
"""

from __future__ import annotations

from importlib import import_module

from ..backends.base import Backend
from ..backends.checks import Checked, is_close, noise, passes, product_agrees
from ..backends.payoff import WorkEstimate
from ..backends.portable import Portable
from ..backends.products import Multiply, library_product
from ..backends.switches import read_switches
from ..cache.memory import is_out_of_memory
from ..core.job import Job
from ..model.host import Host
from ..model.patches import Patch
from ..ops.linear import FastLinears
from ..scheduling.block_table import BlockTable


class Accelerators:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.switches = read_switches()
        self.work: WorkEstimate | None = None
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
    def replays(self) -> bool:
        """A replay runs our attention kernels, so those must serve every layer."""
        is_on = "fusion" in self.names or "graphs" in self.names
        return is_on and isinstance(self.backend, Checked) and not self.backend.has_declined

    @property
    def runs_behind(self) -> bool:
        """Whether a pass is only launched, and the host is free while the device works on it."""
        return "graphs" in self.names

    def prepare(self, block_table: BlockTable) -> None:
        """Build the tables of a pass that is yet to come."""
        if "triton" in self.names:
            from ..backends.cuda.tables import tables_of

            tables_of(block_table)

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
                    self.switch_off()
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

    def switch_off(self) -> None:
        self.clear()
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
            self.patches = self._linears.patches
        return agrees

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


def _start_kernels() -> bool:
    from ..backends.cpu.sampling import log_sums

    scores = noise(3, 2, 256)
    return is_close(log_sums(scores), scores.logsumexp(-1))
