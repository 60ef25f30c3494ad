"""This module reads the inputs of an encoder-decoder model: a source and a decoder prompt for each row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..core.fallback import Fallback
from ..core.lazy import cached_property
from ..core.prompt import Prompt
from ..core.source import Source
from ..model import compat
from ..model.digest import digest
from ..model.encoder import Encoder
from ..model.hooks import find_hooks
from ..model.host import Host
from ..probe.choose import choose_runner
from ..runners.kinds import STOCK_STEPS
from .jobs import check_tokens
from .padding import Batch, ReadOptions, RowNames, check_ids, check_tensor, read_mask


def read_sources(
    arguments: dict[str, Any], options: ReadOptions, names: RowNames
) -> Batch | Fallback:
    """Read the batch of a call, unless one stock batch serves the model better."""
    model, name = options.model, type(options.model).__name__
    reader = SourceReader(Host(model), keeps_encoded=True)
    if find_hooks(model.modules()):
        return Fallback(f"{name} is an encoder-decoder model, and it has a hook", "remove the hook")
    if isinstance(batch := reader.read(arguments, options, names), Fallback):
        return batch
    may_share = len(batch.prompts) > 1 and _is_harmless(arguments, compat.encoder_input(model))
    choice = choose_runner(reader.host) if may_share else None
    if choice and choice.kind is STOCK_STEPS and not choice.objection:
        return Fallback(f"{name} is an encoder-decoder model, and {choice.why_not_faster}")
    return batch


def _is_harmless(arguments: dict[str, Any], key: str) -> bool:
    """Whether stock's padding changes no row. In audio it leaks, and on the left it shifts positions."""
    source, prompts = (arguments.get(f"{side}attention_mask") for side in ("", "decoder_"))
    if source is not None and key == "input_ids":
        source = source[:, 0]
    return all(mask is None or mask.all() for mask in (source, prompts))


class SourceReader:
    """This reads batches for one model, and remembers how long its encoder makes each shape of audio."""

    def __init__(self, host: Host, keeps_encoded: bool) -> None:
        """`keeps_encoded` says that the model cannot change before the sources are used."""
        self.host, self.keeps_encoded = host, keeps_encoded
        self._sizes: dict[torch.Size, int] = {}  # of the encoder's output, by its input's shape

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.host)

    def read(
        self, arguments: dict[str, Any], options: ReadOptions, names: RowNames
    ) -> Batch | Fallback:
        """Return the decoder's prompts, each with its source attached."""
        if isinstance(main := _main_input(arguments, options), Fallback):
            return main
        (key, given), mask = main, arguments.get("attention_mask")
        if isinstance(spans := _source_spans(key, given, mask, options), Fallback):
            return spans
        rows = [given[row : row + 1, span] for row, span in enumerate(spans)]
        for index, row in enumerate(rows) if key == "input_ids" else ():
            self._check_text(tuple(row[0].tolist()), names.of(index))
        if isinstance(decoders := _decoder_prompts(arguments, options, key, len(rows)), Fallback):
            return decoders
        padded, alone = decoders
        has_mask = key == "input_ids" or (mask is not None and mask.shape == given.shape[:2])
        prompts = [
            Prompt(names.of(index), ids, source=self._source(key, row, has_mask))
            for index, (ids, row) in enumerate(zip(alone, rows, strict=True))
        ]
        return Batch(prompts, padded.to(given.device), padded.shape[1])

    def _check_text(self, ids: tuple[int, ...], name: str) -> None:
        check_tokens(ids, self.encoder.vocabulary, name)
        if (limit := self.encoder.max_positions) and len(ids) > limit:
            raise ValueError(
                f"{name} has {len(ids)} tokens, but the encoder has only {limit} positions; "
                "shorten it, as the tokenizer does with `truncation=True`"
            )

    def _source(self, key: str, row: torch.Tensor, has_mask: bool) -> Source:
        inputs = {key: row.detach()}
        if has_mask:
            inputs["attention_mask"] = row.new_ones(row.shape[:2], dtype=torch.long)
        source = Source(inputs, row.shape[1], ~int.from_bytes(digest({key: row}), "little"))
        if key == "input_ids":
            source.ids = tuple(row[0].tolist())
            return source
        if row.shape not in self._sizes:  # only the encoder knows how it shortens audio
            # The pass is one that stock makes too, if its result is kept.
            run = (
                self.host.borrow
                if self.keeps_encoded
                else partial(self.host.trial, has_hooks=False)
            )
            encoded = run(lambda: self.encoder.run(inputs, []))
            self._sizes[row.shape] = encoded[0].shape[1]
            source.encoded = encoded if self.keeps_encoded else None
        source.size = self._sizes[row.shape]
        return source


def _main_input(
    arguments: dict[str, Any], options: ReadOptions
) -> tuple[str, torch.Tensor] | Fallback:
    key = compat.encoder_input(options.model)
    names = ["inputs", key, *["inputs_embeds"] * (key == "input_ids")]
    given = [name for name in names if arguments.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"`{given[0]}` and `{given[1]}` are the same thing; pass one of them")
    if not given:
        return Fallback(f"it has no `{key}`")
    key, tensor = key if given[0] == "inputs" else given[0], arguments[given[0]]
    if key == "input_ids":
        check_ids(tensor)
    elif not torch.is_tensor(tensor) or tensor.ndim < 2:
        raise ValueError(f"`{key}` must be a tensor whose first axis is the rows")
    elif options.config.encoder_repetition_penalty not in (None, 1):
        return Fallback(f"`encoder_repetition_penalty` cannot read `{key}`", "leave it out")
    elif options.config.encoder_no_repeat_ngram_size:
        return Fallback(f"`encoder_no_repeat_ngram_size` cannot read `{key}`", "leave it out")
    return key, tensor


def _source_spans(
    key: str, given: torch.Tensor, mask: torch.Tensor | None, options: ReadOptions
) -> list[slice] | Fallback:
    is_text = key == "input_ids"
    if mask is None:
        pad = compat.pad_token(options.config) if is_text else None
        if pad is not None and pad not in options.eos and given.eq(pad).any():
            return Fallback(
                "it has the pad token, which some models hide, and no `attention_mask`",
                "pass an `attention_mask`",
            )
        mask = torch.ones(given.shape[:2], device="cpu")
    elif not is_text and torch.is_tensor(mask) and mask.shape != given.shape[:2]:
        return Fallback(f"`attention_mask` does not run along the second axis of `{key}`")
    return read_mask("attention_mask", mask, given.shape[:2])


def _decoder_prompts(
    arguments: dict[str, Any], options: ReadOptions, key: str, count: int
) -> tuple[torch.Tensor, list[tuple[int, ...]]] | Fallback:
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
    if isinstance(spans := read_mask("decoder_attention_mask", mask, given.shape), Fallback):
        return spans
    ids = compat.decoder_prompts(model, count, given, starts)
    alone = (
        compat.decoder_prompts(model, 1, row[None, span], start)
        for row, span, start in zip(given, spans, starts.expand(count), strict=True)
    )
    return ids, [tuple(prompt[0].tolist()) for prompt in alone]
