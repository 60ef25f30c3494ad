"""Distributions, seeds and log-probabilities."""

import pytest
import torch
from helpers import completions, continuous, make_prompts, pad, shared_model, teacher_forced
from scipy.stats import chi2_contingency, chisquare
from targets import started

from hf_cb.decoding.noise import draw, noise_key

PROMPTS = make_prompts(9, 3, 6, 4, 6)
SAMPLED = {"do_sample": True, "max_new_tokens": 8}


@pytest.mark.parametrize("varying", ["key", "step"])
def test_draws_follow_the_softmax_across_blocks(varying):
    count, scores = 20_000, torch.full((700,), -torch.inf)
    scores[::20] = torch.randn(35, generator=torch.Generator().manual_seed(0))
    keys = [noise_key(i if varying == "key" else 0) for i in range(count)]
    tokens = draw(
        scores.expand(count, -1), keys, [i if varying == "step" else 0 for i in range(count)]
    )
    assert (tokens % 20 == 0).all()
    assert (
        chisquare(
            tokens.bincount(minlength=700)[::20], scores[::20].double().softmax(0) * count
        ).pvalue
        > 1e-3
    )


def test_a_draw_does_not_depend_on_the_other_rows():
    scores = torch.randn(13, 50_001, generator=torch.Generator().manual_seed(0))
    each = [int(draw(scores[row, None], [row], [3])) for row in range(13)]
    assert (
        draw(scores, list(range(13)), [3] * 13, started().log_sums).tolist() == each
        and len(set(each)) > 10
    )


def test_pairs_of_tokens_are_distributed_as_stocks(model):
    settings = {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 4,
        "top_p": 0.9,
        "max_new_tokens": 2,
    }
    torch.manual_seed(0)
    stock = model.generate(**pad(PROMPTS[1:2]), num_return_sequences=3000, **settings)
    ours = continuous(
        model, PROMPTS[1:2], num_return_sequences=3000, max_batch_size=500, **settings
    ).sequences
    table = torch.stack(
        [(ids[:, -2] * 128 + ids[:, -1]).bincount(minlength=128**2) for ids in (ours, stock)]
    )
    assert chi2_contingency(table[:, table.any(0)].cpu()).pvalue > 1e-3


def test_a_seed_gives_the_samples_of_the_first_release(model, either_path):
    settings = {
        "do_sample": True,
        "max_new_tokens": 6,
        "temperature": 2.0,
        "num_return_sequences": 2,
    }
    assert completions(continuous(model, PROMPTS[:2], seed=7, **settings)) == [
        [109, 23, 7, 33, 74, 123],
        [59, 50, 0, 88, 81, 1],
        [125, 90, 101, 126, 68, 95],
        [84, 103, 91, 125, 14, 25],
    ]


def test_manual_seed_makes_a_call_repeatable(model):
    def sample(seed):
        torch.manual_seed(seed)
        return completions(continuous(model, PROMPTS, **SAMPLED)), completions(
            continuous(model, PROMPTS, **SAMPLED)
        )

    first, second = sample(1)
    assert (first, second) == sample(1) != sample(2) and first != second


def test_greedy_and_seeded_calls_leave_the_global_generator_alone(either_path):
    model = shared_model.__wrapped__("llama")
    state = torch.get_rng_state()
    continuous(model, PROMPTS, max_new_tokens=2)
    continuous(model, PROMPTS, seed=1, **SAMPLED)
    assert torch.get_rng_state().equal(state)


def test_seeded_samples_do_not_depend_on_the_schedule(model, either_path):
    runs = [
        completions(continuous(model, PROMPTS, seed=5, max_batch_size=size, **SAMPLED))
        for size in (1, 2, 5)
    ]
    assert (
        runs[0] == runs[1] == runs[2] != completions(continuous(model, PROMPTS, seed=6, **SAMPLED))
    )


def test_a_list_of_seeds_does_not_depend_on_other_prompts(model):
    together = completions(continuous(model, PROMPTS, seed=[1, 2, 3, 4, 5], **SAMPLED))
    assert (
        completions(continuous(model, PROMPTS[3:1:-1], seed=[4, 3], **SAMPLED)) == together[3:1:-1]
    )


@pytest.mark.parametrize(
    "how",
    [{"num_return_sequences": 4, "seed": 1}, {"num_return_sequences": 4, "seed": [1]}, {"seed": 1}],
)
def test_copies_draw_different_samples(model, how):
    prompts = PROMPTS[:1] * (4 // how.get("num_return_sequences", 1))
    first, again = (completions(continuous(model, prompts, **how, **SAMPLED)) for _ in range(2))
    assert first == again and len(set(map(tuple, first))) == 4


def test_copies_lie_next_to_each_other(model):
    output = continuous(
        model, PROMPTS[:2], num_return_sequences=3, do_sample=True, max_new_tokens=[2, 4]
    )
    assert output.sequences[:, :9].equal(pad(PROMPTS[:2])["input_ids"].repeat_interleave(3, 0))
    assert output.lengths == [2, 2, 2, 4, 4, 4]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_logprobs_equal_teacher_forcing(kind, either_path):
    model, budgets = shared_model(kind), [3, 8, 5, 1, 8]
    others = {
        "top_k": 5,
        "repetition_penalty": 1.4,
    }  # they choose the token, but are not part of its log-probability
    output = continuous(
        model,
        PROMPTS,
        do_sample=True,
        temperature=0.7,
        output_logprobs=True,
        max_new_tokens=budgets,
        **others,
    )
    assert output.logprobs.shape == (5, 8) and output.scores is None
    for prompt, tokens, logprobs in zip(PROMPTS, completions(output), output.logprobs, strict=True):
        torch.testing.assert_close(
            logprobs[: len(tokens)], teacher_forced(model, prompt, tokens, 0.7), atol=1e-3, rtol=0
        )
        assert not logprobs[len(tokens) :].any()
