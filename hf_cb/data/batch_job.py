"""The job of `hf-cb batch`: each request gets a line, with a response or an error."""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.chat import JsonObject
from ..core.checks import require, utf8_size
from ..core.request import Completion, Score
from ..inputs.image_files import ImageFolder, image_digest
from ..openai.bodies import BODIES, Body, is_ids
from ..openai.errors import RequestError, unsupported
from ..openai.messages import images_of, text_of
from .file_job import LineStatus, PendingLine, Task, cost_of, in_users_words
from .index import scratch_database
from .json_text import loads, with_floats
from .model import JobModel
from .text import FENCE, lines

if TYPE_CHECKING:
    from ..openai.exchange import Exchange

# A line's `id` is this prefix, a digest of the `custom_id`, and a digest of what the request asks.
_ID, _DIGITS = "batch_req_", 16


class BatchJob:
    """A `FileJob` that answers a batch file. It knows a request by its `custom_id`."""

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
        """Take a `seed` and a `budget` for the requests that have no seed or token limit of their own."""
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
        self.other_model: str | None = None  # the first other model that a request names
        self.has_images = False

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

    def check(self, model: JobModel) -> None:
        """Do nothing: a request that the model cannot answer fails by itself."""

    def status(self, line: JsonObject) -> LineStatus:
        key = line["id"][len(_ID) :][:_DIGITS]
        if line["error"]:
            return LineStatus(key, "error", str(line["error"]["message"]).split(": ", 1)[-1])
        reasons = {one["finish_reason"] for one in line["response"]["body"]["choices"]}
        return LineStatus(key, "length" if "length" in reasons else "stop")

    def change(self, task: Task, line: JsonObject) -> str | None:
        if line["id"] == task.repeated["id"]:
            return None
        if refusal := task.content.get("refusal"):  # this run's --image-root may be the cause
            raise ValueError(f"{task.where} was answered, but now {refusal['message']}")
        return f"request {task.repeated['custom_id']!r}"

    def pending_lines(self, task: Task, model: JobModel) -> list[PendingLine]:
        from ..openai.exchange import Exchange

        if refusal := task.content.get("refusal"):
            raise RequestError(**refusal)
        body = BODIES[task.content["url"]].model_validate(task.content["body"])
        seed = [self._seed, int(task.keys[0], 16)]
        exchange = Exchange(body, task.content["prompts"], model.frontend, seed, self._budget)
        finish, top = partial(self._line, task, exchange), exchange.top_logprobs
        return [PendingLine(exchange.requests, finish, lambda _: exchange.pairs, top)]

    def failure(self, task: Task, key: str, error: ValueError) -> JsonObject:
        refusal = error if isinstance(error, RequestError) else RequestError("")
        line = task.content["line"]
        message = f"line {line}: {error}"
        about = {"code": refusal.code, "message": message, "param": refusal.param, "line": line}
        return task.repeated | {"response": None, "error": about}

    def _task(self, number: int, text: str, ids: sqlite3.Connection) -> tuple[Task, bool]:
        """Return a line's task, and whether the line looks like a request at all.

        A bad request makes a task too, which holds its refusal.
        """
        request: JsonObject = {}
        key, digest, cost = _digest(number), _digest(None), 0
        content: JsonObject = {"line": number}
        try:
            if not isinstance(parsed := loads(text), dict):
                raise ValueError(f"a request must be a JSON object, not {parsed!r:.40}")
            request = parsed
            key = _digest(_own_id(request, number, ids))
            url, given = _url_and_body(request)
            body = self._body(url, given)
            prompts = body.read_prompts(self._images)
            chats: list[Any] = [prompt for prompt in prompts if not is_ids(prompt)]
            images = [image for chat in chats for image in images_of(chat)]
            self.has_images |= bool(images)
            digest = _digest([url, given, *map(image_digest, images)])
            characters = sum(map(len, map(text_of, chats)))
            cost = cost_of(characters, body.budget or self._budget or 256) * body.n
            content |= {"url": url, "body": body.model_dump(by_alias=True), "prompts": prompts}
        except ValueError as error:
            about = vars(error) if isinstance(error, RequestError) else {}
            content["refusal"] = {"message": str(error), **about}
        custom_id = request.get("custom_id")
        repeated = {"id": f"{_ID}{key}{digest}", "custom_id": custom_id}
        task = Task(f"{self._path}, line {number}", [key], repeated, cost, content)
        return task, "custom_id" in request or "body" in request

    def _body(self, url: str, given: JsonObject) -> Body:
        body = BODIES[url].read(given)
        if body.stream:
            raise unsupported("stream")
        if body.constraints:
            require("llguidance", "json", "`response_format` or `structured_outputs`")
        if body.model not in (None, self.settings["model"]):
            self.other_model = self.other_model or body.model
        return body

    def _line(
        self, task: Task, exchange: Exchange, ended: list[Completion], scores: list[Score]
    ) -> JsonObject:
        from ..api.prepared import Progress

        if failed := next((done for done in ended if done.error), None):
            error = ValueError(in_users_words(failed.error, failed.id))
            return self.failure(task, task.keys[0], error)
        name = task.repeated["id"].removeprefix(_ID)
        answers = [Progress.of(done) for done in ended]
        body = exchange.response(scores, name, self.settings["model"]).whole(answers)
        response = {"status_code": 200, "request_id": name, "body": body}
        return task.repeated | {"response": response, "error": None}


def _url_and_body(request: JsonObject) -> tuple[str, JsonObject]:
    """Check the fields around a request's body, and return its `url` and its `body`."""
    if others := request.keys() - {"custom_id", "method", "url", "body"}:
        name = min(others)[:100]
        raise RequestError(f"a request has no field `{name}`; does it belong in `body`?", name)
    if str(request.get("method", "POST")).upper() != "POST":
        raise RequestError("`method` must be POST", "method")
    if not isinstance(url := request.get("url"), str) or url not in BODIES:
        raise RequestError(f"`url` must be {' or '.join(BODIES)}", "url", "invalid_url")
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("`body` must be an object", "body")
    return url, with_floats(body)


def _own_id(request: JsonObject, number: int, ids: sqlite3.Connection) -> str:
    """Return the request's `custom_id`. Raises if it has none, or if an earlier line has it."""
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
    """Return a digest of a value, which the order of its keys does not affect."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]
