"""LongRoPE and dynamic RoPE, whose frequencies follow a batch's largest position, so one row changes another.

Here every token gets the frequencies of its *horizon*: the length that its own sequence would have had when stock
`generate` fed it, alone and on a fresh model.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig

from ..core.job import Job
from . import compat
from .compat import Model
from .patches import Patch, replace_forward


class LengthDependentRope:
    """A model's rotary layers of this kind, with their patches for a pass.

    It is false if there are none.
    """

    def __init__(self, model: Model, modules: list[torch.nn.Module]) -> None:
        self.modules = [module for module in modules if _depends_on_length(module)]
        self.refill_length = _length_at_which_cache_is_dropped(model) if self.modules else None

    def __bool__(self) -> bool:
        return bool(self.modules)

    def horizons(self, job: Job, first: int, last: int) -> list[int]:
        at_once = job.prompt.width
        if self.refill_length is not None and job.length >= self.refill_length:
            at_once = max(at_once, self.refill_length)
        return [max(at_once, position + 1) for position in range(first, last)]

    def patches(self, horizons: list[int] | None) -> list[Patch]:
        """Make the patches for one pass. Without `horizons`, all tokens have that of the largest position."""
        return [
            replace_forward(m, partial(_embed, m, horizons), compat.forward_name(m))
            for m in self.modules
        ]


def _depends_on_length(module: torch.nn.Module) -> bool:
    kinds = str(vars(module).get("rope_type", ""))
    if "dynamic" in kinds or "longrope" in kinds:
        return True
    is_scaled = kinds not in ("", "default")
    return is_scaled and "long_mscale" in str(getattr(module.config, "rope_parameters", ""))


def _length_at_which_cache_is_dropped(model: Model) -> int | None:
    """Find where Phi-3 and its kin compute the whole sequence again, with their long frequencies."""
    switch = getattr(model.config, "original_max_position_embeddings", None)
    if switch is None:
        return None
    cache = DynamicCache()
    cache.update(*[torch.zeros(1, 1, switch, 1)] * 2, layer_idx=0)
    ids = torch.zeros(1, switch + 1, dtype=torch.long)
    inputs = model.prepare_inputs_for_generation(ids, past_key_values=cache, next_sequence_length=1)
    return None if any(value is cache for value in inputs.values()) else int(switch) + 1


def _fresh(
    module: torch.nn.Module, x: torch.Tensor, positions: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run a private copy, rewound by a call at position 0, so the module's own state neither counts nor changes."""
    twin = compat.twin_of(module)
    type(module).forward(twin, x, torch.zeros_like(positions[..., :1]), *args, **kwargs)
    return type(module).forward(twin, x, positions, *args, **kwargs)


def _embed(
    module: Any,
    horizons: list[int] | None,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if horizons is None:
        return _fresh(module, x, position_ids, *args, **kwargs)
    unscaled = unscaled_length(module.config)
    groups: dict[int, list[int]] = {}
    for token, horizon in enumerate(horizons):
        groups.setdefault(max(horizon, unscaled), []).append(token)
    flat = position_ids.flatten(-2)[..., None, :]
    parts = []
    for horizon, tokens in groups.items():
        # One more position, at the horizon, sets the frequencies; its own result is dropped.
        at_horizon = torch.full_like(flat[..., :1], horizon - 1)
        positions = torch.cat([flat[..., tokens], at_horizon], dim=-1)
        result = _fresh(module, x, positions, *args, **kwargs)
        parts.append([table[0, :-1] for table in compat.tensors_in(result)])
    grouped = [token for tokens in groups.values() for token in tokens]
    order = torch.tensor(grouped, device="cpu").argsort()
    tables = [
        torch.cat(pieces)[order].unflatten(0, position_ids.shape[-2:])
        for pieces in zip(*parts, strict=True)
    ]
    return tuple(tables) if isinstance(result, tuple) else tables[0]


def unscaled_length(config: PreTrainedConfig) -> int:
    """Return the horizon up to which all have the same frequencies."""
    parameters = config.rope_parameters
    sets = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    limit = config.max_position_embeddings
    return int(min(limit, *(one.get("original_max_position_embeddings") or limit for one in sets)))
