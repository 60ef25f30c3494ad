"""Wrappers that keep the rows of Whisper's loop over long audio apart.

Stock's loop lets the first row decide whether all get their earlier text, counts a prompt's padding
against `max_length`, and mixes up its rows when some end or are decoded again. These wrappers of its
methods give each row what it gets alone. They act only within our own calls.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..model.compat import Model

Method = Callable[..., Any]
MASK = "decoder_attention_mask"


@dataclass
class Rows:
    """The rows of one transcription. A row is known by its place in the user's batch."""

    decoding: list[int] = field(default_factory=list)  # those in the next call of `generate`
    limits: dict[int, int] = field(default_factory=dict)  # each one's `max_length`, which grows
    budgets: dict[int, int] = field(default_factory=dict)  # what that leaves, if they differ
    retries: list[bool] = field(default_factory=list)  # whether each needs another temperature


current: ContextVar[Rows | None] = ContextVar("rows_of_our_transcription", default=None)


def with_own_prompts(prepare: Method) -> Method:
    """Make each row's decoder prompt as if it were alone, and then pad them."""

    def wrapper(*args: Any, **given: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        rows, config = current.get(), given.get("generation_config")
        if not (rows and config and config.condition_on_prev_tokens):
            return prepare(*args, **given)
        options, active = given["kwargs"], given["batch_idx_map"]
        if "decoder_input_ids" in options:  # the user's own
            return prepare(*args, **given)
        prompts, masks = [], []
        for row in active:
            names = "init_tokens", "current_segments", "do_condition_on_prev_tokens"
            own = {name: given[name][row : row + 1] for name in names}
            ids, more = prepare(**given | own | {"cur_bsz": 1, "batch_idx_map": [0], "kwargs": {}})
            prompts.append(ids[0].long())
            masks.append(more.get(MASK, torch.ones_like(ids, dtype=torch.bool))[0])
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        ids, mask = pad(prompts, padding_value=config.pad_token_id or 0), pad(masks)
        options = {name: value for name, value in options.items() if name != MASK}
        options |= {} if mask.all() else {MASK: mask}
        if config.max_new_tokens is None and config.max_length is not None:
            widths = dict(zip(active, map(len, prompts), strict=True))
            _set_budgets(rows, widths, config.max_length, given["config"].max_target_positions)
        return ids, options

    return wrapper


def _set_budgets(rows: Rows, widths: dict[int, int], max_length: int, positions: int) -> None:
    """Give each row its budget. In each window, stock raises `max_length` by the prompt's width."""

    def raised(limit: int, width: int) -> int:
        return min(limit + min(width, positions // 2 - 1), positions)

    for row, width in widths.items():
        rows.limits[row] = raised(rows.limits.get(row, max_length), width)
    budgets, widest = {row: rows.limits[row] - widths[row] for row in widths}, max(widths.values())
    is_common = set(budgets.values()) == {raised(max_length, widest) - widest}
    rows.budgets = {} if is_common else budgets


def with_own_retries(decode: Method) -> Method:
    """Decode a window at one temperature after another, each time for the rows that need it."""

    def wrapper(model: Model, *args: Any, **given: Any) -> tuple[Any, ...]:
        if not (rows := current.get()):
            return decode(model, *args, **given)
        active, conditions = given["batch_idx_map"], given["do_condition_on_prev_tokens"]
        pending, results = list(range(len(active))), dict[int, tuple[Any, ...]]()
        for temperature in given["temperatures"]:
            rows.decoding, rows.retries = [active[i] for i in pending], []
            own = {
                "temperatures": [temperature],
                "cur_bsz": len(pending),
                "batch_idx_map": rows.decoding,
                "do_condition_on_prev_tokens": [conditions[row] for row in rows.decoding],
            }
            own |= _inputs_of(pending, given) if len(pending) < len(active) else {}
            *parts, kind = decode(model, **given | own)
            results |= zip(pending, zip(*parts, strict=True), strict=True)
            if not (
                pending := [i for i, again in zip(pending, rows.retries, strict=True) if again]
            ):
                break
        sequences, outputs, skips, own_conditions = map(list, zip(*results.values(), strict=True))
        for row, condition in zip(active, own_conditions, strict=True):
            conditions[row] = condition
        return sequences, outputs, skips, conditions, kind

    return wrapper


def _inputs_of(some: list[int], given: dict[str, Any]) -> dict[str, Any]:
    options = given["kwargs"]
    own = {MASK: options[MASK][some]} if MASK in options else {}
    inputs = {name: given[name][some] for name in ("segment_input", "decoder_input_ids")}
    return inputs | {"kwargs": options | own}


def noting_retries(judge: Method) -> Method:
    """Note what `judge` says of each row: whether to decode it again."""

    def wrapper(*args: Any, **kwargs: Any) -> tuple[bool, bool]:
        again, is_silent = judge(*args, **kwargs)
        if rows := current.get():
            rows.retries.append(again)
        return again, is_silent

    return wrapper
