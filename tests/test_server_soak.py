"""Many requests, some bad and some dropped, while the weights change under `paused()`."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil
import pytest
import texts
import torch
from helpers import alone, make_prompts
from serving import TEXT, call, drop, folded, jobs_of, receive, send, serving, until
from test_server_guards import BAD

from hf_cb.cache.memory import return_freed_pages

BUDGET, CLIENTS, STATES = 12, 24, 3
# They share starts, so stale keys would show.
PROMPTS = [
    start + rest for start in make_prompts(24, 40) for rest in make_prompts(1, 5, 17, seed=1)
]
SMALL_AND_BAD = [
    (path, body) for path, body, _ in BAD if len(repr(body)) < 2000 and "boom" not in repr(body)
]


@cache
def state(kind, number):
    model = texts.new_text_model(kind)
    torch.manual_seed(number)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    "accelerators", ["always,bursts", pytest.param("off", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("total", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(one, marks=pytest.mark.slow) for one in ("lfm2", "gemma2"))]
)
def test_none_is_wrong_or_hangs_and_memory_is_flat(kind, total, accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    expected = [alone(state(kind, number), PROMPTS, BUDGET) for number in range(STATES)]
    model, is_over, version = texts.new_text_model(kind), threading.Event(), [0]
    model.load_state_dict(state(kind, 0).state_dict())

    def train():
        while not is_over.wait(0.15):
            with server.paused():
                version[0] += 1
                model.load_state_dict(state(kind, version[0] % STATES).state_dict())
            # So that the server has seen each change before the next, and counts as we do.
            (seen,) = call(server, TEXT, {"prompt": [5], "max_tokens": 1})[1]["choices"]
            assert seen["weight_versions"] == version

    def ask(number):
        """Return how many tokens have been checked."""
        draw = random.Random(number)
        if number % 10 == 0:
            assert call(server, *draw.choice(SMALL_AND_BAD))[0] == 400
            return 0
        row, budget, first = draw.randrange(len(PROMPTS)), draw.randint(1, BUDGET), version[0]
        body = {"prompt": PROMPTS[row], "max_tokens": budget, "stream": draw.random() < 0.5}
        body |= {"temperature": 0, "return_token_ids": True, "n": draw.choice([1, 1, 2])}
        body |= draw.choice([{}, {}, {"logprobs": 2}, {"prompt_logprobs": 1}, {"cache_salt": "a"}])
        if number % 10 == 1:
            leaving = send(server, TEXT, body | {"max_tokens": 150})
            is_over.wait(draw.random() * 0.05)
            drop(leaving)
            return 0
        status, content = receive(send(server, TEXT, body))
        assert status == 200, content
        parts = [
            part
            for chunk in (content if body["stream"] else [content])
            for part in chunk["choices"]
        ]
        checked = 0
        for choice in folded(parts):
            versions, tokens = choice["weight_versions"], choice["token_ids"]
            assert len(tokens) == len(versions) == budget and first <= versions[0]
            assert versions == sorted(versions)
            same = versions.count(versions[0])  # later tokens mix two models, as no reference does
            assert tokens[:same] == expected[versions[0] % STATES][row][:same]
            checked += same
        return checked

    sizes, checked = [], 0
    with serving(model, max_batch_size=16) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        training = pool.submit(train)
        try:
            for first in range(0, total, total // 5):
                checked += sum(pool.map(ask, range(first, first + total // 5)))
                gc.collect()
                return_freed_pages()  # or holes that earlier tests have left would count once touched
                sizes.append((psutil.Process().memory_info().rss >> 20, len(gc.get_objects())))
        finally:
            is_over.set()
        training.result()
        until(lambda: not (jobs_of(server) or server.open_choices or server._routes.load.bytes))
        assert len(server._channel.worker._requests) <= 16
    print(f"{version[0]} changes, {checked} tokens checked; MiB and objects: {sizes}")
    assert version[0] > 1 and checked > 3 * total
    if total > 1000:
        assert sizes[-1][0] - sizes[1][0] < 30 and sizes[-1][1] - sizes[1][1] < total // 2
