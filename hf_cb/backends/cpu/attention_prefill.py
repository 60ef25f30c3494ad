"""The kernel by which many tokens attend to the same extents: two products with a softmax between.

A *panel* is several registers wide, with a query in each lane. So all is transposed: queries are
`[dim, lanes]`, scores `[keys, lanes]`, and the result `[dim, lanes]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .attention_tables import AttentionForm, AttentionOperands, bias_of, panel_lanes, table
from .compiler import processor
from .language import (
    Pointer,
    Value,
    Variable,
    floats,
    fma,
    loop,
    maximum,
    minimum,
    scratch,
    when,
    where,
)
from .maths import LOWEST, capped, exp, stretches, transpose
from .program import Team, as_float

TILE_ROWS = 6
KEYS_AT_ONCE = 10 * TILE_ROWS  # their scores stay in the first-level cache


@dataclass
class _Panel:
    queries: Pointer
    scores: Pointer
    mixed: Pointer  # and after its rows, those of the best scores and of the sums of the weights
    first: Pointer  # position that each lane sees
    last: Pointer


def attend_panels(team: Team, *, heads: AttentionForm) -> None:
    """Leave a partial result for each key set. A unit of work is a panel of queries with one head of keys."""
    given = team.arguments(AttentionOperands)
    header, keys, values, slots, query, token_step, head_step, scale, softcap = given[:9]
    panels, count = table(header, "panels")
    key_sets, extents, partials = (table(header, n)[0] for n in ("key_sets", "extents", "partials"))
    lanes, (dtype, _, group, key_dim, value_dim, *_) = panel_lanes(), heads
    panel = _Panel(*(scratch(n * lanes) for n in (key_dim, KEYS_AT_ONCE, value_dim + 4, 1, 1)))
    for unit, _ in team.share(count * heads.shared, turns=64):
        head, entry = unit // count, panels + unit % count * 4

        def owner(lane: Value, head: Value = head, entry: Pointer = entry) -> tuple[Pointer, Value]:
            """Return a lane's key set and its query head. Spare lanes repeat the last."""
            index = entry[0] + minimum(lane, entry[1] - 1)
            return key_sets + index // group * 4, head * group + index % group

        seen_from, seen_to = Variable(1 << 62), Variable(0)  # by any lane
        clear_from, clear_to = Variable(0), Variable(1 << 62)  # by all
        for lane in loop(0, lanes, 4):
            sources = []
            for i in range(4):
                key_set, query_head = owner(lane + i)
                at = key_set[0] * token_step + query_head * head_step
                sources.append(Pointer(query, dtype) + at)
                (panel.first + lane + i).store(floats(key_set[1]))
                (panel.last + lane + i).store(floats(key_set[2]))
                seen_from.set(minimum(seen_from, key_set[1]))
                seen_to.set(maximum(seen_to, key_set[2] + 1))
                clear_from.set(maximum(clear_from, key_set[1]))
                clear_to.set(minimum(clear_to, key_set[2] + 1))
            for at in loop(0, key_dim, 4):
                for i, four in enumerate(transpose([(some + at).load(4) for some in sources])):
                    (panel.queries + (at + i) * lanes + lane).store(four * as_float(scale))
        for element in loop(0, value_dim + 2):
            fresh = where(element.equals(value_dim), floats(LOWEST), floats(0))
            (panel.mixed + element * lanes).store(floats(fresh, lanes))

        for index in loop(entry[2], entry[3]):
            slot, position, size = (extents[index * 3 + i] for i in range(3))
            end = minimum(position + size, seen_to)
            for start in loop(maximum(position, seen_from), end, KEYS_AT_ONCE):
                some = minimum(end - start, KEYS_AT_ONCE)
                at = head * slots + slot + start - position
                own = _widened(Pointer(keys, dtype) + at * key_dim, some, key_dim)
                _score(panel, own, some, key_dim)
                for _, scores in _rows(panel, some) if heads.is_capped else ():
                    scores.store(capped(scores.load(lanes), as_float(softcap)))
                for lane in loop(0, (entry[1] + 3) // 4 * 4) if heads.is_biased else ():
                    key_set, query_head = owner(lane)
                    terms = bias_of(given, query_head, key_set[0]) + start
                    for column, scores in _rows(panel, some):
                        (scores + lane).store(scores[lane] + terms[column])
                with when((start < clear_from) | (start + some > clear_to)):
                    _hide(panel, start, some)
                own = _widened(Pointer(values, dtype) + at * value_dim, some, value_dim)
                _mix(panel, own, some, value_dim, _exponentiate(panel, some, value_dim))

        for lane in loop(0, entry[1], 4):
            targets = [
                partials + (key_set[3] * (heads.shared * group) + query_head) * heads.partial
                for key_set, query_head in (owner(lane + i) for i in range(4))
            ]
            for at in loop(0, value_dim + 2, 4):
                rows = [(panel.mixed + (at + i) * lanes + lane).load(4) for i in range(4)]
                for target, four in zip(targets, transpose(rows), strict=True):
                    (target + at).store(four)


def _widened(rows: Pointer, count: Value, dim: int) -> Pointer:
    """Copy rows to float32, unless they are: only such single elements spread to all lanes for free."""
    if rows.dtype is torch.float32:
        return rows
    copy = scratch(KEYS_AT_ONCE * dim)
    for row in loop(0, count):
        for at, lanes in stretches(dim, processor().lanes):
            (copy + row * dim + at).store((rows + row * dim + at).load(lanes))
    return copy


def _times_panel(
    rows: list[Pointer], step: int, panel: Pointer, depth: Value | int, first: list[Value]
) -> list[Variable]:
    """Compute `first[r] + sum(rows[r][k * step] * panel[k] for k < depth)`."""
    lanes, sums = panel_lanes(), list(map(Variable, first))
    for k in loop(0, depth):
        vector = (panel + k * lanes).load(lanes)
        for row, total in zip(rows, sums, strict=True):
            total.set(fma(vector, row[k * step], total))
    return sums


def _score(panel: _Panel, keys: Pointer, count: Value, dim: int) -> None:
    lanes = panel_lanes()
    for column in loop(0, count, TILE_ROWS):
        rows = [keys + minimum(column + i, count - 1) * dim for i in range(TILE_ROWS)]
        sums = _times_panel(rows, 1, panel.queries, dim, [floats(0, lanes)] * TILE_ROWS)
        for i, total in enumerate(sums):
            (panel.scores + (column + i) * lanes).store(total)


def _rows(panel: _Panel, count: Value) -> Iterator[tuple[Value, Pointer]]:
    return ((column, panel.scores + column * panel_lanes()) for column in loop(0, count))


def _hide(panel: _Panel, start: Value, count: Value) -> None:
    lanes = panel_lanes()
    for column, scores in _rows(panel, count):
        position = floats(start + column, lanes)
        is_seen = (panel.first.load(lanes) <= position) & (position <= panel.last.load(lanes))
        scores.store(where(is_seen, scores.load(lanes), -math.inf))


def _exponentiate(panel: _Panel, count: Value, dim: int) -> Value:
    """Take one step of an online softmax. Return the factor for what has been mixed so far."""
    lanes = panel_lanes()
    bests, totals = panel.mixed + dim * lanes, panel.mixed + (dim + 1) * lanes
    best = Variable(bests.load(lanes))
    for _, scores in _rows(panel, count):
        best.set(maximum(best, scores.load(lanes)))
    decay = exp(bests.load(lanes) - best)
    total = Variable(totals.load(lanes) * decay)
    for _, scores in _rows(panel, count):
        weights = exp(scores.load(lanes) - best)
        scores.store(weights)
        total.set(total + weights)
    bests.store(best)
    totals.store(total)
    return decay


def _mix(panel: _Panel, values: Pointer, count: Value, dim: int, decay: Value) -> None:
    lanes, whole = panel_lanes(), dim // TILE_ROWS * TILE_ROWS

    def add(start: Value | int, rows: int) -> None:
        places = [panel.mixed + (start + i) * lanes for i in range(rows)]
        before = [place.load(lanes) * decay for place in places]
        columns = [values + start + i for i in range(rows)]
        sums = _times_panel(columns, dim, panel.scores, count, before)
        for place, total in zip(places, sums, strict=True):
            place.store(total)

    for start in loop(0, whole, TILE_ROWS):
        add(start, TILE_ROWS)
    add(whole, dim - whole)
