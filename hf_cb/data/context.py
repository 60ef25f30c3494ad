"""This module reads a model's context length from its config."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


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
