"""Draws a model, a batch and a few of all the fields of `GenerationConfig`.

Wherever stock gives a result, the flag gives the reference's. `HF_CB_TEST_DRAWS=3000` draws more.
"""

import os
import random

import pytest
import torch
import zoo
from helpers import completions, pad, shared_model
from test_options import GREEDY, SAMPLING
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore")]
DRAWS, TESTS = int(os.environ.get("HF_CB_TEST_DRAWS", 120)), 4
KINDS = ["llama", "llama", "gpt2", "gemma2", "lfm2", "bloom", "bart"]
EOS = list(range(3, 14))
SWITCHES = """do_sample use_mtp token_healing output_attentions output_hidden_states output_scores
    output_logits is_assistant disable_compile low_memory early_stopping return_dict_in_generate""".split()
VALUES = {
    **{name: [value] for name, value in (GREEDY | SAMPLING).items()},
    **{name: [True, True, False] for name in SWITCHES},
    "bad_words_ids": [[[token] for token in range(20, 50)], [[58, 59], [60, 60]]],
    "no_repeat_ngram_size": [1, 2],
    "max_length": [12],
    "max_new_tokens": [1, 7],
    "max_time": [600.0],
    "stop_strings": ["a", ["b", "cd"]],
    "num_beams": [1, 2, 3],
    "num_return_sequences": [1, 2],
    "length_penalty": [0.0, 2.0],
    "use_cache": [False],
    "cache_implementation": ["dynamic", "static", "offloaded", "quantized", "trimmable_static"],
    "cache_config": [{"nbits": 4}],
    "max_cache_len": [40],
    "prefill_chunk_size": [2, 5],
    "pad_token_id": [None, 1, 5],
    "bos_token_id": [1],
    "eos_token_id": [None, 61, list(range(3, 50))],
    "decoder_start_token_id": [1],
    "prompt_lookup_num_tokens": [2],
    "max_matching_ngram_size": [1],
    "assistant_early_exit": [2],
    "num_assistant_tokens": [3],
    "num_assistant_tokens_schedule": ["heuristic"],
    "assistant_confidence_threshold": [0.9],
    "assistant_lookbehind": [3],
    "target_lookbehind": [3],
    "assistant_ensemble_weight": [0.5],
    "speculation_type": ["dflash"],
    "compile_config": [CompileConfig()],
    "continuous_batching_config": [ContinuousBatchingConfig()],
    "penalty_alpha": [0, 0.5],
    "dola_layers": ["high"],
    "diversity_penalty": [1.0],
    "num_beam_groups": [2],
    "constraints": [[]],
    "force_words_ids": [[[4]]],
    "transformers_version": ["5.0"],
}
FIELDS = sorted(name for name in vars(GenerationConfig()) if not name.startswith("_"))


def test_every_field_has_values():
    assert set(FIELDS) <= set(VALUES)


def draw_call(seed):
    draw = random.Random(seed)
    names = [FIELDS[seed % len(FIELDS)], *draw.sample(FIELDS, draw.randint(1, 4))]
    options = {name: draw.choice(VALUES[name]) for name in names}
    if "max_length" not in options:
        options.setdefault("max_new_tokens", 5)
    if options.get("do_sample") or set(SAMPLING) & set(options):
        options |= {"do_sample": True, "top_k": 1}  # our random numbers are not stock's
    if (
        "stop_strings" in options
    ):  # without an EOS token, a stock batch does not pad a row that stops
        options["eos_token_id"] = EOS
    widths = [draw.randint(1, 9) for _ in range(draw.choice([1, 3, 4]))]
    prompts = [[draw.randrange(56, 64) for _ in range(width)] for width in widths]
    ours = {"max_batch_size": draw.choice([None, 2]), "strategy": "continuous"}
    return draw.choice(KINDS), prompts, {"eos_token_id": EOS} | options, ours, draw.random() < 0.3


def check(seed, tokenizer):
    """Returns the runner, or None if stock has no result."""
    kind, prompts, options, ours, in_config = draw_call(seed)
    # Stock changes the model's config for an early exit, and leaves it so if it fails.
    model = (zoo.tiny_model if "assistant_early_exit" in options else shared_model)(kind)
    batch, width = pad(prompts), max(map(len, prompts))

    def call(batch, **more):
        torch.manual_seed(0)
        given = (
            {"generation_config": GenerationConfig(**options | more)}
            if in_config
            else options | more
        )
        return model.generate(**batch, **given, tokenizer=tokenizer)

    try:
        stock = call(batch, return_dict_in_generate=True)
    except Exception:
        return None
    output, plain = call(batch, **ours, return_dict_in_generate=True), call(batch, **ours)
    reason = output.stats.fallback_reason or ""
    if kind != "bart" or "as it came" not in reason:  # without a dict, its padding may come off
        assert output.sequences.equal(getattr(plain, "sequences", plain))
    if output.stats.runner == "stock" and "each width" not in reason:
        assert output.sequences.equal(stock.sequences)
        return "stock"
    budget = (
        {} if "max_new_tokens" in options else {"max_new_tokens": options["max_length"] - width}
    )
    # Stock's own chunks are wrong on some models; ours are not.
    whole = {} if output.stats.runner == "stock" else {"prefill_chunk_size": None}
    copies, rows = options.get("num_return_sequences", 1), completions(output)
    assert output.sequences[::copies, :width].equal(batch["input_ids"])
    for i, prompt in enumerate(prompts):
        one = call(pad([prompt]), **budget, **whole, return_dict_in_generate=True)
        for row, expected in zip(rows[i * copies :], one.sequences.tolist(), strict=False):
            assert row == expected[len(prompt) :][: len(row) if copies > 1 else None]
    return output.stats.runner


@pytest.mark.sample(1)
@pytest.mark.parametrize("part", range(TESTS))
def test_the_flag_gives_the_references_result(part, tokenizer):
    runners = []
    for seed in range(part * DRAWS // TESTS, (part + 1) * DRAWS // TESTS):
        try:
            runners.append(check(seed, tokenizer))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_call(seed)}") from error
    assert {"stock", "packed"} <= set(runners) and runners.count(None) < len(runners) / 2


@pytest.mark.sample(24)
@pytest.mark.parametrize("name", FIELDS)
def test_a_keyword_of_none_gives_stocks_result_or_a_warning(name, recwarn):
    """Unlike `None` in a config, it replaces the default."""
    model, batch = shared_model("llama"), pad([[56, 57, 58, 59, 60, 61]])
    options = {"max_new_tokens": 8, name: None}
    try:
        expected = model.generate(**batch, **options)
    except TypeError:
        pytest.skip("stock has no result")
    output = model.generate(**batch, **options, strategy="continuous")
    assert output.equal(expected) or any(f"`{name}=None`" in str(one.message) for one in recwarn)
