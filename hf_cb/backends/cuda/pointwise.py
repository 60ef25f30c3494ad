"""The launch of a kernel that `fuse.py` has written."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from ...cache.memory import upload
from ...ops.instructions import Instruction, Numbered
from ...ops.views import Buffer, Constant
from . import launches
from .fuse import KernelSource, source_of
from .gpu import Gpu
from .launches import launch, overlap, parts


def kernel_for(instructions: list[Instruction], outputs: list[Any]) -> Pointwise | None:
    if len(instructions) == 1 and instructions[0].result.is_token_major:  # PyTorch has that kernel
        return None
    run = Numbered(instructions)
    sizes = tuple(base.size if isinstance(base, Buffer) else 0 for base in run.bases)
    source = source_of(run.body, sizes, tuple(map(run.bases.index, outputs)))
    return Pointwise(source, run, outputs) if source else None


class Pointwise:
    """The kernel for a run of instructions. All layers of a model share a few sources."""

    def __init__(self, source: KernelSource, run: Numbered, outputs: list[Buffer]) -> None:
        self.source, self.numbers, self.outputs = source, run.numbers, outputs
        self.inputs = [run.bases[index] for index in source.inputs]
        self._tables: list[torch.Tensor] | None = None

    def launch(
        self,
        tensor_of: Callable[[Buffer | Constant], torch.Tensor],
        count: int,
        device: torch.device,
        gpu: Gpu,
    ) -> list[torch.Tensor]:
        """Return a new `[count, size]` tensor for each output. Those of the buffers must be contiguous."""
        source = self.source
        if self._tables is None:
            self._tables = [upload(table, device) for table in source.tables]
        results = [
            torch.empty(count, one.size, dtype=one.dtype, device=device) for one in self.outputs
        ]
        given = *map(tensor_of, self.inputs), *results, *self.numbers, *self._tables, count
        grid = parts(count, source.tokens), source.tiles
        launch(_jit(source.text), grid, *given, num_warps=source.warps, **overlap(gpu))
        return results


@cache
def _jit(text: str) -> Any:
    """Triton reads a kernel's source as `inspect` does, so it goes into the cache of lines."""
    name = f"<hf_cb fused {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {one: getattr(launches, one) for one in ("let_next_start", "wait", "tanh", "softplus")}
    scope |= {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["fused"], do_not_specialize=["count"])
