"""bfloat16 copies of float32 weights, for passes in which memory sets the pace, and as autocast's casts.

Most checkpoints are trained in bfloat16, so the lower half of each float32 weight is zero, and its
copy is exact. Copies are kept from one call to the next. Each run compares a copy with its weight
before the first use, and writes only the rows that differ, so none is stale.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ...cache.memory import empty, free_bytes
from .compiler import processor
from .language import INT32, Pointer, Value, Variable, bfloat16_bits, loop, when
from .product import DEPTH_STEP
from .program import Program, Stage, Team, kernel

MEMORY_SHARE = 0.8  # of what is free, which the copies may take
SAMPLE = 4096  # weights that decide whether a copy is worth allocating


def can_copy(weight: torch.Tensor) -> bool:
    """Tell whether it is a matrix that `refresh` can read."""
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided
    if not (is_plain and weight.is_cpu and weight.dtype is torch.float32 and weight.ndim == 2):
        return False
    return weight.is_contiguous() and weight.shape[1] % DEPTH_STEP == 0


def may_halve(weight: torch.Tensor) -> bool:
    """Tell whether its copy is likely to be exact."""
    if not can_copy(weight):
        return False
    return not (weight.view(torch.int32).numpy().ravel()[:SAMPLE] & 0xFFFF).any()


def room_for(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Allocate the copies of these weights, as one block."""
    sizes = [weight.numel() for weight in weights]
    parts = empty((sum(sizes),), torch.bfloat16, torch.device("cpu")).split(sizes)
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def refresh(weights: list[torch.Tensor], copies: list[torch.Tensor]) -> list[bool]:
    """Compare all, and write only what has changed. Returns whether each copy is exact."""
    lost = torch.zeros(len(weights), dtype=torch.int32, device="cpu")
    stages = []
    for i, (weight, copy) in enumerate(zip(weights, copies, strict=True)):
        arguments = weight.data_ptr(), *weight.shape, copy.data_ptr(), lost.data_ptr() + 4 * i
        stages.append(Stage(kernel(_refresh), arguments, waits=False))
    Program(stages).run({})
    return [not bits for bits in lost.tolist()]


def _refresh(
    team: Team, weight: Value, rows: Value, depth: Value, copy: Value, lost: Value
) -> None:
    lanes = processor().lanes
    for row, _ in team.share(rows, turns=1):
        source, target = Pointer(weight) + row * depth, Pointer(copy, torch.bfloat16) + row * depth
        differences = Variable(source.load(lanes).as_type(INT32) & 0)
        for at in loop(0, depth, lanes):
            (source + at + 1024).prefetch()
            (target + at + 1024).prefetch()
            own, copied = ((side + at).load(lanes).as_type(INT32) for side in (source, target))
            differences.set(differences | own ^ copied)
        bits = differences.now()
        with when((bits & 0xFFFF).differs(0).any()):
            Pointer(lost, torch.int32).store(bits.pick([0]) | 1)
        with when(bits.differs(0).any()):
            for at in loop(0, depth, lanes):
                numbers, copied = ((side + at).load(lanes) for side in (source, target))
                with when(bfloat16_bits(numbers).differs(copied.as_type(INT32) >> 16).any()):
                    (target + at).store(numbers)


def refreshed(
    kept: dict[Hashable, torch.Tensor], weights: list[torch.Tensor], must_be_exact: bool
) -> list[torch.Tensor | None]:
    """Return each weight's copy, or None if memory is short or a copy would not be exact.

    The weights must be `can_copy`, and the caller must hold them while it uses the copies.
    """
    places = [_place(weight) for weight in weights]
    by_place = dict(zip(places, weights, strict=True))  # tied weights share a copy
    new = {place: weight for place, weight in by_place.items() if place not in kept}
    if sum(w.nbytes for w in new.values()) > free_bytes(torch.device("cpu")) * MEMORY_SHARE:
        return [None] * len(weights)
    kept |= zip(new, room_for(list(new.values())), strict=True)
    exact = refresh(list(by_place.values()), [kept[place] for place in by_place])
    for place, is_exact in zip(by_place, exact, strict=True):
        if must_be_exact and not is_exact:
            del kept[place]
    return [kept.get(place) for place in places]


def drop_others(kept: dict[Hashable, torch.Tensor], weights: list[torch.Tensor]) -> None:
    """Drop the copies of all but these, which the model holds now."""
    for place in kept.keys() - {_place(w) for w in weights if can_copy(w)}:
        del kept[place]


def _place(weight: torch.Tensor) -> Hashable:
    return weight.data_ptr(), weight.shape
