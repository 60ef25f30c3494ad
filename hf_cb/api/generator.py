"""The request interface."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..core.job import Job
from ..core.request import Completion, Request, Update
from ..core.rules import Rules
from ..core.stats import Stats
from ..decoding import noise_key
from ..decoding.processors import dials_in
from ..engine import Engine
from ..model.host import unwrap
from ..model.stock import NeedsStock
from .adapters import acts_in_generate, generate_through, peft_model_in
from .call import generate
from .checks import check_job
from .numbering import Numbering
from .options import is_list, whole_number
from .reasons import reason_for_stock
from .seeds import fresh_seed
from .settings import Settings
from .start import announce, start_engine
from .uncached import require_harmless_cache, require_short_enough

LOOK_AHEAD = (
    8  # batches of requests that `run` reads at once, to sort them and to find common prefixes
)
MAX_SETTINGS = 256  # distinct sets of options that are remembered
_OF_THE_RUN = (
    "max_batch_size",
    "allow_fallback",
    "progress_bar",
    "prefill_chunk_size",
    "synced_gpus",
)
_OF_A_BATCH = (
    "streamer",
    "output_scores",
    "output_logits",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)


class ContinuousBatchGenerator:
    """Continuous batching on a model that you hold. `default_options` are any options of `generate`.

    Use one generator from one thread; several generators may share a model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **default_options: Any,
    ) -> None:
        self.model = unwrap(model)
        self._peft = peft_model_in(model)
        self._defaults = {"tokenizer": tokenizer, **default_options}
        own = getattr(self._peft, "special_peft_forward_args", ())
        Settings(self.model, {k: v for k, v in self._defaults.items() if k not in own})
        self._stats = Stats()
        self._order: deque[Job] | None  # of arrival, during an ordered run
        self._delivered: list[Job]  # by the last `step`, and not yet acknowledged
        self._run: object | None  # stands for the open run
        self.reset()

    @property
    def stats(self) -> Stats:
        """Of the current or last `run`, or of the steps since `reset`."""
        return self._stats

    def generate(self, inputs: torch.Tensor | None = None, **options: Any) -> Any:
        """The same as `model.generate(..., strategy="continuous")`."""
        arguments = {**self._defaults, "inputs": inputs, **options}
        if self._peft is None:
            return generate(self.model, arguments)
        return generate_through(self._peft, self.model, arguments)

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
        engine, defaults = self._start()
        self._run = this_run = object()
        source, order = iter(requests), deque(engine.reported)
        self._order = order if ordered else None
        held: dict[Job, Completion] = {}
        look_ahead = LOOK_AHEAD * max(engine.max_rows, 8)

        def feed() -> None:
            if len(engine) <= engine.max_rows and len(held) < 4 * look_ahead:
                for request in islice(source, look_ahead):
                    self._accept(request, strict=False)

        total = len(requests) if isinstance(requests, Sized) else None
        try:
            with tqdm(total=total, unit="request", disable=not defaults.progress_bar) as progress:
                for jobs in engine.steps(feed):
                    ended = self._forget_ids(jobs)
                    held |= {job: _completion(job) for job in ended}
                    progress.update(len(ended))
                    while held and (not ordered or order[0] in held):
                        yield held.pop(order.popleft() if ordered else next(iter(held)))
                    if self._run is not this_run:  # it was reset
                        break
            engine.host.wait_for_ranks()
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
        engine, _ = self._started
        jobs = engine.step(is_streamed=True)
        updates = [
            Update(
                job.id,
                job.tokens[-1] if len(job.tokens) > engine.reported[job] else None,
                _completion(job) if job.finish_reason else None,
            )
            for job in jobs
        ]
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
        """Drop all requests, the cache and everything derived from the weights. Call it after changing them."""
        self._started: tuple[Engine, Settings] | None = None
        self._settings: dict[str, tuple[Settings, Rules]] = {}
        self._by_id: dict[Hashable, Job] = {}
        self._delivered = []
        self._order = None
        self._run = None
        self._numbering = Numbering()

    def _start(self) -> tuple[Engine, Settings]:
        if self._started is None:
            defaults = Settings(self.model, self._defaults)
            if reason := reason_for_stock(defaults):
                raise _cannot_run(reason)
            if acts_in_generate(self._peft):
                raise _cannot_run("this adapter acts in PEFT's own generate")
            if shared := defaults.callbacks.with_state():
                raise ValueError(
                    f"`{shared[0]}` may keep state, so it cannot be a default; give each Request its own"
                )
            engine = start_engine(defaults)
            announce(engine, defaults)
            self._started, self._stats = (engine, defaults), engine.stats
        return self._started

    def _accept(self, request: Request, strict: bool) -> Job:
        self._acknowledge()
        engine, defaults = self._start()
        id = self._numbering.id_of(request)
        try:
            job = self._make_job(request, id)
            check_job(engine, job, f"request {id!r}")
        except (ValueError, TypeError) as error:
            if strict:
                raise
            job = Job(id, (), 0, Rules(keeps_logprobs=defaults.output_logprobs))
            job.fail(str(error))
        else:
            self._by_id[id] = job
        self._numbering.count(id)
        engine.submit(job)
        if self._order is not None:
            self._order.append(job)
        return job

    def _make_job(self, request: Request, id: Hashable) -> Job:
        if not isinstance(request, Request):
            raise ValueError(
                f"request {id!r} is a {type(request).__name__}; wrap its token ids in hf_cb.Request"
            )
        if id in self._by_id:
            raise ValueError(f"request {id!r} is still running; ids must differ")
        try:
            ids = request.prompt_ids
            prompt = tuple(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError:
            raise ValueError(
                f"request {id!r} needs a flat list of token ids as its prompt"
            ) from None
        options = {name: value for name, value in request.options.items() if value is not None}
        budget, seed = options.pop("max_new_tokens", None), options.pop("seed", None)
        dials = dials_in(options)
        strings = options.get("stop_strings")
        # With stand-ins for these values, requests that differ only in them have the same rules.
        options |= dict.fromkeys(dials, 0.5) | ({"stop_strings": "a"} if strings else {})
        settings, rules = self._settings_for(options)
        if seed is not None:
            key = noise_key(whole_number("`seed`", seed, 0), 0, 0)
        else:
            seed = fresh_seed(settings) if settings.seed is None else settings.seed
            key = noise_key(seed, self._numbering.arrivals, 0)
        job = Job(id, prompt, settings.budget(len(prompt), own=budget), rules, key, dials=dials)
        if settings.spelling:
            job.stop_strings = (
                settings.spelling.spell(strings) if strings else settings.stop_strings
            )
        require_short_enough(self._start()[0], settings, [job])
        return job

    def _settings_for(self, options: dict[str, Any]) -> tuple[Settings, Rules]:
        """Requests with equal options get the same object, and so are sampled together."""
        key = repr(sorted(options.items())) if all(map(_is_plain, options.values())) else None
        if key in self._settings:
            return self._settings[key]
        for name in options:
            if name in _OF_THE_RUN:
                raise ValueError(f"`{name}` belongs to the generator, not to one request")
        merged = {
            "output_logprobs": True,
            **self._defaults,
            **({"max_new_tokens": None} if "max_length" in options else {}),
            **options,
        }
        settings = Settings(self.model, merged)
        unfit = [
            name for name in (*_OF_A_BATCH, *settings.model_inputs) if _is_set(merged.get(name))
        ]
        unfit += ["num_return_sequences"] * (settings.config.num_return_sequences != 1)
        unfit += [name for name in ("max_new_tokens", "seed") if is_list(merged.get(name))]
        if unfit:
            raise ValueError(
                f"`{unfit[0]}` describes a batch and cannot apply to a request; use generate()"
            )
        if reason := reason_for_stock(settings):
            raise _cannot_run(reason)
        require_harmless_cache(self._start()[0], settings, [])
        made = settings, settings.rules(fails_alone=True)
        if key is not None:
            if len(self._settings) >= MAX_SETTINGS:
                self._settings.clear()
            self._settings[key] = made
        return made

    def _acknowledge(self) -> None:
        """Only a later call proves that the last `step` returned."""
        if self._delivered:
            self._start()[0].acknowledge(self._delivered)
            self._forget_ids(self._delivered)
            self._delivered = []

    def _forget_ids(self, jobs: list[Job]) -> list[Job]:
        """Free the ids of those that have ended, and return them."""
        ended = [job for job in jobs if job.finish_reason]
        for job in ended:
            if self._by_id.get(job.id) is job:
                del self._by_id[job.id]
        return ended


def _cannot_run(reason: str) -> NeedsStock:
    return NeedsStock(f"requests cannot run here, since {reason}; use generate()")


def _completion(job: Job) -> Completion:
    assert job.finish_reason
    logprobs = job.logprobs if job.rules.keeps_logprobs else None
    return Completion(job.id, job.tokens, logprobs, job.finish_reason, job.error)


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _is_plain(value: object) -> bool:
    """Whether its repr says all there is to say."""
    return (
        all(map(_is_plain, value))
        if isinstance(value, list | tuple)
        else isinstance(value, int | float | str)
    )
