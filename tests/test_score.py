"""`generator.score`, and `top_logprobs`."""

import pytest
import torch
import zoo
import zoo_media
from helpers import completions, continuous, make_prompts, pad, shared_model, tensor
from passes import as_a_librarys

import hf_cb

CONTEXT, OTHER, *ANSWERS = make_prompts(40, 1, 1, 2, 7, 20)
PAIRS = [(context, answer) for answer in ANSWERS for context in (CONTEXT, OTHER, CONTEXT[:30])]


def logprobs_of(model, context, tokens, temperature=1.0):
    with torch.no_grad():
        logits = model(tensor([context + tokens])).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def assert_top(tokens, values, logprobs):
    expected = logprobs.topk(3)
    assert tokens == expected.indices.tolist()
    torch.testing.assert_close(tensor(values), expected.values, atol=1e-3, rtol=0)


def assert_plain(model, pairs, scores):
    for (context, tokens), score in zip(pairs, scores, strict=True):
        logprobs = logprobs_of(model, context, tokens)
        own = logprobs[range(len(tokens)), tokens]
        torch.testing.assert_close(tensor(score.logprobs), own, atol=1e-3, rtol=0)
        assert score.tokens == tokens
        assert score.is_greedy == (logprobs.argmax(-1) == tensor(tokens)).tolist()
        assert_top(score.top_tokens, score.top_logprobs, logprobs)


@pytest.mark.sample(6)
@pytest.mark.core
@pytest.mark.filterwarnings("ignore:strategy='continuous' falls back")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "bloom", "bamba", "mamba", "bart"])
@pytest.mark.parametrize("chunk", [None, 6])
def test_scores_are_those_of_a_plain_pass(kind, chunk, either_path):
    model = shared_model(kind)
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=3, prefill_chunk_size=chunk)
    assert_plain(model, PAIRS, generator.score(PAIRS, top_logprobs=3))


def test_a_greedy_answer_is_greedy(model):
    (answer,) = completions(continuous(model, [CONTEXT], max_new_tokens=5))
    (score,) = hf_cb.ContinuousBatchGenerator(model).score([(CONTEXT, answer)])
    assert (score.is_greedy, score.top_tokens) == ([True] * 5, None)


def test_a_context_is_prefilled_once(model):
    generator = hf_cb.ContinuousBatchGenerator(model)
    generator.score([(CONTEXT, answer) for answer in ANSWERS])
    assert generator.stats.prefill_tokens == len(CONTEXT) - 1 + sum(map(len, ANSWERS))


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_logits_are_held_for_a_bounded_number_of_positions(kind):
    model, rows = zoo.tiny_model(kind), []
    pairs = [(OTHER, answer) for answer in make_prompts(1100, 200, 200, 200)]
    hook = as_a_librarys(lambda _, x, out: rows.append(out[..., 0].numel()))
    model.lm_head.register_forward_hook(hook)
    scores = hf_cb.ContinuousBatchGenerator(model).score(pairs, top_logprobs=3)
    assert max(rows) <= 512
    assert_plain(model, pairs, scores)


def test_a_hook_that_knows_positions_gets_plain_passes():
    model = zoo.tiny_model("llama")

    def steer(module, inputs, output):
        output[:, 24:] += 1

    model.model.layers[1].register_forward_hook(steer)
    generator = hf_cb.ContinuousBatchGenerator(model)
    with pytest.warns(UserWarning, match="each pair gets a forward pass"):
        assert_plain(model, PAIRS, generator.score(PAIRS, top_logprobs=3))
    assert_plain(model, PAIRS[-3:-2], generator.score(PAIRS[-3:-2], top_logprobs=3))


@pytest.mark.core
def test_an_encoder_reads_the_context():
    model = zoo_media.tiny_model("t5")
    (score,) = hf_cb.ContinuousBatchGenerator(model).score([(CONTEXT, ANSWERS[2])])
    loss = model(input_ids=tensor([CONTEXT]), labels=tensor([ANSWERS[2]])).loss
    assert -sum(score.logprobs) / 7 == pytest.approx(loss.item(), abs=1e-4)


def test_strings_are_tokenised_in_their_place(model, tokenizer):
    generator = hf_cb.ContinuousBatchGenerator(model, tokenizer)
    ids = tokenizer.encode("xy:"), tokenizer.encode(" zz")
    assert generator.score([("xy:", " zz")]) == generator.score([ids])


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([], [3]), "context of pair 1 is empty"),
        (([3], []), "continuation of pair 1 is empty"),
        (([3], [4, zoo.VOCAB]), f"pair 1 has token id {zoo.VOCAB}"),
        (("a", "b"), "pair 1 is text, so the generator needs a tokenizer"),
        (([[3]], [4]), "pair 1 needs two strings"),
        ("ab", "pair 1 must be a context and a continuation"),
    ],
)
def test_a_bad_pair_is_named(model, pair, message):
    with pytest.raises(ValueError, match=message):
        hf_cb.ContinuousBatchGenerator(model).score([PAIRS[0], pair])


@pytest.mark.filterwarnings("ignore:strategy='continuous' falls back")
@pytest.mark.parametrize("for_stock", [{}, {"output_attentions": True}])
def test_top_logprobs_of_generate(model, for_stock, either_path):
    prompts, options = make_prompts(9, 3, 5), {"do_sample": True, "temperature": 0.7, "top_k": 2}
    output = continuous(
        model, prompts, max_new_tokens=[4, 6, 2], top_logprobs=3, **options, **for_stock
    )
    assert output.logprobs is None and output.top_tokens.shape == (3, 6, 3)
    for row, (prompt, answer) in enumerate(zip(prompts, completions(output), strict=True)):
        tokens, values = output.top_tokens[row].tolist(), output.top_logprobs[row].tolist()
        end = len(answer)
        assert_top(tokens[:end], values[:end], logprobs_of(model, prompt, answer, 0.7))
        assert tokens[end:] == [[zoo.PAD] * 3] * (6 - end) and not any(map(any, values[end:]))


def test_top_logprobs_of_requests(model):
    requests = [hf_cb.Request(CONTEXT, top_logprobs=count) for count in (3, None, 1)]
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    three, none, one = generator.run(requests, ordered=True)
    assert_top(three.top_tokens, three.top_logprobs, logprobs_of(model, CONTEXT, three.tokens))
    assert none.top_tokens is None and one.top_tokens == [[token] for token in one.tokens]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_logprobs": 2}, "`top_logprobs` needs `return_dict_in_generate=True`"),
        ({"top_logprobs": -1}, "`top_logprobs` must be an integer"),
        ({"top_logprobs": zoo.VOCAB + 1}, f"only {zoo.VOCAB} tokens"),
        (
            {"top_logprobs": 2, "num_beams": 2, "do_sample": True, "return_dict_in_generate": True},
            "cannot honour",
        ),
    ],
)
def test_top_logprobs_is_never_ignored(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**pad([CONTEXT]), strategy="continuous", max_new_tokens=2, **options)
