"""This module is the job of `hf-cb generate` and `run_job`: a line for each sample of each row."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..core.request import Completion, Request
from .chats import CheckedChat, images_of, text_of
from .completions import alternatives, error_of
from .file_job import LineStatus, PendingLine, Task, cost_of
from .images import image_digest
from .json_text import JsonObject, dumps
from .model import JobModel, sampling
from .text import located, utf8_size

FIELDS = """row sample prompt image_digests completion tokens finish_reason error token_ids logprobs
    top_logprobs""".split()
_DECIDE_THE_ANSWERS = "model dtype max_new_tokens temperature top_p seed stop raw".split()


class PromptRow(NamedTuple):
    """This record is a row of the input, with its prompt built and checked."""

    where: str
    prompt: str | list[JsonObject]  # as the output repeats it
    chat: CheckedChat
    kept: JsonObject


@dataclass(frozen=True)
class GenerateFlags:
    """This record holds the flags that `hf-cb generate` has beyond those of `job_parser`.

    A job's stored settings name only those that are set, so a new flag does not stop old jobs.
    """

    system: str | None = None
    template: str | None = None
    keep: list[str] = field(default_factory=list)  # as the output names them
    n: int | None = None
    num_beams: int | None = None
    json_schema: JsonObject | None = None
    logprobs: bool = False
    top_logprobs: int | None = None


class GenerateJob:
    """This `FileJob` answers rows of prompts. It knows a row by its place in the input."""

    unit = "row"

    def __init__(
        self, arguments: argparse.Namespace, prompt_rows: Iterable[PromptRow], flags: GenerateFlags
    ) -> None:
        if not (0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
            raise ValueError("--temperature must be at least 0, and --top-p above 0 and at most 1")
        if arguments.top_p < 1 and not arguments.temperature:
            raise ValueError("--top-p applies only when sampling; pass a --temperature above 0")
        if (flags.n or 1) > 1 and not arguments.temperature:
            raise ValueError("at --temperature 0 all samples are alike; raise it, or drop --n")
        if arguments.raw and flags.system is not None:
            raise ValueError("--system needs the chat template, which --raw leaves out")
        for text in arguments.stop or ():
            utf8_size(text, "--stop")
        self._arguments, self._prompt_rows, self._flags = arguments, prompt_rows, flags
        self.settings: dict[str, Any] = {
            **{name: getattr(arguments, name) for name in _DECIDE_THE_ANSWERS},
            **{
                name: value
                for name, value in vars(flags).items()
                if value != getattr(GenerateFlags(), name)
            },
        }
        self._first_chat: str | None = None
        self._first_image: str | None = None

    def tasks(self) -> Iterator[Task]:
        for row, (where, prompt, chat, kept) in enumerate(self._prompt_rows):
            repeated = {"prompt": prompt, **kept}
            with located(where):
                if not isinstance(prompt, str):
                    if self._arguments.raw:
                        raise ValueError("a chat needs the chat template, which --raw leaves out")
                    self._first_chat = self._first_chat or where
                if images := images_of(chat):
                    repeated["image_digests"] = [*map(image_digest, images)]
                    self._first_image = self._first_image or where
            keys = [f"{row}.{sample}" for sample in range(self._flags.n or 1)]
            cost = cost_of(len(text_of(chat)), self._arguments.max_new_tokens)
            yield Task(where, keys, repeated, cost, chat)

    def check(self, model: JobModel) -> bool:
        from ..decoding.stop_strings import spelling_of

        if self._first_image and not model.reads_images:
            raise ValueError(
                f"{self._first_image}: it has an image, and {model.name} reads only text"
            )
        needs_template = "--system" if self._flags.system is not None else self._first_chat
        if not model.template and needs_template:
            raise ValueError(
                f"{needs_template}: a chat needs a template, and {model.name} has none"
            )
        if self._arguments.stop:
            with located("--stop"):
                spelling_of(model.tokenizer).spell(self._arguments.stop)
        if self._flags.json_schema is not None:
            model.check_schema(self._flags.json_schema)
        return self._first_image is not None

    def status(self, line: JsonObject) -> LineStatus:
        key = f"{line['row']:d}.{line.get('sample', 0):d}"
        return LineStatus(key, str(line["finish_reason"]), line.get("error") and str(line["error"]))

    def change(self, task: Task, line: JsonObject) -> str | None:
        for name in ("prompt", "image_digests", *self._flags.keep):
            if dumps(line.get(name)) != dumps(task.repeated.get(name)):
                return {"prompt": "its prompt", "image_digests": "an image"}.get(name, repr(name))
        return None

    def pending_lines(self, task: Task, model: JobModel) -> list[PendingLine]:
        from ..decoding import noise_key

        arguments, flags = self._arguments, self._flags
        prompt = model.encode(task.content, as_chat=bool(model.template) and not arguments.raw)
        model.check_length(prompt, spare=0)
        budget = model.beam_budget(prompt, arguments.max_new_tokens)
        options = {
            **sampling(arguments.temperature, arguments.top_p),
            "max_new_tokens": budget,
            "stop_strings": arguments.stop,
            "json_schema": flags.json_schema,
            "output_logprobs": flags.logprobs,
            "top_logprobs": flags.top_logprobs,
        }
        pending_lines = []
        for key in task.keys:
            row, sample = map(int, key.split("."))
            # The first sample is the one that the row gets without --n.
            seed = noise_key(arguments.seed, row, *([sample] if sample else []))
            finish = partial(self._line, task, key, budget, model)
            pending_lines.append(PendingLine([Request(prompt, seed=seed, **options)], finish))
        return pending_lines

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject:
        message = _by_line(task, str(error))
        ending = {"completion": "", "tokens": 0, "finish_reason": "error", "error": message}
        return self._start_of_line(task, key) | ending

    def _start_of_line(self, task: Task, key: str) -> JsonObject:
        row, sample = map(int, key.split("."))
        return {"row": row} | ({"sample": sample} if self._flags.n else {}) | task.repeated

    def _line(
        self, task: Task, key: str, budget: int, model: JobModel, completions: list[Completion]
    ) -> JsonObject:
        (done,) = completions
        line = self._start_of_line(task, key) | {
            "completion": done.text,
            "tokens": len(done.tokens),
        }
        line["finish_reason"] = model.finish_reason(done, budget)
        if done.error:
            return line | {"error": _by_line(task, error_of(done))}
        if self._flags.logprobs:
            line |= {"token_ids": done.tokens, "logprobs": done.logprobs}
        if self._flags.top_logprobs:
            line["top_logprobs"] = [
                [
                    {"id": token, "text": model.piece(token).decode(errors="replace"), "logprob": p}
                    for token, p in step
                ]
                for step in alternatives(done)
            ]
        return line


def _by_line(task: Task, error: str) -> str:
    """Put the row's place before the error, without the file's path, which varies by folder."""
    return f"{task.where.rpartition(', ')[2]}: {error}"
