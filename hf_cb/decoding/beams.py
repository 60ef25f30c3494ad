"""The steps of a beam search as stock takes them, for each prompt as if it were alone.

The device ranks the continuations of all searches at once. The few that are left go to the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from ..cache.memory import upload
from ..core.beams import BeamSearch, Hypothesis
from ..core.job import Job, ProcessorState
from ..core.options import Rules
from ..core.request import FinishReason
from ..ops.sampling import top_of
from .rows import RowBatch
from .scores import read_top

LAST = -1e9  # stock adds this to a score to put it behind all others
BLOCK = 64  # scores, of which only the best takes part in a first round of the ranking
_unique = count()


def begin_search(job: Job) -> None:
    """Give a job that has its final prompt and variant the other beams of its search."""
    assert job.options.rules.beams
    if not job.prompt.is_keyed:  # its beams share the prompt, though no other job can
        job.prompt = job.prompt.with_keys((~(1 << 300) - next(_unique),) * job.prompt.width)
    others = [
        replace(job, tokens=[], processors=ProcessorState())
        for _ in range(job.options.rules.beams.num_beams - 1)
    ]
    search = BeamSearch(job, [job, *others])
    for beam in search.jobs:
        beam.search = search


class Ranking(NamedTuple):
    """The best continuations of one search, and what it keeps of this step."""

    numbers: list[float]  # see `rank`
    scores: torch.Tensor | None
    logits: torch.Tensor | None


def rank(rules: Rules, jobs: RowBatch, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rank the continuations of these searches, whose jobs come each in its search's order.

    Returns a row for each search, and all processed scores. The row has the candidates' scores, then
    their beams, tokens and log-probabilities, and then `top_of` each beam.
    """
    assert rules.beams
    beams, vocabulary = rules.beams.num_beams, logits.shape[1]
    logprobs = logits.log_softmax(-1)
    needs_logprobs = rules.keeps_logprobs or rules.top_count
    scores = logprobs.clone() if needs_logprobs and rules.stages else logprobs
    for stage in rules.stages:
        scores = stage(jobs, scores)
    searches = [job.search for job in jobs[::beams] if job.search]
    so_far = [[one.score for one in _running(search)] for search in searches]
    before = upload(torch.tensor(so_far, device="cpu", dtype=logits.dtype), logits.device)
    totals = scores.reshape(-1, beams, vocabulary) + before[..., None]
    best, places = _top(totals.flatten(1), rules.beams.candidates)
    own = logprobs.view(len(searches), -1).gather(1, places)
    tops = top_of(logprobs, rules.top_count).reshape(len(searches), -1)
    return torch.cat([best, places // vocabulary, places % vocabulary, own, tops], dim=1), scores


def _top(totals: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Do what `topk` does, several times faster: only the best blocks can hold the best scores."""
    if totals.shape[1] % BLOCK or totals.shape[1] < BLOCK * size:
        return tuple(totals.topk(size))  # type: ignore[return-value]
    blocks = totals.unflatten(1, (-1, BLOCK)).amax(-1).topk(size).indices
    places = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=totals.device)).flatten(1)
    best, chosen = totals.gather(1, places).topk(size)
    return best, places.gather(1, chosen)


def _running(search: BeamSearch) -> list[Hypothesis]:
    """List the running hypotheses. At first all beams are alike, so only one of them counts."""
    return search.running or [Hypothesis(LAST if beam else 0.0) for beam in range(len(search.jobs))]


def advance(
    search: BeamSearch, ranking: Ranking, max_positions: int | None
) -> list[Hypothesis] | None:
    """Take in a step's candidates. Returns those that go on, or None if the search has ended."""
    job: Job = search.leader
    assert job.options.rules.beams
    beams, penalty, early_stopping, _ = job.options.rules.beams
    candidates, length = _candidates(search, ranking, max_positions), len(job.tokens) + 1
    search.scores += [] if ranking.scores is None else [ranking.scores]
    search.logits += [] if ranking.logits is None else [ranking.logits]

    ended = [  # a candidate counts as finished only if it is among the best
        one._replace(score=_rounded(one.score / length**penalty))
        if one.reason and place < beams
        else one._replace(score=_rounded(one.score / length**penalty + LAST), reason=None)
        for place, one in enumerate(candidates)
    ]
    search.finished = _best([*(search.finished or [Hypothesis(LAST)] * beams), *ended], beams)
    going = [
        one._replace(score=_rounded(one.score + LAST)) if one.reason else one for one in candidates
    ]
    going = _best(going, beams)

    is_full = all(one.reason for one in search.finished)
    longest = job.options.budget if early_stopping == "never" and penalty > 0 else length
    worst = search.finished[-1].score if is_full else LAST
    can_improve = _rounded(going[0].score / longest**penalty) > worst
    has_ended = all(one.reason for one in candidates) or (is_full and early_stopping is True)
    return going if can_improve and not has_ended else None


def _candidates(
    search: BeamSearch, ranking: Ranking, max_positions: int | None
) -> list[Hypothesis]:
    rules, running, numbers = search.leader.options.rules, _running(search), ranking.numbers
    size, width = rules.beams.candidates, 2 * rules.top_count
    columns = (numbers[i * size : (i + 1) * size] for i in range(4))
    candidates = []
    for score, place, token, logprob in zip(*columns, strict=True):
        beam, start = int(place), 4 * size + int(place) * width
        top = read_top(numbers[start : start + width]) if width else None
        reason = _reason(search.jobs[beam], int(token), max_positions)
        candidates.append(Hypothesis(score, running[beam], int(token), beam, logprob, top, reason))
    return candidates


def _reason(job: Job, token: int, max_positions: int | None) -> FinishReason | None:
    if token in job.options.rules.eos:
        return "eos"
    longer = [replace(job, tokens=[*job.tokens, token])] if job.options.rules.stoppers else []
    if any(stopper(longer) for stopper in job.options.rules.stoppers):
        return "stop"
    is_at_limit = max_positions is not None and job.decoder_length >= max_positions
    return "length" if len(job.tokens) + 1 == job.options.budget or is_at_limit else None


def _best(hypotheses: list[Hypothesis], size: int) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda one: -one.score)[:size]


def _rounded(score: float) -> float:
    """Round a score to float32, as stock has it."""
    return float(np.float32(score))


def assign(search: BeamSearch, going: Sequence[Hypothesis]) -> dict[Job, Job]:
    """Give each hypothesis a job. The first to go on from a beam takes its job, so that no key moves.

    Returns the other jobs, each with the job whose past it has to take over. Call `extend` after that.
    """
    heirs = {one.beam: place for place, one in reversed(list(enumerate(going)))}
    spare = (job for beam, job in enumerate(search.jobs) if beam not in heirs)
    parents = [search.jobs[one.beam] for one in going]
    search.running = list(going)
    search.jobs = [
        parent if heirs[one.beam] == place else next(spare)
        for place, (one, parent) in enumerate(zip(going, parents, strict=True))
    ]
    return {
        job: parent for job, parent in zip(search.jobs, parents, strict=True) if job is not parent
    }


def extend(search: BeamSearch, forks: dict[Job, Job]) -> None:
    """Give each beam its past and its new token."""
    for job, parent in forks.items():
        job.tokens = parent.tokens.copy()
    for job, hypothesis in zip(search.jobs, search.running, strict=True):
        job.tokens.append(hypothesis.token)


def answer_of(job: Job, hypothesis: Hypothesis) -> Job:
    """Make a copy of a search's leader that has ended with this hypothesis."""
    answer = replace(job, details=replace(job.details))
    take_answer(answer, hypothesis)
    return answer


def take_answer(job: Job, hypothesis: Hypothesis) -> None:
    path = hypothesis.path()
    job.tokens, job.details.logprobs = [one.token for one in path], [one.logprob for one in path]
    job.details.tops = [one.top for one in path if one.top]
    job.finish_reason = hypothesis.reason or "length"
