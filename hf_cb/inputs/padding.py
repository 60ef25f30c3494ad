"""The prompts of a padded batch, found by its attention mask."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from ..core.fallback import Fallback
from ..core.prompt import ImageInputs, Prompt
from ..model import compat
from ..model.compat import Model
from ..model.pictures import Tensors
from .model_inputs import PROMPT_INPUTS


class ReadOptions(NamedTuple):
    """All that reading needs to know of a call's options."""

    model: Model
    config: GenerationConfig  # merged, with its special tokens resolved
    device: torch.device  # of the result, if there are no ids to take it from
    eos: frozenset[int]  # the config's, unless a stopping criterion has replaced them


@dataclass
class Batch:
    """The prompts of a call, and what it takes to lay its result out as stock does."""

    prompts: list[Prompt]
    ids: torch.Tensor  # with their padding. It has no columns if there are only embeddings
    width: int  # of the ids or the embeddings, with padding
    columns: list[slice] = field(default_factory=list)  # of each prompt, without an encoder
    is_padding_harmless: bool = False  # with an encoder: stock's batch would change no row


class RowNames(NamedTuple):
    """What errors call the rows of a batch: a request's `name`, or else their numbers."""

    name: str = ""
    first: int = 0

    def of(self, row: int) -> str:
        return self.name or f"row {self.first + row}"


def read_padded(
    arguments: dict[str, Any], images: Tensors, options: ReadOptions, names: RowNames
) -> Batch:
    """Read the batch of a decoder-only model."""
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
                reason = "`input_ids` and `inputs_embeds` differ in length"
                raise Fallback(reason, "pass only one of them")
            raise ValueError(f"{shapes}; pass one")
    elif ids is None:
        if options.config.bos_token_id is None:
            raise ValueError(
                "there is no prompt; pass `input_ids`, `inputs_embeds` or a `bos_token_id` to start from"
            )
        rows = len(mask) if torch.is_tensor(mask) and mask.ndim else 1
        ids = torch.tensor([[options.config.bos_token_id]] * rows, device=options.device)
    check_ids(ids)

    shape = (ids if embeds is None else embeds).shape[:2]
    if mask is None:
        mask = _infer_mask(ids, options) if ids.shape == shape else torch.ones(shape, device="cpu")
    spans = read_mask("attention_mask", mask, shape)
    if positions is not None:
        _check_positions(positions, spans, shape)
    prompts = [
        Prompt(
            names.of(row),
            tuple(tokens[span]),
            embeds=None if embeds is None else embeds[row, span].detach(),
            images=ImageInputs(images, span) if images else None,
        )
        for row, (tokens, span) in enumerate(zip(ids.tolist(), spans, strict=True))
    ]
    return Batch(prompts, ids, shape[1], spans)


def add_negative_prompts(
    prompts: list[Prompt], ids: torch.Tensor, mask: torch.Tensor | None
) -> None:
    """Give each prompt its row of `negative_prompt_ids`, or the only row that there is."""
    if len(ids) not in (1, len(prompts)):
        raise ValueError(
            f"`negative_prompt_ids` has {len(ids)} rows for {len(prompts)} prompts; pass one for each"
        )
    mask = torch.ones_like(ids) if mask is None else mask
    spans = read_mask("negative_prompt_attention_mask", mask, ids.shape)
    rows = [tuple(row[span].tolist()) for row, span in zip(ids, spans, strict=True)]
    for index, prompt in enumerate(prompts):
        prompt.negative_ids = rows[index % len(rows)]


def read_mask(name: str, mask: torch.Tensor, shape: torch.Size) -> list[slice]:
    """Find the columns of each row that lie between its padding."""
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
        raise Fallback(
            f"`{name}` has a hole (if you passed none, it was inferred from the pad token)",
            "pass a mask that has zeros only at the ends of a row",
        )
    return spans


def check_ids(ids: torch.Tensor) -> None:
    check_tensor("input_ids", ids, 2, "[prompts, tokens]")
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"`input_ids` must hold int64 or int32 token ids, not {ids.dtype}")


def check_tensor(name: str, value: object, dimensions: int, layout: str) -> None:
    if not isinstance(value, torch.Tensor) or value.ndim != dimensions:
        found = (
            f"one of shape {list(value.shape)}"
            if isinstance(value, torch.Tensor)
            else f"a {type(value).__name__}"
        )
        raise ValueError(f"`{name}` must be a tensor of shape {layout}, not {found}")


def _infer_mask(ids: torch.Tensor, options: ReadOptions) -> torch.Tensor:
    """Infer it as stock does: the pad token marks padding, unless it also is an EOS token."""
    pad = compat.pad_token(options.config)
    if pad is None or pad in compat.eos_tokens(options.config):
        return torch.ones_like(ids)
    if ids.shape[1] and ids.eq(pad).all(1).any():  # as where the BOS token is the pad token
        reason = "a prompt holds only the pad token, and there is no `attention_mask`"
        raise Fallback(reason, "pass an `attention_mask`")
    return ids.ne(pad)


def _check_positions(positions: torch.Tensor, spans: list[slice], shape: torch.Size) -> None:
    """Raise unless the caller's positions are those that we give a prompt's tokens ourselves."""
    cure = "leave out `position_ids`"
    if positions.ndim > 2:
        raise Fallback("`position_ids` has more than one axis of positions", cure)
    if positions.ndim != 2 or positions.shape[1] != shape[1] or len(positions) not in (1, shape[0]):
        raise ValueError(
            f"`position_ids` has shape {list(positions.shape)}, but the prompts have {list(shape)}"
        )
    for span, given in zip(spans, positions.expand(shape).tolist(), strict=True):
        if given[span] != list(range(span.stop - span.start)):
            raise Fallback("`position_ids` do not count from 0 at each prompt's first token", cure)
