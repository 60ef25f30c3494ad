"""A member of each family; with --everything, every architecture."""

import inspect
import random
from types import MethodType

import architectures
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
    snapshot,
    tensor,
)
from passes import as_a_librarys
from transformers import AutoModelForImageTextToText, LlamaForCausalLM, Qwen2VLConfig
from transformers.integrations import moe
from transformers.models.llama.modeling_llama import LlamaAttention

from hf_cb.model.host import Host
from hf_cb.probe.choose import choose_runner

FAMILIES = {
    "packed": """llama qwen2 qwen3 mistral gemma2 gemma3_text gemma3 gpt2 opt gpt_oss deepseek_v3 gemma3n_text mixtral
        qwen2_moe phi3 stablelm llama4_text mamba mamba2 jamba lfm2 qwen3_next falcon_h1 nemotron_h""",
    "padded": "bloom mpt gpt_neo doge moshi zamba deepseek_v32",
    "cohorts": "bart minimax",
    "alone": "rwkv recurrent_gemma",
}
RUNNER_OF = {kind: runner for runner, kinds in FAMILIES.items() for kind in kinds.split()}
PUBLISHED = architectures.published_runners()
NAMED = "llama qwen2 qwen3 mistral gemma2 gemma3_text gpt2 opt".split()


def pytest_generate_tests(metafunc):
    if "any_kind" in metafunc.fixturenames:
        every = [kind for kind in zoo.MODEL_TYPES if kind not in architectures.UNBUILDABLE]
        metafunc.parametrize(
            "any_kind", every if metafunc.config.getoption("everything") else RUNNER_OF
        )


@pytest.mark.sample(14)
@pytest.mark.filterwarnings("error:the accelerator")
def test_equals_each_prompt_alone(any_kind, either_path):
    stats = architectures.check(any_kind, zoo.tiny_model(any_kind))
    assert stats.runner == PUBLISHED[any_kind] == RUNNER_OF.get(any_kind, PUBLISHED[any_kind])
    assert (stats.fallback_reason is None) == (stats.runner in ("packed", "padded"))


@pytest.mark.slow
def test_the_probe_lets_166_architectures_refill_and_the_published_table_says_which():
    kinds = [kind for kind in zoo.MODEL_TYPES if kind not in architectures.UNBUILDABLE]
    runners = {kind: choose_runner(Host(zoo.tiny_model(kind))).kind for kind in kinds}
    assert sum(runner.refills for runner in runners.values()) >= 166
    names = {kind: runner.name for kind, runner in runners.items()}
    assert names | dict.fromkeys(architectures.UNBUILDABLE, "untested") == PUBLISHED


def test_some_rows_of_the_published_table_beyond_the_families():
    others = sorted(PUBLISHED.keys() - RUNNER_OF.keys() - set(architectures.UNBUILDABLE))
    for kind in random.Random(0).sample(others, 4):
        assert architectures.check(kind, zoo.tiny_model(kind)).runner == PUBLISHED[kind]


@pytest.mark.sample(3)
@pytest.mark.core
@pytest.mark.parametrize("kind", NAMED)
def test_main_families_pack_in_float32_and_bfloat16(kind, either_path):
    assert architectures.check(kind, shared_model(kind)).runner == "packed"
    model = zoo.tiny_model(kind).bfloat16()
    output = continuous(model, architectures.PROMPTS, max_new_tokens=12, output_logits=True)
    assert output.stats.runner == "packed"
    for row, (prompt, tokens) in enumerate(
        zip(architectures.PROMPTS, completions(output), strict=True)
    ):
        with torch.no_grad():  # our error against float32 is no larger than stock's own
            ids = tensor([prompt + tokens[:-1]])
            true, stock = (
                m(ids).logits[0, len(prompt) - 1 :].float() for m in (shared_model(kind), model)
            )
        assert (torch.stack(output.logits)[:, row] - true).abs().mean() < 2 * (
            stock - true
        ).abs().mean()


@pytest.mark.parametrize("kind", ["bart", "doge", "jamba", "moshi", "llama4_text", "rwkv"])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_the_probe_is_not_fooled_in_bfloat16(kind):
    output = continuous(zoo.tiny_model(kind).bfloat16(), make_prompts(5, 3), max_new_tokens=1)
    assert output.stats.runner == RUNNER_OF[kind]


@pytest.mark.parametrize(
    ("kind", "resumes"), [("zamba", False), ("jamba", True), ("mamba2", True), ("lfm2", True)]
)
def test_a_layer_that_forgets_its_state_gets_whole_prompts_in_bfloat16(kind, resumes):
    assert choose_runner(Host(zoo.tiny_model(kind).bfloat16())).kind.takes_chunks == resumes


def test_text_alone_on_a_model_with_three_position_axes(either_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.3,
        "rope_parameters": rope,
    }
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        Qwen2VLConfig(text_config=text, vision_config=vision)
    ).eval()
    assert (
        assert_as_alone(model.to(zoo.DEVICE), make_prompts(9, 3, 14, 5, 1), 8).stats.runner
        == "packed"
    )


@pytest.mark.core
def test_experts_with_a_norm_in_each_version_of_transformers(either_path):
    """Up to 5.25 it is a module that takes the states, and from 5.26 a method that also gets the experts."""
    if "has_post_expert_norm" not in inspect.signature(moe.use_experts_implementation).parameters:
        pytest.skip("it came in 5.20")
    model = zoo.tiny_model("mixtral")
    for experts in (layer.mlp.experts for layer in model.model.layers):
        experts.has_post_expert_norm, experts.post_expert_norm = True, torch.nn.RMSNorm(zoo.HIDDEN)
        if "_apply_post_expert_norm" in inspect.getsource(moe):
            experts._apply_post_expert_norm = MethodType(as_a_librarys(apply_norm), experts)
    stats = assert_as_alone(model, make_prompts(9, 3, 5), 4).stats
    assert stats.runner == "packed" and (stats.live_reason is None) == (either_path == "always")


def apply_norm(experts, states, _):
    return experts.post_expert_norm(states)


def test_a_fallback_can_be_forbidden():
    with pytest.raises(ValueError, match=r"allow_fallback=False.*BartForCausalLM"):
        continuous(shared_model("bart"), make_prompts(5, 3), allow_fallback=False)


def with_rope(kind, **rope):
    def build():
        config = zoo.tiny_model(kind).config
        config.rope_parameters = {"rope_theta": 1e4, **rope}
        config.max_position_embeddings = 16 if rope["rope_type"] == "dynamic" else 64
        if "original_max_position_embeddings" in rope and kind != "llama":
            config.original_max_position_embeddings = 16
        model = zoo.model_class(kind)(config).eval().to(zoo.DEVICE)
        model.load_state_dict(shared_model(kind).state_dict())
        model.generation_config = shared_model(kind).generation_config
        return model

    return build


LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
}


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "build",
    [
        with_rope("llama", rope_type="dynamic", factor=4.0),
        with_rope("doge", rope_type="dynamic", factor=4.0),
        with_rope("llama", **LONG),
        with_rope("phi3", **LONG),
        with_rope("phimoe", **LONG, short_mscale=1.0, long_mscale=1.4),
    ],
)
def test_length_dependent_rope(build, either_path):
    prompts = make_prompts(13, 3, 22, 16, 12)
    prompts += [prompts[0], prompts[0] + prompts[2]]  # a repeated prompt, which another begins with
    model = build()
    model.generate(**pad(make_prompts(40)), max_new_tokens=1)  # leaves dynamic RoPE scaled
    before = snapshot(model)
    output = assert_as_alone(model, prompts, [9, 8, 4, 3, 7, 6, 2], 3, reference=build)
    assert output.stats.fallback_reason is None and snapshot(model) == before


class Remote(LlamaForCausalLM):
    """An architecture that nobody has listed."""


class Mixing(LlamaAttention):
    """Adds each token's predecessor to it, without telling the cache."""

    def forward(self, hidden_states, *args, **kwargs):
        before = torch.nn.functional.pad(hidden_states, (0, 0, 1, 0))[:, :-1]
        return super().forward(hidden_states + before, *args, **kwargs)


def test_unseen_architectures_get_the_fastest_exact_runner():
    model = zoo.tiny_model("llama")
    model.__class__ = Remote
    assert architectures.check("remote", model).runner == "packed"
    model.model.layers[1].self_attn.__class__ = Mixing
    assert architectures.check("remote", model).runner == "alone"  # it depends on a token's place


@pytest.mark.parametrize("kind", ["lfm2", "mamba2", "qwen3_next"])
def test_no_recurrent_state_is_inherited(kind):
    model, prompts = shared_model(kind), make_prompts(20, 9, 2, 1)
    assert completions(continuous(model, prompts, max_new_tokens=6, max_batch_size=1)) == alone(
        model, prompts, 6
    )
