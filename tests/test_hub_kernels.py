"""The kernels of transformers' own mapping are part of the model. Any other is the user's code."""

from types import MethodType

import pytest
import torch
import zoo
from accelerate.hooks import ModelHook, add_hook_to_module
from helpers import assert_as_alone, continuous, make_prompts, pad, snapshot
from kernels import LocalLayerRepository, Mode, kernelize, use_kernel_mapping
from local_kernels import launches
from targets import recordings
from transformers import AutoModelForCausalLM

import hf_cb

pytest_plugins = ["local_kernels"]
pytestmark = [
    pytest.mark.usefixtures("hub_kernels_on_the_cpu"),
    pytest.mark.filterwarnings("error:the accelerator"),
]
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1), [5, 8, 3, 6]


def kernelised(kind):
    model = zoo.tiny_model(kind)
    model.set_use_kernels(True)
    return model


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mixtral", "lfm2", "qwen3_next"])
def test_packed_replayed_and_as_alone_in_either_mode(kind, probes, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    model = kernelised(kind)
    for is_training in (False, True, False):
        before, _ = snapshot(model.train(is_training)), launches()
        stats = continuous(model, PROMPTS, max_new_tokens=BUDGETS, allow_fallback=False).stats
        assert (stats.runner, stats.live_reason) == ("packed", None)
        assert not launches() and snapshot(model) == before
    assert_as_alone(model, PROMPTS, BUDGETS)
    assert ("convolution" if kind in ("lfm2", "qwen3_next") else "rope") in launches()
    assert len(probes) == len(recordings(model)) == 1


def test_a_live_pass_with_a_callback_and_accelerates_hooks(saved_model):
    model = AutoModelForCausalLM.from_pretrained(saved_model)
    for layer in model.model.layers:
        add_hook_to_module(layer.input_layernorm, ModelHook())
    before, processors = snapshot(model), [lambda _, scores: scores]
    with pytest.warns(UserWarning, match="lockstep"):
        output = continuous(model, PROMPTS, max_new_tokens=3, logits_processor=processors)
    assert output.stats.runner == "packed" and snapshot(model) == before
    assert output.sequences.equal(model.generate(**pad(PROMPTS), max_new_tokens=3))
    assert launches() == {"RMSNorm", "SiLU", "rope"}


def test_a_switch_of_mode_between_steps_is_no_change(probes, either_path):
    model = kernelised("llama")
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4, allow_fallback=False)
    generator.submit(hf_cb.Request(PROMPTS[0]))
    for is_training in (False, True, False, True):
        model.train(is_training)
        (update,) = generator.step()
    assert update.completion.weight_versions == [0] * 4 and len(probes) == 1


@pytest.mark.parametrize("runner", ["alone", "padded"])
def test_passes_that_nothing_traces_keep_the_kernels(runner, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "")
    model = zoo.large_model() if runner == "alone" else zoo.tiny_model("doge")
    model.set_use_kernels(True)
    assert assert_as_alone(model, PROMPTS[:1], 3).stats.runner == runner
    launches()
    continuous(model, PROMPTS[:1], max_new_tokens=3)
    assert "RMSNorm" in launches()


@pytest.mark.parametrize(
    ("name", "layer"), [("RMSNorm", "Doubled"), ("rotary_pos_emb", "Unrotated")]
)
def test_a_kernel_of_the_users_own_runs(name, layer, kernel_folder, either_path):
    model, repo = zoo.tiny_model("llama"), LocalLayerRepository(kernel_folder, layer_name=layer)
    # This is what a `kernel_config` comes to, but that takes no CPU.
    with use_kernel_mapping({name: {"cpu": repo}}, inherit_mapping=False):
        kernelize(model, mode=Mode.INFERENCE)
    expected, _ = model.generate(**pad(PROMPTS), max_new_tokens=4), launches()
    with pytest.warns(UserWarning, match="the kernel of your own in `model.layers.0"):
        assert continuous(model, PROMPTS, max_new_tokens=4).sequences.equal(expected)
    assert launches() == {layer}


class Negated(torch.nn.Module):
    def forward(self, hidden_states):
        return -hidden_states


def test_a_forward_that_the_user_has_put_in_a_kernels_place(either_path):
    model = kernelised("llama")
    model.model.norm.forward = MethodType(Negated.forward, model.model.norm)
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == "packed"
