"""What the CUDA target asks of an op's kernel, and the tables through which a pass reaches it.

What a kernel launches depends on shapes alone. All else about a pass, from the ids to the addresses
of the cache, lies in one array of numbers. So a refill, a trim or a new cache needs no new graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cache.memory import upload
from ...ops.base import CannotReplay
from ...ops.pack import Pack
from ...ops.steps import Kernel
from ...ops.views import View
from ..base import Registry
from .gpu import Gpu, gpu_of

KERNELS = Registry()
HALVES = (torch.bfloat16, torch.float16)


class Sizes(NamedTuple):
    """The sizes of a pass. If it `is_padded`, they are those of a bucket, whose passes share a graph."""

    tokens: int
    wanted: int  # tokens with logits; at least all rows
    has_prompts: bool
    is_padded: bool


class HostTables:
    """The tables of a burst, which its kernels write before the first step."""

    def __init__(
        self,
        pack: Pack,
        count: int,
        sizes: Sizes,
        device: torch.device,
        constant: Callable[[View], torch.Tensor],
    ) -> None:
        """The pass has `count` tokens, without its padding."""
        self.pack, self.count, self.sizes, self.constant = pack, count, sizes, constant
        self.device, self.gpu = device, gpu_of(device)
        self.fixed: dict[Hashable, np.ndarray] = {}
        self.stepped: dict[Hashable, np.ndarray] = {}  # each has a first axis of steps

    def add(self, name: Hashable, lines: np.ndarray, least: int = 0) -> None:
        """Add a table. In a bucket, one that is not empty gets at least so many lines, of zeros."""
        count = len(lines)
        if count and self.sizes.is_padded:
            room = least if count <= least else 1 << (count - 1).bit_length()
            lines = np.concatenate([lines, np.zeros((room - count, *lines.shape[1:]), np.int64)])
        self.fixed[name] = lines

    def add_for_tokens(self, name: Hashable, lines: np.ndarray, filler: Any = 0) -> None:
        """Add `[steps, tokens, ...]` numbers, with a `filler` for the tokens of the padding."""
        self.stepped[name] = np.empty((len(lines), self.sizes.tokens, *lines.shape[2:]), np.int64)
        self.stepped[name][:, : lines.shape[1]] = lines
        self.stepped[name][:, lines.shape[1] :] = filler

    def shapes(self) -> list[tuple[Hashable, tuple[int, ...]]]:
        """List the tables of one step, in the order of `upload`."""
        fixed = [(name, table.shape) for name, table in self.fixed.items()]
        return fixed + [(name, table.shape[1:]) for name, table in self.stepped.items()]

    def upload(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Send all in one copy. Returns the first step's tables, and `[steps, n]`: their last part for each step.

        Each table starts at a multiple of 16 bytes.
        """
        fixed = _evened([table.reshape(1, -1) for table in self.fixed.values()])
        later = _evened([table.reshape(len(table), -1) for table in self.stepped.values()])
        numbers = upload(np.concatenate([fixed[0], later.ravel()]), self.device)
        return numbers[: fixed.size + later.shape[1]], numbers[fixed.size :].view(later.shape)


def _evened(tables: list[np.ndarray]) -> np.ndarray:
    filler = np.zeros((len(tables[0]), 1), np.int64)
    return np.concatenate(
        [one for t in tables for one in (t, filler)[: 1 + t.shape[1] % 2]], axis=1
    )


class DeviceTables(dict[Hashable, torch.Tensor]):
    """The tables of one step, on the device."""

    def __init__(self, sizes: Sizes, gpu: Gpu) -> None:
        self.sizes, self.gpu = sizes, gpu
        # What the kernels of a recording share in a step.
        self.made: dict[Hashable, Any] | None = None


class CudaKernel(Kernel):
    """The launches of one node. Triton checks no bounds, so all that they assume is checked on the host."""

    def bind(self, tables: HostTables) -> None:
        """Add what the launches will read, unless it is there. Raises `CannotReplay` for a pass that does not fit."""

    def launch(self, tables: DeviceTables, *tensors: Any) -> torch.Tensor:
        return self.launch_group(tables, [self], [tensors])[0]

    def launch_group(
        self, tables: DeviceTables, kernels: Sequence[Any], arguments: Sequence[Sequence[Any]]
    ) -> list[torch.Tensor]:
        """Launch the kernels of one step, of which this is the first. A subclass has this or `launch`."""
        return [one.launch(tables, *own) for one, own in zip(kernels, arguments, strict=True)]


def address_of(tensor: torch.Tensor) -> int:
    """Return the address of a tensor that kernels will find through a table."""
    if tensor.data_ptr() % 16 or not tensor.is_contiguous():
        raise CannotReplay("its cache is not contiguous, or not aligned")
    return tensor.data_ptr()
