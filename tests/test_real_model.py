"""SmolLM2-135M-Instruct, end to end."""

import pytest
import torch
from helpers import (
    assert_as_alone,
    assert_cache_is_a_fresh_prefill,
    completions,
    continuous,
    real_model,
    real_tokenizer,
    teacher_forced,
)

import hf_cb
from hf_cb.data.job import encode

QUESTIONS = [
    "What is the capital of France?",
    "Is ice cold? Answer yes or no.",
    "Continue the list of animals: cat, dog, horse, " + "and then another animal, " * 6,
    "Say hello.",
]


@pytest.fixture(scope="module")
def smol():
    return real_model()


@pytest.fixture(scope="module")
def prompts():
    return [encode(real_tokenizer(), question, chat=True) for question in QUESTIONS]


@pytest.mark.sample(1)
def test_greedy_with_refills_and_trims(smol, prompts, either_path):
    output = assert_as_alone(
        smol, prompts, [12, 9, 4, 12], stop_strings=["!"], tokenizer=real_tokenizer()
    )
    assert "Paris" in real_tokenizer().decode(completions(output)[0])
    assert set(output.finish_reasons) == {"eos", "stop", "length"} and output.stats.trim_count > 0


@pytest.mark.slow
def test_cache_after_trims_and_refills(smol, prompts, either_path):
    generator = hf_cb.ContinuousBatchGenerator(smol, max_batch_size=2)
    for prompt, budget in zip(prompts, [4, 5, 2, 3], strict=True):
        generator.submit(hf_cb.Request(prompt, max_new_tokens=budget))
    for _ in range(6):
        generator.step()
        assert_cache_is_a_fresh_prefill(generator)
    assert generator.stats.trim_count > 0 and generator.step()


@pytest.mark.slow
def test_seeds_and_logprobs(smol, prompts, monkeypatch):
    settings = {
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 0,
        "seed": 3,
        "num_return_sequences": 3,
    }
    settings |= {"max_new_tokens": 16, "output_logprobs": True}
    plain = continuous(smol, prompts, max_batch_size=12, **settings)
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    fast = continuous(smol, prompts, max_batch_size=5, **settings)
    assert fast.sequences.equal(plain.sequences) and len(set(map(tuple, completions(fast)))) > 6
    for row, tokens in list(enumerate(completions(fast)))[::3]:
        expected = teacher_forced(smol, prompts[row // 3], tokens, 0.8)
        torch.testing.assert_close(fast.logprobs[row, : len(tokens)], expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_bfloat16_takes_the_tuned_path(prompts, either_path):
    output = continuous(real_model(torch.bfloat16), prompts, max_new_tokens=8)
    assert output.stats.runner == "packed" and bool(output.stats.accelerators) == (
        either_path == "always"
    )
    assert "Paris" in real_tokenizer().decode(completions(output)[0])
