"""A `Request` to a job."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.job import Job
from ..core.request import Request
from ..core.rules import Rules
from ..core.source import Source
from ..decoding import noise_key
from ..decoding.processors import row_options_in
from ..decoding.schema import GuidedJob, Schemas, schema_text
from ..decoding.text import Decoder, Transcript
from ..engine import Engine
from ..inputs.images import Pictured, Row, attach_pictures
from ..inputs.jobs import check_job
from ..model.stock import NeedsStock
from .fallback.notices import fall_back, warn_of_undecided_cache
from .fallback.reasons import reason_for_stock, reason_of_pictures
from .fallback.uncached import require_harmless_cache, require_short_enough
from .options import is_list, whole_number
from .prompts import Prompt, read_prompt, tokenizer_in
from .seeds import fresh_seed
from .settings import Settings
from .source_requests import read_row, split_call
from .sources import SourceReader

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
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
)


class Defaults(NamedTuple):
    """What a generator was given."""

    options: dict[str, Any]  # of `generate`
    processor: Any  # or a tokenizer, or None
    schema: str | None


class _Kind(NamedTuple):
    """What requests with equal options share."""

    settings: Settings
    rules: Rules
    schemas: Schemas | None


class Intake:
    """It lasts as long as its engine. `settings` are those of the defaults alone."""

    def __init__(self, engine: Engine, defaults: Defaults, settings: Settings) -> None:
        self._engine, self._defaults, self.settings = engine, defaults, settings
        self._kinds: dict[str, _Kind] = {}
        self._decoder = _decoder_of(settings.tokenizer)
        self._sources = SourceReader(engine.host, keeps_encoded=False)

    def job(self, request: Request, id: Hashable, arrival: int) -> Job:
        """Raises if the request is bad."""
        name = f"request {id!r}"
        if not isinstance(request, Request):
            raise ValueError(f"{name} is a {type(request).__name__}; wrap it in hf_cb.Request")
        options = {key: value for key, value in request.options.items() if value is not None}
        budget, seed = options.pop("max_new_tokens", None), options.pop("seed", None)
        schema = self._defaults.schema
        if "json_schema" in options:
            schema = schema_text(options.pop("json_schema"))
        processor = options.get("tokenizer", self._defaults.processor)
        row_options, strings = row_options_in(options), options.get("stop_strings")
        # With stand-ins for these values, requests that differ only in them have the same rules.
        options |= dict.fromkeys(row_options, 0.5) | ({"stop_strings": "a"} if strings else {})
        if self.settings.model.config.is_encoder_decoder:
            kind, ids, source = self._read_source(
                request, options, processor, schema is not None, name
            )
            read = Prompt(ids)
        else:
            kind, source = self._kind(options, has_schema=schema is not None), None
            read = read_prompt(request.prompt_ids, processor, kind.settings, name)
        (settings, rules, schemas), (prompt, pictures, columns) = kind, read
        if seed is not None:
            key = noise_key(whole_number("`seed`", seed, 0), 0, 0)
        else:
            seed = fresh_seed(settings) if settings.seed is None else settings.seed
            key = noise_key(seed, arrival, 0)
        make = partial(GuidedJob, guide=schemas.guide(schema)) if schemas and schema else Job
        job = make(id, prompt, settings.budget(len(prompt), own=budget), rules, key, source=source)
        job.row_options = row_options
        if settings.spelling:
            job.stop_strings = (
                settings.spelling.spell(strings) if strings else settings.stop_strings
            )
        require_short_enough(self._engine, settings, [job])
        check_job(self._engine, job, name)
        if pictures:
            self._show(Pictured([Row(name, [job], columns)], pictures), settings)
        return job

    def failed_job(self, id: Hashable, error: Exception) -> Job:
        rules = Rules(keeps_logprobs=self.settings.output_logprobs)
        job = Job(id, (), 0, replace(rules, top_count=self.settings.top_count))
        job.fail(str(error))
        return job

    def transcript(self, request: Request, job: Job) -> Transcript | None:
        """For the job's text, if there is a tokenizer."""
        own = None if job.error else request.options.get("tokenizer")
        decoder = self._decoder if own is None else _decoder_of(tokenizer_in(own))
        return Transcript(decoder) if decoder else None

    def _show(self, pictured: Pictured, settings: Settings) -> None:
        engine = self._engine
        if reason := reason_of_pictures(settings):
            raise cannot_run(reason)
        obstacle = attach_pictures(engine, [pictured], [])
        require_harmless_cache(engine, settings, pictured.rows[0].jobs)
        if obstacle:
            if settings.config.use_cache is False:
                raise cannot_run(f"{obstacle}, and `use_cache=False` is set")
            fall_back(engine.stats, f"some requests run one at a time, since {obstacle}", settings)
            pictured.rows[0].jobs[0].runs_alone = True

    def _read_source(
        self, request: Request, options: dict[str, Any], processor: Any, has_schema: bool, name: str
    ) -> tuple[_Kind, tuple[int, ...], Source]:
        row = read_row(request.prompt_ids, options, processor, self.settings, name)
        inputs, merged = split_call(self.settings.model, row, self._merged(options), name)
        given = inputs.get("decoder_input_ids")
        kind = self._kind(options, has_schema, merged, None if given is None else given.shape[1])
        try:
            batch = self._sources.read(inputs, kind.settings, name)
        except NeedsStock as need:
            raise cannot_run(str(need)) from None
        assert batch.sourced
        return kind, *batch.sourced[0]

    def _kind(
        self,
        options: dict[str, Any],
        has_schema: bool,
        merged: dict[str, Any] | None = None,
        begin: int | None = None,
    ) -> _Kind:
        """Requests with equal options get the same rules, and so are sampled together.

        `merged` are all that follow from those and the defaults. For `begin`, see `Callbacks`.
        """
        new = partial(self._new_kind, merged or self._merged(options), has_schema, begin)
        if not all(map(_is_plain, options.values())):
            return new()
        key = repr((sorted(options.items()), has_schema, begin))
        if key not in self._kinds:
            if len(self._kinds) >= MAX_SETTINGS:
                self._kinds.clear()
            self._kinds[key] = new()
        return self._kinds[key]

    def _new_kind(self, merged: dict[str, Any], has_schema: bool, begin: int | None) -> _Kind:
        settings = self._settings_for(merged)
        settings.callbacks = settings.callbacks._replace(begin=begin)
        if not has_schema:
            return _Kind(settings, settings.rules(fails_alone=True), None)
        schemas = Schemas(settings.tokenizer, settings.eos)
        # Stock puts the user's processors before top-k and the like, which must see the bans.
        settings.callbacks.processors.insert(0, schemas)
        rules = settings.rules(fails_alone=True)
        stoppers = [*rules.stoppers, schemas.check]
        rules = replace(rules, eos=schemas.eos, stoppers=stoppers, can_end_early=True)
        return _Kind(settings, rules, schemas)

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

    def _settings_for(self, merged: dict[str, Any]) -> Settings:
        settings = Settings(self.settings.model, merged)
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
            raise cannot_run(reason)
        require_harmless_cache(self._engine, settings, [])
        warn_of_undecided_cache(settings)
        return settings


def cannot_run(reason: str) -> NeedsStock:
    return NeedsStock(f"requests cannot run here, since {reason}; use generate()")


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
