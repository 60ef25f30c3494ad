"""A model's vocabulary and context length, read afresh and without its weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from .compat import Model

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def output_vocabulary(model: Model) -> int:
    """Return the number of tokens that the model has logits for."""
    return int(model.config.get_text_config(decoder=True).vocab_size)


def input_vocabulary(model: Model, of_encoder: bool = False) -> int:
    """Return the number of tokens that the decoder, or the encoder, has embeddings for."""
    if not model.config.is_encoder_decoder:
        words = model.get_input_embeddings()
    elif of_encoder:
        words = getattr(model.get_encoder(), "embed_tokens", None) or model.get_input_embeddings()
    else:
        words = getattr(model.get_decoder(), "embed_tokens", None)
    return int(getattr(words, "num_embeddings", None) or output_vocabulary(model))


def context_length(config: PreTrainedConfig) -> int | None:
    """Return a text config's limit in tokens, with any RoPE scaling, or None if it has none."""
    limits = (getattr(config, name, None) for name in _LIMITS)
    limit = next((value for value in limits if isinstance(value, int) and value > 0), None)
    if limit is None:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    lengths = [limit]
    for scaling in by_layer_type or [rope]:
        kind, factor = scaling.get("rope_type"), scaling.get("factor") or 1
        if kind == "yarn":
            lengths.append(factor * (scaling.get("original_max_position_embeddings") or limit))
        elif kind in ("linear", "dynamic") and not by_layer_type:
            lengths.append(factor * limit)  # where only some layers are scaled, it is counted in
    return int(max(lengths))
