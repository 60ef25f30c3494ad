"""What a runner asks of a back end."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch

from ..scheduling.reach import Reach


class Call(NamedTuple):
    """The attention of one layer in one pass."""

    query: torch.Tensor  # [1, heads, tokens, dim], as the model hands them over
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, one more score, which has no value
    # Added to the scores, by how far the key lies after the query: a contiguous float32
    # [heads, distances], with 0 in the middle. Never together with `softcap`.
    bias: torch.Tensor | None = None


class Backend(Protocol):
    dense: bool  # see `Traits`
    min_tokens_in_place: int  # likewise
    tokens_per_step: int  # of prompts
    serves_encoders: bool  # it takes a `bias`, and a reach that is not causal

    def attend(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach
    ) -> torch.Tensor:
        """Write the call's keys and values into a layer's `[heads, slots, dim]`, and attend.

        Returns a contiguous `[1, tokens, heads, value dim]`.
        """
