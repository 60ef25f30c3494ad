"""The sampler chooses one step's tokens, with one read back from the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ..backends.base import Target
from ..cache.memory import is_out_of_memory, upload
from ..core.job import Job
from ..core.options import Rules
from .beams import Ranking, rank
from .noise import draw
from .row_options import row_option
from .scores import read_top, top_of

NOT_FINITE = "its scores are NaN or infinite, so no token can be sampled"


class Draw(NamedTuple):
    """A draw is one job's new token, with whatever the job keeps beside it."""

    token: int
    logprob: float | None
    top: tuple[list[int], list[float]] | None
    scores: torch.Tensor | None
    logits: torch.Tensor | None

    def append_to(self, job: Job) -> None:
        if self.logprob is not None:
            job.details.logprobs.append(self.logprob)
        if self.top is not None:
            job.details.tops.append(self.top)
        if self.scores is not None:
            job.details.scores.append(self.scores)
        if self.logits is not None:
            job.details.logits.append(self.logits)
        job.tokens.append(self.token)


class _Group(NamedTuple):
    jobs: list[Job]  # or the leaders of their searches
    # A row holds a token, its log-probability and `top_of`; or else a search's `rank`.
    table: torch.Tensor
    scores: Sequence[torch.Tensor] | None
    logits: Sequence[torch.Tensor] | None


class PendingDraws(NamedTuple):
    """This holds a step's tokens while they are still on the device."""

    groups: list[_Group]

    def read(self) -> dict[Job, Draw | Ranking]:
        """Wait for the device, with one read back. A job that is missing from the result has failed."""
        if not self.groups:
            return {}
        numbers = iter(torch.cat([group.table.flatten() for group in self.groups]).tolist())
        draws: dict[Job, Draw | Ranking] = {}
        for group in self.groups:
            for row, job in enumerate(group.jobs):
                token, logprob, *top = own_numbers = list(islice(numbers, group.table.shape[1]))
                kept = [
                    None if rows is None else rows[row] for rows in (group.scores, group.logits)
                ]
                if job.finish_reason:  # it ended after this step was planned
                    continue
                if job.search:
                    draws[job] = Ranking(own_numbers, *kept)
                    continue
                if job.error or token < 0:
                    job.fail(job.error or NOT_FINITE)
                    continue
                own = logprob if job.options.rules.keeps_logprobs else None
                draws[job] = Draw(int(token), own, read_top(top) if top else None, *kept)
        return draws


def sample(jobs: list[Job], logits: torch.Tensor | None, target: Target) -> PendingDraws:
    """Launch the choice of a token for each job, from its row of the logits."""
    rows_of = defaultdict(list)
    for row, job in enumerate(jobs):
        rows_of[job.options.rules].append(row)
    groups = []
    for rules, rows in rows_of.items():
        assert logits is not None
        rows = _by_search(jobs, rows) if rules.beams else rows
        members = [jobs[row] for row in rows]
        try:
            is_whole = rows == list(range(len(jobs)))
            theirs = logits if is_whole else logits[upload(np.array(rows), logits.device)]
            theirs = theirs.to(rules.device, torch.float32)
            groups.append(
                _rank(rules, members, theirs)
                if rules.beams
                else _choose(rules, members, theirs, target)
            )
        except Exception as error:
            if not rules.fails_alone or is_out_of_memory(error):
                raise
            for job in members:
                job.fail(f"a logits processor raised {error!r}")
    return PendingDraws(groups)


def _by_search(jobs: list[Job], rows: list[int]) -> list[int]:
    """Put the rows of each search together, in the order of its beams."""
    row_of = {jobs[row]: row for row in rows}
    firsts = (job for job in row_of if job is job.beams[0])
    return [row_of[beam] for first in firsts for beam in first.beams]


def _rank(rules: Rules, jobs: list[Job], logits: torch.Tensor) -> _Group:
    table, scores = rank(rules, jobs, logits)
    beams = len(jobs) // len(table)
    kept_scores = scores.split(beams) if rules.keeps_scores else None
    kept_logits = logits.split(beams) if rules.keeps_logits else None
    leaders = [job.search.leader for job in jobs[::beams] if job.search]
    return _Group(leaders, table, kept_scores, kept_logits)


def _choose(rules: Rules, jobs: list[Job], logits: torch.Tensor, target: Target) -> _Group:
    needs_logprobs = rules.keeps_logprobs or rules.top_count
    needs_logits = rules.keeps_logits or needs_logprobs
    scores = logits.clone() if needs_logits and rules.stages else logits
    for stage in rules.stages:
        scores = stage(jobs, scores)
    if rules.do_sample:
        keys, steps = [job.options.noise_key for job in jobs], [len(job.tokens) for job in jobs]
        tokens = draw(scores, keys, steps, log_sums=target.log_sums)
    else:
        tokens = target.argmax(scores)
    tokens = tokens[:, None]
    columns = [logits.new_zeros(len(jobs), 1)]
    if needs_logprobs:
        temperature = row_option(jobs, "temperature", rules.temperature, logits.device)
        is_one = not torch.is_tensor(temperature) and temperature == 1
        scaled = logits if is_one else logits / temperature
        logprobs = scaled.log_softmax(-1)
        columns = [logprobs.gather(1, tokens.clamp(min=0)), top_of(logprobs, rules.top_count)]
    kept_scores = scores.unbind() if rules.keeps_scores else None
    kept_logits = logits.unbind() if rules.keeps_logits else None
    return _Group(jobs, torch.cat([tokens.float(), *columns], dim=1), kept_scores, kept_logits)
