"""Every option of generate: honoured as on each prompt alone, or left to stock."""

import inspect
import random

import pytest
import torch
import zoo
from helpers import (
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_prompts,
    pad,
    shared_model,
    tensor,
)
from transformers import (
    GenerationConfig,
    GenerationMixin,
    SynthIDTextWatermarkingConfig,
    TextIteratorStreamer,
    WatermarkingConfig,
)
from transformers.generation import logits_process

from hf_cb.api import options

pytestmark = pytest.mark.core
PROMPTS = make_prompts(12, 1, 7, 3, 2, 7)
BUDGETS = [6, 9, 4, 10, 8, 1]
EOS = list(range(3, 20))

GREEDY = {
    "repetition_penalty": 1.3,
    "encoder_repetition_penalty": 3.0,
    "no_repeat_ngram_size": 1,
    "encoder_no_repeat_ngram_size": 1,
    "min_new_tokens": 4,
    "min_length": 8,
    "bad_words_ids": [[token] for token in range(20, 50)]
    + [[a, b] for a in range(50, 128) for b in (60, 70, 80)],
    "sequence_bias": [[[60], 2.0], [[60, 61], 9.0], [[60, 61, 62], 9.0]],
    "suppress_tokens": list(range(90, 128)),
    "begin_suppress_tokens": list(range(50, 90)),
    "forced_bos_token_id": 77,
    "forced_eos_token_id": 5,
    "exponential_decay_length_penalty": (2, 1.5),
    "renormalize_logits": True,
    "remove_invalid_values": True,
    "guidance_scale": 1.5,
    "watermarking_config": WatermarkingConfig(context_width=2, bias=3.0),
}
SAMPLING = {
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.8,
    "min_p": 0.1,
    "top_h": 0.6,
    "typical_p": 0.7,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.05,
}


def test_every_field_and_argument_is_classified_once():
    groups = [options.HONOURED, options.WITHOUT_EFFECT, options.FOR_STOCK]
    for field in vars(GenerationConfig()):
        assert field.startswith("_") or sum(field in group for group in groups) == 1, field
    arguments = set(inspect.signature(GenerationMixin.generate).parameters) - {"self", "kwargs"}
    assert arguments <= options.HONOURED_ARGUMENTS | set(options.STOCK_ARGUMENTS)


def test_unknown_options_are_not_ignored(model):
    with pytest.warns(UserWarning, match="max_batch_sise"):
        continuous(
            model, PROMPTS, generation_config=GenerationConfig(max_batch_sise=2, max_new_tokens=1)
        )


@pytest.mark.parametrize("name", GREEDY)
def test_each_processor_counts_from_its_rows_own_start(model, name):
    output = assert_as_alone(model, PROMPTS, BUDGETS, eos_token_id=EOS, **{name: GREEDY[name]})
    assert output.stats.fallback_reason is None and output.stats.peak_batch_size == 2


@pytest.mark.sample(7)
@pytest.mark.parametrize("seed", range(25))
def test_random_combinations(model, seed):
    draw = random.Random(seed)
    chosen = {name: GREEDY[name] for name in draw.sample(sorted(GREEDY), draw.randint(2, 6))}
    if "no_repeat_ngram_size" in chosen:
        chosen["no_repeat_ngram_size"] = draw.randint(1, 3)
    prompts = [[draw.randrange(58, 64) for _ in range(draw.randint(1, 9))] for _ in range(5)]
    budgets = [draw.randint(1, 9) for _ in prompts]
    # In transformers 5.17, a length penalty on a banned EOS makes stock's own score NaN.
    equal_nan = "exponential_decay_length_penalty" in chosen
    assert_as_alone(
        model, prompts, budgets, draw.randint(1, 4), equal_nan=equal_nan, eos_token_id=EOS, **chosen
    )


@pytest.mark.parametrize("seed", range(16))
def test_sampling_scores_are_stocks_for_the_same_tokens(model, seed):
    """Stock is made to take our tokens, after its own processors have run, and must then show the same scores."""
    draw = random.Random(seed)
    names = [sorted(SAMPLING)[seed % len(SAMPLING)], *draw.sample(sorted(SAMPLING), seed // 8 * 2)]
    chosen = {name: SAMPLING[name] for name in names} | {"do_sample": True, "output_scores": True}
    chosen |= {
        name: GREEDY[name]
        for name in draw.sample(["repetition_penalty", "suppress_tokens", "min_length"], 1)
    }
    output = continuous(model, PROMPTS, max_new_tokens=4, seed=seed, **chosen)
    for row, (prompt, tokens) in enumerate(zip(PROMPTS, completions(output), strict=True)):
        for step, token in enumerate(tokens):
            stock = model.generate(
                **pad([prompt + tokens[:step]]),
                max_new_tokens=1,
                return_dict_in_generate=True,
                **chosen,
            )
            torch.testing.assert_close(
                output.scores[step][row], stock.scores[0][0], atol=1e-3, rtol=0
            )
            assert stock.scores[0][0, token].isfinite()


def test_synthid_watermark_keeps_state_by_row(model):
    config = SynthIDTextWatermarkingConfig(ngram_len=3, keys=[5, 11, 17])
    assert_as_alone(model, PROMPTS, BUDGETS, watermarking_config=config)


def test_processors_stay_batched(model, monkeypatch):
    sizes = []
    for kind in (
        logits_process.RepetitionPenaltyLogitsProcessor,
        logits_process.MinNewTokensLengthLogitsProcessor,
    ):
        original = kind.__call__
        monkeypatch.setattr(
            kind,
            "__call__",
            lambda p, ids, s, call=original: sizes.append(len(s)) or call(p, ids, s),
        )
    continuous(
        model,
        PROMPTS,
        max_new_tokens=3,
        max_batch_size=6,
        repetition_penalty=1.2,
        min_new_tokens=3,
        eos_token_id=2,
    )
    assert sizes == [6] * 6


def test_option_set_only_in_the_models_config():
    model = zoo.tiny_model("llama")
    model.generation_config.repetition_penalty = 1.3
    assert_as_alone(model, PROMPTS, 8)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ngrams_of_the_prompt_on_rows_of_any_width(model, size):
    answers = alone(model, PROMPTS, 4)
    prompts = [
        [5],
        *(answer + prompt for answer, prompt in zip(answers, PROMPTS, strict=True)),
        [7, 8] * 4,
    ]
    assert_as_alone(
        model, prompts, 9, 4, encoder_no_repeat_ngram_size=size, encoder_repetition_penalty=4.0
    )


def test_an_id_past_the_logits_is_not_taken_for_padding():
    model = zoo.tiny_model("llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:120].clone())
    model.config.vocab_size = 120
    assert_as_alone(model, [[9, 120], [4, 5, 6, 7, 8]], 3, no_repeat_ngram_size=2)


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_negative_prompts(model, scale):
    negatives, settings = (
        make_prompts(2, 4, 3, seed=5),
        {"guidance_scale": scale, "max_new_tokens": 5},
    )
    padded = pad(negatives)
    given = {
        "negative_prompt_ids": padded["input_ids"],
        "negative_prompt_attention_mask": padded["attention_mask"],
    }
    expected = [
        alone(model, [prompt], negative_prompt_ids=tensor([negative]), **settings)[0]
        for prompt, negative in zip(PROMPTS, negatives, strict=False)
    ]
    assert completions(continuous(model, PROMPTS[:3], **given, **settings)) == expected


@pytest.mark.parametrize("seed", range(6))
def test_stop_strings_across_token_boundaries(model, tokenizer, seed):
    draw = random.Random(seed)
    row = draw.choice([0, 1, 3, 4])
    tokens = [PROMPTS[row][-1], *alone(model, PROMPTS, 6)[row]]
    at = draw.randrange(5)  # at 0, the string begins in the prompt
    string = tokenizer.decode(tokens[at])[-1] + tokenizer.decode(tokens[at + 1])[0]
    output = assert_as_alone(model, PROMPTS, 6, stop_strings=[string], tokenizer=tokenizer)
    assert (
        output.finish_reasons[row] == "stop"
        and output.lengths[row] <= at + 1
        and "length" in output.finish_reasons
    )


def test_max_time(model):
    output = continuous(model, PROMPTS, max_new_tokens=50, max_time=1e-9)
    assert output.finish_reasons == ["time"] * 6 and sorted(output.lengths) == [0, 0, 0, 0, 1, 1]
    assert (
        continuous(model, PROMPTS, max_new_tokens=2, max_time=600.0).finish_reasons
        == ["length"] * 6
    )


@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "jamba", "bart"])
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_inputs_embeds(kind, with_ids):
    model, batch = shared_model(kind), pad(PROMPTS)
    settings = {
        "max_new_tokens": 5,
        "repetition_penalty": 1.5,
        "min_length": 6,
        "eos_token_id": EOS,
    }

    def inputs(batch):
        embeds = {"inputs_embeds": model.get_input_embeddings()(batch["input_ids"]).detach()}
        return embeds | (batch if with_ids else {"attention_mask": batch["attention_mask"]})

    ours = {
        "strategy": "continuous",
        "max_batch_size": 2,
        "prefill_chunk_size": 5,
        "return_dict_in_generate": True,
    }
    output = model.generate(**inputs(batch), **settings, **ours)
    expected = [
        model.generate(**inputs(pad([p])), **settings)[0, len(p) * with_ids :].tolist()
        for p in PROMPTS
    ]
    assert completions(output) == expected
    assert output.sequences.shape[1] == 12 * with_ids + max(output.lengths)


def test_scores_and_logits_in_input_order(model):
    settings = {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5}
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, **settings)
    stock = model.generate(
        **pad(PROMPTS[2:3]), max_new_tokens=4, return_dict_in_generate=True, **settings
    )
    assert len(output.logits) == len(output.scores) == 10
    torch.testing.assert_close(
        torch.stack(output.logits)[:4, 2], torch.cat(stock.logits), atol=1e-4, rtol=0
    )
    assert not torch.stack(output.logits)[4:, 2].any() and not output.scores[0].equal(
        output.logits[0]
    )


def test_streamer(model, tokenizer):
    ours, stock = (TextIteratorStreamer(tokenizer, skip_prompt=True) for _ in range(2))
    continuous(model, PROMPTS[:1], max_new_tokens=9, streamer=ours)
    model.generate(**pad(PROMPTS[:1]), max_new_tokens=9, streamer=stock)
    assert list(ours) == list(stock)
