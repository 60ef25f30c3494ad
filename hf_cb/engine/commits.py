"""The commit, which gives jobs what the sampler has drawn: tokens, or new beams."""

from __future__ import annotations

from operator import attrgetter

from ..core.beams import BeamSearch
from ..core.job import Job
from ..decoding import beams
from ..decoding.beams import Ranking
from .burst import Burst
from .tracker import JobTracker
from .workspace import Workspace

_tokens = attrgetter("tokens")


class Committer:
    """The last part of a step, which changes the jobs, their tracker and the schedule together."""

    def __init__(self, tracker: JobTracker, workspace: Workspace) -> None:
        self._tracker, self._work = tracker, workspace

    def settle(self) -> bool:
        """Commit the burst in flight, if there is one. Returns whether there is news for the caller."""
        burst, self._work.in_flight = self._work.in_flight, None
        return bool(burst and self.commit(burst))

    def commit(self, burst: Burst) -> bool:
        """Give each job of a burst its tokens, however many. Returns whether there is news for the caller."""
        work, sampler = self._work, burst.sampler
        if not (jobs := [job for job in sampler.jobs if not job.finish_reason]):
            return False
        sampler.wait()
        if (version := burst.version.found()) != burst.version.expected:
            jobs = self._without_new_jobs(jobs)
        plain = [job for job in jobs if not job.search]
        before = sum(map(len, map(_tokens, plain)))
        burst.collect_captures()
        rankings = sampler.read(set(jobs), version, work.host.max_positions)
        work.stats.generated_tokens += sum(map(len, map(_tokens, plain))) - before
        self._tracker.note_tokens(plain, work.host.max_positions)
        work.scheduler.take_snapshots(burst.states or {})
        self._retire(plain)
        searches = list(dict.fromkeys([job.search for job in jobs if job.search]))
        return self._advance_searches(searches, rankings, version) or bool(plain)

    def _without_new_jobs(self, jobs: list[Job]) -> list[Job]:
        """Send back those that began in a burst which may have given them the keys of older weights."""
        for job in (job for job in jobs if not job.tokens):
            self._work.retire(job)
            self._tracker.arrivals[job] = None
        return [job for job in jobs if job.tokens]

    def _retire(self, jobs: list[Job]) -> None:
        work, rope = self._work, self._work.host.rope
        scheduler = work.scheduler
        for job in jobs:
            if job.finish_reason:
                work.retire(job)
        for job in jobs if work.runner.kind.refills and rope else ():
            if not job.finish_reason and job.length == rope.refill_length:
                scheduler.redo(job)  # as Phi-3 does in stock, when its RoPE switches

    def _advance_searches(
        self, searches: list[BeamSearch], rankings: dict[Job, Ranking], version: int
    ) -> bool:
        """Give each search its next beams, with their parents' keys. Return whether one has ended."""
        work, forks, has_news = self._work, dict[BeamSearch, dict[Job, Job]](), False
        for search in searches:
            job, ranking = search.leader, rankings.get(search.leader)
            job.details.weight_versions[len(job.tokens) :] = [version]
            error = next((beam.error for beam in search.jobs if beam.error), None)
            limit = work.host.max_positions
            if ranking and not error and (going := beams.advance(search, ranking, limit)):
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
            work.retire(beam)
        if error:
            search.restart()
            job.fail(error)
        else:
            beams.take_answer(job, search.finished[0])
        del job.details.weight_versions[len(job.tokens) :]
        work.stats.generated_tokens += len(job.tokens)
        self._tracker.news[job] = None
