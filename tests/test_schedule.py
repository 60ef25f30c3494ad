"""The schedule, the cache behind it, and equality with each prompt alone."""

import random

import pytest
from helpers import (
    alone,
    assert_as_alone,
    assert_cache_is_a_fresh_prefill,
    completions,
    continuous,
    make_prompts,
    pad,
    shared_model,
)

import hf_cb


@pytest.mark.sample(8)
@pytest.mark.core
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
def test_random_batches_equal_each_prompt_alone(kind, seed, either_path):
    draw = random.Random(seed)
    prompts = make_prompts(*(draw.randint(1, 30) for _ in range(draw.randint(1, 7))), seed=seed)
    prompts += [draw.choice(prompts)[: draw.randint(1, 30)] + tail for tail in ([], [5], [6, 7])]
    budgets = [draw.randint(1, 12) for _ in prompts]
    options = {"eos_token_id": draw.sample(range(3, 128), draw.randint(1, 12))}
    output = assert_as_alone(shared_model(kind), prompts, budgets, draw.randint(1, 5), **options)
    stats = output.stats
    assert stats.fallback_reason is None
    assert stats.peak_cache_length <= stats.cache_capacity <= max(map(len, prompts)) + max(budgets)
    assert stats.computed_tokens == stats.generated_tokens == sum(output.lengths)


@pytest.mark.sample(1)
@pytest.mark.core
@pytest.mark.parametrize("kind", ["llama", "bloom", "lfm2"])
def test_cache_holds_a_fresh_prefill_after_every_step(kind, either_path):
    model = shared_model(kind)
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=3)
    draw = random.Random(1)
    for step in range(
        70
    ):  # long enough to spend the slack, with late prompts that are longer than the front
        if step % 3 == 0:
            prompt = make_prompts(draw.randint(1, 14), seed=step)[0]
            generator.submit(hf_cb.Request(prompt, max_new_tokens=draw.randint(2, 9)))
        generator.step()
        assert_cache_is_a_fresh_prefill(generator)
    assert generator.stats.trim_count > 3


def test_packed_positions_and_logits(model, watch):
    passes = watch(model)
    continuous(model, make_prompts(2, 4, 3), max_new_tokens=[2, 1, 3])
    assert [one.inputs["position_ids"].tolist() for one in passes] == [
        [[0, 1, 2, 3, 0, 1, 2]],
        [[3, 0, 1]],
        [[4, 2]],
    ]
    assert [one.inputs["logits_to_keep"].tolist() for one in passes] == [[3, 6], [0, 2], [0, 1]]


@pytest.mark.core
def test_padded_masks_and_positions(watch):
    model = shared_model("gpt_neo")
    passes = watch(model)
    continuous(model, make_prompts(5, 3, 2), max_new_tokens=[2, 4, 3])
    decodes = [one.inputs for one in passes if one.inputs["input_ids"].shape[1] == 1]
    masks = [
        [[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]],
        [[1, 1, 1, 1, 1]],
        [[1] * 6, [0, 0, 0, 1, 1, 1]],
        [[1] * 4],
    ]
    assert [call["attention_mask"].tolist() for call in decodes] == masks
    assert [call["position_ids"].flatten().tolist() for call in decodes] == [
        [5, 3],
        [4],
        [5, 2],
        [3],
    ]


def test_prefill_is_chunked(model, either_path, watch):
    passes = watch(model)
    prompts = make_prompts(3000, 1500)
    output = continuous(model, prompts, max_new_tokens=2)
    widths, most = (
        [one.tokens for one in passes],
        512 if output.stats.accelerators else 4096,
    )
    assert widths[0] == most and max(widths) <= most + 1 and sum(widths) == 4500 + 2
    assert completions(output) == alone(model, prompts, 2)
    passes.clear()
    continuous(model, make_prompts(9), max_new_tokens=1, prefill_chunk_size=4)
    assert [one.tokens for one in passes] == [4, 4, 1]


def test_trim_after_the_long_row(model):
    stats = assert_as_alone(model, make_prompts(12, 3, 3), [1, 9, 9]).stats
    assert (stats.trim_count, stats.peak_cache_length, stats.prefill_tokens) == (1, 11, 18)


def test_refill_computes_no_wasted_token(model):
    stats = assert_as_alone(model, make_prompts(64, 64, 64, 64), [8, 16, 24, 32]).stats
    assert (stats.computed_tokens, stats.decode_steps) == (80, 40)


def test_first_token_is_eos_and_second_eos_id(model):
    prompts = make_prompts(6, 5, 4, 3)
    plain = alone(model, prompts, 6)
    output = assert_as_alone(model, prompts, [6, 6, 6, 1], eos_token_id=[plain[0][0], plain[1][2]])
    assert output.lengths[:2] == [1, 3]
    assert output.finish_reasons[:2] == ["eos", "eos"] and output.finish_reasons[3] == "length"


def test_repeated_and_shuffled_rows_come_back_in_place(model):
    a, b, c = make_prompts(4, 9, 6)
    assert_as_alone(model, [a, b, a, c, b, a], [3, 5, 7, 2, 1, 3])


def test_memory_follows_use_not_budget(model):
    prompts = make_prompts(9, 7, 5)
    eos = [row[3] for row in alone(model, prompts, 4)]
    assert (
        continuous(model, prompts, max_new_tokens=4096, eos_token_id=eos).stats.cache_capacity < 64
    )


@pytest.mark.sample(1)
def test_cache_grows_with_a_large_budget(model, either_path):
    prompts = make_prompts(9, 7)
    eos = list(range(3, 40))
    output = assert_as_alone(model, prompts, [2000, 90], eos_token_id=eos, min_new_tokens=90)
    assert output.stats.trim_bytes_moved > 0 and 99 <= output.stats.cache_capacity < 1000


def test_automatic_batch_size_follows_free_memory(model, monkeypatch):
    prompts = make_prompts(*[10] * 9)
    assert (
        continuous(model, prompts, max_new_tokens=3, max_batch_size=None).stats.peak_batch_size == 9
    )
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 200_000)
    assert (
        1
        < continuous(model, prompts, max_new_tokens=3, max_batch_size=None).stats.peak_batch_size
        < 9
    )


def test_progress_bar(model, capsys):
    model.generate(**pad(make_prompts(3, 4)), strategy="continuous", max_new_tokens=2)
    assert "2/2" not in capsys.readouterr().err
    model.generate(
        **pad(make_prompts(3, 4)), strategy="continuous", max_new_tokens=2, progress_bar=True
    )
    assert "2/2" in capsys.readouterr().err
