"""What a program asks of an op's kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ops.pack import Pack
from ...ops.steps import Kernel
from ...ops.views import View
from ..base import Registry
from .program import Argument, Late, Stage

KERNELS = Registry()
SCRATCH = Late("scratch")  # the address of memory that all kernels use in turn


class StageContext(NamedTuple):
    """The place in a program where a kernel's stages will stand."""

    result: View
    tokens: Late  # how many get a result; they are the first ones in every buffer
    is_few: bool  # they are so few that memory sets the pace
    address: Callable[[View | None], Argument]  # 0 for None
    is_first: bool = True  # of its `group`
    half: Late | None = None  # the address of an exact bfloat16 copy of its `weight`


class Binding(NamedTuple):
    """The pass that is about to run."""

    pack: Pack
    order: np.ndarray  # the token of the pack that lies at each place of the buffers
    values: dict[Hashable, int]  # of the programs' `Late` arguments
    tensor: Callable[[View], torch.Tensor]  # gives that of a constant
    built: dict[Hashable, Any]  # kernels share what they put here, and it lasts through the pass


class CpuKernel(Kernel, ABC):
    """One node as stages of a program."""

    # The matrix that it reads whole in every pass, if it can read a half-size copy instead.
    weight: View | None = None

    @abstractmethod
    def stages(self, context: StageContext) -> list[Stage] | None:
        """Return its stages. A tokenwise op's may return None, if the plain form is faster there."""

    def pays(self, tokens: int) -> bool:
        """Tell whether it is faster than the plain form in a live pass of so many tokens."""
        return True

    def scratch_bytes(self, tokens: int) -> int:
        """Count the bytes at `SCRATCH` that its stages use for so many tokens."""
        return 0

    def bind(self, binding: Binding, tokens: Late) -> None:
        """Set the values of its `Late` arguments, before each pass, if its op is not tokenwise.

        Stages check nothing, so raise `CannotReplay` here if they would go out of bounds.
        """
