"""The read-ahead by which the clips of a speech pipeline reach one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from ..api.call import check_calls_can_join, generate, generate_each
from ..api.options import is_list
from ..api.own_generate import as_the_model_does, prepares_calls
from ..api.settings import Settings, read_option
from ..core.fallback import Fallback
from ..model import compat
from ..model.compat import Model
from ..model.hooks import find_hooks
from .pipeline import ReadAhead

MAX_BYTES = 1 << 28  # of inputs, read at once: about 250 windows
Row = dict[str, torch.Tensor]


class ClipsAhead(ReadAhead):
    """The read-ahead of the speech pipeline. With `chunk_length_s`, each chunk is a clip."""

    min_inputs = 1

    def some_of(self, source: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Read by bytes, since one input may be many clips, and one clip may last for hours."""
        size = 0
        for index, item in source:
            yield index, item
            size += sum(value.nbytes for value in item.values() if torch.is_tensor(value))
            if size >= MAX_BYTES:
                break

    def can_join(self, item: Mapping[str, Any]) -> bool:
        return True

    def answer_one(self, model: Model, arguments: dict[str, Any]) -> Any:
        return as_the_model_does(model, arguments, super().answer_one)

    def answer_many(self, model: Model, arguments: dict[str, Any]) -> dict[int, Any]:
        if len(self.rows) == 1:
            return {}
        key = compat.encoder_input(model)
        names = [name for name in (key, "attention_mask") if arguments.get(name) is not None]
        rows = {i: {n: row[n].to(self.device) for n in names} for i, row in self.rows.items()}
        if prepares_calls(model):
            rows = _like(rows, self.current, key, arguments.get("return_timestamps") is True)
            answers = _through_own_generate(model, arguments, list(rows.values()))
        else:
            answers = generate_each(model, arguments, [arguments | row for row in rows.values()])
        return dict(zip(rows, answers, strict=True))


def _like(rows: dict[int, Row], current: int, key: str, may_pad: bool) -> dict[int, Row]:
    """Pad the clips that can share the current one's batch. Only with timestamps is padding left out."""
    frames = {index: row[key].shape[-1] for index, row in rows.items()}
    most = 2 if may_pad else 1  # times as long, which bounds the padding
    near = [i for i, n in frames.items() if n <= most * frames[current] <= most * most * n]
    width = max(frames[index] for index in near)
    return {
        i: {
            key: F.pad(rows[i][key], (0, width - frames[i])),
            "attention_mask": torch.arange(width, device=rows[i][key].device)[None] < frames[i],
        }
        for i in near
    }


def _through_own_generate(model: Model, arguments: dict[str, Any], rows: list[Row]) -> list[Any]:
    unfit = ["temperature"] * is_list(arguments.get("temperature"))
    whole = ("return_token_timestamps", "no_speech_threshold", "condition_on_prev_tokens")
    if unfit := unfit + [name for name in whole if read_option(name, model, arguments)]:
        raise Fallback(f"it sets `{unfit[0]}`")
    if find_hooks(model.modules()):
        raise Fallback("the model has a hook")
    settings = Settings(model, {**arguments, "temperature": None})
    check_calls_can_join(settings)
    if settings.config.return_dict_in_generate or settings.config.num_return_sequences > 1:
        raise Fallback("each clip has more than one sequence as its result")
    batch: dict[str, Any] = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    if isinstance(settings.seed, int):  # as in a call for each
        batch["seed"] = [settings.seed] * len(rows)
    result = as_the_model_does(model, arguments | batch, generate)
    pad = compat.pad_token(settings.config)
    if torch.is_tensor(result):
        return [_unpadded(row, pad) for row in result]
    pairs = zip(result["sequences"], result["segments"], strict=True)
    return [{"sequences": _unpadded(row, pad), "segments": [own]} for row, own in pairs]


def _unpadded(row: torch.Tensor, pad: int | None) -> torch.Tensor:
    ends = (at + 1 for at, token in enumerate(row.tolist()) if token != pad)
    return row[None, : max(ends, default=0)]
