"""A running server: its thread, its pauses and its end."""

from __future__ import annotations

import asyncio
import atexit
import copy
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
import uvicorn
from transformers import PreTrainedTokenizerBase

from ..api.asynchronous import AsyncBatchGenerator
from ..api.worker import start_thread
from ..core.stats import Stats
from ..inputs.reader import tokenizer_in
from ..inputs.templates import add_known_response_template
from ..model.host import unwrap
from .app import App
from .defaults import Defaults
from .listener import Listener
from .routes import Routes

_GRACE = 1  # seconds, in which clients can take their last bytes
# Seconds; longer than clients keep a connection, so that we never close one in use.
_KEEP_ALIVE = 120


class Server:
    """A server that runs until `close`, or the end of its `with` block. See `hf_cb.serve`."""

    def __init__(
        self,
        listener: Listener,
        model: torch.nn.Module,
        processor: Any,
        name: str | None,
        **defaults: Any,
    ) -> None:
        self.url, self.api_key = listener.url, listener.api_key
        self.name: str = name or unwrap(model).name_or_path or "model"
        if not isinstance(tokenizer_in(processor), PreTrainedTokenizerBase):
            raise ValueError("a server needs the model's tokenizer, or its processor")
        # A fast tokenizer holds its padding and truncation, which the owner's own calls switch.
        processor = copy.deepcopy(processor)
        tokenizer_in(processor).name_or_path = self.name  # errors name it, and must show no path
        add_known_response_template(processor)
        self._defaults = Defaults(defaults)
        self._generator = AsyncBatchGenerator(model, processor, **self._defaults.of_the_generator)
        self._owner = threading.RLock()  # of the thread that pauses or closes it
        self._is_paused = False
        started: Future[None] = Future()
        self._closing: Future[None] = Future()
        self._thread = start_thread(lambda: asyncio.run(self._serve(listener, started)))
        atexit.register(self.close)  # a thread that is killed inside torch aborts the process
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    @property
    def stats(self) -> Stats:
        """The figures of its batch."""
        return self._generator.stats

    @property
    def open_choices(self) -> int:
        """The number of choices that wait, run or are being sent."""
        return self._routes.load.choices

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold all requests between two steps, so that the block can use the model. None is dropped.

        Any thread may call it. Blocks of several threads take turns.
        """
        with self._owner:
            if self._is_paused or self._closing.done():
                yield
                return
            has_begun = threading.Event()
            with self._channel.pausing(has_begun.set):
                has_begun.wait()
                try:
                    self._is_paused = True
                    yield
                finally:
                    self._is_paused = False

    def close(self) -> None:
        """End open requests with an error, and return once the port and the model are free."""
        with self._owner:
            if not self._closing.done():
                self._closing.set_result(None)
            self._thread.join()
            atexit.unregister(self.close)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, listener: Listener, started: Future[None]) -> None:
        try:
            async with self._generator:
                self._channel = channel = self._generator.channel
                frontend = await channel.read(lambda frontend: frontend)
                self._routes = Routes(channel, frontend, self.name, self._defaults)
                http = uvicorn.Server(_config(App(listener, self._routes)))
                serving = asyncio.create_task(http.serve([listener.socket]))
                started.set_result(None)
                await asyncio.wrap_future(self._closing)
        except BaseException as error:
            return started.set_exception(error)
        http.should_exit = True
        await asyncio.wait([serving], timeout=_GRACE)
        for connection in list(http.server_state.connections):
            connection.transport.abort()
        await serving


def _config(app: App) -> uvicorn.Config:
    """Leave the process's logging alone. Of uvicorn's parsers, h11 is the one that limits headers."""
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE,
    )
    config.load()  # so that a fault in it reaches the caller
    return config
