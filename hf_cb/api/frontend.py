"""The front end: it reads a `Request` into a job, with no weights and no engine."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.chat import ChatOptions
from ..core.job import Job
from ..core.options import JobOptions, Rules, Stopper
from ..core.prompt import Prompt
from ..core.request import Completion, Encoded, Request
from ..decoding import callbacks
from ..decoding.guides import Guide
from ..decoding.penalties import penalise_jobs
from ..decoding.processors import jobs_own, scores_device
from ..decoding.row_options import take_row_options
from ..decoding.schema import Schemas
from ..decoding.scores import Scorer, scoring_job
from ..decoding.text import Detokenizer, TextStream
from ..inputs.padding import RowNames
from ..inputs.pairs import read_pair
from ..inputs.reader import (
    check_prompts,
    encode,
    read_batch,
    read_request,
    source_row,
    tokenizer_in,
)
from ..model import compat
from ..model.compat import Model
from ..model.limits import context_length, output_vocabulary
from .answers import OF_REQUESTS, AnswerOptions
from .options import is_list, whole_number
from .own_generate import split_call
from .prepared import PreparedRequest, Progress
from .settings import Settings
from .variant_maker import VariantOptions
from .variants import OF_A_PROMPT

MAX_SETTINGS = 256  # distinct sets of options that are remembered
_OF_THE_RUN = """max_batch_size allow_fallback progress_bar keep_cache prefill_chunk_size
    synced_gpus""".split()
_OF_A_BATCH = """streamer output_scores output_logits output_hidden_states adapter_names
    negative_prompt_ids negative_prompt_attention_mask""".split()


class _Shared(NamedTuple):
    """What requests with equal options have in common, so that they are sampled as one batch."""

    settings: Settings
    rules: Rules
    schemas: Schemas | None


class _Stages(NamedTuple):
    """The stages of ours that a request's rules need."""

    constraint: str | None  # the name of its option
    has_thought_budget: bool
    has_penalties: bool
    callbacks: tuple[str, ...]  # the names of their options


@dataclass
class _Derived:
    """All that follows from the defaults, for as long as the configs have this `fingerprint`."""

    fingerprint: str
    settings: Settings
    detokenizer: Detokenizer | None
    by_options: dict[str, _Shared] = field(default_factory=dict)


class Frontend:
    """The reader of requests: it checks their options, tokenises them and compiles their constraints.

    It asks the model only for its configs and its classes, so the model may lie on the meta device,
    and another thread may be running it. The exception is a speech request that names no language:
    it waits its turn for the model, which detects one.

    Args:
        processor: Or a tokenizer, or None.
        defaults: Any options of `generate` or of a request.
    """

    def __init__(self, model: Model, processor: Any = None, **defaults: Any) -> None:
        self.model, self.processor, self.tokenizer = model, processor, tokenizer_in(processor)
        answers = {name: defaults.pop(name, None) for name in OF_REQUESTS}
        self.answer_defaults = {n: copy.deepcopy(v) for n, v in answers.items() if v is not None}
        self.defaults = {"tokenizer": self.tokenizer, **defaults}  # of `generate`
        self._derived: _Derived | None = None
        if self.answer_defaults:
            answer = AnswerOptions({}, self.answer_defaults, output_vocabulary(model))
            if constraint := answer.constraint:  # a wrong one raises now
                schemas = Schemas(self.tokenizer, self.settings.eos, constraint.option)
                format = answer.format_of(
                    Encoded((), self.processor), (), self.processor, schemas.eos
                )
                Guide(schemas, constraint, format)

    @property
    def settings(self) -> Settings:
        """Those of the defaults alone, under the generation config as it is now."""
        return self._current().settings

    @property
    def detokenizer(self) -> Detokenizer:
        """That of the tokenizer, which must have been given."""
        detokenizer = (self._derived or self._current()).detokenizer
        assert detokenizer
        return detokenizer

    def read(self, request: Request, id: Hashable) -> PreparedRequest:
        """Make a job of a request, to be admitted. A bad one raises, and changes nothing for others."""
        name = f"request {id!r}"
        if not isinstance(request, Request):
            raise ValueError(f"{name} is a {type(request).__name__}; wrap it in hf_cb.Request")
        derived = self._current()
        options = {key: value for key, value in request.options.items() if value is not None}

        # The job carries these itself. What is left of the options decides its rules.
        defaults = derived.settings.variants
        variant = VariantOptions(**{key: options.pop(key, defaults[key]) for key in OF_A_PROMPT})
        budget, seed = options.pop("max_new_tokens", None), options.pop("seed", None)
        seed = None if seed is None else whole_number("`seed`", seed, 0)
        asked = {key: options.pop(key) for key in OF_REQUESTS if key in options}
        answer = AnswerOptions(asked, self.answer_defaults, output_vocabulary(self.model))
        own_callbacks, row_options = callbacks.take_callbacks(options), take_row_options(options)
        if stop_strings := options.get("stop_strings"):
            options["stop_strings"] = "a"  # the rules need only know that there are some
        constraint = answer.constraint
        stages = _Stages(
            constraint and constraint.option,
            answer.budget is not None,
            bool(answer.penalties),
            tuple(own_callbacks),
        )

        processor = options.get("tokenizer", self.processor)
        if compat.encoder_input(self.model) == "input_ids":
            encoded = encode(request.prompt_ids, processor, answer.chat, name)
        else:  # it reads audio
            encoded = Encoded(request.prompt_ids)
        prompt, (settings, rules, schemas) = self._read(encoded, options, stages, derived, name)
        format = answer.format_of(encoded, prompt.ids, processor, rules.eos)
        job_options = replace(
            settings.job_options(settings.budget(len(prompt.ids), own=budget), rules, stop_strings),
            row_options=row_options,
            guide=Guide(schemas, constraint, format, answer.budget) if schemas else None,
            penalties=answer.penalties,
            callbacks=own_callbacks,
        )
        detokenizer = (
            _detokenizer_of(settings.tokenizer) if "tokenizer" in options else derived.detokenizer
        )
        if detokenizer and not answer.skips_special:
            detokenizer = detokenizer.with_special
        return PreparedRequest(
            Job(id, prompt, job_options),
            settings,
            variant,
            seed,
            TextStream(detokenizer) if detokenizer else None,
            format,
            answer.salt,
        )

    def encode(self, prompt: Any, chat: ChatOptions, processor: Any) -> Encoded:
        """Tokenise a prompt ahead of its request, for a caller whose options depend on its ids."""
        return encode(prompt, processor, chat, "the prompt")

    def room_after(self, prompt: Encoded, least: int) -> int | None:
        """Return how many positions the context has left for an answer, if the config names one.

        Raises unless the prompt fits, with at `least` so many to spare.
        """
        config, size = self.model.config, len(prompt.ids)
        limit = positions = context_length(config.get_text_config(decoder=True))
        if config.is_encoder_decoder:
            encoder = (getattr(config, "encoder", None) or config).get_text_config(encoder=True)
            limit, least = context_length(encoder), 0
        if limit and size + least > limit:
            raise ValueError(f"the prompt has {size:,} tokens, and the model's context {limit:,}")
        return positions and positions - (1 if config.is_encoder_decoder else size)

    def finish_reason(self, done: Completion | Progress, budget: int) -> str | None:
        """Return why an answer ended. An EOS that was forced at the budget counts as "length"."""
        is_forced = self.model.generation_config.forced_eos_token_id is not None
        if is_forced and done.finish_reason == "eos" and len(done.tokens) == budget:
            return "length"
        return done.finish_reason

    def read_pair(self, pair: Any, id: Hashable, top_logprobs: int, **own: Any) -> PreparedRequest:
        """Make a job that scores a continuation after its context. It may share a batch with any other.

        Its `own` options are those for adapters, steering and captures.
        """
        name, settings = f"pair {id!r}", (self._derived or self._current()).settings
        scorer = Scorer(*read_pair(pair, self.tokenizer, self.model, name), top_logprobs)
        variant = VariantOptions(**{key: settings.variants[key] for key in OF_A_PROMPT} | own)
        return PreparedRequest(scoring_job(id, name, scorer), settings, variant)

    def failed(self, id: Hashable, error: Exception) -> PreparedRequest:
        """Make a job that has ended already, by which a bad request gets its completion."""
        derived = self._derived or self._current()
        settings, detokenizer = derived.settings, derived.detokenizer
        rules = Rules(keeps_logprobs=settings.output_logprobs, top_count=settings.top_count)
        job = Job(id, Prompt(f"request {id!r}", ()), JobOptions(0, rules))
        job.fail(str(error))
        return PreparedRequest(
            job, settings, text_stream=TextStream(detokenizer) if detokenizer else None
        )

    def _current(self) -> _Derived:
        """Derive all anew if the user has changed a generation config, the vocabulary or the device."""
        model, tokenizer, derived = self.model, self.tokenizer, self._derived
        configs = model.generation_config, self.defaults.get("generation_config")
        size = len(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None
        fields = [vars(config) for config in configs if config is not None]
        fingerprint = repr((fields, size, output_vocabulary(model), scores_device(model)))
        if not (derived and derived.fingerprint == fingerprint):
            settings = Settings(model, self.defaults)
            self._derived = derived = _Derived(fingerprint, settings, _detokenizer_of(tokenizer))
        return derived

    def _read(
        self,
        encoded: Encoded,
        options: dict[str, Any],
        stages: _Stages,
        derived: _Derived,
        name: str,
    ) -> tuple[Prompt, _Shared]:
        model = self.model
        if not model.config.is_encoder_decoder:
            shared = self._shared(options, self._merged(options), stages, None, derived)
            prompt = read_request(encoded.inputs, shared.settings.read_options, name)
            check_prompts([prompt], model)
            return prompt, shared
        decoder_ids = options.pop("decoder_input_ids", None)
        row = source_row(encoded.inputs, decoder_ids, derived.settings.read_options, name)
        inputs, merged = split_call(model, row, self._merged(options), name)
        start = inputs.get("decoder_input_ids")
        begin = None if start is None else start.shape[1]
        shared = self._shared(options, merged, stages, begin, derived)
        batch = read_batch(inputs, inputs, shared.settings.read_options, RowNames(name))
        return batch.prompts[0], shared

    def _merged(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options.keys() & _OF_THE_RUN:
            raise ValueError(f"`{name}` belongs to the generator, not to one request")
        unset = {"max_new_tokens": None} if "max_length" in options else {}
        merged = {"output_logprobs": True, **self.defaults, **unset, **options}
        return merged | {"tokenizer": tokenizer_in(merged["tokenizer"])}

    def _shared(
        self,
        options: dict[str, Any],
        merged: dict[str, Any],
        stages: _Stages,
        begin: int | None,
        derived: _Derived,
    ) -> _Shared:
        """Return the settings and rules for a request's `options`, the same objects for equal ones.

        `merged` are all that follow from those and the defaults. For `begin`, see `Callbacks`.
        """
        if not all(map(_is_plain, options.values())):
            return _new_shared(self.model, merged, stages, begin)
        key, known = repr((sorted(options.items()), stages, begin)), derived.by_options
        if not (shared := known.get(key)):
            if len(known) >= MAX_SETTINGS:
                known.clear()
            known[key] = shared = _new_shared(self.model, merged, stages, begin)
        return shared


def _new_shared(
    model: Model, merged: dict[str, Any], stages: _Stages, begin: int | None
) -> _Shared:
    settings = Settings(model, merged)
    settings.callbacks = settings.callbacks._replace(begin=begin)
    inputs = [name for name in settings.model_inputs if name != "logits_to_keep"]
    unfit = [name for name in (*_OF_A_BATCH, *inputs) if _is_set(merged.get(name))]
    unfit += ["num_return_sequences"] * (settings.config.num_return_sequences != 1)
    if unfit := unfit + [name for name in ("max_new_tokens", "seed") if is_list(merged.get(name))]:
        raise ValueError(
            f"`{unfit[0]}` describes a batch and cannot apply to a request; use generate()"
        )
    if not (stages.constraint or stages.has_thought_budget):
        return _Shared(settings, _rules_with(stages, settings, None), None)
    if settings.has_beams:
        what = "a schema, choices or a regex" if stages.constraint else "a budget for thought"
        raise ValueError(f"beams cannot follow {what}; pass `num_beams=1`")
    schemas = Schemas(settings.tokenizer, settings.eos, stages.constraint)
    return _Shared(settings, _rules_with(stages, settings, schemas), schemas)


def _rules_with(stages: _Stages, settings: Settings, schemas: Schemas | None) -> Rules:
    """Put our stages where stock puts the user's processors: before top-k, which must see their bans."""
    given = settings.callbacks
    processors = copy.copy(given.processors)
    if schemas:
        processors.insert(0, schemas)
    if callbacks.PROCESSORS in stages.callbacks:
        processors.append(callbacks.own_processors)
    if stages.has_penalties:
        processors.append(penalise_jobs)
    allowed = jobs_own if callbacks.ALLOWED in stages.callbacks else given.allowed_tokens
    rules = settings.rules(of_request=given._replace(processors=processors, allowed_tokens=allowed))
    if callbacks.CRITERIA in stages.callbacks:
        stoppers: list[Stopper] = [*rules.stoppers, partial(callbacks.met_criteria, None)]
        rules = replace(rules, stoppers=stoppers, can_end_early=True)
    if schemas and stages.constraint:
        stoppers = [*rules.stoppers, schemas.check]
        rules = replace(rules, eos=schemas.eos, stoppers=stoppers, can_end_early=True)
    return rules


def _detokenizer_of(tokenizer: object) -> Detokenizer | None:
    """Return None for any other object, which stock too lets pass until something needs a tokenizer."""
    return Detokenizer(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _is_plain(value: object) -> bool:
    """Return whether its repr says all there is to say."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)
