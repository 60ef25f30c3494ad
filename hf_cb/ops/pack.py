"""One forward pass of the packed runner, as the model's layers meet it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.base import Backend, Call
from ..backends.portable import write
from ..cache import Pools
from ..core.source import SourceView, Visibility
from ..core.window import FULL, Window
from ..scheduling.block_table import BlockTable

SAMPLE_POSITIONS = [0, 1, 2, 0, 1]  # of the two prompts of a made-up pass


class Pattern(NamedTuple):
    """A mask that the model asks for."""

    function: Callable[..., torch.Tensor]  # of a row, a head, a query and a key
    device: torch.device | None

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self.function(queries.new_zeros(()), queries.new_zeros(()), queries, keys)


class Pack:
    is_live = True  # and not being recorded
    is_trial = False  # it may take its time to check the model
    latest: Call | None = None  # of `attend`

    def __init__(
        self,
        block_table: Callable[[Any], BlockTable],
        pools: Pools,
        backend: Backend,
        windows: list[Window],
    ) -> None:
        self.block_table, self.pools, self.backend = cache(block_table), pools, backend
        self.windows = windows  # of the masks that the model asks for; filled in the first pass
        self.masks = self.calls = 0  # asked for so far

    def mask(self, pattern: Pattern, read: Callable[[], Window]) -> Window | Pattern:
        """Masks are the same in every pass, so only the first needs to `read` them."""
        if self.masks == len(self.windows):
            self.windows.append(read())
        self.masks += 1
        return self.windows[self.masks - 1]

    def attend(self, call: Call, window: Window) -> torch.Tensor:
        """Store the new keys and values, and attend. Layers are told apart by their order.

        We store what attention receives, not what the model would cache. So MLA, shared keys and
        looped layers need no code of their own.
        """
        self.calls, self.latest = self.calls + 1, call
        return self.attend_in(self.calls - 1, call, window)

    def attend_in(self, index: int, call: Call, visibility: Visibility) -> torch.Tensor:
        block_table = self.block_table(visibility)
        layer = self.pools.layer(index, block_table, call.key, call.value)
        return self.backend.attend(call, layer.keys, layer.values, block_table)

    def store(self, index: int, call: Call, visibility: Visibility) -> None:
        """Without attending."""
        block_table = self.block_table(visibility)
        layer = self.pools.layer(index, block_table, call.key, call.value)
        write(call, layer.keys, layer.values, block_table)


def sample_pack(backend: Backend, windows: list[Window]) -> Pack:
    """For checks, with a cache of its own."""
    pools = Pools()
    pools.sizes[FULL] = len(SAMPLE_POSITIONS)
    return Pack(_two_prompts, pools, backend, windows)


def _two_prompts(visibility: Visibility) -> BlockTable:
    bounds, extents = np.array([0, 3, 5]), np.array([[0, 0, 3], [3, 0, 2]])
    window, is_causal = (visibility, True) if isinstance(visibility, Window) else (FULL, False)
    stores = visibility is not SourceView.ACROSS
    return BlockTable(window, FULL, 0, bounds, np.arange(3), extents, None, is_causal, stores)
