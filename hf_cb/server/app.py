"""The ASGI application: it checks a request and reads its body, and turns any error into OpenAI's."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..core.chat import JsonObject
from ..openai.errors import RequestError
from .limits import MAX_BODY, check_body_size, parsed
from .listener import Listener
from .routes import Routes

_JSON = "application/json"
_STATUS = {  # by the error's code; any other is 400
    "invalid_api_key": 401,
    "forbidden": 403,
    "invalid_url": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "unsupported_media_type": 415,
    "queue_full": 429,
    "server_error": 500,
    "server_closed": 503,
}


class App:
    """The way of every request to its route, and of the answer back."""

    def __init__(self, listener: Listener, routes: Routes) -> None:
        self._listener, self._routes = listener, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:  # the request's rows and its place in the queue
            try:
                response = await self._respond(Request(scope, receive), held)
            except ClientDisconnect:
                return
            except Exception as error:
                status, content = _described(error)
                response = Response(_dumps(content), status, media_type=_JSON)
            await response(scope, receive, send)

    async def _respond(self, request: Request, held: ExitStack) -> Response:
        route = f"{request.method} {request.scope['path']}"
        self._listener.check(request.headers, is_public=route == "GET /health")
        if not (handler := self._routes.table.get(route)):
            message = f"there is no such route; there are {', '.join(self._routes.table)}"
            raise RequestError(message, code="invalid_url")
        given = await self._read_body(request, held) if request.method == "POST" else {}
        answer = await _while_connected(request, handler(given, held))
        if isinstance(answer, dict):
            # As a stream, it is sent only once the client has taken it, and so stays in the load.
            return StreamingResponse(_whole(answer), media_type=_JSON)
        return StreamingResponse(_events(answer), media_type="text/event-stream")

    async def _read_body(self, request: Request, held: ExitStack) -> JsonObject:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
            raise RequestError(f"the `Content-Type` must be {_JSON}", code="unsupported_media_type")
        is_chunked = "transfer-encoding" in request.headers
        size = MAX_BODY if is_chunked else int(request.headers.get("content-length", 0))
        check_body_size(size)
        content, load = bytearray(), self._routes.load
        with load.holding(bytes=size):
            async for part in request.stream():
                content += part
                check_body_size(len(content))
        held.enter_context(load.holding(bytes=8 * len(content)))  # as Python's objects
        return parsed(content)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Return the work's result, or cancel it as soon as the client goes away."""

    async def until_gone() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, waiting = asyncio.create_task(work), asyncio.create_task(until_gone())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        waiting.cancel()


async def _whole(answer: JsonObject) -> AsyncIterator[str]:
    yield _dumps(answer)


async def _events(batches: AsyncIterator[list[JsonObject]]) -> AsyncIterator[str]:
    """Write chunks as server-sent events. Once the status has been sent, an error is the last of them."""
    try:
        async for chunks in batches:
            yield "".join(f"data: {_dumps(chunk)}\n\n" for chunk in chunks)
    except Exception as error:
        yield f"data: {_dumps(_described(error)[1])}\n\n"
    yield "data: [DONE]\n\n"


def _described(error: Exception) -> tuple[int, JsonObject]:
    """Return the status and the body for an error. Unless it is the request's fault, only the log says why."""
    if not isinstance(error, RequestError):
        logging.getLogger("hf_cb").error("a request has failed", exc_info=error)
        error = RequestError("the server has failed; its log says why", code="server_error")
    status = _STATUS.get(error.code, 400)
    kind = "invalid_request_error" if status < 500 else "server_error"
    about = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return status, {"error": about}


# It writes only ASCII. Some clients would take U+2028 for the end of a line.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
