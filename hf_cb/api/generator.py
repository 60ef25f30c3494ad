"""The request interface: requests go in at any time, and completions come out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sized
from functools import partial
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.request import Completion, Request, Score, Update
from ..core.stats import Stats
from ..engine import Pace
from ..inputs.model_inputs import quoted
from ..inputs.pairs import Side
from ..model.host import unwrap
from ..model.monitor import Monitor
from ..model.record import record_of
from .admission import admit
from .answers import OF_REQUESTS
from .call import generate
from .fallback import without_stock
from .frontend import Frontend
from .options import top_count
from .own_generate import acts_in_generate, as_peft_does, as_the_model_does, peft_model_in
from .prepared import PreparedRequest
from .reasons import check_options
from .run import Run
from .scoring import score
from .settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

LOOK_AHEAD = 8  # batches that `run` reads at once, to sort them and to find common prefixes
MAX_LOOK_AHEAD = 100_000  # requests; also how far ahead of the count an id is remembered as taken


class ContinuousBatchGenerator:
    """Continuous batching for requests, on a model that you hold.

    `default_options` are any options of `generate` or of a request. The tokenizer may be a
    processor. Use one generator from one thread; several generators may share a model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        **default_options: Any,
    ) -> None:
        self.model = unwrap(model)
        self._peft = peft_model_in(model)
        self._frontend = Frontend(self.model, tokenizer, **default_options)
        own = getattr(self._peft, "special_peft_forward_args", ())
        defaults = self._frontend.defaults
        settings = Settings(self.model, {k: v for k, v in defaults.items() if k not in own})
        self._stats = Stats()
        self._monitor = Monitor(is_wide=settings.keep_cache)
        self._order: deque[Job] | None  # of arrival, during an ordered run
        self._delivered: list[Job]  # by the last `step`, and not yet acknowledged
        self._run: object | None  # stands for the open run
        self.reset()

    @property
    def stats(self) -> Stats:
        """The figures of the current or last `run`, of the last `score`, or of the steps since `reset`."""
        return self._stats

    def generate(self, inputs: torch.Tensor | None = None, **options: Any) -> Any:
        """Do what `model.generate(..., strategy="continuous")` does, with this generator's defaults."""
        for name in OF_REQUESTS:
            if options.pop(name, self._frontend.answer_defaults.get(name)) is not None:
                raise ValueError(
                    f"`{name}` applies to requests, not to generate(); use run() or submit()"
                )
        arguments = {**self._frontend.defaults, "inputs": inputs, **options}
        if self._peft is None:
            return as_the_model_does(self.model, arguments, generate)
        return as_peft_does(self._peft, self.model, arguments, generate)

    def score(
        self, pairs: Iterable[tuple[Side, Side]], top_logprobs: int | None = None, **options: Any
    ) -> list[Score]:
        """Say how likely each continuation is after its context, in input order.

        A pair is two lists of token ids, or two strings. What contexts share is prefilled once.
        The `options` are those for adapters, steering and captures, as `generate` takes them.
        """
        settings = Settings(self.model, self._frontend.defaults)
        if unknown := options.keys() - settings.variants.keys():
            known = quoted(["top_logprobs", *settings.variants])
            raise ValueError(f"`score` has no option `{min(unknown)}`; it takes {known}")
        settings.variants |= options
        top = settings.top_count if top_logprobs is None else top_count(top_logprobs, self.model)
        requests = [self._frontend.read_pair(pair, id, top) for id, pair in enumerate(pairs)]
        with without_stock():
            self._stats = score(settings, self._peft, [request.job for request in requests])
        return [request.score() for request in requests]

    def run(self, requests: Iterable[Request], ordered: bool = False) -> Iterator[Completion]:
        """Yield completions as they end, or in input order. `requests` is read lazily, and may be endless.

        A bad request yields a completion whose reason is "error". The loop that reads this may `submit` and `cancel`.
        """
        if self._run is not None:
            raise ValueError(
                "another `run` of this generator is still open; finish it, close it, or call reset()"
            )
        self._acknowledge()
        if not (self._started and self._started[0]):
            self.reset()
        run, _ = self._start()
        record_of(self.model).last_stats = run.engine.stats
        self._run = this_run = object()
        source, order = iter(requests), deque(run.jobs())
        self._order = order if ordered else None
        held: dict[Job, Completion] = {}
        look_ahead = min(LOOK_AHEAD * max(run.engine.max_rows, 8), MAX_LOOK_AHEAD)

        def step() -> list[Job]:
            if len(run) <= run.engine.max_rows and len(held) < 4 * look_ahead:
                run.expect_changes()
                for request in islice(source, look_ahead):
                    if self._accept(request, strict=False).tokens:  # it has been answered already
                        break
            return run.step(Pace.BATCH)

        total = len(requests) if isinstance(requests, Sized) else None
        is_quiet = not run.settings.progress_bar
        try:
            with without_stock(), tqdm(total=total, unit="request", disable=is_quiet) as progress:
                while self._run is this_run and (jobs := step()):  # or else it was reset
                    run.acknowledge(jobs)
                    for job in [job for job in jobs if job.finish_reason]:
                        held[job] = self._requests[job].completion()
                        self._forget(job)
                        progress.update()
                    while held and (not ordered or order[0] in held):
                        yield held.pop(order.popleft() if ordered else next(iter(held)))
                        run.expect_changes()
                run.host.wait_for_ranks()
        finally:
            if self._run is this_run:
                self.reset()

    def submit(self, request: Request) -> Hashable:
        """Queue a request for the next `step`, and return its id. A bad one raises, and disturbs no other."""
        return self._accept(request, strict=True).id

    def step(self) -> list[Update]:
        """Run until some requests have a new token or have ended, and return an update for each.

        Others may get none in this step. The list is empty once no work remains.
        After an exception or Ctrl-C, call it again: nothing is lost, and nothing comes twice.
        """
        if self._started is None:
            return []
        jobs = self._step(Pace.BY_HAND)
        updates = [update for job in jobs for update in self._updates(job)]
        try:
            self._delivered = jobs
            return updates
        except BaseException:
            self._delivered = []
            raise

    def cancel(self, id: Hashable) -> bool:
        """End a request; the next `step` reports it, with its tokens so far. False if it had ended."""
        self._acknowledge()
        job = self._by_id.get(id)
        return job is not None and self._start()[0].cancel(job)

    def reset(self) -> None:
        """Drop all requests and their cache. See also `release`."""
        self._monitor.rest()
        self._started: tuple[Run, Numbering] | None = None
        self._requests: dict[Job, PreparedRequest] = {}
        self._by_id: dict[Hashable, Job] = {}
        self._delivered = []
        self._order = None
        self._run = None

    def _step(self, pace: Pace) -> list[Job]:
        self._acknowledge()
        run, _ = self._start()
        self._stats = record_of(self.model).last_stats = run.engine.stats
        with without_stock():
            return run.step(pace)

    def _updates(self, job: Job) -> list[Update]:
        """Make one for each new token. After a burst, the last has the text of all."""
        tokens = self._start()[0].new_tokens(job)
        last = self._requests[job].update(bool(tokens))
        return [*[Update(job.id, token, None, last.text and "") for token in tokens[:-1]], last]

    def _start(self) -> tuple[Run, Numbering]:
        if self._started is None:
            settings = self._frontend.settings
            with without_stock():
                check_options(settings)
                if acts_in_generate(self._peft):
                    raise Fallback("this adapter acts in PEFT's own generate")
                if shared := settings.callbacks.with_state():
                    raise ValueError(
                        f"`{shared[0]}` may keep state, so it cannot be a default; "
                        "give each Request its own"
                    )
                run = Run(settings, self._monitor)
            self._started, self._stats = (run, Numbering()), run.engine.stats
        return self._started

    def _accept(self, request: Request, strict: bool) -> Job:
        """Read, admit and queue a request. Unless `strict`, a bad one is queued as failed."""
        self._acknowledge()
        id = self._start()[1].id_of(request, self._by_id)
        return self._queue(id, partial(self._frontend.read, request, id), strict)

    def _queue(self, id: Hashable, read: Callable[[], PreparedRequest], strict: bool) -> Job:
        run, numbering = self._start()
        try:
            if id in self._by_id:
                raise ValueError(f"request {id!r} is still running; ids must differ")
            with without_stock():
                prepared = read()
                self._admit(run, prepared)
            prepared.set_noise(numbering.arrivals)
            self._by_id[id] = prepared.job
        except (ValueError, TypeError) as error:
            if strict:
                raise
            prepared = self._frontend.failed(id, error)
        self._requests[job := prepared.job] = prepared
        numbering.count(id)
        run.submit(job)
        if self._order is not None:
            self._order.append(job)
        return job

    def _admit(self, run: Run, prepared: PreparedRequest) -> None:
        admit(run, [prepared.job], prepared.settings, [prepared.variant])
        if prepared.salt is not None:
            prepared.job.prompt = prepared.job.prompt.in_branch(ascii(prepared.salt).encode())

    def _acknowledge(self) -> None:
        """Tell the engine that the last `step` was delivered. Only a later call proves that it returned."""
        if self._delivered:
            self._start()[0].acknowledge(self._delivered)
            for job in self._delivered:
                if job.finish_reason:
                    self._forget(job)
                elif text_stream := self._requests[job].text_stream:
                    text_stream.acknowledge()
            self._delivered = []

    def _forget(self, job: Job) -> None:
        self._requests.pop(job, None)
        self._forget_id(job)

    def _forget_id(self, job: Job) -> None:
        if self._by_id.get(job.id) is job:
            del self._by_id[job.id]


class Numbering:
    """The ids of requests that bring none: their place in the order of arrival, or the next free number."""

    def __init__(self) -> None:
        self.arrivals = 0
        self._taken: set[int] = set()  # only numbers that are soon to come
        self._lowest = 0  # no number from `arrivals` up to here is free

    def id_of(self, request: object, running: Container[Hashable]) -> Hashable:
        if isinstance(request, Request) and request.id is not None:
            return request.id
        self._lowest = max(self._lowest, self.arrivals)
        while self._lowest in self._taken or self._lowest in running:
            self._lowest += 1
        return self._lowest

    def count(self, id: Hashable) -> None:
        """Take note of a request that has arrived."""
        self._taken.discard(self.arrivals)
        self.arrivals += 1
        if isinstance(id, Integral) and 0 <= int(id) - self.arrivals < MAX_LOOK_AHEAD:
            self._taken.add(int(id))
