"""Beam search with refill, against stock on each prompt alone."""

import pytest
import torch
import zoo
import zoo_media
from helpers import make_prompts, pad
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_cb
from hf_cb.scheduling import sizing

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS = make_prompts(3, 20, 1, 9, 9)
EOS = {"eos_token_id": list(range(3, 10)), "pad_token_id": 1}


def assert_beams_as_alone(model, rows, batch=None, ours=None, **options):
    """`rows` are each prompt's inputs."""
    options = {"num_beams": 3, "max_new_tokens": 9, "output_scores": True} | options
    options["return_dict_in_generate"] = True
    ours = {"strategy": "continuous", "allow_fallback": False, "max_batch_size": 7} | (ours or {})
    output = model.generate(**batch, **options, **ours)
    beams, copies = options["num_beams"], options.get("num_return_sequences", 1)
    start = output.sequences.shape[1] - output.beam_indices.shape[1]
    for number, row in enumerate(rows):
        stock, own = model.generate(**row, **options), slice(number * copies, (number + 1) * copies)
        steps = stock.beam_indices.shape[1]
        assert output.sequences[own, start : start + steps].equal(stock.sequences[:, -steps:]), (
            number
        )
        shifted = stock.beam_indices + number * beams * (stock.beam_indices >= 0)
        assert (
            output.beam_indices[own, :steps].equal(shifted)
            and (output.beam_indices[own, steps:] == -1).all()
        )
        torch.testing.assert_close(
            output.sequences_scores[own], stock.sequences_scores, atol=1e-3, rtol=1e-4
        )
        for step, scores in enumerate(stock.scores[:2]):
            torch.testing.assert_close(
                output.scores[step][number * beams], scores[0], atol=2e-3, rtol=1e-3
            )
    return output


def on_text(model, prompts=PROMPTS, **options):
    return assert_beams_as_alone(
        model, [pad([prompt]) for prompt in prompts], pad(prompts), **options
    )


@pytest.mark.core
@pytest.mark.sample(6)
@pytest.mark.parametrize(
    "kind", "llama gemma3_text gpt2 bloom qwen3_5_text bamba lfm2 zaya qwen4_text".split()
)
def test_causal_and_hybrid_models(kind, either_path):
    if kind not in zoo.MODEL_TYPES:
        pytest.skip("this transformers does not have it")
    stats = on_text(zoo.tiny_model(kind), max_new_tokens=14, **EOS).stats
    assert stats.prefill_tokens == sum(map(len, PROMPTS)) and stats.peak_batch_size == 6


@pytest.mark.sample(6)
@pytest.mark.parametrize(
    "options",
    [
        {"length_penalty": 3.0, "early_stopping": False},
        {"length_penalty": -1.0, "early_stopping": True, "num_return_sequences": 3},
        {"early_stopping": "never", "num_return_sequences": 2},
        {
            "no_repeat_ngram_size": 1,
            "repetition_penalty": 1.3,
            "min_new_tokens": 4,
            "forced_eos_token_id": 3,
        },
        {
            "eos_token_id": [3, 4, 5],
            "sequence_bias": [[[token], 9.0] for token in (3, 4, 5)],
            "length_penalty": 5.0,
        },
        {"eos_token_id": None, "num_beams": 8},
        {
            "pad_token_id": 0,
            "num_return_sequences": 3,
            "ours": {"prefill_chunk_size": 4, "keep_cache": True},
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options, model, either_path):
    on_text(model, **EOS | options)


def test_stop_strings_and_embeddings(model, tokenizer):
    output = on_text(model, stop_strings=["a", "b"], tokenizer=tokenizer, **EOS)
    assert "stop" in output.finish_reasons

    def embedded(prompts):
        batch = pad(prompts)
        return {"inputs_embeds": model.get_input_embeddings()(batch.pop("input_ids")), **batch}

    assert_beams_as_alone(model, [embedded([one]) for one in PROMPTS], embedded(PROMPTS), **EOS)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_beams_that_outgrow_the_strip(kind, either_path, monkeypatch):
    monkeypatch.setattr(sizing, "MAX_COLUMNS", 8)
    on_text(zoo.tiny_model(kind), PROMPTS[:3], max_new_tokens=30, eos_token_id=None)


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    "kind", "t5 bart marian pegasus m2m_100 moonshine llava qwen2_vl qwen3_5 gemma3".split()
)
def test_encoders_speech_and_images(kind, either_path):
    model = zoo_media.tiny_model(kind)
    rows = zoo_media.rows(model)[:4]
    assert_beams_as_alone(model, rows, zoo_media.collate(model, rows))


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), torch.OutOfMemoryError("out of memory")], ids=repr
)
@pytest.mark.parametrize("kind", ["llama", "zaya"])
def test_requests_among_others_and_through_faults(kind, error, watch):
    model, done = zoo.tiny_model(kind), {}
    passes = watch(model).fail(error, lambda one: one.number in (9, 12, 15))
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=8, max_batch_size=8, **EOS)
    for number, prompt in enumerate(PROMPTS):
        generator.submit(hf_cb.Request(prompt, num_beams=1 + number % 3, top_logprobs=2))
    while len(done) < len(PROMPTS):
        try:
            done |= {u.id: u.completion for u in generator.step() if u.completion}
        except KeyboardInterrupt:
            continue
    assert len(passes.failed) >= 2
    for number, prompt in enumerate(PROMPTS):
        stock = model.generate(**pad([prompt]), num_beams=1 + number % 3, max_new_tokens=8, **EOS)
        assert done[number].tokens == stock[0, len(prompt) :].tolist()
        logprobs = model(stock[:, :-1]).logits[0, len(prompt) - 1 :].log_softmax(-1)
        expected = logprobs[range(len(logprobs)), done[number].tokens].tolist()
        assert done[number].logprobs == pytest.approx(expected, abs=1e-3)
        assert done[number].top_tokens == logprobs.topk(2).indices.tolist()


def test_a_cancelled_search_frees_all_its_rows(model):
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request(PROMPTS[0], num_beams=4, max_new_tokens=50))
    generator.submit(hf_cb.Request(PROMPTS[1], drafts=False))
    assert [[update.id for update in generator.step()] for _ in "12"] == [
        [1],
        [1],
    ] and generator.cancel(0)
    done = {u.id: u.completion for updates in iter(generator.step, []) for u in updates}
    assert (done[0].finish_reason, done[0].tokens) == ("cancelled", [])
    assert generator.stats.computed_tokens == 2 * 4 + 6


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"logits_processor": [lambda ids, scores: scores]}], ids=list
)
def test_other_searches_go_to_stock(options, model):
    call = pad(PROMPTS) | {"num_beams": 2, "max_new_tokens": 4} | options
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="num_beams=1"):
        output = model.generate(**call, strategy="continuous")
    torch.manual_seed(0)
    assert output.equal(model.generate(**call))


@pytest.mark.slow
def test_flan_t5(either_path):
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    asked = [
        "Translate to German: The goat ate my hat.",
        "Name three fruits.",
        "Why is the sky blue?",
    ]
    rows = [tokenizer([text], return_tensors="pt") for text in asked]
    batch = tokenizer(asked, return_tensors="pt", padding=True)
    assert_beams_as_alone(model, rows, batch, num_beams=4, max_new_tokens=24)
