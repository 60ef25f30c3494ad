"""This module gives jobs what the sampler has drawn: a token, the guesses that were right, or new beams."""

from __future__ import annotations

from ..core.beams import BeamSearch
from ..core.job import Job
from ..decoding import Draw, beams
from ..decoding.beams import Ranking
from .ledger import Ledger
from .workspace import Workspace

Draws = dict[Job, Draw | Ranking]


class Committer:
    """Changes the jobs, the ledger and the schedule together, and frees what has ended."""

    def __init__(self, ledger: Ledger, workspace: Workspace) -> None:
        self._ledger, self._work = ledger, workspace

    def commit(self, jobs: list[Job], draws: Draws, version: int) -> bool:
        """Give these jobs their draws. Returns whether there is news for the caller.

        `version` counts the changes of the model.
        """
        searches = list(dict.fromkeys(job.search for job in jobs if job.search))
        plain = [job for job in jobs if not job.search]
        self._give_tokens(plain, draws, version)
        self._retire(plain)
        return self._advance_searches(searches, draws, version) or bool(plain)

    def _give_tokens(self, jobs: list[Job], draws: Draws, version: int) -> None:
        work = self._work
        for job in jobs:
            if isinstance(draw := draws.get(job), Draw):
                job.details.weight_versions.append(version)
                draw.append_to(job)
                work.stats.generated_tokens += 1
        self._ledger.note_tokens(jobs, work.host.max_positions)
        work.scheduler.take_snapshots(jobs, work.runner.state_of)

    def _retire(self, jobs: list[Job]) -> None:
        work, rope = self._work, self._work.host.rope
        scheduler = work.scheduler
        for job in jobs:
            if job.finish_reason and job in scheduler:
                scheduler.retire(job)
        for job in jobs if work.runner.kind.refills and rope else ():
            if not job.finish_reason and job.length == rope.refill_length:
                scheduler.redo(job)  # as Phi-3 does in stock, when its RoPE switches

    def _advance_searches(self, searches: list[BeamSearch], draws: Draws, version: int) -> bool:
        """Returns whether one has ended."""
        work, forks, has_news = self._work, dict[BeamSearch, dict[Job, Job]](), False
        for search in searches:
            job, ranking = search.leader, draws.get(search.leader)
            job.details.weight_versions[len(job.tokens) :] = [version]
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
        del job.details.weight_versions[len(job.tokens) :]
        work.stats.generated_tokens += len(job.tokens)
        self._ledger.news[job] = None
