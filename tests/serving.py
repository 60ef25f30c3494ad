"""Ways to start a server on loopback, and to call it."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai
from texts import byte_level, text_model

import hf_cb

PATIENCE = 60  # seconds, after which a test that hangs fails
CHAT, TEXT, TOKENS = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"


@contextmanager
def serving(model=None, tokenizer=None, **options):
    model, tokenizer = model or text_model(), tokenizer or byte_level()
    with hf_cb.serve(model, tokenizer, port=0, **{"name": "tiny"} | options) as server:
        yield server


def client_of(server):
    return openai.OpenAI(
        base_url=server.url, api_key=server.api_key, max_retries=0, timeout=PATIENCE
    )


def send(server, path, body=None, **headers):
    """Return the connection, with the response unread. A header that is None is left out."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)
    usual = {"Authorization": f"Bearer {server.api_key}", "Content-Type": "application/json"}
    given = usual | {name.replace("_", "-"): value for name, value in headers.items()}
    content = json.dumps(body) if isinstance(body, dict) else body
    method = "GET" if body is None else "POST"
    connection.request(method, path, content, {k: v for k, v in given.items() if v is not None})
    return connection


def receive(connection):
    """Return the status, and the body or the list of a stream's chunks."""
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    if "event-stream" not in response.headers["content-type"]:
        return response.status, json.loads(text)
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
    assert last == "[DONE]"
    return response.status, [*map(json.loads, events)]


def call(server, path, body=None, **headers):
    return receive(send(server, path, body, **headers))


def answer(server, path, **body):
    status, content = call(server, path, body)
    assert status == 200, content
    return content


def drop(connection):
    connection.sock.shutdown(socket.SHUT_RDWR)
    connection.close()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def jobs_of(server):
    """Those that the batch holds."""
    return list(server._channel.worker._tickets)


class Gate:
    """A wrapper of the worker's step, which holds it before the nth until it is `opened`."""

    def __init__(self, server, at=1):
        worker, self.steps = server._channel.worker, 0
        self.reached, self.opened, step = threading.Event(), threading.Event(), worker._step

        def gated(pace):
            self.steps += 1
            if self.steps == at:
                self.reached.set()
                assert self.opened.wait(PATIENCE)
            return step(pace)

        worker._step = gated


def added(total, more):
    """Add a chunk's value to the sum so far, as a client does."""
    if total is None or more is None:
        return more if total is None else total
    if isinstance(total, dict):
        return {key: added(total.get(key), more.get(key)) for key in total | more}
    return total + more if isinstance(total, str | list) else more


def folded(parts):
    """Make the choices of a whole response from those of its chunks."""
    choices = {}
    for part in parts:
        assert not choices.get(part["index"], {}).get("finish_reason"), "a chunk after the last"
        choices[part["index"]] = added(choices.get(part["index"]), part)
    for choice in choices.values():
        if message := choice.pop("delta", None):
            choice["message"] = message | {"refusal": None}
            for index, one in enumerate(message.get("tool_calls", ())):
                assert one.pop("index") == index
    return [choices[index] for index in sorted(choices)]
