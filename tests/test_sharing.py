"""Repeated prompts and common prefixes are prefilled once."""

import random

import pytest
import torch
import zoo
from helpers import (
    alone,
    assert_as_alone,
    assert_cache_is_a_fresh_prefill,
    continuous,
    make_job,
    make_prompts,
    pad,
    shared_model,
)

import hf_cb
from hf_cb.core.window import FULL
from hf_cb.scheduling.plan import Prefill, StepBudget, Traits
from hf_cb.scheduling.scheduler import Scheduler
from hf_cb.scheduling.tree import Sharing


def with_tails(prefix, count, first):
    return [[*prefix, first + i, *make_prompts(i % 3, seed=i)[0]] for i in range(count)]


@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "jamba"])
@pytest.mark.parametrize("rows", [1, 3, 8])
def test_repeated_prompts_in_any_order(kind, rows):
    a, b = make_prompts(9, 5)
    assert (
        assert_as_alone(shared_model(kind), [a, b, a, b, b, a], 5, rows).stats.prefill_tokens == 14
    )


def test_num_return_sequences(model):
    output = continuous(
        model, make_prompts(9, 5), num_return_sequences=4, do_sample=True, max_new_tokens=3
    )
    assert output.stats.prefill_tokens == 14


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "llama4_text", "lfm2"]
)
@pytest.mark.parametrize("length", [20, 135])
def test_groups_with_different_prefixes_under_one_system_prompt(kind, length, either_path):
    system, a, b = make_prompts(length, 17, 30)
    groups = with_tails(system + a, 3, 10) + with_tails(system + b, 4, 20)
    prompts = [*groups, system, groups[0], [4, 5]]
    random.Random(0).shuffle(prompts)
    stats = assert_as_alone(shared_model(kind), prompts, 10, 4).stats
    assert stats.prefill_tokens == length + 17 + 30 + (1 + 2 + 3) + (1 + 2 + 3 + 1) + 2


def test_a_long_prefix_is_stored_once(model, either_path):
    prompts = with_tails(make_prompts(200)[0], 8, 10)
    shared = assert_as_alone(model, prompts, 5, 8).stats
    apart = continuous(
        model, make_prompts(*map(len, prompts)), max_new_tokens=5, max_batch_size=8
    ).stats
    assert (
        shared.peak_cache_length < 10 and shared.cache_memory_bytes < apart.cache_memory_bytes / 3
    )


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3", "llama4_text"]
)
def test_short_nested_prefixes_stay_in_place_if_the_kernel_reads_them(kind, either_path):
    system, a, b = make_prompts(17, 33, 34)
    prompts = [system + a] * 5 + with_tails(system + b, 5, 10)
    stats = assert_as_alone(shared_model(kind), prompts, [3, 9] * 5, 7).stats
    has_cpu_kernels = either_path == "always" and zoo.DEVICE == "cpu"  # Triton's need 64 tokens
    assert (stats.peak_cache_length < 17) == has_cpu_kernels


def test_a_late_request_finds_a_live_prefix(model):
    prompts = with_tails(make_prompts(40)[0], 3, 10)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    for prompt in prompts[:2]:
        generator.submit(hf_cb.Request(prompt))
    generator.step()
    done = generator.run([hf_cb.Request(prompts[2])], ordered=True)
    assert [completion.tokens for completion in done] == alone(model, prompts, 6)
    assert generator.stats.prefill_tokens == 40 + 1 + 2 + 3


@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", ["llama", "bloom", "gemma3_text", "lfm2", "bamba"])
@pytest.mark.parametrize(("length", "steps"), [(20, 1), (20, 3), (140, 1), (140, 3), (600, 3)])
def test_requests_that_come_one_by_one_share_a_start(kind, length, steps, either_path):
    model, prompts = shared_model(kind), with_tails(make_prompts(length)[0], 4, 10)
    generator, done = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=9), []
    for prompt in prompts:
        generator.submit(hf_cb.Request([*prompt, 9]))
        done += [update for _ in range(steps) for update in generator.step()]
        if kind == "llama":
            assert_cache_is_a_fresh_prefill(generator)
    done += [update for updates in iter(generator.step, []) for update in updates]
    answers = [[update.token for update in done if update.id == id] for id in range(4)]
    assert answers == alone(model, [[*prompt, 9] for prompt in prompts], 9)
    # The first row's window or state may have moved on. The second then leaves a piece.
    stats, least = generator.stats, 3 if kind in ("llama", "bloom") else 2
    assert stats.reused_tokens >= least * length
    assert stats.reused_tokens + stats.prefill_tokens == sum(map(len, prompts)) + 4


def with_small_steps(kind):
    """Zamba2 clamps its step size in prompts and not in decoding. Small steps make that count."""
    model = zoo.tiny_model(kind)
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.data.fill_(-9.0)
    return model


@pytest.mark.sample(2)
@pytest.mark.core
@pytest.mark.parametrize("kind", ["zamba2", "nemotron_h"])
@pytest.mark.parametrize("chunk", [1, 2, 8, None])
def test_no_part_of_a_prompt_passes_for_a_decode_step(kind, chunk):
    model, (a, b, c) = with_small_steps(kind), make_prompts(17, 17, 17)
    prompts = [a, [*b, 5], [*b, 6], [*c, 5, 6], [*c, 5, 7, 8], c, c, [*c, 9]]
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    output = continuous(model, prompts, prefill_chunk_size=chunk, **options)
    for row, prompt in enumerate(prompts):
        expected = torch.cat(model.generate(**pad([prompt]), **options).logits)
        torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=2e-4, rtol=0)
    assert output.stats.prefill_tokens < 0.6 * sum(map(len, prompts))


@pytest.mark.parametrize("seed", range(30))
def test_a_prompt_never_goes_in_singly_and_an_answer_always(seed):
    draw = random.Random(seed)
    scheduler = Scheduler(
        Traits({FULL: 1}, sharing=Sharing.PREFIXES, prefill=Prefill.CHUNKS, steps_differ=True)
    )
    starts = make_prompts(16, 17)
    for _ in range(3):
        prompts = [
            draw.choice(starts) + draw.choices([5, 6], k=draw.randrange(5)) for _ in range(20)
        ]
        scheduler.add([make_job(0, tuple(prompt), 4) for prompt in prompts])
        for _ in range(draw.randrange(5, 90)):
            if not scheduler:
                break
            plan = scheduler.plan(StepBudget(rows=draw.randint(1, 3), tokens=draw.randint(1, 9)))
            for job, first, last, pieces, _ in plan.prompts:
                assert (last - first == 1) == (first >= job.prompt.width) and (
                    last <= job.prompt.width or last == first + 1
                )
                pieces[-1].filled, pieces[-1].logits = last, "some"
            scheduler.advance(plan)
            for job in plan.jobs:
                job.tokens.append(3)
                if len(job.tokens) == job.options.budget:
                    scheduler.retire(job)
