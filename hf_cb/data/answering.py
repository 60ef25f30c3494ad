"""One process's part of a job: its tasks go through the model, and their lines are written."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import BinaryIO

from tqdm.auto import tqdm

from ..core.chat import JsonObject
from ..core.request import Completion, Request, Score
from .file_job import FileJob, Pair, PendingLine, Task, Throughput
from .json_text import as_line
from .model import JobModel

MAX_PIXEL_BYTES = 1 << 30  # of the requests that have been read and have not ended
SCORED_AT_ONCE = 64  # lines


def answer(
    job: FileJob,
    model: JobModel,
    tasks: Iterator[Task],
    output: BinaryIO,
    total: int,
    position: int,
) -> Throughput:
    """Generate the `total` lines of these tasks, and write each as soon as it is whole.

    `position` is the row of the terminal on which this process draws its progress bar.
    """
    written = tokens = 0

    def write(line: JsonObject) -> None:
        nonlocal written
        output.write(as_line(line))
        output.flush()
        written += 1

    source = _RequestStream(job, model, tasks, write)
    if not source.has_requests():  # all have failed, so the weights are not needed
        return Throughput()
    generator, started = model.generator(), time.perf_counter()
    pause = 0.2 if sys.stderr.isatty() else 30  # a log keeps every state of the bar
    with tqdm(
        total=total, unit=job.unit, position=position, mininterval=pause, smoothing=0
    ) as progress:
        for completion in generator.run(source):
            source.take(completion)
            source.score(generator.score, least=SCORED_AT_ONCE)
            tokens += len(completion.tokens)
            rate = tokens / (time.perf_counter() - started)
            progress.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            progress.update(written - progress.n)
        source.score(generator.score, least=1)
        progress.update(written - progress.n)
    return Throughput(tokens, time.perf_counter() - started)


@dataclass
class _OpenLine:
    """The completions of a line, collected until all its requests have ended."""

    pending: PendingLine
    ended: dict[int, Completion] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def completions(self) -> list[Completion]:
        return [self.ended[place] for place in range(len(self.ended))]


class _RequestStream:
    """An iterator over the tasks' requests, which writes a line when its requests have ended.

    The generator reads hundreds of requests ahead, and that many images do not fit in memory. So
    the iterator stops while the images in flight pass `MAX_PIXEL_BYTES`, and goes on when the
    generator asks again.
    """

    def __init__(
        self,
        job: FileJob,
        model: JobModel,
        tasks: Iterator[Task],
        write: Callable[[JsonObject], None],
    ) -> None:
        self._job, self._model, self._write = job, model, write
        self._requests: Iterator[Request] = self._read(tasks)
        self._open: dict[object, tuple[_OpenLine, int]] = {}  # by request, with its place there
        self._unscored: list[_OpenLine] = []
        self._held = 0

    def has_requests(self) -> bool:
        first = next(self._requests, None)
        if first is not None:
            self._requests = chain([first], self._requests)
        return first is not None

    def __iter__(self) -> _RequestStream:
        return self

    def __next__(self) -> Request:
        if self._held > MAX_PIXEL_BYTES:
            raise StopIteration
        request = next(self._requests)
        self._held += _bytes_of(request)
        return request

    def take(self, completion: Completion) -> None:
        """Store a completion, and write its line if that was the last one missing."""
        line, place = self._open.pop(completion.id)
        requests, finish, pairs, _ = line.pending
        line.ended[place] = completion
        self._held -= _bytes_of(requests[place])
        if len(line.ended) == len(requests):
            has_failed = any(done.error for done in line.completions)
            line.pairs = pairs(line.completions) if pairs and not has_failed else []
            if line.pairs:
                self._unscored.append(line)
            else:
                self._write(finish(line.completions, []))

    def score(self, score: Callable[[list[Pair], int], list[Score]], least: int) -> None:
        """Score and write the lines that wait for that, if there are at `least` so many."""
        if len(self._unscored) < least:
            return
        waiting, self._unscored = self._unscored, []
        for top in {line.pending.top_logprobs for line in waiting}:
            lines = [line for line in waiting if line.pending.top_logprobs == top]
            scores = iter(score([pair for line in lines for pair in line.pairs], top))
            for line in lines:
                self._write(
                    line.pending.finish(line.completions, [next(scores) for _ in line.pairs])
                )

    def _read(self, tasks: Iterator[Task]) -> Iterator[Request]:
        ids = count()
        for task in tasks:
            try:
                pending_lines = self._job.pending_lines(task, self._model)
            except ValueError as error:
                for key in task.keys:
                    self._write(self._job.failure(task, key, error))
                continue
            for line in map(_OpenLine, pending_lines):
                for place, request in enumerate(line.pending.requests):
                    request.id = str(next(ids))
                    self._open[request.id] = line, place
                    yield request


def _bytes_of(request: Request) -> int:
    return getattr(request.prompt_ids, "nbytes", 0)
