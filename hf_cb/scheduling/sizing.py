"""How large the strip and the store should be. Too small costs copies; too large, memory."""

from __future__ import annotations

from .plan import Seat

MAX_COLUMNS = 512  # of the strip. Budgets up to this are allocated at once; larger ones as they go
MIN_COLUMNS = 16  # unless no row can ever need that many


def columns_for(seat: Seat, floor: int) -> int:
    """The columns that a job is likely to need before long, if its span starts at `floor`."""
    job = seat.job
    final = job.width + job.budget - 1 - floor
    span = job.length - floor
    return final if job.budget <= MAX_COLUMNS else min(final, span + 32 + span // 2)


def capacity_for(seats: list[Seat]) -> int:
    """As wide as most of them need. The others keep their prompts or older tokens in the store."""
    needs = []
    for seat in seats:
        need = columns_for(seat, seat.floor)
        if need > MAX_COLUMNS and seat.row is None:
            need = columns_for(seat, seat.job.length)
        needs.append(min(need, MAX_COLUMNS))
    return min(max(needs), max(3 * sum(needs) // (2 * len(needs)), MIN_COLUMNS))


def tokens_to_come(seats: list[Seat], capacity: int, window: int | None) -> int:
    """Of the prompts, not yet admitted, that will stay in the store."""
    staying = (s for s in seats if not s.pieces and columns_for(s, s.floor) > capacity)
    sizes = (seat.job.length - seat.shared.end for seat in staying)
    return sum(min(size, window or size) for size in sizes)


def store_size(needed: int, to_come: int, strip_size: int) -> int:
    """It grows by a share of the whole pool, all of which a change of size copies."""
    return needed + max(needed // 4, min(to_come, 3 * needed), min(strip_size // 8, needed))
