"""What the server refuses, and that no request harms another. All on loopback."""

import base64
import io
import json
import logging
import random
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
import texts
import vision
from helpers import alone, make_prompts
from jobs import user
from PIL import Image
from serving import (
    CHAT,
    PATIENCE,
    TEXT,
    TOKENS,
    Gate,
    answer,
    call,
    drop,
    jobs_of,
    receive,
    send,
    serving,
    until,
)
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_cb
from hf_cb.server import limits

(PROMPT,) = make_prompts(9)
GOOD = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
ENDLESS = {"prompt": PROMPT, "max_tokens": 10**6}


def roomy_model():
    model = texts.new_text_model()
    model.config.max_position_embeddings = 10**6
    return model


@pytest.fixture(scope="module")
def server():
    tokenizer = texts.byte_level(name_or_path="/home/someone/model")
    tokenizer.chat_template += "{% if messages[0].content == 'boom' %}{{ 1 // 0 }}{% endif %}"
    with serving(None, tokenizer) as server:
        yield server


def refusal(server, path, body=None, **headers):
    """Return the status and the message, after checking the error's shape."""
    status, content = call(server, path, body, **headers)
    assert list(content) == ["error"]
    assert list(content["error"]) == ["message", "type", "param", "code"]
    assert not any(word in content["error"]["message"] for word in ("Traceback", "/home", ".py"))
    return status, content["error"]["message"]


def test_every_route_but_health_needs_the_key(server):
    key = server.api_key
    wrong = None, "", "Bearer", f"Bearer {key}x", f"Bearer {key[:-1]}", f"Basic {key}", "Bearer é"
    for route in [*server._routes.table, "GET /other"]:
        method, path = route.split()
        for given in wrong:
            status, _ = call(server, path, GOOD if method == "POST" else None, Authorization=given)
            assert status == (200 if path == "/health" else 401)
    assert call(server, "/v1/models", Authorization=f"bearer {key}")[0] == 200
    assert refusal(server, "/other")[0] == refusal(server, TEXT)[0] == 404


def test_where_the_key_comes_from(monkeypatch):
    monkeypatch.setenv("HF_CB_API_KEY", "from-the-variable")
    with serving() as first, serving(api_key="given") as second, serving(api_key=False) as third:
        assert (first.api_key, second.api_key) == ("from-the-variable", "given")
        assert call(second, "/v1/models", Authorization="Bearer from-the-variable")[0] == 401
        assert call(third, "/v1/models", Authorization=None)[0] == 200
        assert call(third, "/v1/models", Host="goats.example")[0] == 403
        assert urlsplit(first.url).hostname == "127.0.0.1"
    monkeypatch.setattr(socket, "create_server", None)  # it must not come so far
    with pytest.raises(ValueError, match="without a key must listen on loopback"):
        hf_cb.serve(texts.text_model(), texts.byte_level(), host="0.0.0.0", api_key=False)


def test_a_foreign_host_or_origin(server):
    own = urlsplit(server.url).netloc
    for host in ("goats.example", "127.0.0.1.goats.example", "localhost@goats.example", ""):
        assert refusal(server, "/health", Host=host)[0] == 403
    for origin in ("http://goats.example", "null", "http://localhost:1"):
        assert refusal(server, TEXT, GOOD, Origin=origin)[0] == 403
    for headers in ({"Host": "LocalHost:9"}, {"Host": "[::1]"}, {"Origin": f"http://{own}"}):
        assert call(server, TEXT, GOOD, **headers)[0] == 200


def test_a_body_must_be_json_by_its_type(server):
    for kind in (None, "text/plain", "application/x-www-form-urlencoded"):
        assert refusal(server, TEXT, GOOD, Content_Type=kind)[0] == 415
    assert call(server, TEXT, GOOD, Content_Type="Application/JSON; charset=utf-8")[0] == 200
    assert call(server, TEXT, iter([json.dumps(GOOD).encode()]))[0] == 200  # in chunks


def picture(width, height):
    content = io.BytesIO()
    Image.new("1", (width, height)).save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def showing(*urls):
    return {"messages": user([{"type": "image_url", "image_url": {"url": url}} for url in urls])}


def schema(content):
    return {"prompt": "a", "structured_outputs": {"json": content}}


HI = {"messages": user("Hi")}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD = [
    (TEXT, b"{", "not valid JSON"),
    (TEXT, b"[]", "must be a JSON object"),
    (TEXT, b"[" * 9999, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
    (TEXT, b'{"prompt": "\\ud83d"}', "not valid JSON"),
    (TEXT, {"prompt": [400]}, "the prompt has token id 400"),
    (TEXT, {"prompt": [5, -1], "stream": True}, "token id -1"),
    (TEXT, {"prompt": [[5], [5, 10**30]], "echo": True, "logprobs": 1}, "token id 1000"),
    (TEXT, {"prompt": [5] * 9999}, "the model's context"),
    (TEXT, {"prompt": "a" * 1_500_001}, "the limit is 1,500,000"),
    (TEXT, {"prompt": ["a"] * 2049}, "at most 2,048 prompts"),
    (TEXT, {"prompt": "a", "n": 10**9}, "`n` must be from 1 to 2,048"),
    (TEXT, {"prompt": "a", "stop": "a" * 10_001}, "10,000 bytes"),
    (TEXT, {"prompt": "a", "stop_token_ids": [400]}, "`stop_token_ids` has an id past"),
    (TEXT, {"prompt": "a", "stop_token_ids": [-1]}, "`stop_token_ids` has an id past"),
    (TEXT, {"prompt": "a", "logit_bias": {"400": 1}}, "`logit_bias` has an id past"),
    (TEXT, {"prompt": "a", "prompt_logprobs": -1}, "from 0 to 20"),
    (TEXT, {"prompt": "a", "cache_salt": ""}, "1 to 1,024"),
    (TEXT, {"prompt": "a", "stream_options": {}}, "needs `stream`"),
    (TEXT, {"prompt": "a", "logits_processors": ["os.system"]}, "cannot honour"),
    (TEXT, schema({"type": "goat"}), "`json_schema` is wrong"),
    (TEXT, schema({"$ref": "file:///nowhere/schema.json"}), "`json_schema` is wrong"),
    (CHAT, {"messages": user("boom")}, "cannot be tokenised"),
    (CHAT, {"messages": user("a") * 20_001}, "at most 20,000 messages"),
    (CHAT, HI | {"chat_template": "{{ 1 }}"}, "cannot honour `chat_template`"),
    (CHAT, HI | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "takes no argument"),
    (CHAT, HI | {"chat_template_kwargs": {"a": "a" * 1_500_000}}, "the limit is 1,500,000"),
    (CHAT, HI | {"tools": [TOOL]}, "template of tiny never reads them"),
    (CHAT, showing("data:image/png;base64,AAAA"), "is none of PNG"),
    (CHAT, showing(picture(9000, 9000)), "80,000,000 pixels"),
    (CHAT, showing(*[picture(7000, 7000)] * 2), "80,000,000 pixels in all"),
    (CHAT, showing(*[picture(1, 1)] * 65), "may have 64 images"),
    (CHAT, showing(picture(1, 201)), "200 times as long"),
    (TOKENS, {"token_ids": [5]}, "`sampling_params` must be"),
    (TOKENS, {"token_ids": [], "sampling_params": {}}, "`token_ids` must be"),
    (TOKENS, {"token_ids": [5], "sampling_params": {}, "features": {}}, "cannot honour `features`"),
    (TOKENS, {"token_ids": [400], "sampling_params": {}}, "token id 400"),
    ("/tokenize", {"prompt": [5]}, "`prompt` must be a text"),
    ("/detokenize", {"tokens": [-1]}, "token id -1"),
    ("/detokenize", {"tokens": ["a"]}, "`tokens` must be"),
    ("/detokenize", {}, "`tokens` must be"),
]


def test_a_bad_request_among_good_ones_fails_alone(server):
    expected = alone(texts.text_model(), [PROMPT], 4)
    for path, body, why in BAD:
        good = send(server, TEXT, GOOD)
        status, message = refusal(server, path, body)
        assert status == 400 and why in message, (why, message)
        assert [receive(good)[1]["choices"][0]["token_ids"]] == expected
    until(lambda: not (server.open_choices or server._routes.load.bytes))


def test_an_image_is_taken_only_as_data(tmp_path):
    folder = vision.save_small_smolvlm(tmp_path / "model")
    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor, image = AutoProcessor.from_pretrained(folder), Image.new("RGB", (40, 30))
    image.save(path := tmp_path / "a.png")
    with serving(model, processor) as server, socket.create_server(("127.0.0.1", 0)) as ours:
        body = {"max_tokens": 4, "temperature": 0, "return_token_ids": True}
        (choice,) = answer(server, CHAT, **showing(picture(40, 30)), **body)["choices"]
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/a.png"):
            for route in (CHAT, "/tokenize"):
                assert "must be a `data:` URL" in refusal(server, route, showing(url))[1]
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
        scored = showing(picture(40, 30)) | {"prompt_logprobs": 1}
        assert "cannot honour `prompt_logprobs`" in refusal(server, CHAT, scored)[1]
    chat = user([{"type": "image", "image": image}])
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert choice["token_ids"] == model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()


def test_a_huge_body_or_header(server):
    assert refusal(server, TEXT, b"", Content_Length=str(10**12))[0] == 413
    assert refusal(server, TEXT, iter([b" " * (1 << 20)] * 33))[0] == 413
    with pytest.raises((ConnectionError, json.JSONDecodeError)):  # uvicorn's 400 is plain text
        call(server, "/health", Cookie="a" * 10**6)
    for many in ({"prompt": [5] * 4_000_002}, {"prompt": [[]] * 500_000}, {"stop": [1] * 50_000}):
        assert refusal(server, TEXT, many)[0] == 413
    scored = {"prompt": [5] * 250, "n": 2048, "prompt_logprobs": 20}
    assert refusal(server, TEXT, scored)[0] == 413


def test_a_full_queue_refuses_until_there_is_room(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CHOICES", 5)
    with server.paused():
        waiting = send(server, TEXT, GOOD | {"n": 4})
        until(lambda: server.open_choices == 4)
        assert refusal(server, TEXT, GOOD | {"n": 2})[0] == 429
    assert receive(waiting)[0] == 200
    until(lambda: not server.open_choices)
    assert call(server, TEXT, GOOD | {"n": 2})[0] == 200


def test_a_crowd_of_connections_leaves_the_owner_files_to_open(server, tmp_path):
    resource, address = pytest.importorskip("resource"), urlsplit(server.url)
    limits, most = resource.getrlimit(resource.RLIMIT_NOFILE), 2 * psutil.Process().num_fds() + 100
    assert limits[0] >= min(limits[1], 32_768)
    crowd = f"""
import socket, sys
sys.stdin.readline()
crowd = [socket.create_connection(("127.0.0.1", {address.port}), {PATIENCE}) for _ in range({most})]
print(crowd[-1].recv(1), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", crowd], **pipes) as clients:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
        try:
            print(file=clients.stdin, flush=True)
            assert clients.stdout.readline() == "b''\n"
            assert (tmp_path / "checkpoint").write_text("saved")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert call(server, "/health")[0] == 200


def test_bodies_that_never_end_are_bounded(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_BYTES", 2000)
    stalled = [send(server, TEXT, b"{", Content_Length="1000") for _ in range(2)]
    until(lambda: server._routes.load.bytes == 2000)
    assert refusal(server, TEXT, GOOD)[0] == 429
    for connection in stalled:
        drop(connection)
    until(lambda: not server._routes.load.bytes)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("when", ["unread", "queued", "in prefill", "decoding"])
def test_a_client_that_goes_away_frees_its_rows(when, stream, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "bursts" if stream else "off")
    body = ENDLESS | {"prompt": make_prompts(400)[0], "n": 2, "stream": stream}
    with (
        serving(roomy_model(), max_batch_size=2, prefill_chunk_size=8) as server,
        ExitStack() as held,
    ):
        if when == "unread":
            held.enter_context(server.paused())
        if when in ("queued", "in prefill"):
            other = send(server, TEXT, ENDLESS | {"n": 2 if when == "queued" else 1})
            until(lambda: any(job.tokens for job in jobs_of(server)))
        before, leaving = server.open_choices, send(server, TEXT, body)
        until(lambda: server.open_choices == before + 2)
        until(lambda: when == "unread" or len(jobs_of(server)) == before + 2)
        jobs = jobs_of(server)[before:]
        if when == "in prefill":
            gate = Gate(server, at=2)
            gate.reached.wait()
            held.callback(gate.opened.set)
        until(lambda: when != "decoding" or all(job.tokens for job in jobs))
        drop(leaving)
        until(lambda: server.open_choices == before)
        held.close()
        until(lambda: len(jobs_of(server)) == before)
        assert [(job.finish_reason, bool(job.tokens)) for job in jobs] == [
            ("cancelled", when == "decoding")
        ] * len(jobs)
        if before:
            drop(other)
        assert [answer(server, TEXT, **GOOD)["choices"][0]["token_ids"]] == alone(
            texts.text_model(), [PROMPT], 4
        )
        until(lambda: not jobs_of(server))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_stalls_nobody_and_keeps_its_place(stream):
    """Its response is larger than the buffers of the two sockets."""
    body = {"prompt": make_prompts(200)[0], "n": 64, "echo": True, "logprobs": 20, "max_tokens": 1}
    with serving() as server:
        deaf = send(server, TEXT, body | {"stream": stream, "return_tokens_as_token_ids": True})
        deaf.sock.recv(1, socket.MSG_PEEK)
        assert call(server, TEXT, GOOD)[0] == 200
        until(lambda: server.open_choices == 64 and not jobs_of(server))
    assert server.open_choices == 0  # and closing has not waited for it


def test_an_error_of_the_model_shows_only_in_the_log_and_later_requests_run(watch, caplog):
    model = roomy_model()
    with serving(model) as server, caplog.at_level(logging.ERROR, "hf_cb"):
        streamed = send(server, TEXT, ENDLESS | {"stream": True})
        until(lambda: any(job.tokens for job in jobs_of(server)))
        whole = send(server, TEXT, ENDLESS)
        until(lambda: len(jobs_of(server)) == 2)
        with server.paused():
            watch(model).fail_next(ValueError("/home/someone/secret"))
        (status, content), (_, chunks) = receive(whole), receive(streamed)
        assert status == 500 and content == chunks[-1] and "secret" not in json.dumps(content)
        assert "secret" in caplog.text and call(server, TEXT, GOOD)[0] == 200


EXTREMES = {
    "temperature": [0, 1e-5, 2, 1e-300],
    "top_p": [0, 1e-300, 0.5],
    "top_k": [-1, 1, 10**9],
    "min_p": [0, 1e-300, 1],
    "repetition_penalty": [0.01, 100],
    "frequency_penalty": [-2, 2],
    "logit_bias": [{"399": 100}, {"2": 100}, dict.fromkeys(map(str, range(400)), -100)],
    "min_tokens": [1, 10**9],
    "seed": [-1, 10**40],
    "stop": ["\N{REPLACEMENT CHARACTER}", "\0", ["<eos>", " "]],
    "stop_token_ids": [[399], list(range(400))],
    "structured_outputs": [{"regex": "a*"}, {"choice": ["é", "🐐"]}, {"json_object": True}],
    "thinking_token_budget": [0],
    "prompt_logprobs": [0, 20],
    "logprobs": [0, 20],
    "n": [3],
    "cache_salt": ["\0"],
    **dict.fromkeys(["ignore_eos", "echo", "stream", "return_tokens_as_token_ids"], (True,)),
    "skip_special_tokens": [False],
}


@pytest.mark.parametrize("accelerators", ["off", "always,bursts"])
@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_no_mix_of_extreme_values_fails_the_batch(count, accelerators, monkeypatch, caplog):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)

    def status(seed):
        draw = random.Random(seed)
        body = {name: draw.choice(EXTREMES[name]) for name in draw.sample(list(EXTREMES), 6)}
        prompt = draw.choice(["", "\0", [399], [0, 0], [2] * 255, [[5], [399] * 20], PROMPT])
        return call(server, TEXT, body | {"prompt": prompt, "max_tokens": 6})[0]

    with serving(eos_token_id=texts.EOS) as server, ThreadPoolExecutor(8) as pool:
        statuses = Counter(pool.map(status, range(count)))
    assert not caplog.records and statuses.keys() == {200, 400} and statuses[200] > count / 2
