"""Limits, lack of memory, NaN, interruptions and threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zoo
from helpers import (
    alone,
    completions,
    continuous,
    make_prompts,
    pad,
    shared_model,
    snapshot,
    workspace_of,
)

import hf_cb

PROMPTS = make_prompts(12, 3, 9, 5, 7, 4)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gptj", "mpt"])
def test_hard_position_limit(kind):
    model = shared_model(kind)
    with pytest.raises(ValueError, match=r"row 1 has 257 tokens.*256 positions"):
        continuous(model, make_prompts(3, 257), max_new_tokens=1)
    prompts = make_prompts(3, 254)
    with pytest.raises(ValueError, match=r"row 1 .* budget of 4"):
        continuous(model, prompts, max_new_tokens=4)
    expected = alone(model, prompts, [8, 3])
    assert completions(continuous(model, prompts, max_new_tokens=[8, 3])) == expected
    with pytest.warns(UserWarning, match="row 1 was cut short"):  # it might have ended in time
        assert (
            completions(continuous(model, prompts, max_new_tokens=8, eos_token_id=zoo.VOCAB))
            == expected
        )


def test_a_prompt_that_cannot_fit(model, monkeypatch):
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 50_000)
    with pytest.raises(ValueError, match="row 1 does not fit in memory"):
        continuous(model, make_prompts(3, 200), max_new_tokens=1)


@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "jamba", "moshi", "bart"])
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_out_of_memory_shrinks_the_batch_and_loses_nothing(kind, sampled, either_path, watch):
    model = zoo.tiny_model(kind)
    settings = {
        "max_new_tokens": 9,
        "max_batch_size": 6,
        "do_sample": sampled,
        "seed": 1,
        "output_logprobs": True,
    }
    expected = continuous(model, PROMPTS + PROMPTS[:2], **settings)
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number in (4, 9))
    output = continuous(model, PROMPTS + PROMPTS[:2], **settings)
    assert output.sequences.equal(expected.sequences) and output.stats.out_of_memory_count == 2
    torch.testing.assert_close(output.logprobs, expected.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("where", ["before", "halfway"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_fault_in_a_replayed_pass_loses_nothing(model, error, where, watch, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    ids, passes = [generator.submit(hf_cb.Request(prompt)) for prompt in PROMPTS], watch(model)
    updates = generator.step() + generator.step()
    layers, written = workspace_of(generator).runner.pools.layers.values(), []
    old, number = [layer.keys.clone() for layer in layers], len(passes) + 1

    def is_due(one):
        if one.number == number:
            written.extend(not now.keys.equal(keys) for now, keys in zip(layers, old, strict=True))
        return one.number == number

    passes.fail(error("out of memory"), is_due, where)
    with pytest.raises(error) if error is KeyboardInterrupt else contextlib.nullcontext():
        updates += generator.step()
    assert [one.is_replayed for one in passes.failed] == [True]
    assert (written[0], written[-1]) == (where == "halfway", False)
    updates += [update for some in iter(generator.step, []) for update in some]
    assert [[u.token for u in updates if u.id == id] for id in ids] == alone(model, PROMPTS, 6)


def test_the_real_allocators_error_is_recognised(watch):
    model = zoo.tiny_model("llama")
    with pytest.raises(RuntimeError) as real:
        torch.empty(1 << 60, dtype=torch.uint8)
    passes, prompts = watch(model), make_prompts(40, 30, 3)
    expected = alone(model, prompts, 4)
    passes.fail(real.value, lambda one: one.tokens > 16)
    assert completions(continuous(model, prompts, max_new_tokens=4)) == expected and passes.failed
    passes.fail(real.value, lambda _: True)
    with pytest.raises(ValueError, match=r"row \d cannot run: it does not fit in memory"):
        continuous(model, prompts, max_new_tokens=4)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "bloom", "lfm2"])
def test_nan_spoils_no_other_row(kind, either_path):
    model = zoo.tiny_model(kind)
    model.get_input_embeddings().weight.data[1] = torch.nan
    prompts, settings = (
        [[1] * 14, *PROMPTS],
        {"max_new_tokens": [3, 9, 5, 6, 7, 4, 8], "suppress_tokens": [1]},
    )
    expected = alone(model, prompts, **settings)
    assert completions(continuous(model, prompts, max_batch_size=3, **settings)) == expected
    with pytest.warns(UserWarning, match="row 0 ended after 0 tokens.*NaN"):
        output = continuous(model, prompts, do_sample=True, top_k=1, **settings)
    assert completions(output)[1:] == expected[1:] and output.finish_reasons[0] == "error"


@pytest.mark.sample(3)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_an_interruption_leaves_the_model_as_it_was(kind, error, either_path, watch):
    model = zoo.tiny_model(kind)
    expected = alone(model, PROMPTS, 4)
    before = snapshot(model.train())
    watch(model).fail(error(), lambda one: one.number == 3)
    with pytest.raises(error):
        continuous(model, PROMPTS, max_new_tokens=4)
    assert snapshot(model) == before and torch.is_grad_enabled()
    assert (
        alone(model.eval(), PROMPTS, 4)
        == completions(continuous(model, PROMPTS, max_new_tokens=4))
        == expected
    )


@pytest.mark.parametrize("at", range(1, 14, 3))
def test_an_error_during_the_probe_reaches_the_caller(at, watch):
    model = zoo.tiny_model("llama")
    watch(model, trials=True).fail(ZeroDivisionError(), lambda one: one.number == at)
    with pytest.raises(ZeroDivisionError):
        continuous(model, PROMPTS, max_new_tokens=9)
    assert continuous(model, PROMPTS, max_new_tokens=1).stats.runner == "packed"


def test_two_threads(either_path):
    model = zoo.tiny_model("llama")
    batches = [make_prompts(9, 4, 6, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(
                lambda prompts: completions(continuous(model, prompts, max_new_tokens=8)), batches
            )
        )
    assert results == [alone(model, prompts, 8) for prompts in batches]


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "bart", "recurrent_gemma"])
@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_two_threads_with_a_generator_each(kind, is_hooked):
    """They take turns step by step, so each runs while the other's rows are under way."""
    models, turn = [zoo.tiny_model(kind) for _ in range(5)], threading.Barrier(2, timeout=60)
    for model in models * is_hooked:
        model.lm_head.register_forward_pre_hook(lambda _, args: args[0] + 0.5)
    model, prompts = models.pop().train(), make_prompts(9, 4, 6, 12)
    before = snapshot(model)

    def work(mine):
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5, max_batch_size=1)
        ids, done = [generator.submit(hf_cb.Request(prompt)) for prompt in mine], {}
        for _ in range(10):
            turn.wait()
            done |= {u.id: u.completion.tokens for u in generator.step() if u.completion}
        return [done[id] for id in ids]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, [prompts[:2], prompts[2:]])
    # A fresh model for each, since stock lets recurrent_gemma's state leak.
    assert first + second == [alone(m, [p], 5)[0] for m, p in zip(models, prompts, strict=True)]
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_stock_call_in_the_middle_of_our_pass_is_right_or_raises(kind, either_path, watch):
    model, outcomes = zoo.tiny_model(kind), []
    expected = model.generate(**pad(PROMPTS), max_new_tokens=3)

    def intrude(_):
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(model.generate, **pad(PROMPTS), max_new_tokens=3)
        outcomes.append("another thread" in str(call.exception()) or call.result().equal(expected))

    watch(model).halfway = intrude
    assert continuous(model, PROMPTS, max_new_tokens=3).sequences.equal(expected)
    assert outcomes and all(outcomes)
