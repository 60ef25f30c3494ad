"""Reads the prompts out of a padded batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core.source import Source
from ..model import compat
from ..model.stock import NeedsStock
from .settings import Settings

PROMPT_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


@dataclass
class Batch:
    ids: torch.Tensor  # as they came; no columns if there are only embeddings
    embeds: torch.Tensor | None
    spans: list[slice]  # where each prompt lies between its padding
    sourced: list[tuple[tuple[int, ...], Source]] | None = (
        None  # each row's decoder prompt and source
    )

    @property
    def width(self) -> int:
        return (self.ids if self.embeds is None else self.embeds).shape[1]


def read_batch(arguments: dict[str, Any], settings: Settings) -> Batch:
    """Raises `NeedsStock` for prompts that stock can read, and rows cannot hold."""
    inputs = arguments.get("inputs")
    ids, embeds, mask, positions = map(arguments.get, PROMPT_INPUTS)
    if inputs is not None and ids is not None:
        raise ValueError("`inputs` and `input_ids` are the same thing; pass one of them")
    ids = inputs if ids is None else ids
    if embeds is not None:
        check_tensor("inputs_embeds", embeds, 3, "[prompts, tokens, hidden size]")
        if ids is None:
            ids = torch.zeros((len(embeds), 0), dtype=torch.long, device=embeds.device)
        elif ids.shape != embeds.shape[:2]:
            shapes = f"`input_ids` is {list(ids.shape)} but `inputs_embeds` is {list(embeds.shape)}"
            if ids.ndim == 2 and len(ids) == len(embeds):
                raise NeedsStock("`input_ids` and `inputs_embeds` differ in length")
            raise ValueError(f"{shapes}; pass one")
    elif ids is None:
        if settings.config.bos_token_id is None:
            raise ValueError(
                "there is no prompt; pass `input_ids`, `inputs_embeds` or a `bos_token_id` to start from"
            )
        rows = len(mask) if torch.is_tensor(mask) and mask.ndim else 1
        ids = torch.tensor([[settings.config.bos_token_id]] * rows, device=settings.device)
    check_tensor("input_ids", ids, 2, "[prompts, tokens]")
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"`input_ids` must hold int64 or int32 token ids, not {ids.dtype}")

    shape = (ids if embeds is None else embeds).shape[:2]
    if mask is None:
        mask = _infer_mask(ids, settings) if ids.shape == shape else torch.ones(shape, device="cpu")
    spans = read_mask("attention_mask", mask, shape)
    if positions is not None:
        _check_positions(positions, spans, shape)
    return Batch(ids, embeds, spans)


def read_mask(name: str, mask: torch.Tensor, shape: torch.Size) -> list[slice]:
    check_tensor(name, mask, 2, "[prompts, tokens]")
    if mask.shape != shape:
        raise ValueError(
            f"`{name}` has shape {list(mask.shape)}, but the prompts have {list(shape)}"
        )
    spans, has_hole = [], False
    for row, flags in enumerate(mask.cpu().float().numpy()):
        columns = np.flatnonzero(flags).tolist()
        if not columns:
            raise ValueError(
                f"row {row} is empty; a prompt needs at least one token whose `{name}` is 1"
            )
        if (flags == 1).sum() != len(columns):
            raise ValueError(f"`{name}` of row {row} must hold only 0 and 1")
        has_hole |= columns[-1] - columns[0] >= len(columns)
        spans.append(slice(columns[0], columns[-1] + 1))
    if has_hole:
        raise NeedsStock(
            f"`{name}` has a hole (if you passed none, it was inferred from the pad token)"
        )
    return spans


def _infer_mask(ids: torch.Tensor, settings: Settings) -> torch.Tensor:
    """As stock does: the pad token marks padding, unless it also is an EOS token."""
    pad = compat.pad_token(settings.config)
    if pad is None or pad in compat.eos_tokens(settings.config):
        return torch.ones_like(ids)
    if ids.shape[1] and ids.eq(pad).all(1).any():  # as where the BOS token is the pad token
        raise NeedsStock("a prompt holds only the pad token, and there is no `attention_mask`")
    return ids.ne(pad)


def check_tensor(name: str, value: object, dimensions: int, layout: str) -> None:
    if not isinstance(value, torch.Tensor) or value.ndim != dimensions:
        found = (
            f"one of shape {list(value.shape)}"
            if isinstance(value, torch.Tensor)
            else f"a {type(value).__name__}"
        )
        raise ValueError(f"`{name}` must be a tensor of shape {layout}, not {found}")


def _check_positions(positions: torch.Tensor, spans: list[slice], shape: torch.Size) -> None:
    if positions.ndim > 2:
        raise NeedsStock("`position_ids` has more than one axis of positions")
    if positions.ndim != 2 or positions.shape[1] != shape[1] or len(positions) not in (1, shape[0]):
        raise ValueError(
            f"`position_ids` has shape {list(positions.shape)}, but the prompts have {list(shape)}"
        )
    for span, given in zip(spans, positions.expand(shape).tolist(), strict=True):
        if given[span] != list(range(span.stop - span.start)):
            raise NeedsStock("`position_ids` do not count from 0 at each prompt's first token")
