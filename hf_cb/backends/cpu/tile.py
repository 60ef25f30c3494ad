"""The inner loop of every matrix product here: a few rows times one panel, summed in registers."""

from __future__ import annotations

from collections.abc import Callable

from .simd import PANEL, Pointer, advance, fma, helper, load, load_one, load_panel, prefetch, store

TILE_ROWS = 6


def _tile_of(rows: int) -> Callable[..., None]:
    @helper
    def tile(
        a: Pointer,
        row_step: int,
        step: int,
        b: Pointer,
        depth: int,
        start: Pointer,
        out: Pointer,
        out_step: int,
        ahead: Pointer,
        ahead_step: int,
    ) -> None:
        s0 = s1 = s2 = s3 = s4 = s5 = load(start, 0, PANEL)
        for k in range(depth):
            panel = load_panel(b, k * PANEL, PANEL)
            prefetch(ahead, k * ahead_step)
            if rows < TILE_ROWS:
                prefetch(ahead, k * ahead_step + ahead_step // 2)
            s0 = fma(panel, load_one(a, k * step), s0)
            if rows > 1:
                s1 = fma(panel, load_one(a, k * step + row_step), s1)
            if rows > 2:
                s2 = fma(panel, load_one(a, k * step + 2 * row_step), s2)
                s3 = fma(panel, load_one(a, k * step + 3 * row_step), s3)
            if rows > 4:
                s4 = fma(panel, load_one(a, k * step + 4 * row_step), s4)
                s5 = fma(panel, load_one(a, k * step + 5 * row_step), s5)
        store(out, 0, s0)
        if rows > 1:
            store(out, out_step, s1)
        if rows > 2:
            store(out, 2 * out_step, s2)
            store(out, 3 * out_step, s3)
        if rows > 4:
            store(out, 4 * out_step, s4)
            store(out, 5 * out_step, s5)

    return tile


_six, _four, _two, _one = map(_tile_of, (6, 4, 2, 1))


@helper
def times_panel(
    a: Pointer,
    rows: int,
    row_step: int,
    step: int,
    b: Pointer,
    depth: int,
    start: Pointer,
    out: Pointer,
    out_step: int,
    ahead: Pointer,
) -> None:
    """`out[r] = start + sum(a[r, k] * b[k] for k < depth)`, where `out[r]`, `start` and `b[k]` are PANEL wide.

    Meanwhile, as many elements as `b` has are fetched from `ahead`, so that memory and arithmetic overlap.
    """
    ahead_step = -(-PANEL // -(-rows // TILE_ROWS))
    while rows:
        if rows >= 6:
            done = 6
            _six(a, row_step, step, b, depth, start, out, out_step, ahead, ahead_step)
        elif rows >= 4:
            done = 4
            _four(a, row_step, step, b, depth, start, out, out_step, ahead, ahead_step)
        elif rows >= 2:
            done = 2
            _two(a, row_step, step, b, depth, start, out, out_step, ahead, ahead_step)
        else:
            done = 1
            _one(a, row_step, step, b, depth, start, out, out_step, ahead, ahead_step)
        a, out, ahead = (
            advance(a, done * row_step),
            advance(out, done * out_step),
            advance(ahead, depth * ahead_step),
        )
        rows -= done
