"""The target for NVIDIA GPUs. It imports Triton only when it starts."""

from __future__ import annotations

from collections.abc import Hashable
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor

from ...model import checksum
from ...ops.base import Op
from ...ops.instructions import Instruction
from ...ops.sampling import BurstSampler, Sampling
from ...ops.steps import Lowered
from ...ops.views import Buffer, Constant, View
from ..base import Launch, Playback, Target, WorkEstimate
from ..self_check import warn_of_loss
from ..switches import VARIABLE
from .gpu import MIN_CAPABILITY, gpu_of

# A live pass costs the host the same whatever the weights, and a recording costs a few.
MIN_PASSES = 8


class CudaTarget(Target):
    """Triton kernels, launched from CUDA graphs. On a CPU, Triton's interpreter runs them."""

    has_bursts = True
    dense, min_tokens_in_place, tokens_per_step = False, 64, 8192
    _problem: str | None = None

    @classmethod
    def repays(cls, work: WorkEstimate) -> bool:
        return work.passes + work.tokens / Target.tokens_per_step >= MIN_PASSES

    def start(self, switches: frozenset[str]) -> None:
        if problem := _problem_with(self.device):
            self._problem = problem
            warn_of_loss("triton", problem)
            return
        from .checksum import checked_sums
        from .kernel import KERNELS
        from .launches import INTERPRETS

        self._load(__package__, KERNELS, switches, "triton")
        checksum.kernels["cuda"] = checked_sums
        self.names = tuple(name for name in ("triton", "graphs", "fusion") if name in switches)
        self.dtypes = (torch.float32, torch.float16) + (() if INTERPRETS else (torch.bfloat16,))

    def takes(self, device: torch.device) -> bool:
        return device.type == self.device.type and gpu_of(device) == gpu_of(self.device)

    def link_node(
        self, op: Op, kernel: Any, views: list[View | None], blank: Tensor, tokens: int
    ) -> Launch | None:
        from .live import link_node

        return link_node(op, kernel, views, tokens)

    @property
    def key(self) -> Hashable:
        return super().key, tuple(self._makers)

    @property
    def why_no_replay(self) -> str | None:
        if self._problem or {"graphs", "fusion"} & {*self.names}:
            return self._problem
        return f"{VARIABLE} has no-graphs and no-fusion"

    def fuse(self, instructions: list[Instruction], outputs: list[Buffer | Constant]) -> Any:
        from .pointwise import kernel_for

        return kernel_for(instructions, outputs)

    def link(self, lowered: Lowered, held: list[Tensor], tables: int = 0) -> Playback:
        from .playback import FusedPlayback

        return FusedPlayback(lowered, held, tables, self.device, "graphs" in self.names)

    def link_live(self, held: list[Tensor], kept: dict[Hashable, Any]) -> Playback | None:
        from .live import LiveGraphs

        return LiveGraphs(self, held, kept) if "graphs" in self.names else None

    def sampler(self, sampling: Sampling, steps: int, logits: Tensor) -> BurstSampler:
        from .sampling import CudaSampler, SamplerGraphs

        if (key := (SamplerGraphs, logits.device)) not in self.kept:
            self.kept[key] = SamplerGraphs(logits.device)
        return CudaSampler(sampling, steps, logits, self.kept[key], "graphs" in self.names)

    def sampler_variety(self, sampling: Sampling) -> Hashable:
        from .sampling import variety_of

        return variety_of(sampling)

    def can_sample(self, logits: Tensor) -> bool:
        return logits.dtype in self.dtypes and self.takes(logits.device)


def _problem_with(device: torch.device) -> str | None:
    """Say why the kernels cannot run there, with the cure, if that is so."""
    if gpu_of(device).capability < MIN_CAPABILITY:
        return "our kernels need an NVIDIA GPU of the Ampere generation or later"
    try:
        import triton
    except ImportError:
        return "Triton is not installed; pip install triton"
    if device.type != "cuda":
        interprets = device.type == "cpu" and triton.knobs.runtime.interpret
        return None if interprets else "without a GPU, Triton needs a CPU and TRITON_INTERPRET=1"
    try:
        triton.runtime.driver.active.get_current_target()
    except (CalledProcessError, OSError, RuntimeError):
        return (
            "Triton cannot build its launcher; install a C compiler and Python's headers, as with "
            "`apt install gcc python3-dev`"
        )
    return None
