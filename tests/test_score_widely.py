"""Scores and `top_logprobs` against a plain forward pass: every family, random sharing, odd input."""

import copy
import random

import architectures
import numpy as np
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
    tensor,
)
from test_architectures import RUNNER_OF
from test_sharing import with_small_steps
from texts import FAMILIES, text_model

import hf_cb
from hf_cb.scheduling import sizing

pytestmark = pytest.mark.filterwarnings("ignore:strategy='continuous' falls back")
SAMPLE = "gpt2 gpt_oss deepseek_v3 gemma3n_text llama4_text mpt jamba qwen3_next minimax rwkv roberta".split()

LONG, SHORT, *ANSWERS = make_prompts(28, 1, 1, 2, 11)
# Windows of 8 are crossed, in contexts and in continuations. One pair is another cut elsewhere.
PAIRS = [(context, answer) for context in (LONG, SHORT) for answer in ANSWERS]
PAIRS += [(LONG[:20], LONG[20:]), (LONG[:24], [5, 6]), (LONG, ANSWERS[2])]


def pytest_generate_tests(metafunc):
    if "any_kind" in metafunc.fixturenames:
        every = [kind for kind in zoo.MODEL_TYPES if kind not in architectures.UNBUILDABLE]
        metafunc.parametrize(
            "any_kind", every if metafunc.config.getoption("everything") else SAMPLE
        )


@torch.no_grad()
def plain(model, context, tokens):
    """The last token is left out, so that a model which looks ahead cannot see it."""
    logits = model(tensor([context + tokens[:-1]]), use_cache=False).logits
    return logits[0, len(context) - 1 :].float().log_softmax(-1)


def assert_marks(logprobs, tokens, own, top_tokens, top_values):
    """Tokens at a near-tie may come in either order, so they are judged by their values."""
    close = {"atol": 1e-3, "rtol": 0}
    torch.testing.assert_close(tensor(own), logprobs[range(len(tokens)), tokens], **close)
    best = logprobs.topk(len(top_tokens[0])).values
    torch.testing.assert_close(tensor(top_values), best, **close)
    torch.testing.assert_close(logprobs.gather(1, tensor(top_tokens)), best, **close)
    assert all(len(set(row)) == len(row) for row in top_tokens)


def checked(model, pairs, generator=None, reference=None, **options):
    """Returns the stats."""
    generator = generator or hf_cb.ContinuousBatchGenerator(model, **options)
    for (context, tokens), score in zip(pairs, generator.score(pairs, 2), strict=True):
        logprobs = plain(reference or model, context, tokens)
        assert score.tokens == tokens
        assert_marks(logprobs, tokens, score.logprobs, score.top_tokens, score.top_logprobs)
        best = [top[0] for top in score.top_tokens]
        assert score.is_greedy == [a == b for a, b in zip(tokens, best, strict=True)]
    return generator.stats


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("error:the accelerator")
def test_every_architecture(any_kind, either_path):
    model = zoo.tiny_model(any_kind)
    stats = checked(model, PAIRS, max_batch_size=3)
    if RUNNER_OF.get(any_kind) == "packed":
        assert stats.prefill_tokens < sum(len(a + b) for a, b in PAIRS) / 2


def random_pairs(draw, count):
    """Cuts of a few texts that branch, so that one pair's continuation is another's context."""
    texts = make_prompts(70, seed=draw.random())
    for text in make_prompts(40, 40, seed=draw.random()):
        texts.append(draw.choice(texts)[: draw.choice([1, 17, 40])] + text)
    pairs = []
    for _ in range(count):
        text, cut = draw.choice(texts), draw.choice([1, 2, 16, 17, 18, 33, 40])
        tokens = text[cut : cut + draw.choice([1, 1, 2, 3, 30])]
        pairs.append((text[:cut], [*tokens[:-1], draw.choice([tokens[-1], zoo.PAD])]))
    return pairs


@pytest.mark.sample(1)
@pytest.mark.core
@pytest.mark.parametrize("seed", range(20))
def test_random_sharing_limits_and_turns(seed, monkeypatch):
    draw = random.Random(seed)
    model = zoo.tiny_model(["llama", "gemma3_text", "lfm2", "bamba", "bloom"][seed % 5])
    monkeypatch.setenv("HF_CB_ACCELERATORS", draw.choice(["off", "always"]))
    monkeypatch.setattr("hf_cb.engine.workspace.MIN_SCORED", draw.choice([1, 5, 256]))
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([12, 512]))
    if draw.random() < 0.3:
        monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 700_000)
    options = {"max_batch_size": draw.choice([1, 3, None]), "keep_cache": draw.random() < 0.5}
    options["prefill_chunk_size"] = draw.choice([None, 3, 16])
    pairs = random_pairs(draw, 12)
    checked(model, pairs[:8], **options)
    prompts = [context + tokens for context, tokens in pairs[2:5]]
    output = continuous(model, prompts, max_new_tokens=3, **options)
    assert completions(output) == alone(model, prompts, 3)
    checked(model, [*pairs[4:], (prompts[0], completions(output)[0])], **options)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_kept_contexts_serve_a_later_call_until_a_weight_changes(kind):
    model, (context,) = zoo.tiny_model(kind), make_prompts(90)
    pairs = [(context, answer) for answer in ANSWERS]
    checked(model, pairs, keep_cache=True)
    assert checked(model, pairs, keep_cache=True).prefill_tokens < 60
    model.get_input_embeddings().weight.data[context[3]] *= 2
    assert checked(model, pairs, keep_cache=True).prefill_tokens > 90


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_model_whose_single_steps_have_another_formula(chunk):
    checked(with_small_steps("zamba2"), PAIRS, prefill_chunk_size=chunk)


@pytest.mark.parametrize("rope", ["dynamic", "longrope"])
def test_a_rope_that_depends_on_the_length(rope):
    config = shared_model("llama").config.to_dict() | {"max_position_embeddings": 29}
    config["rope_parameters"] |= {"rope_type": rope, "factor": 4.0}
    if rope == "longrope":
        factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        config["rope_parameters"] |= factors | {"original_max_position_embeddings": 29}
    model = zoo.model_class("llama")(type(shared_model("llama").config)(**config)).eval()
    model.load_state_dict(shared_model("llama").state_dict())

    def fresh(*arguments, **options):  # stock's dynamic RoPE remembers its longest input
        return copy.deepcopy(untouched)(*arguments, **options)

    untouched = copy.deepcopy(model)
    checked(model, PAIRS, reference=fresh)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("failing", [1, 3])
def test_running_out_of_memory_loses_no_mark(kind, failing, watch):
    model = shared_model(kind)
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number == failing)
    assert checked(model, PAIRS, prefill_chunk_size=16).out_of_memory_count == 1


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.3, "top_k": 2, "repetition_penalty": 2.0},
        {"max_new_tokens": 1, "eos_token_id": list(range(100)), "suppress_tokens": ANSWERS[2]},
        {"num_beams": 2},
        {"max_time": 1e-9},
    ],
)
def test_options_of_decoding_do_not_touch_a_score(model, options):
    assert checked(model, PAIRS, **options).runner == "packed"


def test_a_model_in_training_is_scored_without_dropout_and_left_as_it_was():
    model = zoo.tiny_model("gpt2").train()
    before, state = snapshot(model), torch.get_rng_state()
    checked(model, PAIRS, reference=shared_model("gpt2"))
    assert snapshot(model) == before and torch.get_rng_state().equal(state)


def test_an_adapter_counts_while_it_is_on():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(zoo.tiny_model("llama"), config).eval()
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True)
    checked(model, PAIRS, generator)
    with model.disable_adapter():
        checked(model, PAIRS, generator, reference=shared_model("llama"))


@pytest.mark.parametrize("keep_cache", [False, True])
def test_scoring_between_two_steps_disturbs_no_request(keep_cache):
    model, tokens = zoo.tiny_model("llama"), []
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3, keep_cache=keep_cache)
    generator.submit(hf_cb.Request(LONG))
    while updates := generator.step():
        tokens.append(updates[0].token)
        checked(model, PAIRS[:3], generator)
    assert [tokens] == alone(model, [LONG], 3)


@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2", "bart"])
@pytest.mark.parametrize("copies", [1, 2])
def test_the_likeliest_tokens_of_a_sample_are_those_of_its_score(kind, copies, either_path):
    model, prompts = shared_model(kind), [LONG, SHORT, LONG[:20]]
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 9, "repetition_penalty": 1.5}
    options |= {"eos_token_id": list(range(3, 12)), "num_return_sequences": copies}
    output = continuous(model, prompts, top_logprobs=zoo.VOCAB, output_logprobs=True, **options)
    assert output.sequences.equal(continuous(model, prompts, **options).sequences)
    for row, tokens in enumerate(completions(output)):
        tables = output.logprobs, output.top_tokens, output.top_logprobs
        marks = [table[row, : len(tokens)].tolist() for table in tables]
        assert_marks(plain(model, prompts[row // copies], tokens), tokens, *marks)


@pytest.mark.parametrize("family", ["byte-level", "byte fallback", "unigram", "python"])
@pytest.mark.parametrize(
    "pair", [("a cat", " sat."), ("a ca", "t, a goat"), ("a cat ", "ate"), ("caf", "é!")]
)
def test_a_text_is_scored_whole_and_nothing_else_is(family, pair):
    tokenizer = FAMILIES[family]()
    generator = hf_cb.ContinuousBatchGenerator(text_model(), tokenizer)
    (score,), context = generator.score([pair]), tokenizer.encode(pair[0])
    # A token that spans the two may count as the continuation's.
    (start,) = [
        s for s in (context, context[:-1]) if generator.score([(s, score.tokens)]) == [score]
    ]
    read, whole = start + score.tokens, tokenizer.encode("".join(pair))
    assert len({tokenizer.decode(ids, skip_special_tokens=True) for ids in (read, whole)}) == 1


@pytest.mark.parametrize("convert", [tuple, tensor, np.array])
def test_ids_in_any_flat_container(model, convert):
    generator = hf_cb.ContinuousBatchGenerator(model)
    pairs = ([convert(context), convert(tokens)] for context, tokens in PAIRS)
    assert generator.score(pairs) == generator.score(PAIRS) and generator.score([]) == []


@pytest.mark.parametrize(
    ("pairs", "top", "message"),
    [
        ([([3], [-100])], None, "pair 0 has token id -100"),
        ([([3.5], [4])], None, "pair 0 needs"),
        ([([3], None)], None, "pair 0 needs"),
        ([([3], 4)], None, "pair 0 needs"),
        ([(b"ab", b"c")], None, "pair 0 needs"),
        ([([3], "c")], None, "pair 0 needs"),
        ([([3], [4], [5])], None, "pair 0 must be"),
        ([{"context": [3], "continuation": [4]}], None, "pair 0 must be"),
        (("a", "b"), None, "pair 0 must be"),
        (([3, 4], [5, 6]), None, "pair 0 needs"),
        ([("a", "")], None, "continuation of pair 0 is empty"),
        ([([3] * 250, [4] * 8)], None, "takes 257 positions, but the model has only 256"),
        ([([3], [4])], 1.5, "`top_logprobs` must be an integer"),
        ([([3], [4])], True, "`top_logprobs` must be an integer"),
        ([([3], [4])], zoo.VOCAB + 1, "only 128 tokens"),
    ],
)
def test_bad_input_is_named_before_any_pass(pairs, top, message, tokenizer, watch):
    model = shared_model("gpt2")
    passes = watch(model)
    generator = hf_cb.ContinuousBatchGenerator(model, tokenizer)
    with pytest.raises(ValueError, match=message):
        generator.score(pairs, top)
    assert not passes
    checked(model, [([3] * 250, [4] * 7)], generator)  # the last that fits
    assert passes


def test_a_fallback_can_be_forbidden():
    generator = hf_cb.ContinuousBatchGenerator(shared_model("bart"), allow_fallback=False)
    with pytest.raises(ValueError, match="allow_fallback"):
        generator.score(PAIRS)
