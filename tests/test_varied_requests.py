"""Requests that all differ cost what equal ones do, and each gets its own answer."""

import random

import pytest
import torch
from helpers import alone, make_job, make_prompts, real_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StopStringCriteria

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.api import frontend
from hf_cb.decoding.stop_strings import spelling_of

PROMPTS = make_prompts(*[4] * 12)


def row_options(i):
    values = {"temperature": 0.3, "top_p": 0.4, "min_p": 0.01, "repetition_penalty": 1.1}
    return {name: value + i / 25 for name, value in values.items()}


class Count(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("options", [row_options, lambda i: {"stop_strings": [f"a#{i}"]}])
def test_the_work_does_not_grow_with_the_variety(model, tokenizer, options, monkeypatch):
    def work(kinds):
        generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=3, do_sample=True)
        requests = [Request(p, seed=i, **options(i % kinds)) for i, p in enumerate(PROMPTS)]
        built.clear()
        with Count() as count:
            assert {done.finish_reason for done in generator.run(requests)} == {"length"}
        return count.operations, len(built)

    built, settings = [], frontend.Settings
    monkeypatch.setattr(frontend, "Settings", lambda *a: built.append(1) or settings(*a))
    work(1)
    assert work(12) == work(2)


def test_each_request_is_sampled_with_its_own_numbers(model):
    common = {"max_new_tokens": 6, "do_sample": True}
    generator = ContinuousBatchGenerator(model, **common)
    requests = [Request(prompt, seed=i, **row_options(i)) for i, prompt in enumerate(PROMPTS)]
    for i, done in enumerate(generator.run(requests, ordered=True)):
        own = ContinuousBatchGenerator(model, **common, **row_options(i))
        (expected,) = own.run([Request(PROMPTS[i], seed=i)])
        assert done.tokens == expected.tokens
        assert done.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_each_request_stops_at_its_own_string(model, tokenizer):
    answers = alone(model, PROMPTS, 8)
    strings = [tokenizer.decode(row[i % 6 : i % 6 + 2])[-2:] for i, row in enumerate(answers)]
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=8, stop_strings="#")
    requests = [Request(p, stop_strings=s) for p, s in zip(PROMPTS, strings, strict=True)]
    for prompt, string, done in zip(PROMPTS, strings, generator.run(requests, True), strict=True):
        assert [done.tokens] == alone(model, [prompt], 8, stop_strings=string, tokenizer=tokenizer)
        assert done.finish_reason == "stop"


@pytest.mark.parametrize("is_real", [False, True])
def test_stop_strings_are_found_where_stock_finds_them(tokenizer, is_real):
    tokenizer, draw = real_tokenizer() if is_real else tokenizer, random.Random(0)
    text = "a café 🐐🐐 aaab abab:\n\nQ: 日本" if is_real else "aaab abab ab:\n\nab"
    ids = tokenizer.encode(text * 2, add_special_tokens=False)
    ids[-3:-3] = [len(tokenizer) + 5, 2]
    ids += draw.choices([*ids, *range(72, 90)], k=60)
    spelling, found = spelling_of(tokenizer), 0
    for _ in range(2 if is_real else 12):
        strings = [text[i : i + draw.randint(1, 6)] for i in draw.sample(range(len(text)), 4)]
        stock = StopStringCriteria(tokenizer, strings)
        for end in range(1, len(ids)):
            job = make_job(
                0, tuple(ids[:end]), 9, tokens=[ids[end]], stop_strings=spelling.spell(strings)
            )
            expected = bool(stock(torch.tensor([job.history()]), None))
            assert bool(spelling.stopped([job])) == expected, (strings, end)
            found += expected
    assert found > 10


def test_numbers_go_round_the_ids_that_requests_bring(model):
    ids = [1, None, None, 5, None, None, None]
    generator = ContinuousBatchGenerator(model, max_new_tokens=1)
    done = list(generator.run([Request([4], id=id) for id in ids], ordered=True))
    assert [one.id for one in done] == [1, 2, 3, 5, 4, 6, 7] and not any(one.error for one in done)
    generator.submit(Request([4], id=1))
    while generator.step():
        pass
    assert generator.submit(Request([4])) == 2  # also when the other has ended
