"""The target for NVIDIA GPUs. It imports Triton only when it starts."""

from __future__ import annotations

from collections.abc import Hashable
from importlib import import_module
from typing import Any

from torch import Tensor

from ...ops.base import Op
from ...ops.pack import Pack
from ...ops.views import View
from ..base import Forward, Launch, Playback, Target
from ..checks import passes
from ..payoff import WorkEstimate
from ..switches import VARIABLE

MIN_PASSES = 8  # a live pass costs the host the same whatever the weights, and a recording a few


class CudaTarget(Target):
    """Triton kernels, launched from CUDA graphs."""

    @classmethod
    def repays(cls, work: WorkEstimate) -> bool:
        return work.passes + work.tokens / Target.tokens_per_step >= MIN_PASSES

    def start(self, switches: frozenset[str]) -> None:
        if passes("triton", lambda: bool(import_module("triton"))):
            from .attention import KERNELS

            self._load(__package__, KERNELS, switches, "triton")
            self.names = tuple(name for name in ("triton", "graphs") if name in switches)
            self.dense, self.min_tokens_in_place, self.tokens_per_step = False, 64, 8192

    def link_node(
        self, op: Op, kernel: Any, views: list[View | None], blank: Tensor, tokens: int
    ) -> Launch | None:
        return kernel.launch

    @property
    def why_no_replay(self) -> str | None:
        if "graphs" in self.names:
            return None
        return (
            f"{VARIABLE} has no-graphs" if self.names else "Triton does not run (see the warning)"
        )

    def link_live(
        self, forward: Forward, pack: Pack, held: list[Tensor], kept: dict[Hashable, Any]
    ) -> Playback:
        from .graphs import LiveGraphs

        return LiveGraphs(self.device, forward, held, kept)
