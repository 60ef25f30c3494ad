"""The wrapper of Whisper's `generate`, which calls the common one for each window of audio.

Those calls refill rows like any other. Here we carry through that loop what it knows nothing of:
options with a value for each row, and our fields of the result.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from transformers.utils import ModelOutput

from ..api.options import is_list, per_prompt, refusal
from ..api.output import OUR_FIELDS
from ..api.own_generate import KEYWORD, Answer
from ..api.settings import read_option
from ..core.fallback import Fallback
from ..decoding import noise_key
from ..model.compat import Model
from .speech_rows import Rows, current

MODULE, CLASS = "transformers.models.whisper.generation_whisper", "WhisperGenerationMixin"
CLIPS_AT_ONCE = 8  # whose language is detected


def transcribe(
    original: Callable[..., Any], model: Model, arguments: dict[str, Any], answer: Answer
) -> Any:
    """Run Whisper's `original` loop, with `answer` for each call that it makes."""
    windows = _Windows(model, arguments, answer)
    context = copy_context()
    context.run(current.set, windows.rows)
    result = context.run(original, model, **arguments | windows.options)
    if isinstance(result, ModelOutput):  # it is the last call's, taken apart and put together
        vars(result).update({name: getattr(windows.latest, name, None) for name in OUR_FIELDS})
    elif isinstance(result, dict):  # a row without a word makes stock's tokens floats
        result["sequences"] = result["sequences"].long()
    return result.long() if isinstance(result, torch.Tensor) else result


def in_small_batches(detect: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Detect the languages of a few clips at a time. Stock encodes all at once, and we may get thousands."""

    def wrapper(model: Model, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not current.get() or kwargs.get("input_features") is None:
            return detect(model, *args, **kwargs)
        parts = kwargs.pop("input_features").split(CLIPS_AT_ONCE)
        return torch.cat([detect(model, *args, input_features=part, **kwargs) for part in parts])

    return wrapper


class _Windows:
    """The answerer of one transcription's windows, each with the options of the rows that are left."""

    def __init__(self, model: Model, arguments: dict[str, Any], answer: Answer) -> None:
        self._answer = answer
        self.latest: object = None
        self.options: dict[str, Any] = {KEYWORD: self}
        self._by_row: dict[str, list[int]] = {}
        self.rows = Rows()
        option = partial(read_option, model=model, options=arguments)
        self._retries = is_list(arguments.get("temperature"))
        self._is_seeded = option("seed") is not None
        lists = [name for name in ("max_new_tokens", "seed") if is_list(arguments.get(name))]
        tables = [name for name in ("output_logprobs", "top_logprobs") if option(name)]
        if self._retries and (names := lists + tables):
            raise refusal(names[0], "with several temperatures, Whisper decodes some rows again")
        if tables and not option("return_dict_in_generate"):
            raise refusal(tables[0], "it needs `return_dict_in_generate=True`")
        clips, copies = arguments.get("input_features"), range(option("num_return_sequences") or 1)
        for name in lists:
            count = len(arguments[name] if clips is None else clips)
            values = per_prompt(name, arguments[name], count, minimum=int(name != "seed"))
            if name == "seed":
                self._by_row[name] = [noise_key(v, c) if c else v for v in values for c in copies]
            else:
                self._by_row[name] = [value for value in values for _ in copies]
                self.options[name] = max(values)

    def answer(self, model: Model, arguments: dict[str, Any]) -> Any:
        arguments["attention_mask"] = None  # it is that of the whole audio, and no layer reads it
        by_row: dict[str, Any] = {"max_new_tokens": self.rows.budgets} if self.rows.budgets else {}
        for name, values in (by_row | self._by_row).items():
            arguments[name] = [values[row] for row in self.rows.decoding]
        if self._retries and arguments["generation_config"].do_sample and not self._is_seeded:
            reason = "Whisper's temperature fallback draws from torch's generator"
            fallback = Fallback(reason, "pass a `seed`", needs_batch=True)
            self.latest = self._answer(model, arguments, fallback=fallback)
        else:
            self.latest = self._answer(model, arguments)
        return self.latest
