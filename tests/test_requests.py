"""ContinuousBatchGenerator's request interface."""

import gc
import itertools

import pytest
import torch
import zoo
from helpers import (
    alone,
    completions,
    continuous,
    make_prompts,
    shared_model,
    snapshot,
    teacher_forced,
    tensor,
)
from transformers import GenerationConfig

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.core.job import Job

PROMPTS = make_prompts(4, 9, 2, 7, 5)
BUDGETS = [7, 6, 1, 2, 4]


def requests():
    return [
        Request(prompt, max_new_tokens=budget)
        for prompt, budget in zip(PROMPTS, BUDGETS, strict=True)
    ]


def drain(generator):
    return [update for updates in iter(generator.step, []) for update in updates]


@pytest.mark.parametrize("kind", ["llama", "lfm2", "bart"])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_run_as_they_finish_and_in_order(kind):
    model = shared_model(kind)
    generator, expected = (
        ContinuousBatchGenerator(model, max_batch_size=2),
        alone(model, PROMPTS, BUDGETS),
    )
    assert [(c.id, c.tokens) for c in generator.run(requests(), ordered=True)] == list(
        enumerate(expected)
    )
    done = list(generator.run(iter(requests())))
    assert done[0].id == 3 and {c.id: c.tokens for c in done} == dict(enumerate(expected))
    assert generator.stats.generated_tokens == 20 and list(generator.run([])) == []


@pytest.mark.sample(1)
@pytest.mark.parametrize("ordered", [False, True])
def test_an_endless_stream_in_bounded_memory(model, ordered):
    read = itertools.count()
    stream = (
        Request([3 + next(read) % 100, 4], max_new_tokens=1 + 3 * (i % 9 == 0))
        for i in itertools.count()
    )
    running = ContinuousBatchGenerator(model, max_batch_size=8).run(stream, ordered)
    assert len({completion.id for completion in itertools.islice(running, 1500)}) == 1500
    gc.collect()
    assert next(read) < 1500 + 100 and sum(type(thing) is Job for thing in gc.get_objects()) < 200


def test_each_request_has_its_own_settings(model, tokenizer):
    stop = tokenizer.decode(alone(model, PROMPTS, 3)[3][2])
    own = [
        {"do_sample": True, "temperature": 0.7, "seed": 1},
        {"do_sample": True, "top_k": 3, "seed": 1, "max_new_tokens": 3},
        {"repetition_penalty": 2.0},
        {"stop_strings": [stop]},
        {
            "logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)],
            "stopping_criteria": [lambda ids, _: ids.shape[1] > 8],
        },
    ]
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=6, allow_fallback=False)
    done = list(
        generator.run(
            [Request(p, **options) for p, options in zip(PROMPTS, own, strict=True)], ordered=True
        )
    )
    for prompt, options, completion in zip(PROMPTS, own, done, strict=True):
        single = continuous(model, [prompt], tokenizer=tokenizer, **{"max_new_tokens": 6} | options)
        assert [completion.tokens] == completions(single)
        expected = teacher_forced(model, prompt, completion.tokens, options.get("temperature", 1.0))
        torch.testing.assert_close(tensor(completion.logprobs), expected, atol=1e-3, rtol=0)
    assert [c.finish_reason for c in done] == ["length"] * 3 + [
        "stop"
    ] * 2 and generator.stats.peak_batch_size == 5


def test_a_default_seed_gives_the_flags_samples(model):
    settings = {"do_sample": True, "seed": 9, "max_new_tokens": 5}
    done = ContinuousBatchGenerator(model, **settings).run(map(Request, PROMPTS), ordered=True)
    assert [c.tokens for c in done] == completions(continuous(model, PROMPTS, **settings))


def test_stepping_streams_tokens_and_leaves_the_model_free(model):
    generator, before = ContinuousBatchGenerator(model, max_batch_size=2), snapshot(model)
    ids = [generator.submit(request) for request in requests()]
    updates = generator.step()
    assert snapshot(model) == before
    expected = alone(model, PROMPTS, BUDGETS)
    updates += drain(generator)
    assert [[u.token for u in updates if u.id == id] for id in ids] == expected
    assert {u.id: u.completion.tokens for u in updates if u.completion} == dict(enumerate(expected))


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_prompt_longer_than_the_front_does_not_starve(kind):
    model, (short, long) = shared_model(kind), make_prompts(2, 60)
    generator = ContinuousBatchGenerator(model, max_batch_size=2, max_new_tokens=4)
    generator.submit(Request(short, id="first", max_new_tokens=12))
    updates = generator.step()
    generator.submit(Request(long, id="long"))
    for _ in range(4):
        updates += generator.step()
        generator.submit(Request(short))
    assert next(u.completion.tokens for u in updates if u.completion) == alone(model, [long], 4)[0]
    assert [u.token for u in updates + drain(generator) if u.id == "first"] == alone(
        model, [short], 12
    )[0]


def test_submitting_from_the_loop_of_a_run(model):
    generator, turns = ContinuousBatchGenerator(model, max_new_tokens=3), {}
    for completion in generator.run(
        [Request(PROMPTS[0], id="ask"), Request(PROMPTS[1], max_new_tokens=9)]
    ):
        turns[completion.id] = completion.tokens
        if completion.id == "ask":
            generator.submit(Request([*PROMPTS[0], *completion.tokens, 50], id="after the tool"))
    assert list(turns) == ["ask", "after the tool", 1]
    assert [turns["after the tool"]] == alone(model, [[*PROMPTS[0], *turns["ask"], 50]], 3)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_cancel(kind):
    model = shared_model(kind)
    generator, expected = (
        ContinuousBatchGenerator(model, max_batch_size=2),
        alone(model, PROMPTS, BUDGETS),
    )
    for request in requests():
        generator.submit(request)
    assert generator.cancel(4)  # not yet queued
    updates = generator.step()
    assert generator.cancel(1) and generator.cancel(2)  # running, and waiting
    assert not generator.cancel(1) and not generator.cancel("unknown")
    done = {u.id: u for u in updates + drain(generator) if u.completion}
    assert [done[i].completion.tokens for i in range(5)] == [
        expected[0],
        expected[1][:1],
        [],
        expected[3],
        [],
    ]
    assert all(
        done[i].completion.finish_reason == "cancelled" and done[i].token is None for i in (1, 2, 4)
    )


def broken(*_):
    raise KeyError("grammar")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request([]), "empty"),
        (Request([999]), "token id 999"),
        (Request("text"), "token ids"),
        (Request(torch.ones(1, 3, dtype=torch.long)), "flat list"),
        (Request([4], max_new_tokens=0), "max_new_tokens"),
        (Request([4], temprature=1.0), "temprature"),
        (Request([4], num_beams=2, do_sample=True), "num_beams"),
        (Request([4], max_batch_size=2), "max_batch_size"),
        (Request([4], do_sample=True, num_return_sequences=2), "num_return_sequences"),
        (Request([4], do_sample=True, top_p=-1.0), "top_p"),
        (Request([4], id=0), "ids must differ"),
        ([4, 5], "hf_cb.Request"),
        (Request([4], logits_processor=[broken]), "grammar"),
        (Request([4], stopping_criteria=[broken]), "grammar"),
    ],
)
def test_one_bad_request_fails_alone(model, bad, message):
    good, generator = requests(), ContinuousBatchGenerator(model, max_new_tokens=3)
    done = list(generator.run([good[0], bad, *good[1:]], ordered=True))
    failed = done.pop(1)
    assert failed.finish_reason == "error" and message in failed.error
    assert [completion.tokens for completion in done] == alone(model, PROMPTS, BUDGETS)


def test_submit_raises_at_once(model):
    generator = ContinuousBatchGenerator(model)
    with pytest.raises(ValueError, match="token id 999"):
        generator.submit(Request([999]))
    assert generator.step() == []
    with pytest.raises(ValueError, match="hashable"):
        Request([4], id=[1])


def test_bad_defaults(model):
    with pytest.raises(ValueError, match="max_batch_size"):
        ContinuousBatchGenerator(model, max_batch_size=0)
    with pytest.raises(ValueError, match="transformers model"):
        ContinuousBatchGenerator("gpt2")
    with pytest.raises(ValueError, match="each Request its own"):
        ContinuousBatchGenerator(model, logits_processor=[broken]).submit(Request([4]))


@pytest.mark.core
def test_a_generation_config_as_a_requests_option(model):
    request = Request(
        PROMPTS[0],
        generation_config=GenerationConfig(max_new_tokens=2, suppress_tokens=list(range(99))),
    )
    (completion,) = ContinuousBatchGenerator(model).run([request])
    assert len(completion.tokens) == 2 and min(completion.tokens) >= 99


def test_stepping_goes_on_after_an_interruption(watch):
    model = zoo.tiny_model("llama")
    generator = ContinuousBatchGenerator(model, max_batch_size=2)
    for request in requests():
        generator.submit(request)
    updates = generator.step()
    watch(model).fail_next(KeyError())
    with pytest.raises(KeyError):
        generator.step()
    done = {u.id: u.completion.tokens for u in updates + drain(generator) if u.completion}
    assert done == dict(enumerate(alone(model, PROMPTS, BUDGETS)))


def test_reset_and_new_weights(either_path):
    model = zoo.tiny_model("llama")
    generator = ContinuousBatchGenerator(model, max_new_tokens=4)
    unfinished = generator.run(requests())
    next(unfinished)
    with pytest.raises(ValueError, match="still open"):
        next(generator.run([]))
    generator.reset()
    assert generator.step() == []
    model.lm_head.weight.data.neg_()
    generator.submit(Request(PROMPTS[0]))
    unfinished.close()
    assert [[update.token for update in drain(generator)]] == alone(model, PROMPTS[:1], 4)


def test_special_tokens_in_the_text_and_salts(model, tokenizer):
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=2, logit_bias={1: 100})
    (prompt,) = make_prompts(40)
    asked = [Request(prompt, skip_special_tokens=False, cache_salt=salt) for salt in "aab"]
    assert [done.text for done in generator.run([*asked, Request(prompt)], ordered=True)] == [
        "<bos><bos>"
    ] * 3 + [""]
    assert generator.stats.prefill_tokens == 3 * 40
    for bad in ({"cache_salt": 1}, {"skip_special_tokens": "no"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            generator.submit(Request(prompt, **bad))
