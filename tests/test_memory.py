"""Memory follows the live tokens, the stats tell the truth of it, and running out costs little."""

import gc
import itertools
import os

import pytest
import torch
import zoo
from helpers import (
    alive,
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_prompts,
    shared_model,
    workspace_of,
)
from transformers import DynamicCache

import hf_cb
from hf_cb.cache import pools
from hf_cb.runners.packed import PackedRunner

BOTH_RUNNERS = pytest.mark.parametrize("kind", ["llama", "lfm2"])


def token_bytes(model):
    """Of stock's cache."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(torch.ones((1, 1), dtype=torch.long, device=model.device), past_key_values=cache)
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


def live_bytes():
    """Of all tensors in the process, whoever holds them. A view of a weight adds nothing."""
    gc.collect()
    storages = [one.untyped_storage() for one in alive(torch.Tensor, torch.nn.Parameter).values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@BOTH_RUNNERS
def test_one_long_prompt_among_short_ones(kind):
    model, prompts = shared_model(kind), make_prompts(3000, *[10 + row % 20 for row in range(50)])
    output = continuous(model, prompts, max_new_tokens=8, max_batch_size=None)
    live = (sum(map(len, prompts)) + 8 * len(prompts)) * token_bytes(model)
    assert (
        output.stats.peak_batch_size == 51
        and live / 2 < output.stats.cache_memory_bytes <= 3 * live
    )
    assert completions(output)[:4] == alone(model, prompts[:4], 8)


@pytest.mark.slow
@BOTH_RUNNERS
def test_two_long_answers_among_short_ones(kind):
    model, prompts, budgets = shared_model(kind), make_prompts(*[10] * 48), [2000] * 2 + [30] * 46
    stats = continuous(model, prompts, max_new_tokens=budgets, max_batch_size=None).stats
    assert stats.peak_batch_size == 48 and stats.cache_capacity <= 512
    assert stats.cache_memory_bytes <= 0.3 * 48 * 2010 * token_bytes(model)


@pytest.mark.sample(2)
@pytest.mark.core
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "llama4_text", "lfm2", "moshi"])
def test_answers_that_outgrow_the_strip_many_times(kind, either_path, monkeypatch):
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 12)
    a, b, c = make_prompts(30, 4, 9)
    stats = assert_as_alone(shared_model(kind), [a, b, a + c, c], [40, 25, 30, 3], 3).stats
    assert stats.cache_capacity == 12


@pytest.mark.parametrize("grows", ["prompt", pytest.param("answer", marks=pytest.mark.slow)])
def test_sliding_layers_drop_what_has_left_their_window(grows):
    def peak(tokens):
        width, budget = (tokens, 4) if grows == "prompt" else (4, tokens)
        prompts = make_prompts(width, width)
        return continuous(
            shared_model("mistral"), prompts, max_new_tokens=budget
        ).stats.cache_memory_bytes

    assert peak(2700) <= 1.25 * peak(900)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "mamba2"])
def test_the_stats_count_all_that_is_held_and_rows_are_given_back(kind, monkeypatch):
    if os.environ["HF_CB_ACCELERATORS"] == "always":  # a replay's activations are no cache
        monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    generator = hf_cb.ContinuousBatchGenerator(shared_model(kind), max_batch_size=32)
    list(generator.run([hf_cb.Request([5], max_new_tokens=1)]))
    generator.reset()
    before, (text,) = live_bytes(), make_prompts(400)
    for row in range(32):  # sixteen prefixes, each inside the next
        prompt = [*text[: 25 * (1 + row // 2)], row % 2]
        generator.submit(hf_cb.Request(prompt, max_new_tokens=48 if row == 0 else 22))
    held = []
    while updates := generator.step():
        if len(updates) in (1, 32) and (len(held) < 2 or generator.stats.decode_steps % 8 == 0):
            held.append(live_bytes() - before)
    assert (
        0.8 * generator.stats.cache_memory_bytes
        <= max(held)
        <= 1.01 * generator.stats.cache_memory_bytes
    )
    assert held[-1] < max(held) / 4 and live_bytes() - before < 1000


def test_a_long_prompt_takes_only_its_own_memory_from_the_batch(model, monkeypatch):
    free = 9000 * token_bytes(model)
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: free)
    prompts = make_prompts(3000, *[20] * 55)
    stats = continuous(model, prompts, max_new_tokens=10, max_batch_size=None).stats
    assert stats.peak_batch_size >= 40 and stats.cache_memory_bytes <= free


def test_the_padded_runner_leaves_room_to_pad_one_layer(monkeypatch):
    model, prompts = shared_model("zaya"), make_prompts(3000, *[20] * 55)
    monkeypatch.setattr(
        "hf_cb.engine.workspace.free_bytes", lambda device: 60_000 * token_bytes(model)
    )
    output = continuous(model, prompts, max_new_tokens=[30] + [2] * 55, max_batch_size=None)
    assert 2 < output.stats.peak_batch_size < 30


@pytest.mark.core
def test_a_window_that_is_changed_between_calls():
    model = zoo.tiny_model("mistral")
    for model.config.sliding_window in (8, 5):
        assert_as_alone(model, make_prompts(20, 3), 9)


def test_the_youngest_rows_wait_when_answers_outgrow_the_memory(model, monkeypatch):
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 16)
    free = 600 * token_bytes(model)
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: free)
    stats = assert_as_alone(model, make_prompts(*[5] * 8), 120, 8).stats
    assert stats.peak_batch_size == 8 and stats.prefill_tokens > 40  # some were prefilled again
    assert stats.cache_memory_bytes <= free and not stats.out_of_memory_count


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("kind", "at"), [*(("llama", at) for at in (1, 2, 9, 17, 30)), ("lfm2", 3), ("lfm2", 20)]
)
def test_one_out_of_memory_error_costs_little(kind, at, watch):
    model, (prefix,) = zoo.tiny_model(kind), make_prompts(400)
    prompts = [prefix + own for own in make_prompts(*[4] * 32, seed=1)]
    settings = {"max_new_tokens": 16, "max_batch_size": 16}
    expected = continuous(model, prompts, **settings)
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number == at)
    output = continuous(model, prompts, **settings)
    assert output.sequences.equal(expected.sequences) and output.stats.out_of_memory_count == 1
    assert output.stats.prefill_tokens <= 2 * expected.stats.prefill_tokens
    assert output.stats.decode_steps <= 1.5 * expected.stats.decode_steps


def test_the_batch_and_its_memory_shrink_under_pressure_and_grow_back(watch):
    """Another program takes memory for a while: passes fail while the cache is above a limit."""
    model, prompts, sizes = zoo.tiny_model("llama"), make_prompts(*[12] * 96), []
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=16, max_new_tokens=24)

    def is_short(_):
        return (
            5 <= len(sizes) < 20 and workspace_of(generator).runner.pools.nbytes() > sizes[4][1] / 2
        )

    watch(model).fail(torch.OutOfMemoryError("out of memory"), is_short)
    ids, tokens = [generator.submit(hf_cb.Request(prompt)) for prompt in prompts], {}
    while updates := generator.step():
        sizes.append((len(updates), workspace_of(generator).runner.pools.nbytes()))
        tokens |= {update.id: update.completion.tokens for update in updates if update.completion}
    assert [tokens[id] for id in ids] == completions(
        continuous(model, prompts, max_new_tokens=24, max_batch_size=16)
    )
    assert all(2 <= rows < 16 and held <= sizes[4][1] / 2 for rows, held in sizes[5:20])
    assert max(rows for rows, _ in sizes[20:]) == 16


@pytest.mark.sample(2)
@pytest.mark.parametrize("at", [2, 11, 14, 19])
def test_running_out_while_the_cache_is_allocated(model, at, monkeypatch):
    prompts, zeros, calls = make_prompts(40, 30, 9, 8, 7), pools.zeros, []
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 8)
    expected = completions(continuous(model, prompts, max_new_tokens=30, max_batch_size=4))

    def failing(*arguments):
        calls.append(1)
        if len(calls) == at:
            raise MemoryError
        return zeros(*arguments)

    monkeypatch.setattr(pools, "zeros", failing)
    output = continuous(model, prompts, max_new_tokens=30, max_batch_size=4)
    is_once = "bursts" in output.stats.accelerators  # for the keys and values of four layers
    assert completions(output) == expected
    assert output.stats.out_of_memory_count == (at <= 8 or not is_once)


def test_running_out_while_beams_copy_their_keys(model, monkeypatch):
    fork, calls = PackedRunner.fork, itertools.count()

    def failing(*arguments):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return fork(*arguments)

    monkeypatch.setattr(PackedRunner, "fork", failing)
    prompts, options = make_prompts(9, 4), {"num_beams": 3, "max_new_tokens": 8}
    output = continuous(model, prompts, max_batch_size=6, **options)
    assert completions(output) == alone(model, prompts, **options)
    assert output.stats.out_of_memory_count == 1


def test_the_accelerators_come_back_as_the_limits_ease(watch, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    passes = watch(model := zoo.tiny_model("llama"))
    passes.fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number in (3, 4))
    stats = assert_as_alone(model, make_prompts(5), 60, ours={"drafts": False}).stats
    assert stats.out_of_memory_count == 2 and "fusion" in stats.accelerators
    assert not passes[8].is_replayed and passes[-1].is_replayed
