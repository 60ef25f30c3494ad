"""The job of `hf-cb generate` and `run_job`: a line for each sample of each row."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.chat import ChatOptions, JsonObject
from ..core.checks import utf8_size
from ..core.request import Completion, Request, Score
from ..inputs.image_files import image_digest
from ..openai.completions import alternatives, is_more_than_text, sampling
from ..openai.messages import CheckedChat, encode, has_template, images_of, text_of
from .file_job import OUTDATED, LineStatus, Pair, PendingLine, Task, cost_of, in_users_words
from .json_text import dumps
from .labels import label_pairs, probabilities
from .model import JobModel
from .text import located

if TYPE_CHECKING:
    from ..api.frontend import Frontend

FIELDS = f"""row sample prompt image_digests completion tokens finish_reason error token_ids logprobs
    top_logprobs parsed_message label_probabilities {OUTDATED}""".split()
NUMBERS = "top_k min_p repetition_penalty presence_penalty thinking_token_budget".split()
_DECIDE_THE_ANSWERS = "model dtype max_new_tokens temperature top_p seed stop raw".split()


class PromptRow(NamedTuple):
    """A row of the input, with its prompt built and checked."""

    where: str
    prompt: str | list[JsonObject]  # as the output repeats it
    chat: CheckedChat
    kept: JsonObject


@dataclass(frozen=True)
class GenerateFlags:
    """The flags that `hf-cb generate` has beyond those of `job_parser`.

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
    choices: list[str] | None = None
    regex: str | None = None
    tools: list[JsonObject] | None = None
    tool_choice: str | None = None
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    thinking_token_budget: int | None = None

    @property
    def chat(self) -> ChatOptions:
        return ChatOptions(*(getattr(self, name) for name in ChatOptions._fields))

    @property
    def constraints(self) -> dict[str, Any]:
        """Those of a request's options that say what the answer must be, and that are set."""
        return self.given("json_schema", "choices", "regex", "tool_choice")

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class GenerateJob:
    """A `FileJob` that answers rows of prompts. It knows a row by its place in the input."""

    unit = "row"

    def __init__(
        self, arguments: argparse.Namespace, prompt_rows: Iterable[PromptRow], flags: GenerateFlags
    ) -> None:
        if not (0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
            raise ValueError("--temperature must be at least 0, and --top-p above 0 and at most 1")
        if arguments.top_p < 1 and not arguments.temperature:
            raise ValueError("--top-p applies only when sampling; pass a --temperature above 0")
        if (given := list(flags.given("top_k", "min_p"))) and not arguments.temperature:
            raise ValueError(
                f"{_flag(given[0])} applies only when sampling; pass a --temperature above 0"
            )
        if not (0 <= (flags.min_p or 0) <= 1 and math.isfinite(flags.repetition_penalty or 1)):
            raise ValueError("--min-p must be from 0 to 1, and --repetition-penalty finite")
        if (flags.thinking_token_budget or 0) >= arguments.max_new_tokens:
            raise ValueError(
                "--thinking-token-budget leaves no room for an answer; raise --max-new-tokens"
            )
        if (flags.n or 1) > 1 and not arguments.temperature:
            raise ValueError("at --temperature 0 all samples are alike; raise it, or drop --n")
        if arguments.raw and flags.system is not None:
            raise ValueError("--system needs the chat template, which --raw leaves out")
        if arguments.raw and (given := flags.chat.given):
            raise ValueError(f"{_flag(given[0])} needs the chat template, which --raw leaves out")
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
        self.has_images = False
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
                    self._first_image, self.has_images = self._first_image or where, True
            keys = [f"{row}.{sample}" for sample in range(self._flags.n or 1)]
            cost = cost_of(len(text_of(chat)), self._arguments.max_new_tokens)
            yield Task(where, keys, repeated, cost, chat)

    def check(self, model: JobModel) -> None:
        from ..decoding.stop_strings import spelling_of
        from ..inputs.model_inputs import reads_images
        from ..inputs.templates import template_arguments

        flags, frontend = self._flags, model.frontend
        if self._first_image and not reads_images(frontend.model.config):
            raise ValueError(
                f"{self._first_image}: it has an image, and {model.name} reads only text"
            )
        needs_template = "--system" if flags.system is not None else self._first_chat
        needs_template = next(map(_flag, flags.chat.given), needs_template)
        if needs_template and not has_template(frontend):
            raise ValueError(
                f"{needs_template}: a chat needs a template, and {model.name} has none"
            )
        if self._arguments.stop:
            with located("--stop"):
                spelling_of(frontend.tokenizer).spell(self._arguments.stop)
        tokenizer = frontend.tokenizer
        template_arguments(tokenizer if tokenizer.chat_template else frontend.processor, flags.chat)
        try:
            options = {"max_new_tokens": 1, "tools": flags.tools, **flags.constraints}
            options |= flags.given(*NUMBERS) | {"do_sample": bool(flags.given("top_k", "min_p"))}
            frontend.read(Request([0], **options), 0)
        except ValueError as error:
            raise ValueError(in_users_words(error, 0)) from None
        if flags.choices and flags.logprobs and self._first_image:
            raise ValueError(
                f"{self._first_image}: labels cannot be scored behind an image; drop --logprobs"
            )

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

        arguments, flags, frontend = self._arguments, self._flags, model.frontend
        as_chat = has_template(frontend) and not arguments.raw
        prompt = encode(task.content, flags.chat if as_chat else None, frontend)
        budget, room = arguments.max_new_tokens, frontend.room_after(prompt, least=0)
        config = frontend.model.config.get_text_config(decoder=True)
        if model.beams > 1 and room is not None and not getattr(config, "rope_parameters", None):
            budget = min(budget, room + 1)  # stock's search would run past the table of positions
        options = {
            **sampling(arguments.temperature, arguments.top_p),
            "max_new_tokens": budget,
            "stop_strings": arguments.stop,
            **flags.constraints,
            **flags.given(*NUMBERS),
            **flags.chat.as_options(),
            "output_logprobs": flags.logprobs,
            "top_logprobs": flags.top_logprobs,
        }
        pending_lines = []
        has_labels = flags.choices and flags.logprobs
        pairs = partial(self._pairs, prompt.ids, frontend) if has_labels else None
        for key in task.keys:
            row, sample = map(int, key.split("."))
            # The first sample is the one that the row gets without --n.
            seed = noise_key(arguments.seed, row, *([sample] if sample else []))
            finish = partial(self._line, task, key, budget, frontend)
            pending_lines.append(
                PendingLine([Request(prompt, seed=seed, **options)], finish, pairs)
            )
        return pending_lines

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject:
        message = _by_line(task, str(error))
        ending = {"completion": "", "tokens": 0, "finish_reason": "error", "error": message}
        return self._start_of_line(task, key) | ending

    def _pairs(
        self, prompt: list[int], frontend: Frontend, completions: list[Completion]
    ) -> list[Pair]:
        """Return the labels to score. An answer that was cut off may not have come to its own."""
        (done,) = completions
        return (
            label_pairs(self._flags.choices or [], prompt, done, frontend.detokenizer)
            if done.finish_reason == "eos"
            else []
        )

    def _start_of_line(self, task: Task, key: str) -> JsonObject:
        row, sample = map(int, key.split("."))
        return {"row": row} | ({"sample": sample} if self._flags.n else {}) | task.repeated

    def _line(
        self,
        task: Task,
        key: str,
        budget: int,
        frontend: Frontend,
        completions: list[Completion],
        scores: list[Score],
    ) -> JsonObject:
        (done,) = completions
        is_split = done.message and self._flags.constraints.keys() - {"tool_choice"}
        line = self._start_of_line(task, key) | {
            "completion": done.message["content"] if done.message and is_split else done.text,
            "tokens": len(done.tokens),
        }
        line["finish_reason"] = frontend.finish_reason(done, budget)
        if done.error:
            return line | {"error": _by_line(task, in_users_words(done.error, done.id))}
        if is_more_than_text(done.message or {}):
            line["parsed_message"] = done.message
        if scores:
            line["label_probabilities"] = probabilities(self._flags.choices or [], scores)
        if self._flags.logprobs:
            line |= {"token_ids": done.tokens, "logprobs": done.logprobs}
        if self._flags.top_logprobs:
            piece = frontend.detokenizer.piece
            line["top_logprobs"] = [
                [
                    {"id": token, "text": piece(token).decode(errors="replace"), "logprob": p}
                    for token, p in step
                ]
                for step in alternatives(done)
            ]
        return line


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _by_line(task: Task, error: str) -> str:
    """Put the row's place before the error, without the file's path, which varies by folder."""
    return f"{task.where.rpartition(', ')[2]}: {error}"
