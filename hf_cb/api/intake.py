"""This module takes a `Request` in: it merges its options, reads its prompt, and makes a job of the two."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.chat import Thought
from ..core.fallback import Fallback
from ..core.job import Job
from ..core.options import JobOptions, Rules, Stopper
from ..core.prompt import Prompt
from ..core.request import Request
from ..decoding import callbacks, noise_key
from ..decoding.penalties import penalise_jobs
from ..decoding.processors import jobs_own
from ..decoding.row_options import take_row_options
from ..decoding.schema import Schemas
from ..decoding.text import Decoder, Transcript
from ..engine import Engine
from ..inputs.jobs import check_job
from ..inputs.padding import RowNames
from ..inputs.reader import encode_source_request, read_request, tokenizer_in
from ..inputs.sources import SourceReader
from .answers import OF_REQUESTS, THOUGHT, AnswerOptions, Format
from .fallback.attempt import CannotRun
from .fallback.notices import fall_back, warn_of_undecided_cache
from .fallback.reasons import (
    fallback_for_beams,
    fallback_for_images,
    fallback_for_options,
    fallback_for_variants,
)
from .fallback.uncached import fallback_for_no_cache, fallback_for_uncached_rope
from .images import place_images
from .options import is_list, vocabulary_of, whole_number
from .own_generate import split_call
from .seeds import fresh_seed
from .settings import Settings
from .variant_maker import VariantMaker, VariantOptions
from .variants import OF_A_PROMPT

MAX_SETTINGS = 256  # distinct sets of options that are remembered
_OF_THE_RUN = (
    "max_batch_size",
    "allow_fallback",
    "progress_bar",
    "keep_cache",
    "prefill_chunk_size",
    "synced_gpus",
)
_OF_A_BATCH = (
    "streamer",
    "output_scores",
    "output_logits",
    "output_hidden_states",
    "adapter_names",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)


class Defaults(NamedTuple):
    """The defaults are what a generator was given, and what a request's options replace."""

    options: dict[str, Any]  # of `generate`
    processor: Any  # or a tokenizer, or None
    answers: dict[str, Any]  # of `OF_REQUESTS`


class _Shared(NamedTuple):
    """Requests with equal options share this, and so are sampled as one batch."""

    settings: Settings
    rules: Rules
    schemas: Schemas | None


class _Stages(NamedTuple):
    """This says which stages of ours a request's rules need."""

    constraint: str | None  # the name of its option
    has_penalties: bool
    callbacks: tuple[str, ...]  # the names of their options


class _OwnOptions:
    """These options of a request become part of its job, and do not keep it from sharing rules.

    They are taken out of `options`, and what is left there decides the rules.
    """

    def __init__(self, options: dict[str, Any], defaults: Defaults, settings: Settings) -> None:
        own = {name: options.pop(name, settings.variants[name]) for name in OF_A_PROMPT}
        self.variant = VariantOptions(**own)
        self.budget, seed = options.pop("max_new_tokens", None), options.pop("seed", None)
        self.seed = None if seed is None else whole_number("`seed`", seed, 0)
        asked = {name: options.pop(name) for name in (*OF_REQUESTS, THOUGHT) if name in options}
        self.answer = answer = AnswerOptions(asked, defaults.answers, vocabulary_of(settings.model))
        self.callbacks = callbacks.take_callbacks(options)
        constraint = answer.constraint and answer.constraint.option
        self.stages = _Stages(constraint, bool(answer.penalties), tuple(self.callbacks))
        self.row_options, self.stop_strings = take_row_options(options), options.get("stop_strings")
        # The rules need to know that there are some, so a stand-in stays behind.
        options |= {"stop_strings": "a"} if self.stop_strings else {}

    def job_options(self, shared: _Shared, width: int, thought: Thought | None) -> JobOptions:
        settings, rules, schemas = shared
        constraint = self.answer.constraint
        guide = constraint.guide(schemas, thought) if schemas and constraint else None
        budget = settings.budget(width, own=self.budget)
        options = settings.job_options(budget, rules, self.stop_strings)
        return replace(
            options,
            row_options=self.row_options,
            guide=guide,
            penalties=self.answer.penalties,
            callbacks=self.callbacks,
        )

    def noise_key(self, settings: Settings, arrival: int) -> int:
        if self.seed is not None:
            return noise_key(self.seed, 0, 0)
        seed = fresh_seed(settings) if settings.seed is None else settings.seed
        return noise_key(seed, arrival, 0)


class Intake:
    """This makes jobs of requests for one engine. Its `settings` are those of the defaults alone."""

    def __init__(self, engine: Engine, defaults: Defaults, settings: Settings) -> None:
        self._engine, self._defaults, self.settings = engine, defaults, settings
        self._by_options: dict[str, _Shared] = {}
        self._decoder = _decoder_of(settings.tokenizer)
        self._sources = SourceReader(engine.host, keeps_encoded=False)

    def job(self, request: Request, id: Hashable, arrival: int) -> tuple[Job, Format | None]:
        """Make a job that the engine can run, and what reads its answer as a message.

        A bad request raises, and changes nothing for others.
        """
        name = f"request {id!r}"
        if not isinstance(request, Request):
            raise ValueError(f"{name} is a {type(request).__name__}; wrap it in hf_cb.Request")
        options = {key: value for key, value in request.options.items() if value is not None}
        own = _OwnOptions(options, self._defaults, self.settings)
        processor = options.get("tokenizer", self._defaults.processor)
        shared, prompt = self._read(request, processor, options, own, name)
        thought = own.answer.thought(request.prompt_ids, processor)
        job = Job(id, prompt, own.job_options(shared, len(prompt.ids), thought))
        answer_format = own.answer.format_of(request.prompt_ids, prompt.ids, processor, thought)
        self._admit(job, prompt, shared.settings)
        if own.variant.given:
            self._give_variant(job, own.variant, shared.settings)
        # Last, since it may draw from torch's generator, on which later requests depend.
        job.options.noise_key = own.noise_key(shared.settings, arrival)
        return job, answer_format

    def failed_job(self, id: Hashable, error: Exception) -> Job:
        """Make a job that has ended already, by which a bad request gets its completion."""
        rules = Rules(
            keeps_logprobs=self.settings.output_logprobs, top_count=self.settings.top_count
        )
        job = Job(id, Prompt(f"request {id!r}", ()), JobOptions(0, rules))
        job.fail(str(error))
        return job

    def transcript(self, request: Request, job: Job) -> Transcript | None:
        """Start decoding the job's text, if there is a tokenizer."""
        own = None if job.error else request.options.get("tokenizer")
        decoder = self._decoder if own is None else _decoder_of(tokenizer_in(own))
        return Transcript(decoder) if decoder else None

    def _read(
        self, request: Request, processor: Any, options: dict[str, Any], own: _OwnOptions, name: str
    ) -> tuple[_Shared, Prompt]:
        model, given, chat = self.settings.model, request.prompt_ids, own.answer.chat
        if not model.config.is_encoder_decoder:
            shared = self._shared(options, own.stages)
            return shared, read_request(given, processor, shared.settings.read_options, name, chat)
        decoder_ids = options.pop("decoder_input_ids", None)
        row = encode_source_request(
            given, decoder_ids, processor, self.settings.read_options, name, chat
        )
        inputs, merged = split_call(model, row, self._merged(options), name)
        start = inputs.get("decoder_input_ids")
        begin = None if start is None else start.shape[1]
        shared = self._shared(options, own.stages, merged, begin)
        batch = self._sources.read(inputs, shared.settings.read_options, RowNames(name))
        if isinstance(batch, Fallback):
            raise CannotRun.since(batch)
        return shared, batch.prompts[0]

    def _admit(self, job: Job, prompt: Prompt, settings: Settings) -> None:
        """Raise unless the engine can run the job, and give it its images."""
        engine = self._engine
        _refuse(fallback_for_uncached_rope(engine, settings, [job]))
        _refuse(fallback_for_beams(engine) if settings.has_beams else None)
        check_job(engine, job, prompt.name)
        if not prompt.images:
            return
        _refuse(fallback_for_images(settings))
        if isinstance(obstacle := place_images(engine, {prompt: [job]}, []), Fallback):
            raise CannotRun(obstacle.reason)
        _refuse(fallback_for_no_cache(engine, settings, [job]))
        if obstacle:
            self._set_apart(job, obstacle, settings)

    def _give_variant(self, job: Job, options: VariantOptions, settings: Settings) -> None:
        _refuse(fallback_for_variants(settings))
        if settings.has_beams and options.capture:
            _refuse(Fallback("it sets `num_beams` together with `capture`"))
        maker = VariantMaker(self._engine)
        maker.give(job, options)
        if not job.options.runs_alone and (obstacle := maker.obstacle_to_mixing(job)):
            self._set_apart(job, obstacle, settings)

    def _set_apart(self, job: Job, obstacle: str, settings: Settings) -> None:
        """Give the job stock's steps, while the others go on refilling."""
        if settings.config.use_cache is False or settings.has_beams:
            option = "num_beams" if settings.has_beams else "use_cache=False"
            _refuse(Fallback(f"{obstacle}, and `{option}` is set"))
        reason = f"some requests run one at a time, since {obstacle}"
        fall_back(self._engine.stats, Fallback(reason), settings)
        job.options.runs_alone = True

    def _shared(
        self,
        options: dict[str, Any],
        stages: _Stages,
        merged: dict[str, Any] | None = None,
        begin: int | None = None,
    ) -> _Shared:
        """Return the settings and rules for these options, the same objects for equal ones.

        `merged` are all that follow from those and the defaults. For `begin`, see `Callbacks`.
        """
        new = partial(self._new_shared, merged or self._merged(options), stages, begin)
        if not all(map(_is_plain, options.values())):
            return new()
        key = repr((sorted(options.items()), stages, begin))
        if key not in self._by_options:
            if len(self._by_options) >= MAX_SETTINGS:
                self._by_options.clear()
            self._by_options[key] = new()
        return self._by_options[key]

    def _new_shared(self, merged: dict[str, Any], stages: _Stages, begin: int | None) -> _Shared:
        settings = self._settings_for(merged, begin)
        if settings.has_beams and stages.constraint:
            raise ValueError("beams cannot follow a schema, choices or a regex; pass `num_beams=1`")
        if settings.has_beams and stages.callbacks:
            reason = f"it sets `num_beams` together with `{stages.callbacks[0]}`"
            _refuse(Fallback(reason, "pass `num_beams=1`"))
        schemas = (
            Schemas(settings.tokenizer, settings.eos, stages.constraint)
            if stages.constraint
            else None
        )
        return _Shared(settings, _rules_with(stages, settings, schemas), schemas)

    def _merged(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if name in _OF_THE_RUN:
                raise ValueError(f"`{name}` belongs to the generator, not to one request")
        merged = {
            "output_logprobs": True,
            **self._defaults.options,
            **({"max_new_tokens": None} if "max_length" in options else {}),
            **options,
        }
        merged["tokenizer"] = tokenizer_in(merged["tokenizer"])
        return merged

    def _settings_for(self, merged: dict[str, Any], begin: int | None) -> Settings:
        settings = Settings(self.settings.model, merged)
        settings.callbacks = settings.callbacks._replace(begin=begin)
        unfit = [
            name for name in (*_OF_A_BATCH, *settings.model_inputs) if _is_set(merged.get(name))
        ]
        unfit += ["num_return_sequences"] * (settings.config.num_return_sequences != 1)
        unfit += [name for name in ("max_new_tokens", "seed") if is_list(merged.get(name))]
        if unfit:
            raise ValueError(
                f"`{unfit[0]}` describes a batch and cannot apply to a request; use generate()"
            )
        _refuse(fallback_for_options(settings) or fallback_for_no_cache(self._engine, settings, []))
        warn_of_undecided_cache(settings)
        return settings


class Numbering:
    """This gives a request without an id its place in the order of arrival, or the next free number."""

    def __init__(self) -> None:
        self.arrivals = 0
        self._taken: set[int] = set()  # only numbers that are still to come
        self._lowest = 0  # no number from `arrivals` up to here is free

    def id_of(self, request: object) -> Hashable:
        if isinstance(request, Request) and request.id is not None:
            return request.id
        self._lowest = max(self._lowest, self.arrivals)
        while self._lowest in self._taken:
            self._lowest += 1
        return self._lowest

    def count(self, id: Hashable) -> None:
        """Take note of a request that has arrived."""
        self._taken.discard(self.arrivals)
        self.arrivals += 1
        if isinstance(id, Integral) and int(id) >= self.arrivals:
            self._taken.add(int(id))


def _rules_with(stages: _Stages, settings: Settings, schemas: Schemas | None) -> Rules:
    """Our stages go where stock puts the user's processors: before top-k and the like, which must see their bans."""
    processors = settings.callbacks.processors
    if schemas:
        processors.insert(0, schemas)
    if callbacks.PROCESSORS in stages.callbacks:
        processors.append(callbacks.own_processors)
    if stages.has_penalties:
        processors.append(penalise_jobs)
    if callbacks.ALLOWED in stages.callbacks:
        settings.callbacks = settings.callbacks._replace(allowed_tokens=jobs_own)
    rules = settings.rules(fails_alone=True)
    if callbacks.CRITERIA in stages.callbacks:
        stoppers: list[Stopper] = [*rules.stoppers, partial(callbacks.met_criteria, None)]
        rules = replace(rules, stoppers=stoppers, can_end_early=True)
    if schemas:
        stoppers = [*rules.stoppers, schemas.check]
        rules = replace(rules, eos=schemas.eos, stoppers=stoppers, can_end_early=True)
    return rules


def _refuse(fallback: Fallback | None) -> None:
    if fallback:
        raise CannotRun.since(fallback)


def _decoder_of(tokenizer: object) -> Decoder | None:
    """Like stock, we let any object pass as the tokenizer until something needs one."""
    return Decoder(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _is_plain(value: object) -> bool:
    """Whether its repr says all there is to say."""
    return (
        all(map(_is_plain, value))
        if isinstance(value, list | tuple)
        else isinstance(value, int | float | str)
    )
