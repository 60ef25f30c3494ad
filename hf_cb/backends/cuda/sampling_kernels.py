# mypy: allow-untyped-defs
"""The Triton kernels of the sampler: the two-level Gumbel-max of `decoding/noise.py`, with its noise.

The first reads the logits once, in their own dtype, and sums up each block. The second draws. Top-k,
top-p and min-p all keep the scores from some *floor* up, which it finds by bisection, with no sort. A
first floor for the blocks' maxima tells it the few blocks that can hold such scores.
"""

from enum import IntEnum

import triton
import triton.language as tl

from ...ops import sampling
from .launches import pointer_at


class Column(IntEnum):
    """The numbers in a row's line. Its EOS tokens follow them."""

    RESULTS = 0  # the address of its token and its log-probability in the first step; 0 for padding
    RESULT_STEP = 1  # the floats from one step's results to the next's
    STEP = 2
    ADVANCES = 3  # 0 while a graph is checked
    COUNTS = 4  # an address or 0. For each token: 1 if its row has it, plus 2 for each time in the answer
    BIASES = 5  # likewise
    SCRATCH = 6
    # These are the fields of a `Sampling`.
    SAMPLES = 7
    NOISE = 8
    TOP_K = 9
    STEPS_WITHOUT_EOS = 10
    TEMPERATURE = 11
    TOP_P = 12
    MIN_P = 13
    REPETITION_PENALTY = 14
    PRESENCE_PENALTY = 15
    FREQUENCY_PENALTY = 16
    LOGPROB_TEMPERATURE = 17


INTEGERS = list(Column)[Column.SAMPLES : Column.TEMPERATURE]
FLOATS = list(Column)[Column.TEMPERATURE :]
(
    RESULTS, RESULT_STEP, STEP, ADVANCES, COUNTS, BIASES, SCRATCH, SAMPLES, NOISE, TOP_K, STEPS_WITHOUT_EOS,
    TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY, LOGPROB_TEMPERATURE,
) = (tl.constexpr(int(column)) for column in Column)  # fmt: skip
COLUMNS, BLOCK = tl.constexpr(len(Column)), tl.constexpr(sampling.BLOCK)
AT_ONCE, LANES = tl.constexpr(16), tl.constexpr(1024)  # blocks; single values
INF = tl.constexpr(float("inf"))

# fmt: off


@triton.jit
def _float(at):
    return tl.load(at).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _mix(state):
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def _gumbel(stream, numbers):
    bits = _mix(stream + (numbers + 1).to(tl.uint64) * 0x9E3779B97F4A7C15)
    uniform = ((bits >> 12).to(tl.float64) + 0.5) / 4503599627370496
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _scores(raw, at, is_in, line, EOS: tl.constexpr):
    """Apply all that comes before the filters. A NaN becomes the highest score, as it is to `argmax`."""
    scores = raw
    if tl.load(line + COUNTS) != 0:
        counts = tl.load(pointer_at(line + COUNTS, tl.int32) + at, mask=is_in, other=0)
        penalty, times = _float(line + REPETITION_PENALTY), (counts >> 1).to(tl.float32)
        scores = tl.where(counts != 0, tl.where(scores < 0, scores * penalty, scores / penalty), scores)
        scores -= times * _float(line + FREQUENCY_PENALTY) + tl.minimum(times, 1.0) * _float(line + PRESENCE_PENALTY)
    if tl.load(line + BIASES) != 0:
        scores += tl.load(pointer_at(line + BIASES, tl.float32) + at, mask=is_in, other=0.0)
    if tl.load(line + STEP) < tl.load(line + STEPS_WITHOUT_EOS):
        for index in range(EOS):
            scores = tl.where(at == tl.load(line + COLUMNS + index), -INF, scores)
    scores = scores / _float(line + TEMPERATURE)
    return tl.where(scores != scores, INF, scores)


@triton.jit
def _log_sums(scores):
    best = tl.max(scores, 1)
    shift = tl.where(tl.abs(best) == INF, 0.0, best)
    return best, shift + tl.log(tl.sum(tl.exp(scores - shift[:, None]), 1))


@triton.jit
def _read(logits, blocks, is_block, size):
    at = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_in = is_block[:, None] & (at < size)
    return tl.load(logits + at, mask=is_in, other=-INF).to(tl.float32), at, is_in


@triton.jit
def reduce_blocks(logits, step, size, lines, sums, blocks, EOS: tl.constexpr):
    """For each block of a row, write its best score, and the log-sums of its scores and of its logits."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    line, out = lines + row * (COLUMNS + EOS), sums + row * 4 * blocks + block
    if tl.load(line + RESULTS) != 0:
        raw, at, is_in = _read(logits + row * step, block, block < blocks, size)
        best, log_sum = _log_sums(_scores(raw, at, is_in, line, EOS))
        tl.store(out, best, mask=block < blocks)
        tl.store(out + blocks, log_sum, mask=block < blocks)
        if _float(line + LOGPROB_TEMPERATURE) > 0:
            _, raw_sum = _log_sums(raw / _float(line + LOGPROB_TEMPERATURE))
            tl.store(out + 2 * blocks, raw_sum, mask=block < blocks)


@triton.jit
def _from(values, count, floor, top, BY_MASS: tl.constexpr):
    """Weigh the values from a floor up, by their count or their mass. Also find those next to the floor."""
    weight = tl.zeros((LANES,), tl.float32)
    above, below = weight + INF, weight - INF
    for start in range(0, count, LANES):
        at = start + tl.arange(0, LANES)
        some = tl.load(values + at, mask=at < count, other=-INF)
        is_up = (some >= floor) & (some > -INF)
        if BY_MASS:
            weight += tl.where(is_up, tl.exp(some - top), 0.0)
        else:
            weight += is_up.to(tl.float32)
        above, below = tl.minimum(above, tl.where(is_up, some, INF)), tl.maximum(below, tl.where(is_up, -INF, some))
    return tl.sum(weight, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _floor(values, count, top, needed, BY_MASS: tl.constexpr):
    """Find the highest floor that leaves so much weight, or -inf if even all values have less."""
    weight, low, _ = _from(values, count, -INF, top, BY_MASS)
    high = tl.where(weight >= needed, top, -INF)
    low = tl.minimum(low, high)
    while low < high:
        middle = low * 0.5 + high * 0.5
        weight, above, below = _from(values, count, tl.where(middle > low, middle, high), top, BY_MASS)
        low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, below)
    return low


@triton.jit
def _list_blocks(listed, is_chosen, ROOM: tl.constexpr):
    flags = is_chosen.to(tl.int32)
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, ROOM).to(tl.float32), mask=is_chosen)
    tl.debug_barrier()
    return tl.sum(flags, 0)


@triton.jit
def _listed_scores(logits, size, line, listed, start, count, EOS: tl.constexpr):
    place = start + tl.arange(0, AT_ONCE)
    block = tl.load(listed + place, mask=place < count, other=0).to(tl.int32)
    raw, at, is_in = _read(logits, block, place < count, size)
    return _scores(raw, at, is_in, line, EOS), block


@triton.jit
def _ranks(flags, before):
    """Number the flags of some blocks from 1, in the order of their tokens, after so many `before`."""
    totals = tl.sum(flags, 1)
    return before + (tl.cumsum(totals, 0) - totals)[:, None] + tl.cumsum(flags, 1), before + tl.sum(totals, 0)


@triton.jit
def _filter(logits, size, line, maxima, listed, blocks, top, mass, EOS: tl.constexpr, ROOM: tl.constexpr):
    """List the blocks that count. Return their number, the floor, and how many ties at the floor are banned.

    As in `decoding/filters.py`, top-k keeps all ties, and top-p bans the lower tokens among them first.
    """
    k, p, every = tl.load(line + TOP_K).to(tl.float32), _float(line + TOP_P), tl.arange(0, ROOM)
    least = top + tl.log(_float(line + MIN_P))
    floor = least
    if k > 0:
        floor = _floor(maxima, blocks, top, k, False)
    elif p < 1:
        floor = _floor(maxima, blocks, top, p * mass * 1.0001, True)
    best = tl.load(maxima + every, mask=every < blocks, other=-INF)
    count = _list_blocks(listed, (best >= floor) & (best > -INF), ROOM)

    values, found, banned = pointer_at(line + SCRATCH, tl.float32), 0, 0
    for start in range(0, count, AT_ONCE):
        scores, _ = _listed_scores(logits, size, line, listed, start, count, EOS)
        is_kept = (scores >= floor) & (scores > -INF)
        ranks, found = _ranks(is_kept.to(tl.int32), found)
        tl.store(values + ranks - 1, scores, mask=is_kept)
    tl.debug_barrier()
    if k > 0:
        floor = _floor(values, found, top, k, False)
        mass = _from(values, found, floor, top, True)[0]
    if p < 1:
        floor = tl.maximum(floor, _floor(values, found, top, p * mass, True))
        spare = _from(values, found, floor, top, True)[0] - p * mass
        ties = 0
        for start in range(0, found, LANES):
            at = start + tl.arange(0, LANES)
            ties += tl.sum((tl.load(values + at, mask=at < found, other=INF) == floor).to(tl.int32), 0)
        whole = tl.minimum(tl.maximum(spare, 0.0) / tl.maximum(tl.exp(floor - top), 1e-30), 1e9).to(tl.int32)
        banned = tl.maximum(tl.minimum(whole, ties - 1), 0)
    return count, tl.maximum(floor, least), tl.where(least > floor, 0, banned)


@triton.jit
def choose(logits, step, size, lines, sums, blocks, EOS: tl.constexpr, ids, ROOM: tl.constexpr):
    """One program draws one row's token, and moves the row on by a step."""
    row, every = tl.program_id(0).to(tl.int64), tl.arange(0, ROOM)
    line, own, maxima = lines + row * (COLUMNS + EOS), logits + row * step, sums + row * 4 * blocks
    if tl.load(line + RESULTS) != 0:
        turn, listed = tl.load(line + STEP), maxima + 3 * blocks
        stream = _mix(tl.load(line + NOISE).to(tl.uint64) + turn.to(tl.uint64) * 0x9E3779B97F4A7C15)
        best = tl.load(maxima + every, mask=every < blocks, other=-INF)
        log_sums = tl.load(maxima + blocks + every, mask=every < blocks, other=-INF)
        top, token = tl.max(best, 0), -1
        is_filtered = (tl.load(line + TOP_K) > 0) | (_float(line + TOP_P) < 1) | (_float(line + MIN_P) > 0)
        if tl.load(line + SAMPLES) == 0:
            block = tl.argmax(best, 0).to(tl.int32) + tl.zeros((1,), tl.int32)
            raw, at, is_in = _read(own, block, block >= 0, size)
            token = tl.max(block * BLOCK + tl.argmax(_scores(raw, at, is_in, line, EOS), 1).to(tl.int32), 0)
        elif tl.abs(top) < INF:
            count, floor, banned = 1, tl.full((), -INF, tl.float32), 0
            if is_filtered:
                mass = tl.sum(tl.exp(log_sums - top), 0)
                count, floor, banned = _filter(own, size, line, maxima, listed, blocks, top, mass, EOS, ROOM)
            else:
                count = _list_blocks(listed, every == tl.argmax(log_sums + _gumbel(stream, every + BLOCK), 0), ROOM)
            noise, highest, ties = _gumbel(stream, tl.arange(0, BLOCK))[None, :], tl.full((), -INF, tl.float32), 0
            for start in range(0, count, AT_ONCE):
                scores, some = _listed_scores(own, size, line, listed, start, count, EOS)
                ranks, ties = _ranks((scores == floor).to(tl.int32), ties)
                scores = tl.where((scores > floor) | ((scores == floor) & (ranks > banned)), scores, -INF)
                totals = _log_sums(scores)[1] + _gumbel(stream, some + BLOCK)
                tokens = some * BLOCK + tl.argmax(scores + noise, 1).to(tl.int32)
                drawn = tl.max(tl.where(tl.arange(0, AT_ONCE) == tl.argmax(totals, 0), tokens, -1), 0)
                token = tl.where(tl.max(totals, 0) > highest, drawn, token)
                highest = tl.maximum(tl.max(totals, 0), highest)

        safe, logprob = tl.minimum(tl.maximum(token, 0), size - 1), tl.zeros((), tl.float32)
        if _float(line + LOGPROB_TEMPERATURE) > 0:
            raw_sums = tl.load(maxima + 2 * blocks + every, mask=every < blocks, other=-INF)
            logprob = tl.load(own + safe).to(tl.float32) / _float(line + LOGPROB_TEMPERATURE)
            logprob -= tl.max(_log_sums(raw_sums[None, :])[1], 0)
        results = tl.load(line + RESULTS).to(tl.pointer_type(tl.float32)) + turn * tl.load(line + RESULT_STEP)
        counts, advances = tl.load(line + COUNTS), tl.load(line + ADVANCES)
        place = counts.to(tl.pointer_type(tl.int32)) + safe
        times = tl.load(place, mask=counts != 0, other=0)
        tl.debug_barrier()  # all threads have read what changes now
        tl.store(results, tl.cast(token, tl.float32))
        tl.store(results + 1, logprob)
        tl.store(ids + row, safe)
        tl.store(place, times + 2 * advances.to(tl.int32), mask=counts != 0)
        tl.store(line + STEP, turn + advances)
