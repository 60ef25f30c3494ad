"""Drafts change no answer. The reference is the same call without them, and stock."""

import random

import pytest
import texts
import torch
import zoo
import zoo_media
from helpers import (
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_job,
    make_prompts,
    pad,
    traced,
)

import hf_cb
from hf_cb.core.options import Rules
from hf_cb.decoding.drafts import MAX_ROWS, Drafter

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS = make_prompts(20, 3, 11)


@pytest.fixture
def oracle(monkeypatch):
    """`oracle(answers, wrong)` makes rows guess their true answers, but for the tokens at which `wrong()`."""

    def use(answers, wrong=lambda place: False, most=4):
        def propose(_, rows, vocabulary, max_positions):
            guesses = {}
            for job in (job for job in rows if job.options.rules.may_draft):
                done = len(job.tokens)
                true = (answers[job.id] + [3] * most)[
                    done : min(done + most, job.options.budget - 1)
                ]
                guesses[job] = [(t + wrong(done + i)) % vocabulary for i, t in enumerate(true)]
            return guesses

        monkeypatch.setattr(Drafter, "propose", propose)

    return use


def assert_same(ours, plain):
    assert completions(ours) == completions(plain) and ours.finish_reasons == plain.finish_reasons
    torch.testing.assert_close(ours.logprobs, plain.logprobs, atol=1e-3, rtol=0)


OPTIONS = [
    {},
    {"do_sample": True, "temperature": 0.7, "top_k": 20, "seed": 3},
    {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "bad_words_ids": [[5, 6]]},
    {"min_new_tokens": 7, "eos_token_id": list(range(40)), "forced_eos_token_id": 1},
    {"keep_cache": True, "prefill_chunk_size": 5},
]


@pytest.mark.core
@pytest.mark.sample(10)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options), "greedy"))
@pytest.mark.parametrize(
    "kind", ["llama", "gemma3_text", "gpt2", "qwen3_5_moe_text", "bamba", "lfm2"]
)
def test_right_and_wrong_guesses_change_nothing(kind, options, oracle, either_path):
    """Gemma's window of 8 is crossed by rejected guesses, and a hybrid's state has to go back."""
    model, draw = zoo.tiny_model(kind), random.Random(kind)
    options = options | {"max_new_tokens": [25, 30, 12], "output_logprobs": True}
    plain = continuous(model, PROMPTS, drafts=False, **options)
    oracle(completions(plain), wrong=lambda _: draw.random() < 0.3)
    ours = continuous(model, PROMPTS, drafts=True, **options)
    assert_same(ours, plain)
    if ours.stats.runner == "packed":  # an older transformers' hybrids are not
        assert (
            0 == plain.stats.drafted_tokens < ours.stats.accepted_tokens < ours.stats.drafted_tokens
        )
        assert ours.stats.decode_steps < plain.stats.decode_steps
    if "keep_cache" in options:
        turns = [
            prompt + answer + [7, 8]
            for prompt, answer in zip(PROMPTS, completions(ours), strict=True)
        ]
        assert (
            assert_as_alone(
                model, turns, 3, ours={"keep_cache": True, "drafts": False}
            ).stats.reused_tokens
            > 50
        )


def test_an_encoder_decoder_model(oracle, either_path):
    model, draw = zoo_media.tiny_model("t5"), random.Random(0)
    call = pad(PROMPTS, "right") | {"strategy": "continuous", "return_dict_in_generate": True}
    call |= {"max_new_tokens": 20, "min_new_tokens": 20, "output_logprobs": True}
    plain = model.generate(**call, drafts=False)
    oracle(completions(plain), wrong=lambda _: draw.random() < 0.3)
    assert_same(ours := model.generate(**call, drafts=True), plain)
    assert ours.stats.accepted_tokens > 10


@pytest.mark.parametrize("budget", [5, 20])
def test_a_stop_among_the_right_guesses(budget, model, oracle):
    prompt, answer = next(
        pair
        for pair in zip(PROMPTS, alone(model, PROMPTS, 20), strict=True)
        if pair[1][3] not in pair[1][:3]
    )
    oracle([answer], most=6)
    options = {"max_new_tokens": budget, "eos_token_id": answer[3], "output_logprobs": True}
    output = continuous(model, [prompt], drafts=True, **options)
    assert completions(output) == [answer[:4]] and output.logprobs.shape == (1, 4)
    assert output.finish_reasons == ["eos"] and output.stats.decode_steps == 2


def test_a_step_has_one_update_and_a_criterion_sees_each_token_once(model, oracle, either_path):
    answers, seen = alone(model, PROMPTS[:2], 12), []

    def criterion(ids, scores):
        seen.append(ids[0, -1].item())
        return torch.tensor([False], device=ids.device)

    oracle(answers, wrong=lambda place: place == 6)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=12, drafts=True)
    generator.submit(hf_cb.Request(PROMPTS[0], stopping_criteria=[criterion]))
    generator.submit(hf_cb.Request(PROMPTS[1]))
    steps = list(iter(generator.step, []))
    assert all(len({update.id for update in step}) == len(step) for step in steps)
    assert [[u.token for step in steps for u in step if u.id == id] for id in (0, 1)] == answers
    assert seen == answers[0] and generator.stats.accepted_tokens > 10


def test_a_processor_of_the_users_sees_no_guess(model, oracle):
    seen = []
    oracle(alone(model, PROMPTS[:1], 6))
    request = hf_cb.Request(
        PROMPTS[0], logits_processor=[lambda ids, s: seen.append(ids.shape[1]) or s]
    )
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6, drafts=True)
    assert len(list(generator.run([request]))) == 1
    assert seen == list(range(20, 26)) and not generator.stats.drafted_tokens


@pytest.mark.parametrize("event", ["weights", "cancel"])
def test_tokens_that_wait_are_dropped_when_something_happens(event, oracle, either_path):
    def run(drafts):
        model = zoo.tiny_model("llama")
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=9, drafts=drafts)
        generator.submit(hf_cb.Request(PROMPTS[0]))
        for _ in range(3):
            generator.step()
        generator.cancel(0) if event == "cancel" else model.lm_head.weight.detach().neg_()
        done = list(iter(generator.step, []))[-1][0].completion
        return done.tokens, done.weight_versions

    oracle(alone(zoo.tiny_model("llama"), PROMPTS[:1], 9), most=7)
    assert run(True) == run(False)


def test_a_schema_that_forbids_a_guess_and_penalties(oracle, either_path):
    generator = hf_cb.ContinuousBatchGenerator(
        texts.text_model(), texts.byte_level(), max_new_tokens=30
    )
    own = [
        {"json_schema": {"type": "array", "items": {"type": "integer"}}},
        {"frequency_penalty": 1.5},
    ]

    def run(drafts):
        return list(
            generator.run([hf_cb.Request("Hi", drafts=drafts, **one) for one in own], ordered=True)
        )

    plain = run(False)
    oracle([done.tokens for done in plain], wrong=lambda place: 40 * (place % 4 == 3))
    assert [(d.tokens, d.finish_reason) for d in run(True)] == [
        (d.tokens, d.finish_reason) for d in plain
    ]
    assert generator.stats.accepted_tokens > 10


def test_adapters_steering_and_captures(oracle, either_path):
    from test_mixed_adapters import three

    model, layer = three(), "model.layers.1"
    options = {"max_new_tokens": 15, "adapter_names": ["a", "b", "__base__"], "capture": [layer]}
    options |= {
        "steer": {layer: torch.ones(zoo.HIDDEN, device=zoo.DEVICE)},
        "output_logprobs": True,
    }
    plain = continuous(model, PROMPTS, drafts=False, **options)
    oracle(completions(plain), wrong=lambda place: place % 3 == 0)
    assert_same(ours := continuous(model, PROMPTS, drafts=True, **options), plain)
    torch.testing.assert_close(ours.activations, plain.activations, atol=1e-3, rtol=1e-3)
    assert ours.stats.accepted_tokens > 10


def test_guesses_come_from_a_rows_own_text_and_a_full_batch_makes_none(model):
    looping = {
        "suppress_tokens": list(range(3, zoo.VOCAB)),
        "max_new_tokens": 40,
        "eos_token_id": None,
    }
    output = continuous(
        model, PROMPTS[:1], prompt_lookup_num_tokens=3, allow_fallback=False, **looping
    )
    assert (
        completions(output) == alone(model, PROMPTS[:1], **looping)
        and output.stats.decode_steps < 30
    )
    for rows in (MAX_ROWS, MAX_ROWS + 1):
        batch = continuous(
            model, make_prompts(*[3] * rows), max_batch_size=rows, drafts=True, **looping
        )
        assert bool(batch.stats.drafted_tokens) == (rows == MAX_ROWS)


def jobs_of(prompt, *answers):
    return [
        make_job(i, tuple(prompt), 99, Rules(may_draft=True), tokens=list(one))
        for i, one in enumerate(answers)
    ]


def test_the_longest_match_wins_and_another_sample_counts():
    drafter, (job, sibling) = (
        Drafter(),
        jobs_of([1, 2, 3, 4, 9, 4, 8], [20, 21, 22, 23], range(20, 40)),
    )
    drafter.expect([job, sibling, other := jobs_of([5], range(20, 25))[0]])
    assert drafter.propose([job], 99, None)[job][:3] == [24, 25, 26]
    job.tokens = [*job.tokens, 1, 2, 3, 4]
    assert drafter.propose([job], 99, None)[job][0] == 9 and not drafter.propose([other], 99, None)


def test_a_row_whose_guesses_fail_stops_guessing():
    drafter, (job,), draw = Drafter(), jobs_of(range(50), []), random.Random(0)
    drafter.expect([job])
    counts = []
    for _ in range(60):
        job.tokens.append(draw.randrange(50))
        counts.append(len(drafter.propose([job], 99, None)))
    assert sum(counts[:5]) >= 3 and sum(counts[30:]) <= 8


def test_finding_a_guess_costs_the_same_for_any_length():
    def lines(length):
        drafter, (job,), seen = Drafter(), jobs_of([*range(7)] * (length // 7), [0]), []
        drafter.expect([job])
        drafter.propose([job], 99, None)
        job.tokens.append(1)
        traced(lambda: drafter.propose([job], 99, None), seen.append)
        return len(seen)

    assert lines(70) == lines(7000)
