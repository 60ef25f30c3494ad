"""PEFT adapters that act in PEFT's own `generate`."""

import pytest
import zoo
from helpers import continuous, make_prompts, pad, tensor
from peft import LoraConfig, PolyConfig, XLoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_cb

PROMPTS = make_prompts(9, 3, 6, 4)
LORA_LAYERS = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
LORA = LORA_LAYERS | {"init_lora_weights": False}


@pytest.mark.parametrize("is_default", [False, True])
def test_a_generator_takes_adapter_names(is_default):
    model = get_peft_model(zoo.tiny_model("llama"), LoraConfig(**LORA)).eval()
    model.add_adapter("other", LoraConfig(**LORA))
    batch = pad(PROMPTS) | {"max_new_tokens": 5}
    names = {"adapter_names": ["default", "other", "__base__", "other"]}
    generator = hf_cb.ContinuousBatchGenerator(
        model, max_batch_size=2, **names if is_default else {}
    )
    output = generator.generate(**batch, **{} if is_default else names, allow_fallback=False)
    assert output.equal(model.generate(**batch, **names))
    assert not output.equal(model.generate(**batch)) and "generate" not in vars(generator.model)


def test_an_adapter_that_routes_by_task():
    config = PolyConfig(**LORA_LAYERS, n_tasks=2, n_skills=2, init_weights=False)
    model = get_peft_model(zoo.tiny_model("llama"), config).eval()
    batch = pad(PROMPTS) | {"max_new_tokens": 5, "task_ids": tensor([0, 1, 1, 0])}
    with pytest.warns(UserWarning, match="routes each row"):
        output = model.generate(**batch, strategy="continuous", max_batch_size=2)
    assert output.equal(model.generate(**batch))


@pytest.mark.filterwarnings("ignore")
def test_x_lora_needs_no_cache(saved_model, tmp_path):
    def base():
        return AutoModelForCausalLM.from_pretrained(saved_model, use_cache=False).to(zoo.DEVICE)

    for name in "01":
        get_peft_model(base(), LoraConfig(**LORA)).save_pretrained(tmp_path / name)
    adapters = {name: str(tmp_path / name) for name in "01"}
    config = XLoraConfig(task_type="CAUSAL_LM", hidden_size=zoo.HIDDEN, adapters=adapters)
    model, batch = get_peft_model(base(), config).eval(), pad(PROMPTS) | {"max_new_tokens": 5}
    expected, generator = model.generate(**batch), hf_cb.ContinuousBatchGenerator(model)
    output = continuous(model, PROMPTS, max_new_tokens=5)
    assert output.stats.runner == "stock" and output.sequences.equal(expected)
    assert generator.generate(**batch).equal(expected)
    with pytest.raises(ValueError, match="PEFT's own generate"):
        generator.submit(hf_cb.Request([5]))
