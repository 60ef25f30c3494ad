"""`ContinuousBatchGenerator` is the request interface: requests go in at any time, and completions come out."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.request import Completion, Request, Score, Update
from ..core.stats import Stats
from ..decoding.schema import Schemas
from ..decoding.scores import unzipped
from ..decoding.text import Transcript
from ..inputs.model_inputs import quoted
from ..inputs.pairs import Side
from ..inputs.reader import tokenizer_in
from ..model.host import unwrap
from ..model.kept import kept_for
from ..model.monitor import Monitor
from .answers import OF_REQUESTS, AnswerOptions, Format
from .call import generate
from .fallback.attempt import CannotRun, without_stock
from .fallback.reasons import fallback_for_options
from .intake import Defaults, Intake, Numbering
from .options import vocabulary_of
from .own_generate import acts_in_generate, as_peft_does, as_the_model_does, peft_model_in
from .run import Run
from .scoring import score
from .settings import Settings
from .variants import activations_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

LOOK_AHEAD = 8  # batches that `run` reads at once, to sort them and to find common prefixes


class ContinuousBatchGenerator:
    """A generator answers requests by continuous batching, on a model that you hold.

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
        answers = {
            name: default_options.pop(name) for name in OF_REQUESTS if name in default_options
        }
        answers = {
            name: copy.deepcopy(value) for name, value in answers.items() if value is not None
        }
        options = {"tokenizer": tokenizer_in(tokenizer), **default_options}
        self._defaults = Defaults(options, tokenizer, answers)
        own = getattr(self._peft, "special_peft_forward_args", ())
        settings = Settings(self.model, {k: v for k, v in options.items() if k not in own})
        if answers and (
            constraint := AnswerOptions({}, answers, vocabulary_of(self.model)).constraint
        ):
            schemas = Schemas(settings.tokenizer, settings.eos, constraint.option)
            constraint.guide(schemas)  # it raises now if it is wrong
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
            if options.pop(name, self._defaults.answers.get(name)) is not None:
                raise ValueError(
                    f"`{name}` applies to requests, not to generate(); use run() or submit()"
                )
        arguments = {**self._defaults.options, "inputs": inputs, **options}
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
        settings = Settings(self.model, self._defaults.options)
        if unknown := options.keys() - settings.variants.keys():
            known = quoted(["top_logprobs", *settings.variants])
            raise ValueError(f"`score` has no option `{min(unknown)}`; it takes {known}")
        settings.variants |= options
        top = settings.top_count if top_logprobs is None else top_logprobs
        with without_stock():
            scores, self._stats = score(settings, self._peft, pairs, top)
        return scores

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
        run, intake = self._start()
        kept_for(self.model).last_stats = run.engine.stats
        self._run = this_run = object()
        source, order = iter(requests), deque(run.jobs())
        self._order = order if ordered else None
        held: dict[Job, Completion] = {}
        look_ahead = LOOK_AHEAD * max(run.engine.max_rows, 8)

        def feed() -> None:
            if len(run) <= run.engine.max_rows and len(held) < 4 * look_ahead:
                for request in islice(source, look_ahead):
                    self._accept(request, strict=False)

        total = len(requests) if isinstance(requests, Sized) else None
        is_quiet = not intake.settings.progress_bar
        try:
            with without_stock(), tqdm(total=total, unit="request", disable=is_quiet) as progress:
                for jobs in run.steps(feed):
                    ended = [job for job in jobs if job.finish_reason]
                    for job in ended:
                        held[job] = self._completion(job)
                        self._forget(job)
                    progress.update(len(ended))
                    while held and (not ordered or order[0] in held):
                        yield held.pop(order.popleft() if ordered else next(iter(held)))
                    if self._run is not this_run:  # it was reset
                        break
            with without_stock():
                run.engine.host.wait_for_ranks()
        finally:
            if self._run is this_run:
                self.reset()

    def submit(self, request: Request) -> Hashable:
        """Queue a request for the next `step`, and return its id. A bad one raises, and disturbs no other."""
        return self._accept(request, strict=True).id

    def step(self) -> list[Update]:
        """Give every running request one more token. The list is empty once no work remains.

        After an exception or Ctrl-C, call it again: nothing is lost, and nothing comes twice.
        """
        if self._started is None:
            return []
        self._acknowledge()
        run, _ = self._started
        self._stats = kept_for(self.model).last_stats = run.engine.stats
        with without_stock():
            jobs = run.step(is_streamed=True)
        updates = [self._update(job, run.has_new_token(job)) for job in jobs]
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
        self._started: tuple[Run, Intake] | None = None
        self._transcripts: dict[Job, Transcript] = {}
        self._formats: dict[Job, Format] = {}
        self._by_id: dict[Hashable, Job] = {}
        self._delivered = []
        self._order = None
        self._run = None
        self._numbering = Numbering()

    def _start(self) -> tuple[Run, Intake]:
        if self._started is None:
            settings = Settings(self.model, self._defaults.options)
            if fallback := fallback_for_options(settings):
                raise CannotRun.since(fallback)
            if acts_in_generate(self._peft):
                raise CannotRun.since(Fallback("this adapter acts in PEFT's own generate"))
            if shared := settings.callbacks.with_state():
                raise ValueError(
                    f"`{shared[0]}` may keep state, so it cannot be a default; give each Request its own"
                )
            with without_stock():
                run = Run(settings, monitor=self._monitor)
            run.announce()
            intake = Intake(run.engine, self._defaults, settings)
            self._started, self._stats = (run, intake), run.engine.stats
        return self._started

    def _accept(self, request: Request, strict: bool) -> Job:
        self._acknowledge()
        run, intake = self._start()
        id = self._numbering.id_of(request)
        try:
            if id in self._by_id:
                raise ValueError(f"request {id!r} is still running; ids must differ")
            with without_stock():
                job, answer_format = intake.job(request, id, self._numbering.arrivals)
            if answer_format:
                self._formats[job] = answer_format
            self._by_id[id] = job
        except (ValueError, TypeError) as error:
            if strict:
                raise
            job = intake.failed_job(id, error)
        if transcript := intake.transcript(request, job):
            self._transcripts[job] = transcript
        self._numbering.count(id)
        run.submit(job)
        if self._order is not None:
            self._order.append(job)
        return job

    def _update(self, job: Job, has_token: bool) -> Update:
        completion = self._completion(job) if job.finish_reason else None
        text, transcript = None, self._transcripts.get(job)
        if transcript and completion:
            text = transcript.rest_of(completion.text or "")
        elif transcript:
            text = transcript.news(job.tokens)
        return Update(job.id, job.tokens[-1] if has_token else None, completion, text)

    def _completion(self, job: Job) -> Completion:
        assert job.finish_reason
        logprobs = job.details.logprobs if job.options.rules.keeps_logprobs else None
        transcript = self._transcripts.get(job)
        text = transcript.whole(job.tokens) if transcript else None
        top_tokens, top_logprobs = (
            unzipped(job.details.tops) if job.options.rules.top_count else (None, None)
        )
        extras = (
            text,
            top_tokens,
            top_logprobs,
            job.details.weight_versions,
            activations_of(job),
            self._message(job),
        )
        return Completion(job.id, job.tokens, logprobs, job.finish_reason, job.error, *extras)

    def _message(self, job: Job) -> dict[str, Any] | None:
        if job.error or not (answer_format := self._formats.get(job)):
            return None
        is_whole = job.finish_reason == "eos"
        return answer_format.message(job.tokens[: -1 if is_whole else None], is_whole)

    def _acknowledge(self) -> None:
        """Tell the engine that the last `step` was delivered. Only a later call proves that it returned."""
        if self._delivered:
            self._start()[0].acknowledge(self._delivered)
            for job in self._delivered:
                if job.finish_reason:
                    self._forget(job)
                elif transcript := self._transcripts.get(job):
                    transcript.acknowledge()
            self._delivered = []

    def _forget(self, job: Job) -> None:
        self._transcripts.pop(job, None)
        self._formats.pop(job, None)
        self._forget_id(job)

    def _forget_id(self, job: Job) -> None:
        if self._by_id.get(job.id) is job:
            del self._by_id[job.id]
