"""Each token's own position, in layers that would count from the start of the pack.

We do not know their formulas. They are asked once for all positions, and the answers are *tables*,
in which a pass looks its tokens up.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..model import compat
from ..model.encoder import position_embedding_of
from ..model.host import Host
from ..model.patches import Patch, method_of, replace_forward
from .base import Unsupported

# Starts a pass of the stack over these ids, from position 0, with these patches.
Start = Callable[[torch.Tensor, list[Patch]], object]


class Bias(NamedTuple):
    """A table that travels to attention in the place of a `position_bias`. See `AttentionCall.bias`."""

    table: torch.Tensor


class _Found(Exception):
    """The early end of a pass that has given what it was for."""


class Positions:
    """The tables of an encoder or a decoder, and the patches that look tokens up in them."""

    def __init__(self, host: Host, stack: torch.nn.Module, start: Start) -> None:
        self.host, self.start = host, start
        self.embedding = position_embedding_of(stack)
        self.bias_layers = [m for m in stack.modules() if getattr(m, compat.HAS_BIAS, False)]
        self.size = 0  # positions in the tables
        self.tables: list[torch.Tensor] = []  # one for each biaser, then the embedding's
        self.pad: int | None = None  # a token that has no position, as in M2M100

    def tabulate(self, size: int) -> None:
        self.size, self.pad, biases = 0, None, []
        for module in self.bias_layers:
            bias = getattr(module, compat.MAKE_BIAS)(1, 2 * size - 1, past_seen_tokens=size - 1)
            biases.append(bias[0, :, 0].float().contiguous())
        self.tables = [*biases, self._embeddings(size)] if self.embedding else biases
        self.size = size

    def index(self, ids: list[int], positions: list[int]) -> list[int]:
        """Return each token's row in the tables."""
        if self.pad not in ids:
            return positions
        return [at + self.size * (id == self.pad) for id, at in zip(ids, positions, strict=True)]

    def patches(self, index: torch.Tensor) -> list[Patch]:
        def embed() -> torch.Tensor:
            return F.embedding(index.to(self.tables[-1].device), self.tables[-1])

        return self._answering([partial(Bias, table) for table in self.tables], embed)

    def blank_patches(self) -> list[Patch]:
        """Make the patches for a pass in which positions do not matter."""
        return self._answering([type(None)] * len(self.bias_layers), partial(torch.zeros, ()))

    def _answering(
        self, biases: list[Callable[[], object]], embed: Callable[[], torch.Tensor]
    ) -> list[Patch]:
        patches = [
            replace_forward(module, partial(_whatever_is_asked, bias), compat.MAKE_BIAS)
            for module, bias in zip(self.bias_layers, biases, strict=False)
        ]
        return patches + self._replacing_embedding(partial(_whatever_is_asked, embed))

    def _replacing_embedding(self, forward: Callable[..., object]) -> list[Patch]:
        embedding = self.embedding
        return (
            [replace_forward(embedding, forward, compat.forward_name(embedding))]
            if embedding
            else []
        )

    def _embeddings(self, size: int) -> torch.Tensor:
        """Tabulate those of an ordinary token, and then those of the pad token, if they differ."""
        pad = getattr(self.embedding, "padding_idx", None)
        table = self._ask(size, int(pad == 0))
        if pad is None or (of_pad := self._ask(size, pad)).equal(table):
            return table
        self.pad = pad
        return torch.cat([table, of_pad])

    def _ask(self, size: int, token: int) -> torch.Tensor:
        assert self.embedding
        original = method_of(self.embedding, compat.forward_name(self.embedding))

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Found(original(*args, **kwargs))

        try:
            self.start(self.host.tensor([[token] * size]), self._replacing_embedding(stop))
        except _Found as found:
            (table,) = found.args
            if torch.is_tensor(table) and table.shape[:-1] in ((size,), (1, size)):
                return table.reshape(size, -1).clone()
        raise Unsupported("it takes positions from the length of the cache, which rows share")


def _whatever_is_asked(answer: Callable[[], object], *args: Any, **kwargs: Any) -> object:
    return answer()
