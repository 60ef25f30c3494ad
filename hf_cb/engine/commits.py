"""This module gives jobs what the sampler has drawn: a token, the guesses that were right, or new beams."""

from __future__ import annotations

import sys
from collections import deque

from ..core.beams import BeamSearch
from ..core.job import Job
from ..decoding import Draw, beams
from ..decoding.beams import Ranking
from ..scheduling.plan import Plan
from .ledger import Ledger
from .workspace import Workspace

Draws = dict[Job, Draw | Ranking]


class Committer:
    """A committer changes the jobs, the ledger and the schedule together, and frees what has ended.

    A job gets at most one token in a step. The tokens behind right guesses wait in the workspace, and
    come in the next steps, which then need no pass. They can be dropped at any time.
    """

    def __init__(self, ledger: Ledger, workspace: Workspace) -> None:
        self._ledger, self._work = ledger, workspace

    def commit(
        self, plan: Plan, jobs: list[Job], stand_ins: list[Job], draws: Draws, version: int
    ) -> bool:
        """Commit the step of these `jobs`. Returns whether there is news for the caller.

        `stand_ins` have drawn for `plan.guesses`. `version` counts the changes of the model.
        """
        searches = list(dict.fromkeys(job.search for job in jobs if job.search))
        plain = [job for job in jobs if not job.search]
        self._hold_right_guesses(plan, stand_ins, draws)
        self._give_tokens(plain, draws, version)
        self._retire([job for job in plan.jobs if not job.search])
        return self._advance_searches(searches, draws, version) or bool(plain)

    def commit_waiting(self, version: int) -> bool:
        """Give each job the next token that has been waiting for it. Returns whether any had one."""
        work, draws = self._work, Draws()
        for job, waiting in work.guessed.items():
            if waiting and not job.finish_reason:
                draws[job] = waiting.popleft()
                work.scheduler.accept_guess(job)
        if not draws:
            work.guessed = {}
            return False
        work.stats.accepted_tokens += len(draws)
        work.stats.computed_tokens += len(draws)
        self._give_tokens(list(draws), draws, version)
        self._retire(list(draws))
        return True

    def _hold_right_guesses(self, plan: Plan, stand_ins: list[Job], draws: Draws) -> None:
        latest = {job: draws.get(job) for job, *_ in plan.guesses}
        for (job, *_), stand_in in zip(plan.guesses, stand_ins, strict=True):
            before, latest[job] = latest[job], None
            own = draws.get(stand_in)
            if (
                isinstance(before, Draw)
                and before.token == stand_in.tokens[-1]
                and isinstance(own, Draw)
            ):
                self._work.guessed.setdefault(job, deque()).append(own)
                latest[job] = own

    def _give_tokens(self, jobs: list[Job], draws: Draws, version: int) -> None:
        work = self._work
        for job in jobs:
            if isinstance(draw := draws.get(job), Draw):
                job.weight_versions.append(version)
                draw.append_to(job)
                work.stats.generated_tokens += 1
        self._ledger.note_tokens(jobs, work.host.max_positions)
        work.scheduler.take_snapshots(jobs, work.runner.state_of)

    def _retire(self, jobs: list[Job]) -> None:
        """Free finished jobs.

        If the next step is already planned, leave them in it and discard their output, since
        planning again costs more.
        """
        work, rope = self._work, self._work.host.rope
        scheduler, limit = work.scheduler, work.host.max_positions or sys.maxsize
        ended = [job for job in jobs if job.finish_reason and job in scheduler]
        planned = set(work.ahead.jobs if work.ahead and ended else ())
        if planned > set(ended) and not any(job.error or job.length > limit for job in ended):
            return
        for job in ended:
            scheduler.retire(job)
            work.ahead = None
        for job in jobs if work.runner.kind.refills and rope else ():
            if not job.finish_reason and job.length == rope.refill_length:
                scheduler.redo(job)  # as Phi-3 does in stock, when its RoPE switches

    def _advance_searches(self, searches: list[BeamSearch], draws: Draws, version: int) -> bool:
        """Returns whether one has ended."""
        work, forks, has_news = self._work, dict[BeamSearch, dict[Job, Job]](), False
        for search in searches:
            job, ranking = search.leader, draws.get(search.leader)
            job.weight_versions[len(job.tokens) :] = [version]
            error = next((beam.error for beam in search.jobs if beam.error), None)
            limit = work.host.max_positions
            if (
                isinstance(ranking, Ranking)
                and not error
                and (going := beams.advance(search, ranking, limit))
            ):
                forks[search] = beams.assign(search, going)
            else:
                self._end_search(search, error)
                has_news = True
        if every := {job: parent for own in forks.values() for job, parent in own.items()}:
            work.runner.fork(every, work.scheduler.fork(every))
        for search, own in forks.items():
            beams.extend(search, own)
        return has_news

    def _end_search(self, search: BeamSearch, error: str | None) -> None:
        work, job = self._work, search.leader
        for beam in search.jobs:
            work.scheduler.retire(beam)
        if error:
            search.restart()
            job.fail(error)
        else:
            beams.take_answer(job, search.finished[0])
        del job.weight_versions[len(job.tokens) :]
        work.stats.generated_tokens += len(job.tokens)
        self._ledger.news[job] = None
