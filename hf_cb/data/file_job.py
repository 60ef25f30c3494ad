"""What the driver needs to know of a kind of job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from ..core.request import Completion, Request
from .json_text import JsonObject
from .model import JobModel

MAX_SAMPLES = 10_000  # of one row
MAX_TOP = 100  # alternatives for each token


class Task(NamedTuple):
    """One row of the input, checked."""

    where: str
    keys: list[str]  # one for each line that it gets in the output
    repeated: JsonObject  # the fields that those lines repeat
    cost: int  # of a line, in new tokens
    content: Any  # what else it takes to make a line, as JSON


class LineStatus(NamedTuple):
    """What a line of the output says of itself."""

    key: str
    reason: str  # why it ended; "error" if it is to be tried again
    error: str | None = None


class PendingLine(NamedTuple):
    """A line of the output, still to be generated."""

    requests: list[Request]
    finish: Callable[[list[Completion]], JsonObject]


class FileJob(Protocol):
    unit: str  # what users call a line of the output
    settings: dict[str, Any]  # all that decides the answers, beside the rows

    def tasks(self) -> Iterator[Task]:
        """Raises at a row that stops the job."""

    def check(self, model: JobModel) -> bool:
        """After `tasks`, before the weights load. Returns whether the model must see images."""

    def status(self, line: JsonObject) -> LineStatus:
        """Raises if the line is not one of ours."""

    def change(self, task: Task, line: JsonObject) -> str | None:
        """What differs, if this line was made for another version of the task."""

    def pending_lines(self, task: Task, model: JobModel) -> list[PendingLine]:
        """One for each key. A `ValueError` fails this task alone."""

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject: ...


class Throughput(NamedTuple):
    """Of this run, with the model loaded."""

    tokens: int = 0
    seconds: float = 0.0


class JobSummary(NamedTuple):
    """Of the whole output."""

    reasons: Counter[str]
    first_error: str | None
    kept: int = 0  # lines, from earlier runs
    throughput: Throughput = Throughput()


def cost_of(characters: int, budget: int) -> int:
    """A prompt token takes about four characters, and costs about half as much as a new one."""
    return characters // 8 + budget
