"""The jobs of one HTTP request, followed from the event loop while the batch runs them."""

from __future__ import annotations

import asyncio
import time
from functools import partial

from ..api.asynchronous import Channel
from ..api.prepared import PreparedRequest, Progress
from ..api.worker import Outcome, Report, Ticket
from ..core.request import Score, without_id
from ..decoding.messages import AnswerReader
from ..openai.errors import RequestError

CLOSED = partial(RequestError, "the server is closing", code="server_closed")
CHUNK_SECONDS, MAX_DELAY = 0.002, 0.1


class Pacer:
    """The turns of all streams. Writing a chunk holds Python's lock, which the model's thread needs too.

    So when many streams are open, each gets fewer chunks, with more tokens in them.
    """

    def __init__(self) -> None:
        self._free = 0.0

    def next_turn(self, chunks: int) -> float:
        """Return the time before which a stream that sends so many chunks now should send no more."""
        now = time.monotonic()
        self._free = min(max(self._free, now) + chunks * CHUNK_SECONDS, now + MAX_DELAY)
        return self._free


class Jobs:
    """A request's choices, and its pairs to score.

    It keeps only the latest report of each, so a slow client gets fewer and longer chunks.
    """

    def __init__(
        self,
        channel: Channel,
        pacer: Pacer,
        choices: list[PreparedRequest],
        pairs: list[PreparedRequest],
        is_streamed: bool,
    ) -> None:
        self._channel, self._choices = channel, choices
        self._pacer, self._turn = pacer, 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._readers = [one.format and AnswerReader(one.format) for one in choices]
        self._read = [0] * len(choices)  # tokens
        self.scores: dict[int, Score] = {}  # by the place of the pair
        self._news: dict[int, Report] = {}
        self._failure: Exception | None = None
        self._has_news = asyncio.Event()
        self._open: dict[int, Ticket] = {}
        for index, prepared in enumerate([*choices, *pairs]):
            streams, tell = is_streamed and index < len(choices), partial(self._note, index)
            self._open[index] = Ticket(streams, tell, prepared.job.id, wants_reports=True)
            self._open[index].prepared.set_result(prepared)
        self._awaited = sum(not ticket.is_streamed for ticket in self._open.values())
        channel.send(list(self._open.values()))

    @property
    def have_ended(self) -> bool:
        return not (self._open or self._news or self._failure)

    async def wait(self) -> None:
        """Return once there is news, and all that does not stream has ended. Raises if any job has failed."""
        await self._has_news.wait()
        if self._failure:
            raise self._failure

    def take(self) -> dict[int, Progress]:
        """Return the answers so far of the choices that have news, by their index."""
        news, self._news = self._news, {}
        self._has_news.clear()
        if self._timer:
            self._timer.cancel()
        if self._open:
            self._timer, self._turn = None, self._pacer.next_turn(len(news))
        return {index: self._progress(index, news[index]) for index in sorted(news)}

    def abandon(self) -> None:
        """Free the rows of those that have not ended."""
        tickets, self._open = list(self._open.values()), {}
        if tickets:
            self._channel.abandon(tickets)

    def _note(self, index: int, report: Outcome) -> None:
        if not (ticket := self._open.get(index)):
            return
        if not isinstance(report, Report):
            self._failure = RuntimeError("the batch has failed")
            self._failure.__cause__ = report if isinstance(report, BaseException) else None
        elif report.error or report.finish_reason == "cancelled":
            self._failure = in_clients_words(report.error, ticket.id) if report.error else CLOSED()
        else:
            if report.score:
                self.scores[index - len(self._choices)] = report.score
            else:
                self._news[index] = report
            if report.finish_reason:
                self._awaited -= not self._open.pop(index).is_streamed
        if self._failure or (self._news and not self._awaited):
            self._wake()

    def _wake(self) -> None:
        """End `wait` at this request's turn. Its start, its end and an error do not wait for that."""
        if self._failure or not self._open or (delay := self._turn - time.monotonic()) <= 0:
            self._has_news.set()
        elif not self._timer:  # mostly a later step comes first, and wakes many streams at once
            self._timer = self._channel.loop.call_later(delay + MAX_DELAY, self._has_news.set)

    def _progress(self, index: int, report: Report) -> Progress:
        job, reader = self._choices[index].job, self._readers[index]
        tokens, details = job.tokens[: report.tokens], job.details
        if reader:
            reader.read(tokens[self._read[index] :])
            self._read[index] = len(tokens)
            if report.finish_reason:
                reader.finish()
        message, versions = reader.message if reader else None, details.weight_versions
        return Progress(
            tokens, details.logprobs, details.tops, message, report.finish_reason, versions
        )


def in_clients_words(error: object, id: object) -> RequestError:
    """Reword the error of a job, whose id means nothing to the client."""
    return RequestError(without_id(error, id).replace(f"pair {id!r}", "the prompt"))
