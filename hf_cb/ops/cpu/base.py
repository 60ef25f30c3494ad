"""This module defines what a recorded pass on a CPU asks of an op's kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from ...backends.cpu.program import Argument, Late, Stage
from ..pack import Pack
from ..views import View


class Site(NamedTuple):
    """A site tells a kernel about the place in a program where its stages will stand."""

    result: View
    tokens: Late  # how many get a result; they are the first ones in every buffer
    is_few: bool  # they are so few that memory sets the pace
    address: Callable[[View | None], Argument]  # 0 for None
    scratch: Late  # the address of memory that all kernels use in turn
    is_first: bool  # of its `group`
    half: Late | None  # the address of an exact bfloat16 copy of its `weight`, if there is one


class Binding(NamedTuple):
    """A binding gives kernels the pass that is about to run."""

    pack: Pack
    order: np.ndarray  # the token of the pack that lies at each place of the buffers
    values: dict[Hashable, int]  # of the programs' `Late` arguments
    tensor: Callable[[View], torch.Tensor]  # gives that of a constant
    built: dict[Hashable, Any]  # kernels share what they put here, and it lasts through the pass


class Kernel(ABC):
    """A kernel turns one node of a recording into stages of a program. It holds no tensor."""

    # Nodes of one group that have the same first argument run side by side, with no wait between.
    group: Hashable = None
    # The matrix that it reads whole in every pass, if it can read a half-size copy instead.
    weight: View | None = None
    # The constants in which it only looks things up, each with the axis that may have any length.
    free_axes: Mapping[View, int] = MappingProxyType({})
    # For an op that is not tokenwise: it can leave out the results that nobody reads, and then
    # reads its first argument only for the other tokens.
    skips_results = False

    @abstractmethod
    def stages(self, site: Site) -> list[Stage] | None:
        """Return its stages. A tokenwise op's may return None, if the plain form is faster there."""

    def scratch_bytes(self, tokens: int) -> int:
        return 0

    def bind(self, binding: Binding, tokens: Late) -> None:  # noqa: B027
        """Before each pass of an op that is not tokenwise: set the values of its `Late` arguments.

        Stages check nothing, so raise `CannotReplay` here if they would go out of bounds.
        """
