"""The read-ahead by which all the prompts of a pipeline reach one run.

Without a `batch_size` it calls `generate` once for each. So we read its inputs ahead, answer them
all in the first of those calls, and hand back one answer in each. The rest is the pipeline's own.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from transformers import GenerationMixin

from ..api.call import generate, generate_each
from ..api.fallback import Attempt
from ..api.own_generate import KEYWORD
from ..api.settings import read_option
from ..inputs.model_inputs import image_inputs, is_extra
from ..model import compat
from ..model.compat import Model

DATASET_ROWS = 1024  # read at once. A list is read whole
# The `generate` functions of models that we have wrapped besides the common one, as Whisper's.
wrapped_generates: list[Callable[..., Any]] = []


def read_ahead(
    pipeline: Any, kind: type, inputs: object, results: Any, reader: type[ReadAhead]
) -> None:
    """Put a `reader` in the place of the pipeline's loader, or warn if that cannot be done.

    `results` is the iterator that postprocesses. It reads from one that calls `generate`.
    """
    calls: Any = getattr(results, "loader", None)
    if not hasattr(calls, "params"):  # another library has replaced them
        return
    key = reader.options_key
    given = calls.params.get(key, {}) if key else calls.params
    options = compat.pipeline_options(pipeline, given)
    if calls.loader_batch_size or read_option("strategy", pipeline.model, options) is None:
        return
    if not isinstance(inputs, Sized):
        warn_of_single_calls("its input has no length, and may wait for results; a list would do")
    elif len(inputs) < reader.min_inputs:
        return
    elif not compat.generates_as(pipeline, kind):
        warn_of_single_calls(f"{type(pipeline).__name__} calls `generate` in its own way")
    elif not _reaches_us(pipeline.model):
        warn_of_single_calls(f"{type(pipeline.model).__name__} has a `generate` of its own")
    else:
        size = len(inputs) if isinstance(inputs, list) else DATASET_ROWS
        calls.loader = reader(calls.loader, size, pipeline)
        given = given | {KEYWORD: calls.loader}
        calls.params = calls.params | ({key: given} if key else given)


def _reaches_us(model: Any) -> bool:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
    function = getattr(getattr(inner, "generate", None), "__func__", None)
    return function is GenerationMixin.generate or function in wrapped_generates


class ReadAhead:
    """A stand-in for a pipeline's loader of tokenized prompts, which answers its calls of `generate`."""

    min_inputs, max_inputs = 2, sys.maxsize
    options_key: str | None = None  # of the pipeline's parameters, under which generate's are

    def __init__(self, loader: Any, size: int, pipeline: Any) -> None:
        self.loader, self.size = loader, size
        self.model, self.device = pipeline.model, pipeline.device
        self.rows: dict[int, dict[str, Any]] = {}  # the inputs that are read and not yet run
        self.answers: dict[int, Any] = {}
        self.current = 0  # the one that the pipeline is at
        self.is_refused = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        source = enumerate(self.loader)
        while items := dict(self.some_of(source)):
            self.rows = {i: dict(item) for i, item in items.items() if self.can_join(item)}
            self.answers = {}
            for index, item in items.items():
                self.current = index
                yield item

    def some_of(self, source: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Yield the numbered inputs that are read at once."""
        return islice(source, min(self.size, self.max_inputs))

    def can_join(self, item: Mapping[str, Any]) -> bool:
        """Tell whether an input can share a run. For an empty prompt the pipeline passes no ids."""
        return bool(item["input_ids"].numel())

    def inputs_of(self, row: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
        """Name the inputs that the pipeline would pass on."""
        return [name for name in ("input_ids", "attention_mask") if arguments.get(name) is not None]

    def answer(self, model: Model, arguments: dict[str, Any]) -> Any:
        """Answer the pipeline's call for the current input. The first runs all that were read."""
        if self.current in self.rows and not self.is_refused:
            self._run_ahead(model, arguments)
        if self.current in self.answers:
            return self.answers.pop(self.current)
        return self.answer_one(model, arguments)

    def answer_many(self, model: Model, arguments: dict[str, Any]) -> dict[int, Any]:
        """Answer some or all of the inputs that were read, or raise a `Fallback`."""
        rows = [
            {name: row[name].to(self.device) for name in self.inputs_of(row, arguments)}
            for row in self.rows.values()
        ]
        return dict(zip(self.rows, generate_each(model, arguments, rows), strict=True))

    def answer_one(self, model: Model, arguments: dict[str, Any]) -> Any:
        return generate(model, arguments, warns=not self.is_refused)

    def _run_ahead(self, model: Model, arguments: dict[str, Any]) -> None:
        with Attempt() as attempt:
            self.answers |= self.answer_many(model, arguments)
            self.rows = {i: row for i, row in self.rows.items() if i not in self.answers}
            return
        self.is_refused = True  # the remaining inputs get a call each, and one warning
        warn_of_single_calls(attempt.fallback.reason, attempt.fallback.cure)


class ImagesAhead(ReadAhead):
    """The read-ahead of the image-text-to-text pipeline."""

    max_inputs = 256  # each is some megabytes
    options_key = "generate_kwargs"

    def can_join(self, item: Mapping[str, Any]) -> bool:
        inputs = {name: value for name, value in item.items() if name != "text"}
        others = inputs.keys() - image_inputs(inputs, self.model).keys()
        is_plain = not any(is_extra(name, inputs[name], self.model) for name in others)
        return is_plain and len(inputs.get("input_ids", ())) == 1

    def inputs_of(self, row: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
        return [name for name, value in row.items() if torch.is_tensor(value)]


def warn_of_single_calls(reason: str, cure: str | None = None) -> None:
    warnings.warn(
        f"strategy='continuous' gets this pipeline's prompts one at a time, since {reason}. "
        "Pass `batch_size` to hand it more at once" + (f", or {cure}" if cure else ""),
        stacklevel=2,
    )
