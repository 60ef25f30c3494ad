"""The merged and checked options of one call or one request."""

from __future__ import annotations

import sys
import time
from functools import partial
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from ..core.beams import BeamOptions
from ..core.lazy import cached_property
from ..core.options import JobOptions, Rules, Stopper
from ..decoding import constraints
from ..decoding.callbacks import met_criteria
from ..decoding.lockstep import Lockstep
from ..decoding.processors import Callbacks, Processors, scores_device
from ..decoding.stop_strings import Spelling, spelling_of
from ..inputs.padding import ReadOptions
from ..model import compat
from ..model.compat import Model
from .options import OURS, arguments_for_stock, is_list, sort_fields, top_count, whole_number
from .own_generate import own_options
from .variants import OF_A_PROMPT

STRATEGY = "continuous"
MAX_COUNTS = {"num_beams": 10_000, "num_return_sequences": 100_000}  # each is a job of its own


def read_option(name: str, model: Model, options: dict[str, Any]) -> Any:
    """Read one option as stock does: the keyword, else the config that was passed, else the model's."""
    if name in options:
        return options[name]
    value = getattr(options.get("generation_config"), name, None)
    return (
        getattr(getattr(model, "generation_config", None), name, None) if value is None else value
    )


class Settings:
    """The keyword arguments of `generate`, merged with the generation config as in stock.

    `config` has stock's options, attributes have ours, and `model_inputs` has what is left for the model.
    """

    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        self.model, self.arguments, self.started = model, options, time.perf_counter()
        self.is_checked = False  # by `reasons.check_options`
        self.has_own_generate = type(model).generate is not GenerationMixin.generate
        self.device = scores_device(model)
        self._read_ours({name: read_option(name, model, options) for name in OURS})
        self.has_default_length = read_option("max_length", model, options) is None
        elsewhere = {*OURS, "inputs", *own_options(model)}
        rest = {name: value for name, value in options.items() if name not in elsewhere}
        rest.pop("trust_remote_code", None)  # it only serves `custom_generate`
        passed = [name for name in arguments_for_stock() if rest.pop(name, None) is not None]
        self.tokenizer = rest.pop("tokenizer", None)
        self.streamer = rest.pop("streamer", None)
        self.synced_gpus = rest.pop("synced_gpus", None)
        self.callbacks = Callbacks(
            LogitsProcessorList(_callables("logits_processor", rest)),
            StoppingCriteriaList(_callables("stopping_criteria", rest)),
            rest.pop("prefix_allowed_tokens_fn", None),
        )
        self.negative_prompts = (
            rest.pop("negative_prompt_ids", None),
            rest.pop("negative_prompt_attention_mask", None),
        )
        self.budgets = None  # one for each prompt
        if is_list(rest.get("max_new_tokens")):
            self.budgets, rest["max_new_tokens"] = rest["max_new_tokens"], None
        elif rest.get("max_new_tokens") is not None:
            rest["max_new_tokens"] = whole_number("`max_new_tokens`", rest["max_new_tokens"], 1)

        self.config, self.model_inputs = compat.merge_options(
            model, rest.pop("generation_config", None), rest
        )
        self.model_inputs.pop("output_hidden_states", None)  # the config has it too
        for name in constraints.OPTIONS:
            if getattr(self.config, name, None) is not None:
                raise ValueError(f"`{name}` goes on an hf_cb.Request, not in a generation config")
        for name, most in MAX_COUNTS.items():
            if (count := getattr(self.config, name)) is not None:
                whole_number(f"`{name}`", count, int(name != "num_beams"), most)
        fields, self.foreign_fields = sort_fields(self.config)
        self.for_stock = fields + sorted(passed)  # the names of the options that only stock runs
        self.has_beams = (self.config.num_beams or 1) > 1
        if self.has_beams and (self.for_stock or _is_special_search(self.config)):
            self.for_stock.insert(0, "num_beams")
        if not self.for_stock:  # another decoding function may take more
            compat.check_inputs(model, self.model_inputs)
        compat.resolve_special_tokens(model, self.config)
        if self.config.prefill_chunk_size is not None:
            whole_number("`prefill_chunk_size`", self.config.prefill_chunk_size, 1)
        self.eos = compat.eos_tokens(self.config)
        self._read_criteria()
        self.has_stop_strings = self.config.stop_strings not in (None, [], ())
        if self.has_stop_strings and self.tokenizer is None:
            raise ValueError("`stop_strings` needs the model's tokenizer; pass `tokenizer=` too")

    @property
    def logprobs_option(self) -> str | None:
        """The name of one that is set, of those that ask for log-probabilities."""
        if self.output_logprobs:
            return "output_logprobs"
        return "top_logprobs" if self.top_count else None

    @property
    def watchers(self) -> list[str]:
        """The names of the options under which the user's code runs between steps, and sees the batch."""
        return self.callbacks.with_state() + ["streamer"] * (self.streamer is not None)

    @property
    def has_guidance(self) -> bool:
        return self.config.guidance_scale not in (None, 1)

    @property
    def jobs_per_prompt(self) -> int:
        """Samples are a job each. The rows of a beam search all come from one."""
        return 1 if self.has_beams else self.config.num_return_sequences

    @property
    def keeps_hidden_states(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_hidden_states)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.model, self.config, self.device, self.eos)

    def job_options(self, budget: int, rules: Rules, stop_strings: Any = None) -> JobOptions:
        """Gather the options that become part of a job, for a row of `generate` or a request alike.

        `stop_strings` are a request's own, which replace those of the config.
        """
        own = self.spelling.spell(stop_strings) if self.spelling and stop_strings else None
        return JobOptions(budget, rules, stop_strings=own or self.stop_strings)

    @cached_property
    def spelling(self) -> Spelling | None:
        return spelling_of(self.tokenizer) if self.has_stop_strings else None

    @cached_property
    def stop_strings(self) -> tuple[str | bytes, ...]:
        return self.spelling.spell(self.config.stop_strings) if self.spelling else ()

    def _read_criteria(self) -> None:
        """Let a criterion of one of stock's own types replace the option that stands for it."""
        criteria = self.callbacks.criteria
        kinds = set(map(type, criteria))
        if MaxTimeCriteria in kinds:
            self.config.max_time = None
        if StopStringCriteria in kinds:
            self.config.stop_strings = None
        lengths = [one.max_length for one in criteria if type(one) is MaxLengthCriteria]
        self.stop_length = min(lengths, default=None)
        if EosTokenCriteria in kinds:
            ids = (one.eos_token_id for one in criteria if type(one) is EosTokenCriteria)
            self.eos = frozenset(token for some in ids for token in some.flatten().tolist())
        # Those two keep no state, so they need not cost refill.
        criteria[:] = [c for c in criteria if type(c) not in (MaxLengthCriteria, EosTokenCriteria)]

    def _read_ours(self, ours: dict[str, Any]) -> None:
        if ours["strategy"] not in (None, STRATEGY):
            raise ValueError(
                f"unknown `strategy` {ours['strategy']!r}; pass {STRATEGY!r}, or None for stock generate"
            )
        for name in ("output_logprobs", "allow_fallback", "progress_bar", "keep_cache", "drafts"):
            if ours[name] not in (None, True, False):
                raise ValueError(f"`{name}` must be True or False, not {ours[name]!r}")
        size, seed = ours["max_batch_size"], ours["seed"]
        self.max_batch_size = (
            size if size is None else whole_number("`max_batch_size`", size, 1, sys.maxsize)
        )
        self.seed = seed if seed is None or is_list(seed) else whole_number("`seed`", seed, 0)
        self.output_logprobs = bool(ours["output_logprobs"])
        self.top_count = top_count(ours["top_logprobs"], self.model)
        self.allow_fallback = ours["allow_fallback"] in (None, True)
        self.progress_bar = bool(ours["progress_bar"])
        self.keep_cache = bool(ours["keep_cache"])
        self.drafts = ours["drafts"]
        self.variants = {name: ours[name] for name in (*OF_A_PROMPT, "adapter_names")}
        self.warns_of_fallback = True

    def rules(self, lockstep: Lockstep | None = None, of_request: Callbacks | None = None) -> Rules:
        """Build the rules for choosing tokens. Raises if one of stock's processors refuses its argument.

        `of_request` replaces the callbacks, and makes an error in one of them fail only its job.
        """
        config, criteria = self.config, self.callbacks.criteria
        stoppers: list[Stopper] = [self.spelling.stopped] if self.spelling else []
        if lockstep:
            stoppers.append(partial(lockstep.stopped, criteria))
        elif criteria:
            stoppers.append(partial(met_criteria, criteria))
        processors = Processors(self.model, config, of_request or self.callbacks, lockstep)
        stages = processors.stages()
        return Rules(
            device=self.device,
            stages=stages,
            beams=self._beam_options() if self.has_beams else None,
            may_draft=self._wants_drafts
            and not (processors.keep_state or lockstep or self.has_beams),
            do_sample=bool(config.do_sample),
            temperature=config.temperature or 1.0,
            eos=self.eos,
            stoppers=stoppers,
            max_time=config.max_time,
            can_end_early=bool(self.eos or self.has_stop_strings or criteria or config.max_time),
            keeps_logprobs=self.output_logprobs,
            top_count=self.top_count,
            keeps_scores=bool(config.return_dict_in_generate and config.output_scores),
            keeps_logits=bool(config.return_dict_in_generate and config.output_logits),
            in_lockstep=lockstep is not None,
            fails_alone=of_request is not None,
        )

    @property
    def _wants_drafts(self) -> bool:
        """Off a CPU they have not been measured, so they must be asked for."""
        if self.drafts is not None:
            return bool(self.drafts)
        return self.device.type == "cpu" or self.config.prompt_lookup_num_tokens is not None

    def _beam_options(self) -> BeamOptions:
        config = self.config
        ends = 0 if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).numel()
        penalty = 1.0 if config.length_penalty is None else config.length_penalty
        candidates = max(2, 1 + ends) * config.num_beams
        return BeamOptions(config.num_beams, penalty, config.early_stopping or False, candidates)

    @cached_property
    def processors_keep_state(self) -> bool:
        processors = Processors(self.model, self.config, self.callbacks, None)
        processors.stages()
        return processors.keep_state

    def budget(self, width: int, embedded: int = 0, own: int | None = None) -> int:
        """New tokens allowed after `width` columns, padding included, as stock counts them.

        Of the columns, `embedded` have no ids. `own` takes the place of `max_new_tokens`.
        """
        config = self.config
        if self.stop_length is not None:
            return int(max(self.stop_length - (width - embedded), 1))
        if (new := config.max_new_tokens if own is None else own) is not None:
            return whole_number("`max_new_tokens`", new, 1)
        limit = config.max_length
        if self.has_default_length:
            width -= embedded
            limit += width
            limit = min(limit, getattr(self.model.config, "max_position_embeddings", None) or limit)
        if limit <= width:
            raise ValueError(
                f"`max_length` is {limit}, but the prompts take {width} columns; pass `max_new_tokens`"
            )
        return int(limit - width)


def _is_special_search(config: GenerationConfig) -> bool:
    """Tell whether a beam search samples, has groups or has a time limit, which only stock's can."""
    has_groups = (config.num_beam_groups or 1) > 1
    return bool(config.do_sample or has_groups or config.low_memory or config.max_time is not None)


def _callables(name: str, options: dict[str, Any]) -> list[Any]:
    given = options.pop(name, None)
    if given is not None and not (isinstance(given, list | tuple) and all(map(callable, given))):
        raise ValueError(f"`{name}` must be a list of callables, not {given!r}")
    return list(given or ())
