"""Requests with numbers and callbacks of their own share one batch, and each gets stock's answer."""

import random

import pytest
import torch
from helpers import alone, make_prompts, workspace_of
from transformers import TopKLogitsWarper, TopPLogitsWarper

import hf_cb
from hf_cb.decoding import filters

VALUES = {
    "top_k": [0, 1, 4, 900],
    "typical_p": [0.2, 0.9],
    "epsilon_cutoff": [0.001, 0.05],
    "eta_cutoff": [0.001, 0.3],
    "top_h": [0.3, 0.8],
    "repetition_penalty": [1.0, 1.7],
    "encoder_repetition_penalty": [0.4, 2.0],
    "no_repeat_ngram_size": [1, 2],
    "encoder_no_repeat_ngram_size": [1, 2],
    "min_new_tokens": [0, 3, 7],
    "min_length": [0, 9, 12],
}


def rules_of(generator):
    return {job.options.rules for job in workspace_of(generator).scheduler.running}


@pytest.mark.parametrize("option", VALUES)
def test_each_value_gives_the_tokens_of_a_call_with_it(option, model):
    prompts, values = make_prompts(*[6] * 8), VALUES[option] * 4
    shared = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 8, "eos_token_id": list(range(40))}
    shared |= {"eos_token_id": None} if "min" not in option else {}
    generator, done = hf_cb.ContinuousBatchGenerator(model, **shared), {}
    for seed, (prompt, value) in enumerate(zip(prompts, values, strict=False)):
        generator.submit(hf_cb.Request(prompt, seed=seed, **{option: value}))
    while updates := generator.step():
        done |= {one.id: one.completion.tokens for one in updates if one.completion}
        assert len(done) == len(prompts) or len(rules_of(generator)) == 1
    for seed, (prompt, value) in enumerate(zip(prompts, values, strict=False)):
        plain = hf_cb.ContinuousBatchGenerator(model, **shared, **{option: value})
        assert done[seed] == next(plain.run([hf_cb.Request(prompt, seed=seed)])).tokens


def test_callbacks_share_a_batch_and_fail_alone(model):
    def options(row):
        return {
            "logits_processor": [lambda ids, scores: scores.roll(row, 1) if row != 2 else 1 / 0],
            "stopping_criteria": [lambda ids, scores: ids.shape[1] > 8 + row],
            "prefix_allowed_tokens_fn": lambda batch, ids: list(range(3 + row, 60)),
        }

    prompts, generator = (
        make_prompts(5, 6, 7, 4),
        hf_cb.ContinuousBatchGenerator(model, max_new_tokens=9),
    )
    for row, prompt in enumerate(prompts):
        generator.submit(hf_cb.Request(prompt, **options(row)))
    first = generator.step()
    assert "ZeroDivisionError" in next(one.completion.error for one in first if one.id == 2)
    assert len(rules_of(generator)) == 1
    for done in generator.run([]):
        assert [done.tokens] == alone(model, [prompts[done.id]], 9, **options(done.id))


@pytest.mark.parametrize("seed", range(20))
def test_our_filters_are_stocks_also_among_ties(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    scores = (torch.randn(6, 50) * 2).round(decimals=draw.choice([0, 1, 4]))
    scores[0, 5:] = -torch.inf
    counts, shares = [draw.randint(1, 60) for _ in scores], [draw.random() for _ in scores]
    ours = filters.top_k(scores, torch.tensor(counts)[:, None], max(counts))
    ours = filters.top_p_after_top_k(ours, torch.tensor(shares)[:, None], max(counts))
    for row, k, p, found in zip(scores, counts, shares, ours, strict=True):
        expected = TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row[None]))[0]
        assert torch.equal(found.sort().values, expected.sort().values)
