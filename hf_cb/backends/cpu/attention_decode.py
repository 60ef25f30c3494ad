"""The kernel by which one new token attends to one run of keys, where they lie.

Memory sets the pace. So a unit fetches its values while it scores its keys, and the next unit's keys
while it mixes its values.
"""

from __future__ import annotations

import math
from itertools import product

from ...cache.memory import LINE
from .attention_tables import MAX_PART, AttentionForm, AttentionOperands, bias_of, table
from .compiler import processor
from .language import Pointer, Value, Variable, floats, fma, loop, maximum, minimum, scratch
from .maths import LOWEST, capped, exp, fold, four_sums
from .program import Team, as_float

_STRIDE = MAX_PART + 32  # between the scores of two heads


def attend_parts(team: Team, *, heads: AttentionForm) -> None:
    """Leave a partial result for each part of a row's keys. A unit of work is a part with one head of keys."""
    given = team.arguments(AttentionOperands)
    header, keys, values, slots, query, token_step, head_step, scale, softcap = given[:9]
    (parts, count), (partials, _) = table(header, "parts"), table(header, "partials")
    scaled, scores = scratch(heads.group * heads.key_dim), scratch(heads.group * _STRIDE)
    queries, cap = Pointer(query, heads.dtype), as_float(softcap) if heads.is_capped else None

    def start_of(unit: Value, buffer: Value, dim: int) -> Pointer:
        slot = unit // count * slots + parts[unit % count * 5 + 1]
        return Pointer(buffer, heads.dtype) + slot * dim

    for unit, later in team.share(count * heads.shared, turns=8):
        first_head, part = unit // count * heads.group, parts + unit % count * 5
        place, size, width = part[0], part[2], _width(heads.key_dim)
        for member in range(heads.group):
            own = queries + place * token_step + (first_head + member) * head_step
            for at in range(0, heads.key_dim, width):
                target = scaled + member * heads.key_dim + at
                target.store((own + at).load(width) * as_float(scale))
        own_values = start_of(unit, values, heads.value_dim)
        _score(scaled, start_of(unit, keys, heads.key_dim), size, scores, own_values, heads)
        out = partials + (part[3] * (heads.shared * heads.group) + first_head) * heads.partial
        for own_head in loop(0, heads.group):
            if heads.is_biased:
                terms = bias_of(given, first_head + own_head, place) + part[4]
                for key in loop(0, size):
                    score = scores + own_head * _STRIDE + key
                    score.store(score[0] + terms[key])
            totals = out + own_head * heads.partial + heads.value_dim
            _exponentiate(scores + own_head * _STRIDE, size, totals, cap)
        _mix(scores, own_values, size, out, start_of(later, keys, heads.key_dim), heads)


def _width(dim: int) -> int:
    return math.gcd(dim, processor().lanes)


def _in_runs(whole: range, most: int) -> list[range]:
    size = -(-len(whole) // -(-len(whole) // most))
    return [whole[i : i + size] for i in range(0, len(whole), size)]


def _fetch(ahead: Variable, size: int) -> None:
    for line in range(0, size, LINE):
        Pointer(ahead + line).prefetch()
    ahead.set(ahead + size)


def _score(
    query: Pointer,
    keys: Pointer,
    count: Value,
    scores: Pointer,
    later: Pointer,
    heads: AttentionForm,
) -> None:
    dim, width, ahead = heads.key_dim, _width(heads.key_dim), Variable(later.address)
    batches = _in_runs(range(heads.group), processor().sums // 4)
    for column in loop(0, count, 4):
        four = [keys + minimum(column + i, count - 1) * dim for i in range(4)]
        for members in batches:
            sums = [[floats(0, width)] * 4 for _ in members]
            for at in range(0, dim, width):
                queries = [(query + member * dim + at).load(width) for member in members]
                for i, key in enumerate((key + at).load(width) for key in four):
                    for own, q in zip(sums, queries, strict=True):
                        own[i] = fma(key, q, own[i])
            for member, own in zip(members, sums, strict=True):
                (scores + member * _STRIDE + column).store(fold(four_sums(*own), 4))
        _fetch(ahead, 4 * heads.value_dim * heads.dtype.itemsize)


def _exponentiate(scores: Pointer, count: Value, totals: Pointer, softcap: Value | None) -> None:
    """Turn scores into weights, in place. `totals` get the best score, and the sum of the weights."""
    lanes = processor().lanes
    if softcap is not None:
        for at in loop(0, count, lanes):
            (scores + at).store(capped((scores + at).load(lanes), softcap))
    (scores + count).store(floats(-math.inf, lanes))
    best, sums = Variable(floats(LOWEST, lanes)), Variable(floats(0, lanes))
    for at in loop(0, count, lanes):
        best.set(maximum(best, (scores + at).load(lanes)))
    peak = fold(best, 1, maximum)
    for at in loop(0, count, lanes):
        weights = exp((scores + at).load(lanes) - peak)
        (scores + at).store(weights)
        sums.set(sums + weights)
    totals.store(peak.pick([0, 1], fold(sums)))


def _mix(
    weights: Pointer,
    values: Pointer,
    count: Value,
    out: Pointer,
    later: Pointer,
    heads: AttentionForm,
) -> None:
    dim, width, ahead = heads.value_dim, _width(heads.value_dim), Variable(later.address)
    batches = _in_runs(range(heads.group), processor().sums // 4)
    stretches = _in_runs(range(0, dim, width), processor().sums // len(batches[0]))
    for members, elements in product(batches, stretches):
        sums = {pair: Variable(floats(0, width)) for pair in product(elements, members)}
        for column in loop(0, count):
            own = {member: weights[column + member * _STRIDE] for member in members}
            for (at, member), total in sums.items():
                total.set(fma((values + column * dim + at).load(width), own[member], total))
            _fetch(ahead, heads.key_dim * heads.dtype.itemsize // (len(batches) * len(stretches)))
        for (at, member), total in sums.items():
            (out + member * heads.partial + at).store(total)
