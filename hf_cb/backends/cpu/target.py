"""The target for a CPU. It imports LLVM only when it starts."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...model import checksum
from ...ops import quantised
from ...ops.base import Op, noise
from ...ops.instructions import Instruction
from ...ops.linear import DTYPES
from ...ops.steps import Lowered
from ...ops.views import Buffer, Constant, View
from ..base import Launch, Playback, Target, WorkEstimate
from ..self_check import is_close, passes_once
from ..switches import VARIABLE
from .layers import FastLinears

# Rough rates of plain PyTorch on a small CPU. Only their order of magnitude matters.
SECONDS_PER_WEIGHT_READ = 4e-10
SECONDS_PER_WEIGHT_USED = 2e-11
MIN_PASSES = 8  # recording a pass and checking it cost a few
MIN_SECONDS = 1.0  # less is not worth loading kernels and recording a pass for


class CpuTarget(Target):
    """Kernels that LLVM compiles for this processor, run as programs."""

    dtypes = DTYPES
    puts_wanted_first = True
    _linears: FastLinears | None = None

    @classmethod
    def repays(cls, work: WorkEstimate) -> bool:
        read = work.weights * SECONDS_PER_WEIGHT_READ
        seconds = work.passes * read + work.tokens * work.weights * SECONDS_PER_WEIGHT_USED
        return seconds >= max(MIN_SECONDS, MIN_PASSES * read)

    def start(self, switches: frozenset[str]) -> None:
        self._switches = switches
        names = {"products"}
        if "numba" in switches and passes_once(CpuTarget, "numba", _kernels_run):
            from .checksum import sums
            from .kernel import KERNELS

            self._load(__package__, KERNELS, switches, "numba")
            checksum.kernels["cpu"] = sums
            names |= {"numba", "attention"} | ({"fusion"} if "attention" in switches else set())
        order = ("numba", "attention", "products", "fusion")
        self.names = tuple(name for name in order if name in names & switches)
        if "attention" in self.names:
            self.dense, self.min_tokens_in_place = False, 16
            self.tokens_per_step = 512  # more would push the activations out of the cache

    def link_node(
        self, op: Op, kernel: Any, views: list[View | None], blank: Tensor, tokens: int
    ) -> Launch | None:
        from .linking import link_node

        return link_node(op, kernel, views, blank, tokens)

    def patch_layers(self, modules: list[nn.Module]) -> None:
        if "products" in self.names:
            self._linears = FastLinears(modules, partial(Target.apply, weakref.proxy(self)))
            has_kernel = self.serves(quantised.QuantisedLinear)
            others = quantised.live_patches(modules, self.apply) if has_kernel else []
            self.patches = self._linears.patches + others

    @property
    def has_copies(self) -> bool:
        return bool(self._linears and self._linears.has_copies)

    @property
    def why_no_replay(self) -> str | None:
        if "fusion" in self.names:
            return None
        if off := sorted({"numba", "attention", "fusion"} - self._switches):
            return f"{VARIABLE} has no-{off[0]}"
        return "our kernels failed their self-check on this machine (see the warning)"

    @property
    def key(self) -> Hashable:
        from .compiler import processor

        return super().key, processor()

    def fuse(self, instructions: list[Instruction], outputs: list[Buffer | Constant]) -> Any:
        from .pointwise import CpuPointwise

        return CpuPointwise(instructions)

    def link(self, lowered: Lowered, held: list[Tensor], tables: int = 0) -> Playback:
        from .playback import CpuPlayback

        return CpuPlayback(lowered, held, self)

    def argmax(self, scores: Tensor) -> Tensor:
        """Use NumPy's, which is several times faster, and treats ties and NaN as torch's does."""
        return torch.from_numpy(scores.numpy().argmax(-1))

    def log_sums(self, blocks: Tensor) -> Tensor:
        if "numba" not in self.names or blocks.dtype is not torch.float32:
            return super().log_sums(blocks)
        from .sampling import log_sums

        return log_sums(blocks)


def _kernels_run() -> bool:
    from .checksum import sums
    from .sampling import log_sums

    scores = noise(3, 2, 256)
    is_right = is_close(log_sums(scores), scores.logsumexp(-1))
    return is_right and checksum.agrees(sums, scores.device)
