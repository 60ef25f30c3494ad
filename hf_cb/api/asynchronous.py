"""The request interface under asyncio.

The event loop only passes messages. Requests are read, and the model runs, in the threads of `worker.py`.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ..core.request import Completion, Request, Update
from ..core.stats import Stats
from .frontend import Frontend
from .worker import Inbox, Mail, Outcome, Pause, Ticket, Worker, start_thread

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

T = TypeVar("T")


class AsyncBatchGenerator:
    """One batch for many coroutines. It takes `ContinuousBatchGenerator`'s arguments.

    Use it in `async with`. The model runs in a thread of its own, in the torch modes of that line.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        **default_options: Any,
    ) -> None:
        self._make_worker = partial(Worker, model, tokenizer, **default_options)
        self._channel: Channel | None = None

    @property
    def channel(self) -> Channel:
        """The open block's messages. Only the server uses them directly."""
        channel = self._channel
        if channel is None or not channel.is_open or channel.loop is not asyncio.get_running_loop():
            raise RuntimeError(
                "use this generator inside its `async with` block, and on that block's event loop"
            )
        return channel

    @property
    def stats(self) -> Stats:
        """The figures of the current or last `async with` block."""
        worker = self._channel and self._channel.worker
        return worker.stats if worker else Stats()

    async def __aenter__(self) -> AsyncBatchGenerator:
        if self._channel and not self._channel.has_ended.is_set():
            raise RuntimeError("this generator is in an `async with` block already")
        self._channel = channel = Channel(self._make_worker)
        try:
            if error := await channel.started.get():
                raise error
        except BaseException:
            await channel.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop the thread. Requests that are still open end as "cancelled"."""
        if self._channel:
            await self._channel.close()

    async def complete(self, request: Request) -> Completion:
        """Answer a request. Cancelling the task cancels it, and a bad one ends with the reason "error"."""
        async with aclosing(self._updates(request, is_streamed=False)) as updates:
            completion = (await anext(updates)).completion
        assert completion
        return completion

    def stream(self, request: Request) -> AsyncGenerator[Update, None]:
        """Yield an update for each token, the last with the completion. Closing cancels the request."""
        return self._updates(request, is_streamed=True)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Hold all requests between two steps, so that the block can change the model. None is dropped."""
        channel = self.channel
        if channel.pauser is asyncio.current_task():  # it has the model already
            yield
            return
        has_begun = asyncio.Event()
        with channel.pausing(partial(channel.on_loop, has_begun.set)):
            await has_begun.wait()
            channel.pauser = asyncio.current_task()
            try:
                yield
            finally:
                channel.pauser = None

    async def _updates(self, request: Request, is_streamed: bool) -> AsyncGenerator[Update, None]:
        channel = self.channel
        if channel.pauser is asyncio.current_task():
            raise RuntimeError("a request cannot end inside `paused()`; await it after that block")
        outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
        ticket, has_ended = Ticket(is_streamed, outcomes.put_nowait), False
        channel.post(ticket, request)
        try:
            while not has_ended:
                outcome = await outcomes.get()
                has_ended = not isinstance(outcome, Update) or outcome.completion is not None
                if isinstance(outcome, BaseException):
                    raise outcome
                assert isinstance(outcome, Update)
                yield outcome
        finally:
            if not has_ended:
                channel.abandon([ticket])


class Channel:
    """The messages between an event loop and a worker, for one `async with` block."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self.loop = asyncio.get_running_loop()
        self.worker: Worker | None = None
        self.is_open = True
        self.started: asyncio.Queue[BaseException | None] = asyncio.Queue()
        self.has_ended = asyncio.Event()
        self._inbox = Inbox()
        self._unread: dict[Ticket, Request] = {}
        self._readings: SimpleQueue[Callable[[Worker], object] | None] = SimpleQueue()
        self._pauses: set[Pause] = set()
        self.pauser: asyncio.Task[Any] | None = None  # the task that is inside `paused()`
        self._thread = start_thread(partial(self._work, make_worker))

    def post(self, ticket: Ticket, request: Request) -> None:
        """Send a request. Those of one turn of the loop go together, so a `gather` arrives as one batch."""
        if not self._unread:
            self.loop.call_soon(self._flush)
        self._unread[ticket] = request

    def read(self, read: Callable[[Frontend], T]) -> Awaitable[T]:
        """Run a function on the reader's thread."""
        future: Future[T] = Future()
        self._readings.put(lambda worker: worker.fulfil(future, read))
        return asyncio.wrap_future(future)

    def send(self, tickets: list[Ticket]) -> None:
        """Hand the worker tickets whose requests have been read."""
        self._inbox.put(tickets)

    def abandon(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.is_abandoned = True
        self.send(tickets)

    @contextmanager
    def pausing(self, on_begin: Callable[[], None]) -> Iterator[None]:
        """Ask for a pause, from any thread. The worker calls `on_begin`, and then waits for the block's end."""
        pause = Pause(on_begin)
        self._pauses.add(pause)
        try:
            self._inbox.put(pause)
            yield
        finally:
            self._pauses.discard(pause)
            pause.is_over.set()

    async def close(self) -> None:
        """Stop the worker. Even if cancelled, return only when the model is the user's again."""
        self.is_open = False
        self._flush()
        self._readings.put(None)
        for pause in list(self._pauses):  # the worker must not wait for a block that outlasts it
            pause.is_over.set()
        cancelled = None
        while not self.has_ended.is_set():
            try:
                await self.has_ended.wait()
            except asyncio.CancelledError as error:
                cancelled = error
        self._thread.join()  # it has nothing left to do
        if cancelled:
            raise cancelled

    def _flush(self) -> None:
        requests, self._unread = self._unread, {}

        def read(worker: Worker) -> None:
            for ticket, request in requests.items():
                worker.read(ticket, request)
            self.send(list(requests))

        self._readings.put(read)

    def _read(self, worker: Worker) -> None:
        """Do the front end's work until the block is left, and then end the worker."""
        while reading := self._readings.get():
            reading(worker)
            del reading  # it holds the requests, with their images
        self._inbox.put(None)

    def _work(self, make_worker: Callable[[], Worker]) -> None:
        """Make the worker, and serve until the block is left. This is all that the thread does."""
        try:
            self.worker = make_worker()
            self.worker.prepare()
            reader = start_thread(partial(self._read, self.worker))
            self.on_loop(self.started.put_nowait, None)
            self.worker.serve(self._inbox, partial(self.on_loop, _deliver))
            reader.join()
        except BaseException as error:  # of the start; `serve` hands its own to those who wait
            self.on_loop(self.started.put_nowait, error)
        finally:
            if self.worker:
                self.worker.reset()
            self.on_loop(self.has_ended.set)

    def on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            self.loop.call_soon_threadsafe(function, *arguments)


def _deliver(mail: Mail) -> None:
    for ticket, outcome in mail:
        ticket.tell(outcome)
