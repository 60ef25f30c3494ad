"""Bursts: several steps for each turn of the host, which reads one burst while the next runs."""

import asyncio
import random
import sys

import pytest
import torch
import zoo
import zoo_media
from helpers import (
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_prompts,
    shared_model,
    tensor,
    workspace_of,
)

import hf_cb
from hf_cb.cache import pools
from hf_cb.engine import workspace
from hf_cb.engine.burst import STEPS
from hf_cb.runners.packed import PackedRunner

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
EOS = list(range(3, 9))
PLAIN, FAST = "bursts,no-numba,no-products", "always,bursts"


@pytest.fixture(params=[PLAIN, FAST])
def words(request, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", request.param)
    return request.param


@pytest.fixture
def later_steps(monkeypatch):
    """One entry for each step of a burst but its first."""
    seen, run = [], PackedRunner.run_next_step
    monkeypatch.setattr(PackedRunner, "run_next_step", lambda *a: seen.append(1) or run(*a))
    return seen


def random_options(draw):
    choices = {
        "eos_token_id": EOS,
        "repetition_penalty": 1.3,
        "min_new_tokens": 5,
        "forced_eos_token_id": 2,
        "suppress_tokens": [11, 12],
        "top_logprobs": 2,
    }
    if draw.random() < 0.6:
        choices |= {"temperature": 0.7, "top_k": draw.choice([0, 5]), "top_p": 0.8, "min_p": 0.05}
    options = {name: value for name, value in choices.items() if draw.random() < 0.5}
    return options | {
        "do_sample": "top_p" in choices,
        "seed": 3,
        "output_logprobs": True,
        "drafts": False,
    }


@pytest.mark.sample(10)
@pytest.mark.parametrize("seed", range(60))
def test_tokens_are_those_of_single_steps(seed, words, later_steps, monkeypatch):
    draw = random.Random(seed)
    kind = draw.choice(
        ["llama", "gemma2", "mistral", "qwen3_5_text", "lfm2", "mixtral", "llama4_text"]
    )
    model, (prefix,) = shared_model(kind), make_prompts(140)
    prompts = make_prompts(*(draw.randint(1, 30) for _ in range(7)), seed=seed)
    prompts = [draw.choice([[], prefix]) + prompt for prompt in prompts] + prompts[:1]
    budgets = [draw.choice([1, 2, draw.randint(3, 45)]) for _ in prompts[1:]] + [40]
    options = random_options(draw) | {
        "max_new_tokens": budgets,
        "max_batch_size": draw.randint(1, 6),
    }
    with monkeypatch.context() as single:
        single.setenv("HF_CB_ACCELERATORS", "off")
        expected = continuous(model, prompts, **options)
    if seed % 3 == 1:  # rows have to wait
        monkeypatch.setattr(workspace, "free_bytes", lambda device: 700_000)
    elif seed % 3 == 2:
        name = draw.choice(["run", "follow", "run_next_step"])
        calls, original = iter(range(10**6)), getattr(PackedRunner, name)

        def failing(*arguments):
            if next(calls) in (seed // 6, seed // 3 + 4):
                raise torch.OutOfMemoryError
            return original(*arguments)

        monkeypatch.setattr(PackedRunner, name, failing)
    output = continuous(model, prompts, prefill_chunk_size=draw.choice([None, 16]), **options)
    assert completions(output) == completions(expected) and later_steps
    assert output.finish_reasons == expected.finish_reasons
    assert output.stats.generated_tokens == sum(output.lengths)
    assert output.stats.peak_cache_length < max(
        map(sum, zip(map(len, prompts), budgets, strict=True))
    )
    for name in ("logprobs", "top_tokens", "top_logprobs"):
        torch.testing.assert_close(
            getattr(output, name), getattr(expected, name), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("place", [1, STEPS, STEPS + 1])
def test_nothing_after_a_rows_end_is_reported_or_kept(place, words):
    model, prompts = zoo.tiny_model("llama"), make_prompts(30, 24, 21, 26)
    eos = alone(model, prompts[:1], 20, repetition_penalty=3.0)[0][place]
    ours = {"keep_cache": True, "drafts": False}
    options = {"repetition_penalty": 3.0, "eos_token_id": eos}
    first = completions(assert_as_alone(model, prompts, 30, 4, ours=ours, **options))
    turns = [prompt + answer + [5, 6] for prompt, answer in zip(prompts, first, strict=True)]
    stats = assert_as_alone(model, turns, 9, 4, ours=ours, **options).stats
    assert len(first[0]) == place + 1 and stats.prefill_tokens == 4 * 3


def test_a_stop_string_across_two_bursts(words, tokenizer, later_steps):
    model, prompts = shared_model("llama"), make_prompts(5, 9, 7, 4)
    answer = alone(model, prompts[:1], 20, repetition_penalty=3.0)[0]
    stop = tokenizer.decode(answer[STEPS : STEPS + 2])
    options = {"stop_strings": stop, "tokenizer": tokenizer, "repetition_penalty": 3.0}
    output = assert_as_alone(model, prompts, 30, 4, ours={"drafts": False}, **options)
    assert output.lengths[0] == STEPS + 2 and output.finish_reasons[0] == "stop" and later_steps


def test_a_hybrids_row_that_ends_early_keeps_no_later_state(words):
    model, prompts = zoo.tiny_model("qwen3_5_text"), make_prompts(30, 24, 21, 26)
    ours = {"keep_cache": True, "drafts": False}
    first = completions(assert_as_alone(model, prompts, [45, 3, 9, 52], 4, ours=ours))
    turns = [prompt + answer + [5, 6] for prompt, answer in zip(prompts, first, strict=True)]
    stats = assert_as_alone(model, turns, 9, 4, ours=ours).stats
    assert stats.reused_tokens >= sum(map(len, prompts)) + 2 * 32


def test_no_row_rides_past_the_last_position_or_without_a_token(words):
    model, prompts = zoo.tiny_model("gpt2"), make_prompts(254, 3, 4, 5)
    options = {"drafts": False, "max_batch_size": 4}
    with pytest.warns(UserWarning, match="cut short"):
        output = continuous(model, prompts, max_new_tokens=12, eos_token_id=zoo.VOCAB, **options)
    assert completions(output) == alone(model, prompts, [3, 12, 12, 12])
    model.transformer.wpe.weight.data[254] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        output = continuous(model, prompts, max_new_tokens=[3, 9, 9, 9], do_sample=True, **options)
    assert output.lengths == [1, 9, 9, 9] and output.finish_reasons[0] == "error"


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper", "llava", "qwen2_vl"])
def test_images_and_encoders(kind, words, later_steps, monkeypatch):
    model = zoo_media.tiny_model(kind)
    batch = zoo_media.collate(model, zoo_media.rows(model)[:4])
    options = {"max_new_tokens": 20, "max_batch_size": 3, "drafts": False, "strategy": "continuous"}
    found = model.generate(**batch, **options)
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    assert later_steps and found.tolist() == model.generate(**batch, **options).tolist()


def test_vectors_and_captures(words, later_steps, monkeypatch):
    model, prompts = shared_model("llama"), make_prompts(5, 9, 7, 4)
    steer = [{"model.layers.1": torch.randn(model.config.hidden_size) * i} for i in range(4)]
    options = {"steer": steer, "capture": ["model.layers.2"], "eos_token_id": EOS, "drafts": False}
    found = continuous(model, prompts, max_new_tokens=[20, 3, 11, 30], **options)
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    expected = continuous(model, prompts, max_new_tokens=[20, 3, 11, 30], **options)
    assert later_steps and completions(found) == completions(expected)
    torch.testing.assert_close(found.activations, expected.activations, atol=1e-3, rtol=1e-3)


def test_few_tokens_ride_along(monkeypatch):
    """The host learns of an EOS a burst late. Here one comes after about 128 tokens."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", FAST)
    options = {"max_new_tokens": 220, "do_sample": True, "seed": 0, "top_k": 0, "temperature": 50.0}
    options |= {"min_new_tokens": 112, "eos_token_id": list(range(3, 11)), "max_batch_size": 48}
    stats = continuous(shared_model("llama"), make_prompts(*[6] * 96), **options).stats
    assert 124 < stats.generated_tokens / 96 < 132
    assert stats.generated_tokens < stats.computed_tokens <= 1.1 * stats.generated_tokens


def reusing_requests(count, budget=30):
    (start,) = make_prompts(70)
    prompts = [start + own for own in make_prompts(*[3] * count, seed=1)]
    return [hf_cb.Request(one, max_new_tokens=3 + 7 * i % budget) for i, one in enumerate(prompts)]


@pytest.mark.sample(3)
@pytest.mark.parametrize("keep_cache", [False, True])
@pytest.mark.parametrize("when", [{2}, {3, 4}, {1, 5, 6, 7}])
def test_weights_that_change_in_a_run_are_noticed_with_the_tokens(when, keep_cache, words):
    """Only the head changes, so each token is that of its version alone. Then the keys change too."""
    model, requests, heads = zoo.tiny_model("llama"), reusing_requests(16), []
    generator = hf_cb.ContinuousBatchGenerator(
        model, max_batch_size=3, keep_cache=keep_cache, drafts=False
    )
    head, done = model.lm_head.weight.data, []
    heads.append(head.clone())
    for completion in generator.run(requests):
        done.append(completion)
        if len(done) in when:
            heads.append(head.copy_(head.roll(1, 0)).clone())
    versions = sorted({version for one in done for version in one.weight_versions})
    assert len(versions) > 1
    states = [
        model.model(tensor([requests[one.id].prompt_ids + one.tokens[:-1]]))[0][0, 72:]
        for one in done
    ]
    for version in versions:
        pairs = [
            (state, token)
            for one, own in zip(done, states, strict=True)
            for state, token, made_by in zip(own, one.tokens, one.weight_versions, strict=True)
            if made_by == version
        ]
        inputs, tokens = torch.stack([state for state, _ in pairs]), [token for _, token in pairs]
        assert any((inputs @ one.T).argmax(1).tolist() == tokens for one in heads)


@pytest.mark.parametrize("when", range(1, 4))
def test_a_job_that_begins_behind_a_change_gets_no_old_keys(when, words):
    model, requests, done = zoo.tiny_model("llama"), reusing_requests(12, 12), []
    for completion in hf_cb.ContinuousBatchGenerator(model, max_batch_size=3, drafts=False).run(
        requests
    ):
        done.append(completion)
        if len(done) == when:
            model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    later = [one for one in done if one.weight_versions[0] == 1]
    assert len(done) == 12 and len(later) > 3
    for one in later:
        assert one.tokens == alone(model, [requests[one.id].prompt_ids], len(one.tokens))[0]


def test_a_stream_has_an_update_for_each_token_and_a_pause_has_no_burst_in_flight(
    words, tokenizer, later_steps
):
    model = zoo.tiny_model("llama")

    async def main():
        async with hf_cb.AsyncBatchGenerator(model, tokenizer, drafts=False) as generator:
            updates = []
            async for update in generator.stream(hf_cb.Request([5, 6, 7], max_new_tokens=400)):
                updates.append(update)
                if len(updates) == 6:
                    async with generator.paused():
                        assert workspace_of(generator._channel.worker).in_flight is None
                        model.lm_head.weight.data[9] += 0.01
            return updates

    updates = asyncio.run(main())
    done = updates[-1].completion
    assert [update.token for update in updates] == done.tokens and later_steps
    assert "".join(update.text for update in updates) == done.text
    assert done.weight_versions == sorted(done.weight_versions) and done.weight_versions[-1] == 1


def test_python_has_little_to_do_for_a_token(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", FAST)
    draw, model, calls = random.Random(0), shared_model("llama"), 0
    prompts = make_prompts(*(draw.randint(8, 24) for _ in range(256)))
    options = {"max_batch_size": 256, "do_sample": True, "top_p": 0.9}
    continuous(model, prompts[:16], max_new_tokens=20, **options)

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    budgets = [draw.randint(40, 160) for _ in prompts]
    sys.setprofile(count)
    try:
        output = continuous(model, prompts, max_new_tokens=budgets, **options)
    finally:
        sys.setprofile(None)
    assert output.lengths == budgets and calls <= 12 * sum(budgets), calls / sum(budgets)


@pytest.mark.sample(2)
@pytest.mark.parametrize("shape", ["mixed", "shared", "long answers", "long prompts"])
def test_a_call_allocates_its_cache_once_and_a_generator_as_it_goes(shape, words, monkeypatch):
    model, draw, sizes, zeros = shared_model("llama"), random.Random(0), [], pools.zeros
    (start,), count = make_prompts(140 * (shape == "shared")), 3 if "long" in shape else 30
    widths = [draw.randint(1, 400 if shape == "long prompts" else 40) for _ in range(count)]
    prompts = [start + own for own in make_prompts(*widths)]
    budgets = [draw.randint(1, 150 if shape == "long answers" else 30) for _ in prompts]
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 64)
    options = {"max_batch_size": 8, "drafts": False}
    continuous(model, prompts[:2], max_new_tokens=2)  # the probe and the recording
    monkeypatch.setattr(pools, "zeros", lambda *a: sizes.append(a[0][1]) or zeros(*a))
    output = continuous(model, prompts, max_new_tokens=budgets, **options)
    (reserved,), _ = set(sizes), sizes.clear()
    requests = [hf_cb.Request(p, max_new_tokens=n) for p, n in zip(prompts, budgets, strict=True)]
    done = hf_cb.ContinuousBatchGenerator(model, **options).run(requests, ordered=True)
    assert [one.tokens for one in done] == completions(output)
    assert len(set(sizes)) > 1 and reserved <= 2 * max(sizes)
