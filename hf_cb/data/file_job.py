"""What the driver needs from a kind of job, and the records that they exchange."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from ..core.chat import JsonObject
from ..core.request import Completion, Request, Score, without_id
from .model import JobModel

MAX_SAMPLES = 10_000  # the most that --n may ask for
MAX_TOP = 100  # the most that --top-logprobs may ask for

OUTDATED = "awaits_larger_budget"  # the field that marks a line which is being generated again

Pair = tuple[list[int], list[int]]  # a context, and its continuation


class Task(NamedTuple):
    """One row or request of the input, after it has been checked."""

    where: str  # its place in the input, for messages
    keys: list[str]  # one for each line that it gets in the output
    repeated: JsonObject  # the fields that those lines repeat
    cost: int  # the estimated work for one line, in new tokens
    content: Any  # what else it takes to make a line, as JSON


class LineStatus(NamedTuple):
    """Which task a line of the output answers, and how that ended."""

    key: str
    reason: str  # why it ended; "error" if it is to be tried again
    error: str | None = None


class PendingLine(NamedTuple):
    """The requests for one line of output, and the function that makes the line."""

    requests: list[Request]
    finish: Callable[[list[Completion], list[Score]], JsonObject]
    # Once the requests have ended, this names what has to be scored for the line.
    pairs: Callable[[list[Completion]], list[Pair]] | None = None
    top_logprobs: int = 0  # of those scores


class FileJob(Protocol):
    """A kind of job, which turns an input into tasks, and completions into lines of output.

    `GenerateJob` and `BatchJob` implement it. The driver does all the rest for both.
    """

    unit: str  # what users call a line of the output
    settings: dict[str, Any]  # all that decides the answers, beside the rows
    has_images: bool  # it is known after `tasks`

    def tasks(self) -> Iterator[Task]:
        """Yield the tasks in input order. Raises at a row that stops the whole job."""

    def check(self, model: JobModel) -> None:
        """Raise if the model cannot do the tasks.

        The driver calls this after `tasks`, and before the weights load.
        """

    def status(self, line: JsonObject) -> LineStatus:
        """Read a stored line. Raises if this kind of job did not write it."""

    def change(self, task: Task, line: JsonObject) -> str | None:
        """Name what has changed in the task since this line answered it, or return None."""

    def pending_lines(self, task: Task, model: JobModel) -> list[PendingLine]:
        """Return a pending line for each of the task's keys. A `ValueError` fails only this task."""

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject:
        """Return the line that reports this error."""


class Throughput(NamedTuple):
    """The tokens that this run made, and the time that took without loading."""

    tokens: int = 0
    seconds: float = 0.0


class JobSummary(NamedTuple):
    """The figures of a finished job's whole output, for the closing report."""

    reasons: Counter[str]
    first_error: str | None
    kept: int = 0  # how many lines earlier runs had finished
    throughput: Throughput = Throughput()


def in_users_words(error: object, id: object) -> str:
    """Reword a request's error: its id differs from run to run, and a job's options are flags."""
    return without_id(error, id).replace("`num_beams=1`", "--num-beams 1")


def cost_of(characters: int, budget: int) -> int:
    """Estimate a line's work, in new tokens.

    A prompt token takes about four characters, and costs about half as much as a new token.
    """
    return characters // 8 + budget
