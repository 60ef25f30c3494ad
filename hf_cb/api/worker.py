"""The work of the two threads behind `AsyncBatchGenerator`: one reads requests, and one runs the model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from ..core.job import Job
from ..core.request import FinishReason, Request, Score, Update
from ..engine import Pace
from .frontend import Frontend
from .generator import ContinuousBatchGenerator, Numbering
from .prepared import PreparedRequest

T = TypeVar("T")


class Report(NamedTuple):
    """How far a job has come. Any thread may read so many of its tokens, with their details."""

    tokens: int
    finish_reason: FinishReason | None
    error: str | None
    score: Score | None  # of a pair


Outcome = Update | Report | BaseException


@dataclass(eq=False)
class Ticket:
    """One coroutine's wait for one request. It is sent again when it is abandoned."""

    is_streamed: bool
    tell: Callable[[Outcome], None]  # only for the event loop to call
    id: Hashable = None
    prepared: Future[PreparedRequest] = field(default_factory=Future)  # done before it is sent
    # In place of updates, whose text would cost the model's thread time.
    wants_reports: bool = False
    is_abandoned: bool = False
    job: Job | None = None


@dataclass(eq=False)
class Pause:
    """An order to leave the model alone, from the end of a step until `is_over` is set."""

    begin: Callable[[], None]  # for the worker to call
    is_over: threading.Event = field(default_factory=threading.Event)


Inbox = SimpleQueue[list[Ticket] | Pause | None]  # None asks the worker to end
Mail = list[tuple[Ticket, Outcome]]


class Worker(ContinuousBatchGenerator):
    """A generator that takes tickets from an inbox, steps, and sends the updates back."""

    _tickets: dict[Job, Ticket]  # of the jobs whose end is not yet reported

    def prepare(self) -> None:
        """Start the engine now, so that what would fail every request is raised once."""
        run, _ = self._start()
        if run.host.ranks:
            raise ValueError("with `synced_gpus` or a sharded model, use ContinuousBatchGenerator")
        if run.settings.progress_bar:
            raise ValueError("`progress_bar` needs a `run`; use ContinuousBatchGenerator")
        self._tickets, self._numbering = {}, Numbering()
        self._reading = threading.Lock()  # a pause holds it, since the configs may change

    def read(self, ticket: Ticket, request: Request) -> None:
        """Number a request and read it into its ticket, on another thread than the model's."""
        ticket.id = self._numbering.id_of(request, self._by_id)
        self._numbering.count(ticket.id)
        self.fulfil(ticket.prepared, lambda frontend: frontend.read(request, ticket.id))

    def fulfil(self, future: Future[T], read: Callable[[Frontend], T]) -> None:
        """Give a future the outcome of some work of the front end, which waits for any pause to end."""
        with self._reading:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(read(self._frontend))
            except BaseException as error:
                future.set_exception(error)

    def serve(self, inbox: Inbox, send: Callable[[Mail], None]) -> None:
        is_open = True
        while is_open or self._tickets:
            # Wait only when idle. What comes in meanwhile is left for later, so rows go on.
            letters = [inbox.get() for _ in range(inbox.qsize() or int(not self._tickets))]
            is_open = is_open and None not in letters
            if pauses := [letter for letter in letters if isinstance(letter, Pause)]:
                send(self._mail_from(self._settle))
                self._wait(pauses)
            tickets = [one for letter in letters if isinstance(letter, list) for one in letter]
            if mail := self._turn(tickets, is_open):
                send(mail)

    def _settle(self) -> list[Job]:
        self._acknowledge()
        if not self._started:
            return []
        jobs = self._started[0].settle()
        self._started[0].engine.free_kept()
        return jobs

    def _wait(self, pauses: list[Pause]) -> None:
        with self._reading:
            for pause in pauses:
                pause.begin()
                pause.is_over.wait()
        if self._started:
            self._started[0].expect_changes(reads_all_weights=True)

    def _turn(self, tickets: list[Ticket], is_open: bool) -> Mail:
        mail: Mail = []
        # First, since a new request may want the id of one that was given up.
        for ticket in tickets:
            if ticket.is_abandoned and ticket.job:
                self._forget_id(ticket.job)
        for ticket in tickets:
            if not ticket.is_abandoned:
                try:
                    self._acknowledge()
                    ticket.job = self._queue(ticket.id, ticket.prepared.result, strict=False)
                    self._tickets[ticket.job] = ticket
                except BaseException as error:
                    mail.append((ticket, error))
        unwanted = [t.job for t in tickets if t.is_abandoned] if is_open else list(self._tickets)
        return mail + self._mail_from(partial(self._cancel_and_step, unwanted))

    def _cancel_and_step(self, unwanted: list[Any]) -> list[Job]:
        """Cancel by job, and not by id, which another request may have too."""
        self._acknowledge()
        for job in self._tickets.keys() & unwanted:
            self._start()[0].cancel(job)
        return self._step(Pace.STREAM) if self._started else []

    def _mail_from(self, action: Callable[[], list[Job]]) -> Mail:
        """Address the updates of the jobs that an action has news of."""
        mail: Mail = []
        try:
            self._delivered = action()
            for job in self._delivered:
                if (ticket := self._tickets[job]).is_streamed or job.finish_reason:
                    mail += [(ticket, outcome) for outcome in self._outcomes(job, ticket)]
                if job.finish_reason:
                    del self._tickets[job]
        except BaseException as error:  # the model's or the engine's, so no one request is to blame
            mail += [(ticket, error) for ticket in self._tickets.values()]
            self._tickets = {}
            self.reset()
        return mail

    def _outcomes(self, job: Job, ticket: Ticket) -> Sequence[Outcome]:
        if not ticket.wants_reports:
            return self._updates(job)[0 if ticket.is_streamed else -1 :]
        is_scored = job.options.rules.scorer and job.finish_reason == "length"
        score = self._requests[job].score() if is_scored else None
        return [Report(len(job.tokens), job.finish_reason, job.error, score)]


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Start a thread in this one's torch modes and context variables, since a new one has none."""
    in_inference_mode, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kinds = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
    casts = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
    keeps_casts = torch.is_autocast_cache_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> None:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(in_inference_mode))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=keeps_casts))
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            work()

    # A daemon, or a block that is never left would keep the process alive.
    thread = threading.Thread(target=copy_context().run, args=[run], name="hf-cb", daemon=True)
    thread.start()
    return thread
