"""Tables of what we do with each option of `generate`. None is silently ignored."""

from __future__ import annotations

import inspect
import operator
from typing import Any

from transformers import GenerationConfig, GenerationMixin

from ..model import compat
from ..model.limits import output_vocabulary

OURS = (
    "strategy",
    "max_batch_size",
    "seed",
    "output_logprobs",
    "top_logprobs",
    "allow_fallback",
    "progress_bar",
    "keep_cache",
    "drafts",
    "adapter_name",
    "adapter_names",
    "steer",
    "capture",
    "capture_positions",
)

# They act as they would on each prompt alone.
HONOURED = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k top_p min_p
    top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias
    guidance_scale watermarking_config num_return_sequences output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id eos_token_id decoder_start_token_id prefill_chunk_size output_hidden_states
    num_beams length_penalty early_stopping""".split()
)

# They cannot change the tokens: stock reads them only in other modes, or to choose how keys
# are stored. For `use_cache`, see `uncached.py`.
WITHOUT_EFFECT = frozenset(
    """use_cache max_cache_len disable_compile num_beam_groups diversity_penalty low_memory
    prompt_lookup_num_tokens num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    max_matching_ngram_size assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type
    transformers_version""".split()
)

_EXACT_CACHES = (
    "dynamic",
    "dynamic_full",
    "static",
    "hybrid",
    "hybrid_chunked",
    "sliding_window",
    "trimmable_static",
)

# Only stock runs these. Each lists the values, besides None, at which it is off.
FOR_STOCK: dict[str, tuple[object, ...]] = {
    "constraints": (),
    "force_words_ids": (),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "use_mtp": (False,),
    "is_assistant": (False,),
    "assistant_early_exit": (),
    "token_healing": (False,),
    "output_attentions": (False,),
    "cache_implementation": _EXACT_CACHES,
    "cache_config": (),
    "compile_config": (),
    "continuous_batching_config": (),
}

# Arguments of `generate` itself, which are not in its config.
HONOURED_ARGUMENTS = frozenset(
    """inputs generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn synced_gpus streamer
    negative_prompt_ids negative_prompt_attention_mask tokenizer trust_remote_code""".split()
)
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
STOCK_ARGUMENTS = ("assistant_model", "assistant_tokenizer", "custom_generate", *CACHE_ARGUMENTS)

_KNOWN_FIELDS = {*HONOURED, *WITHOUT_EFFECT, *FOR_STOCK, *OURS}


def refusal(name: str, why: str) -> ValueError:
    return ValueError(f"strategy='continuous' cannot honour `{name}`: {why}")


def switched_off(name: str) -> str:
    """Return the keyword that turns off an option which only stock runs, such as `num_beams=1`."""
    values = (FOR_STOCK | {"num_beams": (1,)}).get(name) or (compat.config_defaults().get(name),)
    return f"{name}={None if values is _EXACT_CACHES else values[0]}"


def arguments_for_stock() -> set[str]:
    """Name the arguments of `generate` that only stock takes, also those of a newer transformers."""
    named = inspect.signature(GenerationMixin.generate).parameters
    return {*named, *STOCK_ARGUMENTS} - HONOURED_ARGUMENTS - {"self", "kwargs"}


def sort_fields(config: GenerationConfig) -> tuple[list[str], list[str]]:
    """Name the fields that only stock runs, and the entries that stock does not know."""
    for_stock, foreign = [], []
    for name, value in vars(config).items():
        if value is None or name.startswith("_"):
            continue
        if name in FOR_STOCK and value not in FOR_STOCK[name]:
            for_stock.append(name)
        elif name not in _KNOWN_FIELDS:
            defaults = compat.config_defaults()
            if name not in defaults:
                foreign.append(name)
            elif value != defaults[name]:  # it is newer than we are
                for_stock.append(name)
    return for_stock, foreign


def whole_number(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} may be at most {maximum:,}, not {number:,}")
    return number


def top_count(value: Any, model: compat.Model) -> int:
    """Check `top_logprobs`, and return how many of the likeliest tokens it asks for."""
    count = 0 if value is None else whole_number("`top_logprobs`", value, 0)
    if count and count > (size := output_vocabulary(model)):
        raise ValueError(f"`top_logprobs` is {count}, but the model has only {size} tokens")
    return count


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def per_prompt(name: str, values: Any, prompts: int, minimum: int) -> list[int]:
    if len(values) != prompts:
        raise ValueError(
            f"`{name}` has {len(values)} entries for {prompts} prompts; pass one for each, or one int"
        )
    return [
        whole_number(f"`{name}` of row {row}", value, minimum) for row, value in enumerate(values)
    ]
