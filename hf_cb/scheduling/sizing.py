"""The sizes of the strip and the store. Too small costs copies, and too large costs memory."""

from __future__ import annotations

from heapq import nlargest

from ..core.window import Window
from .plan import Placement, StepBudget
from .slots import Strip

MAX_COLUMNS = 512  # of the strip. Budgets up to this are allocated at once; larger ones as they go
MIN_COLUMNS = 16  # unless no row can ever need that many
MIN_KEPT_TOKENS = 16384  # may be kept between calls, however small those are
REWIND = 512  # tokens that sliding layers keep beyond their window, for a turn that departs earlier


def columns_for(placement: Placement, span_start: int) -> int:
    """Estimate the columns that a job will need before long, if its span starts at `span_start`."""
    job = placement.job
    final = job.prompt.width + job.options.budget - 1 - span_start
    if job.options.budget <= MAX_COLUMNS:
        return final
    span = max(job.length, job.cached + 1) - span_start
    return min(final, span + 32 + span // 2)


def capacity_for(placements: list[Placement]) -> int:
    """Choose a width of the strip that suits most of these jobs. The others keep more in the store."""
    needs = [columns_for(placement, placement.span_start) for placement in placements]
    for index in [index for index, need in enumerate(needs) if need > MAX_COLUMNS]:
        placement = placements[index]
        needs[index] = MAX_COLUMNS
        if placement.row is None:  # its prompt can stay in the store
            needs[index] = min(columns_for(placement, placement.job.length), MAX_COLUMNS)
    return min(max(needs), max(3 * sum(needs) // (2 * len(needs)), MIN_COLUMNS))


def store_size(needed: int, upcoming: list[Placement], strip: Strip, pool: Window) -> int:
    """Size a store, with room for the prompts that will stay: all that are admitted, and some that wait.

    Beyond that it grows by a share of the whole pool, all of which a change of size copies.
    """
    admitted = waiting = 0
    sources: set[int] = set()
    for placement in upcoming:
        source = placement.job.prompt.source
        if placement.has_started or (source and source.key in sources):
            continue
        sources.update([source.key] if source else ())
        if source or columns_for(placement, placement.span_start) > strip.capacity:
            done = placement.pieces[-1].filled if placement.pieces else placement.shared.end
            rest = min(placement.job.length - done, pool.size or placement.job.length)
            if placement.pieces:
                admitted += rest
            else:
                waiting += rest
    to_come = admitted + min(waiting, 3 * (needed + admitted))
    return needed + to_come + max(needed // 4, min(strip.size // 8, needed))


def slots_for(jobs: list[Placement], shared: list[int], budget: StepBudget, pool: Window) -> int:
    """Estimate the largest size of a pool while these jobs run. `shared` are the sizes of their common pieces."""
    rows, capacity = min(len(jobs), budget.rows), max(capacity_for(jobs), 1)
    strip = Strip.fresh(rows, capacity, 0).size
    own = [one.job.length - one.shared.end for one in jobs]
    staying = [
        prompt + (one.job.options.budget - 1) // capacity * capacity
        for one, prompt in zip(jobs, own, strict=True)
        if one.job.prompt.source or prompt + one.job.options.budget - 1 > capacity
    ]
    held = [*nlargest(rows, staying), *nlargest(rows, shared)]
    store = sum(min(size, 2 * (pool.size or size)) for size in held) + min(budget.tokens, sum(own))
    return strip + store + max(store // 4, min(strip // 8, store))
