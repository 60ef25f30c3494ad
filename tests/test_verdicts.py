"""A verdict outlives a change of weights only if it comes with a proof."""

import gc
import weakref

import numpy as np
import pytest
import torch
import zoo
from helpers import assert_as_alone, continuous, make_prompts, pad

import hf_cb
from hf_cb.model.record import by_model

pytestmark = pytest.mark.filterwarnings("ignore:strategy=")
PROMPTS = make_prompts(20, 3, 14, 7)
TARGETS = {"target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}


def train(model, size=0.3):
    draw = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn(weight.shape, generator=draw).to(weight)


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    ("kind", "count"),
    [
        *(
            pytest.param(kind, 1, marks=pytest.mark.core)
            for kind in ("llama", "phi3", "gpt2", "mixtral")
        ),
        *(pytest.param(kind, 2, marks=pytest.mark.core) for kind in ("bloom", "dbrx")),
        ("lfm2", 1),  # on the oldest transformers it is not packed, and so has no proof
    ],
)
def test_only_a_proven_verdict_outlives_new_weights(kind, count, probes, either_path):
    model = zoo.tiny_model(kind)
    for _ in range(2):
        continuous(model, PROMPTS, max_new_tokens=2)
    assert len(probes) == 1
    model.get_input_embeddings().weight.data[5, 5] += 1
    continuous(model, PROMPTS, max_new_tokens=2)
    assert len(probes) == count


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["LilyConfig", "ShadowConfig"])
@pytest.mark.parametrize("size", [0.3, 1e-4])
def test_a_fresh_adapter_that_is_then_trained(name, size, either_path):
    import peft

    options = TARGETS if name == "LilyConfig" else {"task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(zoo.tiny_model("llama"), getattr(peft, name)(**options)).eval()
    assert_as_alone(model, PROMPTS, 3)
    train(model, size)
    trained = assert_as_alone(model, PROMPTS, 3).stats.runner
    with model.disable_adapter():
        assert_as_alone(model, PROMPTS, 3)
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == trained
    assert name != "LilyConfig" or trained == "alone"  # it averages over the tokens of a pass


def quantize_per_tensor(model):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, PerTensor, quantize_

    quantize_(model, Int8DynamicActivationInt8WeightConfig(granularity=PerTensor(), version=2))


@pytest.mark.sample(2)
@pytest.mark.parametrize("forgets", [False, True])
def test_activations_that_come_to_be_quantised_per_tensor(
    forgets, monkeypatch, tmp_path, probes, either_path
):
    monkeypatch.setattr("hf_cb.probe.verdicts.MIN_WEIGHTS", 0)
    model = zoo.tiny_model("llama")
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == "packed"
    quantize_per_tensor(model)
    if forgets:  # only the verdict on disk is left, as in another process
        hf_cb.release(model)
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == "alone"


@pytest.mark.core
@pytest.mark.parametrize("place", ["config", "layer"])
def test_attention_that_stops_being_causal(place, either_path):
    model, prompts = zoo.tiny_model("llama"), make_prompts(9, 9, 9)
    assert_as_alone(model, prompts, 3)
    (model.config if place == "config" else model.model.layers[1].self_attn).is_causal = False
    expected = model.generate(**pad(prompts), max_new_tokens=3)
    assert continuous(model, prompts, max_new_tokens=3).sequences.equal(expected)
    assert_as_alone(model, PROMPTS, 3)


@pytest.mark.sample(1)
def test_a_sweep_over_an_adapters_scale_probes_once(probes, either_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(zoo.tiny_model("llama"), LoraConfig(init_lora_weights=False, **TARGETS))
    scalings = [module.scaling for module in model.eval().modules() if hasattr(module, "lora_A")]
    for value in np.linspace(0, 2, 8):
        for scaling in scalings:
            scaling["default"] = np.float32(value)
        assert assert_as_alone(model, PROMPTS[1:3], 2).stats.runner == "packed"
    assert len(probes) == 1


def test_doras_cache_stays_empty_in_training(either_path):
    from peft import LoraConfig, get_peft_model
    from peft.helpers import DoraCaching

    model = get_peft_model(zoo.tiny_model("llama"), LoraConfig(use_dora=True, **TARGETS)).train()
    with DoraCaching():
        continuous(model, PROMPTS, max_new_tokens=3)
        assert not any(getattr(module, "_dora_cache", None) for module in model.modules())
        train(model)
        assert_as_alone(model, PROMPTS, 3)


@pytest.mark.core
def test_release_drops_all_and_nothing_kept_holds_the_model(either_path):
    def used():
        model = zoo.tiny_model("llama")
        model.model.norm.register_forward_hook(lambda _, a, h: h * model.model.norm.weight)
        continuous(model, PROMPTS, max_new_tokens=2, keep_cache=True)
        return model

    model = used()
    assert by_model[model].verdicts and by_model[model].store
    hf_cb.release(model)
    assert model not in by_model
    watched = weakref.ref(used())
    gc.collect()
    assert watched() is None
