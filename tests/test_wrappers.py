"""Models that are wrapped, hooked, offloaded or quantised. No fast kernel may bypass what those do."""

import gc

import pytest
import torch
import zoo
from accelerate import cpu_offload
from helpers import (
    alive,
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_prompts,
    pad,
    snapshot,
)
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, pipeline
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import hf_cb
from hf_cb.backends.cpu.playback import CpuPlayback
from hf_cb.cache.pools import Layer

pytestmark = pytest.mark.usefixtures("either_path")
PROMPTS = make_prompts(11, 3, 7, 5)


def test_pipeline(model, tokenizer):
    texts, generate = (
        ["one prompt", "b", "and a longer one"],
        pipeline("text-generation", model, tokenizer=tokenizer),
    )
    settings = {"max_new_tokens": 6, "do_sample": False}
    expected = [generate(text, **settings) for text in texts]
    assert (
        generate(
            texts,
            batch_size=3,
            strategy="continuous",
            max_batch_size=2,
            allow_fallback=False,
            **settings,
        )
        == expected
    )


def lora():
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    model = get_peft_model(zoo.tiny_model("llama"), config)
    model.add_adapter("other", config)
    return model.eval()


@pytest.mark.sample(1)
def test_lora_and_a_switch_of_adapter():
    model = lora()
    first = assert_as_alone(model, PROMPTS, 6)
    model.set_adapter("other")
    second = assert_as_alone(model, PROMPTS, 6)
    with model.disable_adapter():
        third = assert_as_alone(model, PROMPTS, 6)
    assert (
        first.stats.runner == "packed"
        and len({str(completions(output)) for output in (first, second, third)}) == 3
    )
    done = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6).run(
        map(hf_cb.Request, PROMPTS), ordered=True
    )
    assert [completion.tokens for completion in done] == completions(second)


@pytest.mark.sample(2)
@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
@pytest.mark.filterwarnings("ignore")
def test_virtual_tokens(method):
    model = get_peft_model(
        zoo.tiny_model("llama"), method(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval()
    assert assert_as_alone(model, PROMPTS, 5).stats.fallback_reason


@pytest.mark.sample(3)
@pytest.mark.parametrize("how", ["module", "forward", "in place"])
def test_compiled(how):
    model, graphs = zoo.tiny_model("llama"), []
    expected = alone(model, PROMPTS, 5)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if how == "module":
        model = torch.compile(model, backend=backend)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        model.compile(backend=backend)
    assert (
        completions(continuous(model, PROMPTS, max_new_tokens=5, allow_fallback=False)) == expected
    )
    assert (
        hf_cb.ContinuousBatchGenerator(model)
        .generate(**pad(PROMPTS), max_new_tokens=5)[:, 11:]
        .tolist()
        == expected
    )
    assert not graphs


def test_device_map_with_disk_offload(saved_model, tmp_path):
    places = {
        "model.embed_tokens": "cpu",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "disk",
    }
    places |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(4)}
    model = AutoModelForCausalLM.from_pretrained(
        saved_model, device_map=places, offload_folder=tmp_path
    )
    assert assert_as_alone(model, PROMPTS, 5).stats.runner == "packed"


def test_fully_offloaded(model):
    offloaded = cpu_offload(zoo.tiny_model("llama"), execution_device=torch.device(zoo.DEVICE))
    assert completions(continuous(offloaded, PROMPTS, max_new_tokens=5)) == alone(model, PROMPTS, 5)


def test_quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = zoo.tiny_model("llama")
    quantize_(model, Int8WeightOnlyConfig())
    assert assert_as_alone(model, PROMPTS, 6).stats.runner == "packed"


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def replace_forward(module):
    original = module.forward
    module.forward = lambda x: 2 * original(x)


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, args, output: 2 * output),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: (args[0] + 1,)),
    "forward": replace_forward,
}
PLACES = [
    "lm_head",
    *(
        f"model.layers.1.{n}"
        for n in "self_attn.k_proj mlp mlp.up_proj mlp.act_fn input_layernorm".split()
    ),
]


@pytest.mark.sample(6)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("error:the accelerator")
def test_changed_layers(place, change):
    model = zoo.tiny_model("llama")
    continuous(model, PROMPTS, max_new_tokens=1)
    CHANGES[change](model.get_submodule(place))
    before = snapshot(model)
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == "packed"
    assert snapshot(model) == before


@pytest.mark.filterwarnings("error:the accelerator")
def test_subclassed_and_parametrized_layers():
    model = zoo.tiny_model("llama")
    model.model.layers[0].mlp.gate_proj.__class__ = Doubled
    torch.nn.utils.parametrize.register_parametrization(
        model.model.layers[2].self_attn.v_proj, "weight", torch.nn.Tanh()
    )
    assert_as_alone(model, PROMPTS, 4)


def test_a_custom_attention_function_is_not_replaced():
    def drifting(
        module, query, key, value, mask, **options
    ):  # differs only on longer texts than the probe's
        output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
        return output * (1 + (options["position_ids"] > 9))[:, :, None, None], None

    AttentionInterface.register("drifting", drifting)
    AttentionMaskInterface.register("drifting", sdpa_mask)
    model = zoo.tiny_model("llama")
    model.set_attn_implementation("drifting")
    assert assert_as_alone(model, PROMPTS, 6).stats.runner == "padded"


def test_a_call_frees_its_memory_without_the_garbage_collector():
    model = zoo.tiny_model("llama")
    continuous(model, PROMPTS, max_new_tokens=1)
    gc.collect()
    gc.disable()
    before = alive(Layer, CpuPlayback)
    try:
        continuous(model, PROMPTS * 2, max_new_tokens=3)
        list(hf_cb.ContinuousBatchGenerator(model).run(map(hf_cb.Request, PROMPTS * 2)))
        assert alive(Layer, CpuPlayback).keys() == before.keys()
    finally:
        gc.enable()


def test_the_next_call_uses_the_current_weights():
    model, prompts = zoo.tiny_model("llama"), make_prompts(30) * 2
    first = completions(assert_as_alone(model, prompts, 5))
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    assert completions(assert_as_alone(model, prompts, 5)) != first


def test_as_a_trainer_calls_it():
    model = zoo.tiny_model("gpt2")  # it has dropout
    with torch.autocast(zoo.DEVICE, torch.bfloat16):
        expected = continuous(model, PROMPTS, max_new_tokens=6).sequences
    model.train().gradient_checkpointing_enable()
    model.config.use_cache = False
    before = snapshot(model)
    with torch.autocast(zoo.DEVICE, torch.bfloat16):
        output = continuous(model, PROMPTS, max_new_tokens=6, use_cache=False)
    assert (
        output.sequences.equal(expected)
        and output.stats.runner == "packed"
        and output.stats.prefill_tokens == 26
    )
    assert snapshot(model) == before and model.is_gradient_checkpointing
    model(output.sequences, labels=output.sequences).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_inference_mode(model):
    with torch.inference_mode():
        assert_as_alone(zoo.tiny_model("llama"), PROMPTS, 3)
        assert_as_alone(model, PROMPTS, 3)
