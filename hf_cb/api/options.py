"""What we do with each option of `generate`. One that is not listed here is never silently ignored."""

from __future__ import annotations

import operator
import warnings
from typing import Any

from transformers import GenerationConfig

OURS = ("strategy", "max_batch_size", "seed", "output_logprobs", "allow_fallback", "progress_bar")

# They act as they would on each prompt alone.
HONOURED = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k top_p min_p
    top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias
    guidance_scale watermarking_config num_return_sequences output_scores output_logits return_dict_in_generate
    pad_token_id bos_token_id eos_token_id prefill_chunk_size""".split()
)

# They cannot change the tokens: stock reads them only in modes that we refuse, or to choose how keys are stored.
WITHOUT_EFFECT = frozenset(
    """use_cache max_cache_len disable_compile early_stopping length_penalty num_beam_groups diversity_penalty
    low_memory decoder_start_token_id num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    max_matching_ngram_size assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type
    transformers_version""".split()
)

_SPECULATIVE = "speculative decoding cannot refill rows"
_EXACT_CACHES = (
    "dynamic",
    "dynamic_full",
    "static",
    "hybrid",
    "hybrid_chunked",
    "sliding_window",
    "trimmable_static",
)

# Option -> the values that are accepted besides None, and why others are not.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "num_beams": ((1,), "beam search cannot refill rows"),
    "constraints": ((), "it needs beam search"),
    "force_words_ids": ((), "it needs beam search"),
    "penalty_alpha": ((0,), "contrastive search cannot refill rows"),
    "dola_layers": ((), "DoLa decoding cannot refill rows"),
    "use_mtp": ((False,), _SPECULATIVE),
    "is_assistant": ((False,), _SPECULATIVE),
    "prompt_lookup_num_tokens": ((), _SPECULATIVE),
    "assistant_early_exit": ((), _SPECULATIVE),
    "token_healing": ((False,), "it rewrites the prompts; call model.heal_tokens() first"),
    "output_attentions": (
        (False,),
        "rows do not share their steps; run a forward pass on the result",
    ),
    "output_hidden_states": (
        (False,),
        "rows do not share their steps; run a forward pass on the result",
    ),
    "cache_implementation": (
        _EXACT_CACHES,
        "the strategy keeps an exact cache of its own, on the model's device",
    ),
    "cache_config": ((), "the strategy keeps a cache of its own"),
    "compile_config": ((), "the strategy does its own compiling"),
    "continuous_batching_config": ((), "it belongs to transformers' generate_batch"),
}

# Arguments of `generate` itself, which are not in its config.
HONOURED_ARGUMENTS = frozenset(
    """inputs generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn synced_gpus streamer
    negative_prompt_ids negative_prompt_attention_mask tokenizer""".split()
)
_OWN_CACHE = "the strategy keeps a cache of its own; pass the whole prompt"
REFUSED_ARGUMENTS = {
    "assistant_model": _SPECULATIVE,
    "assistant_tokenizer": _SPECULATIVE,
    "custom_generate": "it replaces the decoding loop, as the strategy does",
    "trust_remote_code": "it only serves custom_generate",
    "cache": _OWN_CACHE,
    "past_key_values": _OWN_CACHE,
    "cache_params": _OWN_CACHE,
}


def refusal(name: str, why: str, accepted: tuple[object, ...] = ()) -> ValueError:
    instead = f", or pass {' or '.join(map(repr, accepted))}" if accepted else ""
    return ValueError(
        f"strategy='continuous' does not support `{name}`: {why}. Leave it out{instead}."
    )


def check_config(config: GenerationConfig) -> None:
    stock_fields = vars(GenerationConfig())
    for name, value in vars(config).items():
        if (
            value is None
            or name.startswith("_")
            or name in HONOURED
            or name in WITHOUT_EFFECT
            or name in OURS
        ):
            continue
        if name in REFUSED:
            accepted, why = REFUSED[name]
            if value not in accepted:
                raise refusal(name, why, accepted)
        elif name in stock_fields:
            raise refusal(name, "it is newer than this version of hf-cb")
        else:  # checkpoints ship such entries, and stock ignores them
            warnings.warn(
                f"`{name}` in the generation config is no option of generate, and has no effect",
                stacklevel=2,
            )


def whole_number(name: str, value: Any, minimum: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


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
