"""Everything that only makes a runner faster. Each part checks itself, has a switch, and can be deleted.

A runner sees two things: `patches` to apply to the model, and a `backend`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..cache.memory import free_bytes, is_out_of_memory
from ..core.job import Job
from ..model.host import Host
from ..model.patches import Patch
from .base import Backend
from .checks import Checked, passes
from .cpu import products
from .cpu.linears import Linear, Linears, is_plain_linear, siblings, weight_of
from .payoff import Work, note_compiled
from .portable import Portable
from .switches import read_switches


class Accelerators:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.switches = read_switches()
        self.work: Work | None = None
        self.clear()

    def clear(self) -> None:
        self.names: tuple[str, ...] = ()
        self.patches: list[Patch] = []
        self.backend: Backend = Portable()

    @property
    def tunes_cpu(self) -> bool:
        return bool(self.names) and self.host.device.type == "cpu"

    @property
    def replays(self) -> bool:
        """Graphs launch the Triton kernels, so those must serve every layer."""
        return (
            "graphs" in self.names
            and isinstance(self.backend, Checked)
            and not self.backend.has_declined
        )

    def expect(
        self, jobs: list[Job], rows: int, model_agrees: Callable[[tuple[str, ...]], bool]
    ) -> None:
        """Switch on once there is enough work. `model_agrees` has the last word: it runs the whole model with us."""
        if self.names or not self.switches:
            return
        self.work = self.work or Work(self.host.model.num_parameters())
        self.work.add(jobs, rows)
        if "always" in self.switches or self.work.repays_packing:
            try:
                self.names = (*self._for_cpu(self.work), *self._for_cuda())
                if not (
                    self.names and passes(", ".join(self.names), lambda: model_agrees(self.names))
                ):
                    self.switch_off()
            except BaseException as error:
                self.switch_off()
                if not is_out_of_memory(error):
                    raise

    def switch_off(self) -> None:
        self.clear()
        self.switches = set()

    def _for_cpu(self, work: Work) -> list[str]:
        host, switches = self.host, self.switches
        if host.device.type != "cpu":
            return []
        config = host.text_config
        variant = f"{host.model.dtype} {config.model_type} {getattr(config, 'hidden_size', '')}"
        has_numba = (
            "numba" in switches
            and ("always" in switches or work.repays_numba(variant))
            and _start_numba()
        )
        names = []
        if has_numba:
            note_compiled(variant)
            names.append("numba")
        if has_numba and "attention" in switches:
            from .cpu.attention import CpuBackend

            softcap = getattr(config, "attn_logit_softcapping", None)
            if CpuBackend.serves(host.model.dtype, softcap):
                self.backend = Checked("attention", CpuBackend())
                names.append("attention")
        if host.ranks is None:  # a sharded model's weights come and go
            names += self._patch_layers(has_numba)
        return names

    def _patch_layers(self, has_numba: bool) -> list[str]:
        modules = self.host.modules
        linears = {module: None for module in modules if is_plain_linear(module)}
        weights = [weight_of(layer) for layer in linears]
        chooses = "products" in self.switches
        packing: list[products.Method] = []
        if sum(weight.nbytes for weight in weights) < 0.4 * free_bytes(self.host.device):
            packing = [products.onednn]
            if has_numba:
                from .cpu.product import PanelProduct

                packing.insert(0, PanelProduct)

        @cache
        def method_for(dtype: torch.dtype) -> products.Method:
            if not chooses:
                return products.plain
            return products.choose(weights, dtype, packing)

        def take(layers: list[Linear]) -> Linears:
            for layer in layers:
                linears.pop(layer, None)
            return Linears(layers, method_for)

        fuses = has_numba and "fusion" in self.switches
        if fuses:
            from .cpu import fusion

            rebound: dict[Any, Any] = {}
            for module in modules:
                self.patches += fusion.fuse_norm(module) + fusion.fuse_rope(module, rebound)
                if layers := fusion.gated_mlp_layers(module):
                    self.patches += fusion.fuse_mlp(module, take(layers[:2]), take(layers[2:]))
                elif layers := siblings(module, "q_proj k_proj v_proj") or siblings(
                    module, "gate_proj up_proj"
                ):
                    self.patches += take(layers).patches()
        if chooses:
            for layer in list(linears):
                self.patches += take([layer]).patches()
        return [
            name
            for name in ("products", "fusion")
            if name in self.switches and (fuses or name == "products")
        ]

    def _for_cuda(self) -> list[str]:
        if "triton" not in self.switches or not passes(
            "triton", lambda: bool(import_module("triton"))
        ):
            return []
        from .cuda.attention import CudaBackend

        self.backend = Checked("triton", CudaBackend())
        return (
            ["triton", "graphs"]
            if "graphs" in self.switches and self.host.ranks is None
            else ["triton"]
        )


def _start_numba() -> bool:
    def start() -> bool:
        import numba

        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        if (
            torch.get_num_threads() != threads
        ):  # they share one OpenMP, whose size Numba resets when it starts
            torch.set_num_threads(threads)
        if numba.threading_layer() == "workqueue":
            raise RuntimeError(
                "Numba found neither OpenMP nor TBB, and its own threads would fight with PyTorch's"
            )
        return True

    return passes("numba", start)
