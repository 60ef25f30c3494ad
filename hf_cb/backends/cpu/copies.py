"""This module keeps bfloat16 copies of a model's float32 weights from one call to the next.

They serve as autocast's casts, and as half-size weights where no bit is lost. Each run compares a
copy with its weight before the first use, and writes only the rows that differ. So none is stale,
and a frozen weight is not cast into new memory again.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ...cache.memory import free_bytes
from . import halves

MEMORY_SHARE = 0.8  # of what is free


def refreshed(
    kept: dict[Hashable, torch.Tensor], weights: list[torch.Tensor], must_be_exact: bool
) -> list[torch.Tensor | None]:
    """Return each weight's copy, or None if memory is short or a copy would not be exact.

    The weights must be `halves.can_copy`, and the caller must hold them while it uses the copies.
    """
    places = [_place(weight) for weight in weights]
    by_place = dict(zip(places, weights, strict=True))  # tied weights share a copy
    new = {place: weight for place, weight in by_place.items() if place not in kept}
    if sum(w.nbytes for w in new.values()) > free_bytes(torch.device("cpu")) * MEMORY_SHARE:
        return [None] * len(weights)
    kept |= zip(new, halves.room_for(list(new.values())), strict=True)
    exact = halves.refresh(list(by_place.values()), [kept[place] for place in by_place])
    for place, is_exact in zip(by_place, exact, strict=True):
        if must_be_exact and not is_exact:
            del kept[place]
    return [kept.get(place) for place in places]


def drop_others(kept: dict[Hashable, torch.Tensor], weights: list[torch.Tensor]) -> None:
    """Drop the copies of all but these, which the model holds now."""
    for place in kept.keys() - {_place(w) for w in weights if halves.can_copy(w)}:
        del kept[place]


def _place(weight: torch.Tensor) -> Hashable:
    return weight.data_ptr(), weight.shape
