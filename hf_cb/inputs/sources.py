"""The inputs of an encoder-decoder model: a source and a decoder prompt for each row."""

from __future__ import annotations

from typing import Any

import torch

from ..core.fallback import Fallback
from ..core.prompt import Prompt
from ..core.source import Source
from ..model import compat
from ..model.checksum import digest
from .padding import Batch, ReadOptions, RowNames, check_ids, check_tensor, read_mask


def read_sources(arguments: dict[str, Any], options: ReadOptions, names: RowNames) -> Batch:
    """Return the decoder's prompts, each with its source attached.

    Only the encoder knows how it shortens audio, so the size of such a source is set at admission.
    """
    (key, given), mask = _main_input(arguments, options), arguments.get("attention_mask")
    spans = _source_spans(key, given, mask, options)
    padded, alone = _decoder_prompts(arguments, options, key, len(spans))
    has_mask = key == "input_ids" or (mask is not None and mask.shape == given.shape[:2])
    prompts = [
        Prompt(names.of(row), ids, source=_source(key, given[row : row + 1, span], has_mask))
        for row, (ids, span) in enumerate(zip(alone, spans, strict=True))
    ]
    is_harmless = _is_padding_harmless(arguments, compat.encoder_input(options.model))
    return Batch(prompts, padded.to(given.device), padded.shape[1], [], is_harmless)


def _source(key: str, row: torch.Tensor, has_mask: bool) -> Source:
    inputs = {key: row.detach()}
    if has_mask:
        inputs["attention_mask"] = row.new_ones(row.shape[:2], dtype=torch.long)
    ids = tuple(row[0].tolist()) if key == "input_ids" else ()
    return Source(inputs, row.shape[1], ~int.from_bytes(digest({key: row}), "little"), ids)


def _is_padding_harmless(arguments: dict[str, Any], key: str) -> bool:
    """Tell whether padding changes no row. In audio it leaks, and on the left it shifts positions."""
    source, prompts = (arguments.get(f"{side}attention_mask") for side in ("", "decoder_"))
    if source is not None and key == "input_ids":
        source = source[:, 0]
    return all(mask is None or mask.all() for mask in (source, prompts))


def _main_input(arguments: dict[str, Any], options: ReadOptions) -> tuple[str, torch.Tensor]:
    key = compat.encoder_input(options.model)
    names = ["inputs", key, *["inputs_embeds"] * (key == "input_ids")]
    given = [name for name in names if arguments.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"`{given[0]}` and `{given[1]}` are the same thing; pass one of them")
    if not given:
        raise Fallback(f"it has no `{key}`")
    key, tensor = key if given[0] == "inputs" else given[0], arguments[given[0]]
    if key == "input_ids":
        check_ids(tensor)
    elif not torch.is_tensor(tensor) or tensor.ndim < 2:
        raise ValueError(f"`{key}` must be a tensor whose first axis is the rows")
    elif options.config.encoder_repetition_penalty not in (None, 1):
        raise Fallback(f"`encoder_repetition_penalty` cannot read `{key}`", "leave it out")
    elif options.config.encoder_no_repeat_ngram_size:
        raise Fallback(f"`encoder_no_repeat_ngram_size` cannot read `{key}`", "leave it out")
    return key, tensor


def _source_spans(
    key: str, given: torch.Tensor, mask: torch.Tensor | None, options: ReadOptions
) -> list[slice]:
    is_text = key == "input_ids"
    if mask is None:
        pad = compat.pad_token(options.config) if is_text else None
        if pad is not None and pad not in options.eos and given.eq(pad).any():
            raise Fallback(
                "it has the pad token, which some models hide, and no `attention_mask`",
                "pass an `attention_mask`",
            )
        mask = torch.ones(given.shape[:2], device="cpu")
    elif not is_text and torch.is_tensor(mask) and mask.shape != given.shape[:2]:
        raise Fallback(f"`attention_mask` does not run along the second axis of `{key}`")
    return read_mask("attention_mask", mask, given.shape[:2])


def _decoder_prompts(
    arguments: dict[str, Any], options: ReadOptions, key: str, count: int
) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
    """Return them as stock would lay them out together, and as it would prepare each alone."""
    model, given = options.model, arguments.get("decoder_input_ids")
    if given is None and key not in ("input_ids", "inputs_embeds"):
        given = arguments.get("input_ids")
    starts = compat.decoder_start(options.config)
    if given is None:
        ids = compat.decoder_prompts(model, count, None, starts)
        return ids, list(map(tuple, ids.tolist()))
    check_tensor("decoder_input_ids", given, 2, "[prompts, tokens]")
    if len(given) != count or given.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"`decoder_input_ids` must hold token ids for each of the {count} rows")
    given, mask = given.cpu().long(), arguments.get("decoder_attention_mask")
    mask = torch.ones_like(given) if mask is None else mask
    spans = read_mask("decoder_attention_mask", mask, given.shape)
    ids = compat.decoder_prompts(model, count, given, starts)
    alone = (
        compat.decoder_prompts(model, 1, row[None, span], start)
        for row, span, start in zip(given, spans, starts.expand(count), strict=True)
    )
    return ids, [tuple(prompt[0].tolist()) for prompt in alone]
