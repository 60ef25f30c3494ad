"""A generator's requests, of which a few may need stock's steps while all others keep refill."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..core.job import Job
from ..engine import Engine


class Lanes:
    """The generator's engine and, once a request needs one, a second that runs jobs one at a time."""

    def __init__(self, engine: Engine) -> None:
        self.main = engine
        self._engines = [engine]

    def __len__(self) -> int:
        return sum(map(len, self._engines))

    def jobs(self) -> list[Job]:
        """Those whose end is not yet reported."""
        return [job for engine in self._engines for job in engine.reported]

    def submit(self, job: Job) -> None:
        if job.runs_alone and len(self._engines) == 1:
            self._engines.append(self.main.slow_twin())
        self._engine_of(job).submit(job)

    def cancel(self, job: Job) -> bool:
        return self._engine_of(job).cancel(job)

    def has_new_token(self, job: Job) -> bool:
        return len(job.tokens) > self._engine_of(job).reported[job]

    def step(self, is_streamed: bool = False) -> list[Job]:
        """The jobs that have got a token or have ended. They come again until acknowledged."""
        return [job for engine in self._engines for job in engine.step(is_streamed)]

    def steps(self, feed: Callable[[], None]) -> Iterator[list[Job]]:
        """Step until no job is left. `feed` may submit more before each."""
        while True:
            feed()
            if not (jobs := self.step()):
                return
            self.acknowledge(jobs)
            yield jobs

    def acknowledge(self, jobs: list[Job]) -> None:
        for engine in self._engines:
            engine.acknowledge([job for job in jobs if self._engine_of(job) is engine])

    def check_weights(self) -> None:
        for engine in self._engines:
            engine.check_weights()

    def _engine_of(self, job: Job) -> Engine:
        return self._engines[job.runs_alone]
