"""The work of `hf-cb batch`: a line for each request, be it a response or an error."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ...core.request import Completion, Request
from ..chats import text_of
from ..completions import error_of
from ..extras import require
from ..file_job import LineStatus, PendingLine, Task, cost_of
from ..images import ImageFolder, image_digest
from ..index import scratch_database
from ..json_text import JsonObject, loads
from ..model import EncodedPrompt, JobModel, ids_of
from ..text import FENCE, lines, utf8_size
from .bodies import Body, RequestError, is_ids, read_body
from .choices import choice
from .decoder import AnswerDecoder
from .penalties import PenaltyProcessor

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}
_ID, _DIGITS = "batch_req_", 16  # then a digest of which request it is, and one of what it asks
_TEXT_BUDGET = 16  # OpenAI's default; a chat may fill the model's context
_POSITIONS = 2048  # for that purpose, if the model names no limit


class BatchJob:
    unit = "request"

    def __init__(
        self,
        path: Path,
        images: ImageFolder,
        model: str,
        dtype: str,
        seed: int,
        budget: int | None,
        beams: int | None,
    ) -> None:
        """`seed` and `budget` serve the requests that have none."""
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        self._path, self._images, self._seed, self._budget = path, images, seed, budget
        self.settings: dict[str, Any] = {
            "command": "batch",
            "model": model,
            "dtype": dtype,
            "max_new_tokens": budget,
            "seed": seed,
            **({"num_beams": beams} if beams else {}),
        }
        self.other_model: str | None = None  # the first that a request names
        self._has_images = False

    def tasks(self) -> Iterator[Task]:
        first, has_requests = None, False
        with closing(scratch_database("CREATE TABLE ids (id TEXT PRIMARY KEY, line)")) as ids:
            for number, line in enumerate(lines(self._path), 1):
                line = line.removeprefix("\ufeff").strip()
                if line and not FENCE.fullmatch(line):
                    task, is_request = self._task(number, line, ids)
                    first, has_requests = first or task, has_requests or is_request
                    yield task
        if not has_requests:
            why = f"; {first.where}: {first.content['refusal']['message']}" if first else ""
            raise ValueError(f"{self._path} has no requests, one on each line{why}")

    def check(self, model: JobModel) -> bool:
        return model.reads_images and self._has_images

    def status(self, line: JsonObject) -> LineStatus:
        key = line["id"][len(_ID) :][:_DIGITS]
        if line["error"]:
            return LineStatus(key, "error", str(line["error"]["message"]).split(": ", 1)[-1])
        reasons = {one["finish_reason"] for one in line["response"]["body"]["choices"]}
        return LineStatus(key, "length" if "length" in reasons else "stop")

    def change(self, task: Task, line: JsonObject) -> str | None:
        if line["id"] == task.repeated["id"]:
            return None
        if refusal := task.content.get("refusal"):  # perhaps only by this run's --image-root
            raise ValueError(f"{task.where} was answered, but now {refusal['message']}")
        return f"request {task.repeated['custom_id']!r}"

    def pending_lines(self, task: Task, model: JobModel) -> list[PendingLine]:
        from ...decoding import noise_key

        if refusal := task.content.get("refusal"):
            raise RequestError(**refusal)
        body = Body(*task.content["body"])
        prompts = [_encode(one, body, model) for one in body.prompts]
        decoders = [AnswerDecoder(ids_of(prompt), body, model) for prompt in prompts]
        seed = [self._seed, int(task.keys[0], 16)] if body.seed is None else [body.seed]
        alike = [
            (prompt, self._options(prompt, body, model) | _stop_option(decoder, body))
            for prompt, decoder in zip(prompts, decoders, strict=True)
        ]
        requests = [
            Request(prompt, seed=noise_key(*seed, index), **options)
            for index, (prompt, options) in enumerate(one for one in alike for _ in range(body.n))
        ]
        return [
            PendingLine(requests, partial(self._response, task, body, prompts, decoders, model))
        ]

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject:
        refusal, line = (
            error if isinstance(error, RequestError) else RequestError(""),
            task.content["line"],
        )
        message = f"line {line}: {error}"
        about = {"code": refusal.code, "message": message, "param": refusal.param, "line": line}
        return task.repeated | {"response": None, "error": about}

    def _task(self, number: int, text: str, ids: sqlite3.Connection) -> tuple[Task, bool]:
        """And whether the line looks like a request at all."""
        request: JsonObject = {}
        key, digest, cost = _digest(number), _digest(None), 0
        content: JsonObject = {"line": number}
        try:
            if not isinstance(parsed := loads(text), dict):
                raise ValueError(f"a request must be a JSON object, not {parsed!r:.40}")
            request = parsed
            key = _digest(_own_id(request, number, ids))
            body = self._body(request)
            digest = _digest([request["url"], request["body"], *map(image_digest, body.images())])
            characters = sum(map(len, map(text_of, body.chats())))
            cost = cost_of(characters, body.max_tokens or self._budget or 256) * body.n
            content["body"] = body
        except ValueError as error:
            about = vars(error) if isinstance(error, RequestError) else {}
            content["refusal"] = {"message": str(error), **about}
        custom_id = request.get("custom_id")
        echo = {"id": f"{_ID}{key}{digest}", "custom_id": custom_id}
        task = Task(f"{self._path}, line {number}", [key], echo, cost, content)
        return task, "custom_id" in request or "body" in request

    def _body(self, request: JsonObject) -> Body:
        if others := request.keys() - {"custom_id", "method", "url", "body"}:
            name = min(others)[:100]
            raise RequestError(f"a request has no field `{name}`; does it belong in `body`?", name)
        if str(request.get("method", "POST")).upper() != "POST":
            raise RequestError("`method` must be POST", "method")
        if not isinstance(url := request.get("url"), str) or url not in _IS_CHAT:
            raise RequestError(f"`url` must be {' or '.join(_IS_CHAT)}", "url", "invalid_url")
        if not isinstance(given := request.get("body"), dict):
            raise RequestError("`body` must be an object", "body")
        body = read_body(given, _IS_CHAT[url], self._images)
        if body.options["json_schema"] is not None:
            require("llguidance", "json", "`response_format`")
        if given.get("model") not in (None, self.settings["model"]):
            self.other_model = self.other_model or given["model"]
        self._has_images |= bool(body.images())
        return body

    def _options(self, prompt: EncodedPrompt, body: Body, model: JobModel) -> JsonObject:
        try:
            model.check_length(prompt, spare=1)
        except ValueError as error:
            field = "messages" if body.is_chat else "prompt"
            raise RequestError(str(error), field, "context_length_exceeded") from None
        if body.options["json_schema"] is not None:
            model.check_no_beams()
        options = body.options | {
            "max_new_tokens": self._budget_of(prompt, body, model),
            "output_logprobs": body.top is not None,
            "top_logprobs": body.top or None,
        }
        processors: list[object] = []
        if body.penalties:
            size = model.config.get_text_config(decoder=True).vocab_size
            if any(int(token) >= size for token in body.penalties["bias"]):
                raise RequestError(
                    f"`logit_bias` has an id past this model's {size:,}", "logit_bias"
                )
            processors.append(PenaltyProcessor(model.width_of(prompt), **body.penalties))
        if warper := _early_min_p(options, model):
            processors.append(warper)
            options["min_p"] = 0.0
        return options | {"logits_processor": processors or None}

    def _budget_of(self, prompt: EncodedPrompt, body: Body, model: JobModel) -> int:
        budget = body.max_tokens or self._budget or (None if body.is_chat else _TEXT_BUDGET)
        if model.positions:
            budget = min(budget or model.positions, model.positions - model.width_of(prompt))
        return budget or _POSITIONS

    def _response(
        self,
        task: Task,
        body: Body,
        prompts: list[EncodedPrompt],
        decoders: list[AnswerDecoder],
        model: JobModel,
        ended: list[Completion],
    ) -> JsonObject:
        """It holds no time and nothing random, so a resumed file is that of an unbroken run."""
        if failed := next((done for done in ended if done.error), None):
            return self.failure(task, task.keys[0], ValueError(error_of(failed)))
        ids, name = [*map(ids_of, prompts)], task.repeated["id"].removeprefix(_ID)
        used, made = sum(map(len, ids)), sum(len(done.tokens) for done in ended)
        echoes = [_echo(*pair, body) for pair in zip(body.prompts, decoders, strict=True)]
        choices = []
        for index, done in enumerate(ended):
            row = index // body.n
            budget = self._budget_of(prompts[row], body, model)
            choices.append(
                {"index": index} | choice(done, budget, echoes[row], decoders[row], body, model)
            )
        answer = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{name}",
            "object": "chat.completion" if body.is_chat else "text_completion",
            "created": 0,
            "model": model.name,
            "choices": choices,
            "usage": {
                "prompt_tokens": used,
                "completion_tokens": made,
                "total_tokens": used + made,
            },
        }
        response = {"status_code": 200, "request_id": name, "body": answer}
        return task.repeated | {"response": response, "error": None}


def _encode(prompt: Any, body: Body, model: JobModel) -> EncodedPrompt:
    from ...api.chats import NoThinkingSwitch

    try:
        return prompt if is_ids(prompt) else model.encode(prompt, body.is_chat, body.thinks)
    except NoThinkingSwitch as error:
        message = f"hf-cb cannot honour `reasoning_effort`: {error}"
        raise RequestError(message, "reasoning_effort", "unsupported_parameter") from None


def _echo(prompt: Any, decoder: AnswerDecoder, body: Body) -> str:
    """The prompt as it was sent, if the request asks for it. Decoding may give another text."""
    if not body.echo:
        return ""
    return decoder.prompt_text() if is_ids(prompt) else text_of(prompt)


def _stop_option(decoder: AnswerDecoder, body: Body) -> JsonObject:
    from ...decoding.stop_strings import AnswerStop

    def has_stop(tokens: list[int]) -> bool:
        return decoder.stop_at(tokens) is not None

    return {"stop_strings": body.stop and [AnswerStop(one, has_stop) for one in body.stop]}


def _early_min_p(options: JsonObject, model: JobModel) -> object | None:
    """A processor that applies `min_p` before `top_p`, as vLLM does and stock does not.

    Stock runs it before the temperature, which raises each ratio of probabilities to a power.
    """
    from transformers import MinPLogitsWarper

    if not options["do_sample"] or options["top_p"] == 1:
        return None
    min_p = model.generation_config.min_p if options["min_p"] is None else options["min_p"]
    return MinPLogitsWarper(min_p ** options["temperature"]) if min_p else None


def _own_id(request: JsonObject, number: int, ids: sqlite3.Connection) -> str:
    """Raises unless it has a `custom_id` that no earlier line has."""
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        raise RequestError("a request needs a `custom_id`, as text", "custom_id")
    utf8_size(custom_id, "`custom_id`")
    if not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)).rowcount:
        (first,) = ids.execute("SELECT line FROM ids WHERE id = ?", (custom_id,)).fetchone()
        raise RequestError(
            f"line {first} has the same `custom_id`", "custom_id", "duplicate_custom_id"
        )
    return custom_id


def _digest(value: object) -> str:
    """The layout of the JSON does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]
