"""The options of one call or one request, merged and checked. Jobs with the same `Settings` are sampled as a batch."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..decoding.lockstep import Lockstep
from ..decoding.processors import Pipeline
from ..decoding.stopping import stop_string_criteria
from ..model.stock import Model
from .options import OURS, REFUSED_ARGUMENTS, check_config, is_list, refusal, whole_number

STRATEGY = "continuous"


def read_option(name: str, model: Model, options: dict[str, Any]) -> Any:
    """Stock's precedence: the keyword, then the `generation_config` passed, then the model's own."""
    if name in options:
        return options[name]
    value = getattr(options.get("generation_config"), name, None)
    return getattr(getattr(model, "generation_config", None), name, None) if value is None else value


class Settings:
    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        """`options` are the keyword arguments of `generate`. What is left of them, for the model, is `model_inputs`."""
        self.model = model
        self._read_ours({name: read_option(name, model, options) for name in OURS})
        self.has_default_length = read_option("max_length", model, options) is None
        rest = {name: value for name, value in options.items() if name not in OURS}
        for name, why in REFUSED_ARGUMENTS.items():
            if rest.pop(name, None) not in (None, False):
                raise refusal(name, why)
        self.tokenizer = rest.pop("tokenizer", None)
        self.streamer = rest.pop("streamer", None)
        self.synced_gpus = rest.pop("synced_gpus", None)
        self.processors = LogitsProcessorList(_callbacks("logits_processor", rest))
        self.criteria = StoppingCriteriaList(_callbacks("stopping_criteria", rest))
        self.prefix_allowed_tokens_fn = rest.pop("prefix_allowed_tokens_fn", None)
        self.negative_prompts = rest.pop("negative_prompt_ids", None), rest.pop("negative_prompt_attention_mask", None)
        self.budgets = None  # one for each prompt
        if is_list(rest.get("max_new_tokens")):
            self.budgets, rest["max_new_tokens"] = rest["max_new_tokens"], None
        elif rest.get("max_new_tokens") is not None:
            rest["max_new_tokens"] = whole_number("`max_new_tokens`", rest["max_new_tokens"], 1)

        self.config: GenerationConfig
        self.config, self.model_inputs = model._prepare_generation_config(rest.pop("generation_config", None), **rest)
        check_config(self.config)
        model._validate_model_kwargs(dict(self.model_inputs))
        model._prepare_special_tokens(self.config, True, device="cpu")
        if self.config.prefill_chunk_size is not None:
            whole_number("`prefill_chunk_size`", self.config.prefill_chunk_size, 1)
        eos = self.config._eos_token_tensor
        self.eos = frozenset(() if eos is None else eos.tolist())
        self.stop_strings = stop_string_criteria(self.config.stop_strings, self.tokenizer)
        self.lockstep: Lockstep | None = None  # set when callbacks must see the whole batch
        self.fails_alone = False  # whether an error in a callback ends one request, and not the run

    def _read_ours(self, ours: dict[str, Any]) -> None:
        if ours["strategy"] not in (None, STRATEGY):
            raise ValueError(f"unknown `strategy` {ours['strategy']!r}; pass {STRATEGY!r}, or None for stock generate")
        for name in ("output_logprobs", "allow_fallback", "progress_bar"):
            if ours[name] not in (None, True, False):
                raise ValueError(f"`{name}` must be True or False, not {ours[name]!r}")
        size, seed = ours["max_batch_size"], ours["seed"]
        self.max_batch_size = None if size is None else whole_number("`max_batch_size`", size, 1)
        self.seed = seed if seed is None or is_list(seed) else whole_number("`seed`", seed, 0)
        self.output_logprobs = bool(ours["output_logprobs"])
        self.allow_fallback = ours["allow_fallback"] in (None, True)
        self.progress_bar = bool(ours["progress_bar"])

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self)

    @property
    def can_end_early(self) -> bool:
        return bool(self.eos or self.stop_strings or self.criteria or self.config.max_time)

    def budget(self, width: int) -> int:
        """New tokens allowed after a prompt of `width` columns, padding included, as stock counts them."""
        config = self.config
        if config.max_new_tokens is not None:
            return whole_number("`max_new_tokens`", config.max_new_tokens, 1)
        limit = config.max_length
        if self.has_default_length:
            limit += width
            limit = min(limit, getattr(self.model.config, "max_position_embeddings", None) or limit)
        if limit <= width:
            raise ValueError(f"`max_length` is {limit}, but the prompts take {width} columns; pass `max_new_tokens`")
        return int(limit - width)


def _callbacks(name: str, options: dict[str, Any]) -> list[Any]:
    given = options.pop(name, None)
    if given is not None and not (isinstance(given, list | tuple) and all(map(callable, given))):
        raise ValueError(f"`{name}` must be a list of callables, not {given!r}")
    return list(given or ())
