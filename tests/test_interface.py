"""Registration, where options come from, the layout of the result, and bad arguments."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import zoo
from helpers import alone, completions, continuous, make_prompts, pad, tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

import hf_cb

pytestmark = pytest.mark.core
PROMPTS = make_prompts(15, 3, 8)


def test_a_model_loaded_before_the_import_and_a_pipeline_after(saved_model):
    program = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({saved_model!r})
import hf_cb, sys
assert "transformers.pipelines" not in sys.modules
out = model.generate(torch.tensor([[5, 6]]), strategy="continuous", max_new_tokens=2, return_dict_in_generate=True)
print(out.stats.runner)
hf_cb.unregister()
hf_cb.register()
pipe = transformers.pipeline("text-generation", {saved_model!r}, max_new_tokens=1)
sys.path.append({str(Path(__file__).parent)!r})
from passes import Passes
from pytest import MonkeyPatch
passes = Passes(pipe.model, MonkeyPatch())
pipe([*"abcdefg"], strategy="continuous")
print(len(passes[-1].inputs["logits_to_keep"]))"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["packed", "7"]


def test_register_is_idempotent_and_unregister_undoes_it(model):
    batch = pad(PROMPTS) | {"max_new_tokens": 4}
    with_us, patched = model.generate(**batch), GenerationMixin.generate
    hf_cb.register()
    assert GenerationMixin.generate is patched
    hf_cb.unregister()
    try:
        hf_cb.unregister()
        assert GenerationMixin.generate is patched.__wrapped__
        assert model.generate(**batch).equal(with_us)
        with pytest.raises(ValueError, match="strategy"):
            model.generate(**batch, strategy="continuous")
        with pytest.raises(ValueError, match="cache_implementation"):
            model.generate(**batch, cache_implementation="trimmable_static")
        assert (
            hf_cb.ContinuousBatchGenerator(zoo.tiny_model("llama"), max_batch_size=2)
            .generate(**batch)
            .equal(with_us)
        )
    finally:
        hf_cb.register()


def test_unregister_leaves_a_later_wrapper_in_place(model):
    ours, seen = GenerationMixin.generate, []

    def theirs(*args, **kwargs):
        seen.append(kwargs.get("strategy"))
        return ours(*args, **kwargs)

    batch = pad(PROMPTS) | {"max_new_tokens": 2}
    GenerationMixin.generate = theirs
    try:
        with pytest.warns(UserWarning, match="num_beams"):
            model.generate(**batch, num_beams=2, max_time=600.0, strategy="continuous")
        assert seen == ["continuous"]  # and not again for the fallback
        hf_cb.unregister()
        assert GenerationMixin.generate is theirs
        with pytest.raises(ValueError, match="strategy"):
            model.generate(**batch, strategy="continuous")
        hf_cb.register()
        assert continuous(model, PROMPTS, max_new_tokens=2).stats.runner == "packed"
    finally:
        hf_cb.unregister()
        GenerationMixin.generate = ours.__wrapped__
        hf_cb.register()


def test_precedence_of_keyword_config_and_model_config():
    model, batch = zoo.tiny_model("llama"), pad(PROMPTS)
    vars(model.generation_config).update(
        strategy="continuous", max_batch_size=1, return_dict_in_generate=True
    )
    config = GenerationConfig(max_batch_size=2, max_new_tokens=2)
    assert model.generate(**batch, max_new_tokens=2).stats.peak_batch_size == 1
    assert model.generate(batch["input_ids"], config).stats.peak_batch_size == 2
    assert (
        model.generate(**batch, generation_config=config, max_batch_size=3).stats.peak_batch_size
        == 3
    )
    assert not hasattr(model.generate(**batch, max_new_tokens=2, strategy=None), "stats")


@pytest.mark.parametrize("side", ["left", "right"])
def test_layout_is_stocks(model, side):
    batch, expected = pad(PROMPTS, side, value=1), alone(model, PROMPTS, [2, 5, 3])
    options = {"strategy": "continuous", "max_new_tokens": [2, 5, 3], "pad_token_id": 1}
    sequences = model.generate(**batch, **options)
    assert sequences[:, :15].equal(batch["input_ids"])
    assert sequences[:, 15:].tolist() == [row + [1] * (5 - len(row)) for row in expected]
    output = model.generate(**batch, **options, return_dict_in_generate=True)
    assert isinstance(output, GenerateDecoderOnlyOutput) and output["sequences"].equal(sequences)
    assert output.stats.tokens_per_second > 0 and output.stats.cache_memory_bytes > 0
    sequences[0, 0] = 3  # an ordinary tensor, not an inference one


def test_max_length_counts_the_padded_width(model):
    assert completions(continuous(model, PROMPTS, max_length=20)) == alone(model, PROMPTS, 5)
    assert continuous(model, PROMPTS).lengths == [20] * 3


def test_pad_equal_to_eos_inside_a_prompt(model):
    prompts, options = (
        [[5, 9, 6, 9, 7], [9, 4]],
        {"pad_token_id": 9, "eos_token_id": 9, "max_new_tokens": 5},
    )
    output = model.generate(
        **pad(prompts, value=9), strategy="continuous", return_dict_in_generate=True, **options
    )
    assert completions(output) == alone(model, prompts, **options)


def test_missing_mask_pad_token_and_prompt(model):
    ids, options = (
        pad(PROMPTS)["input_ids"],
        {"strategy": "continuous", "return_dict_in_generate": True},
    )
    assert completions(model.generate(ids, max_new_tokens=4, **options)) == alone(model, PROMPTS, 4)
    with pytest.warns(UserWarning, match="padded with 0"):
        output = continuous(model, PROMPTS, max_new_tokens=[1, 2, 3], pad_token_id=None)
    assert completions(output) == alone(model, PROMPTS, [1, 2, 3])
    assert completions(model.generate(bos_token_id=7, max_new_tokens=3, **options)) == alone(
        model, [[7]], 3
    )


def test_a_mask_without_a_prompt_gives_the_number_of_rows(model):
    options = {"bos_token_id": 7, "max_new_tokens": 3, "attention_mask": tensor([[1], [1]])}
    assert model.generate(**options, strategy="continuous").equal(model.generate(**options))


def test_empty_batch(model):
    ids = torch.zeros((0, 4), dtype=torch.long)
    assert model.generate(
        ids, attention_mask=ids, strategy="continuous", max_new_tokens=3
    ).shape == (0, 4)


def batch_with(**changes):
    return pad([[3, 4, 5], [6, 7, 8]]) | {
        name: torch.tensor(value) for name, value in changes.items()
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_batch_size": 1.5}, "max_batch_size"),
        ({"max_batch_size": True}, "max_batch_size"),
        ({"max_new_tokens": [1, 2, 3]}, "3 entries for 2 prompts"),
        ({"max_new_tokens": [1, 0]}, "max_new_tokens` of row 1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"max_new_tokens": None, "max_length": 3}, "max_length"),
        ({"strategy": "continous"}, "'continous'.*'continuous'"),
        ({"max_batch_sise": 2}, "max_batch_sise"),
        ({"seed": [1]}, "seed"),
        ({"seed": "one"}, "seed"),
        ({"progress_bar": "yes"}, "progress_bar"),
        ({"output_logprobs": True}, "return_dict_in_generate"),
        ({"stop_strings": ["a"]}, "tokenizer"),
        ({"do_sample": True, "temperature": -1.0}, "temperature"),
        ({"logits_processor": print}, "logits_processor"),
        ({"negative_prompt_ids": torch.tensor([[4]])}, "guidance_scale"),
        ({"input_ids": [[3, 4]]}, "input_ids.*tensor"),
        (batch_with(input_ids=[[3.0, 4, 5], [6, 7, 8]]), "input_ids.*float"),
        (batch_with(input_ids=[[3, 4, 5], [6, 128, 8]]), "row 1 has token id 128"),
        (batch_with(input_ids=[[3, -1, 5], [6, 7, 8]]), "row 0 has token id -1"),
        (batch_with(attention_mask=[[1, 1, 1], [0, 0, 0]]), "row 1 is empty"),
        (batch_with(attention_mask=[[1, 0, 1], [0, 0, 0]]), "row 1 is empty"),
        (batch_with(attention_mask=[[1, 1, 2], [1, 1, 1]]), "row 0 must hold only 0 and 1"),
        (batch_with(attention_mask=[[1, 1], [1, 1]]), "attention_mask.*shape"),
        (batch_with(position_ids=[[0, 1], [0, 1]]), "position_ids` has shape"),
    ],
)
def test_bad_arguments_name_their_cause(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**batch_with() | {"strategy": "continuous", "max_new_tokens": 2} | arguments)
