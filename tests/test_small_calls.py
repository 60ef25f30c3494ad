"""Calls that stock would run a row at a time, and that are served by stock's own steps."""

import warnings

import numpy as np
import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts, pad
from test_hooks import KINDS, UNEVEN, V, add_at, assert_as_stock, on_output
from transformers import pipeline

import hf_cb

pytestmark = pytest.mark.core


def large(kind="llama", dtype=torch.float32):
    model = zoo.tiny_model(kind).to(dtype)
    model.num_parameters = lambda: 135_000_000  # the work is estimated from this
    return model


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2", "bart"])
@pytest.mark.filterwarnings("error:strategy=")
def test_one_short_prompt_needs_no_probe_and_is_no_fallback(kind, probes, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "")
    model, prompts = large(kind), make_prompts(20)
    assert_as_alone(model, prompts, 16)
    stats = continuous(model, prompts, max_new_tokens=16, allow_fallback=False).stats
    assert (stats.runner, stats.fallback_reason, probes) == ("alone", None, [])
    assert not stats.accelerators
    assert stats.prefill_tokens == 20 and stats.cache_memory_bytes and stats.cache_capacity <= 36


def test_the_runner_follows_from_the_call_alone(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "no-numba")
    model, settings = large(dtype=torch.bfloat16), {"do_sample": True, "seed": 0}

    def run(*widths, budget=16):
        output = continuous(model, make_prompts(*widths), max_new_tokens=budget, **settings)
        return output.stats.runner, completions(output)

    before = run(9)
    larger = run(9, budget=96), run(9, 9), run(600)
    assert [runner for runner, _ in larger] == ["packed"] * 3
    assert run(9) == before and before[0] == "alone"


@pytest.mark.parametrize(
    "make",
    [
        on_output(UNEVEN["only prompts"]),
        KINDS["from the fifth call on"],
        on_output(UNEVEN["torch's noise"]),
    ],
)
def test_one_prompt_under_a_hook_that_knows_the_batch_is_no_fallback(make):
    stats = assert_as_stock(make, make_prompts(30))
    assert (stats.runner, stats.fallback_reason) == ("alone", None)


@pytest.mark.filterwarnings("ignore:strategy=")
def test_a_hook_counts_positions_from_the_padding():
    model = zoo.tiny_model("llama")
    on_output(lambda h: h + V if h.shape[1] == 16 else None)(model)
    batch = {
        name: torch.nn.functional.pad(t, (7, 0)) for name, t in pad(make_prompts(9, 4)).items()
    }
    expected = model.generate(**batch, max_new_tokens=4)
    assert model.generate(**batch, max_new_tokens=4, strategy="continuous").equal(expected)


@pytest.mark.filterwarnings("ignore:strategy=")
def test_a_pipelines_prompts_are_each_a_batch_to_a_hook(tokenizer):
    model, texts = zoo.tiny_model("llama"), ["one prompt", "xy", "and a longer one"]
    on_output(lambda h: h + V if h.shape[:2] == (1, 2) else None)(model)
    generate = pipeline("text-generation", model, tokenizer=tokenizer)
    settings = {"max_new_tokens": 6, "do_sample": False}
    assert generate(texts, strategy="continuous", **settings) == generate(texts, **settings)


@pytest.mark.parametrize(
    "edit", [add_at(np.s_[:, -1]), lambda h: h + V if h.shape[1] == 26 else None]
)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_requests_go_on_one_at_a_time_under_such_a_hook(edit, kind):
    model, prompts = zoo.tiny_model(kind), make_prompts(30, 3, 26, 7)
    on_output(edit)(model)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6, prefill_chunk_size=16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for prompt in prompts[:2]:
            generator.submit(hf_cb.Request(prompt))
        generator.step()
        done = list(generator.run(map(hf_cb.Request, prompts[2:]), ordered=True))
    assert [completion.tokens for completion in done] == alone(model, prompts, 6)
    assert generator.stats.runner == "alone" and "layers.1" in generator.stats.fallback_reason
    assert sum("one at a time" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:strategy=")
def test_a_bad_request_does_not_get_in_the_way_of_that():
    model, prompts = zoo.tiny_model("llama"), make_prompts(9, 4)
    on_output(add_at(np.s_[:, -1]))(model)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3)
    requests = map(hf_cb.Request, [[], *prompts])
    bad, first, last = generator.run(requests, ordered=True)
    assert [first.tokens, last.tokens] == alone(model, prompts, 3) and bad.error
