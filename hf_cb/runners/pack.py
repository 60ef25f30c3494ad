"""One forward pass of the packed runner, as the model's layers meet it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from ..backends.base import Backend, Call
from ..cache import Pools
from ..core.window import Window
from ..scheduling.reach import Reach


class Pattern(NamedTuple):
    """A mask that the model asks for."""

    function: Callable[..., torch.Tensor]  # of a row, a head, a query and a key
    device: torch.device | None

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self.function(queries.new_zeros(()), queries.new_zeros(()), queries, keys)


class Pack:
    is_live = True  # and not being recorded

    def __init__(
        self,
        reach: Callable[[Window], Reach],
        pools: Pools,
        backend: Backend,
        windows: list[Window],
    ) -> None:
        self.reach, self.pools, self.backend = cache(reach), pools, backend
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
        index, self.calls = self.calls, self.calls + 1
        reach = self.reach(window)
        layer = self.pools.layer(index, reach, call.key, call.value)
        return self.backend.attend(call, layer.keys, layer.values, reach)
