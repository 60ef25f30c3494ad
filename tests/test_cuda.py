"""The CUDA back end. Without a GPU, Triton's interpreter runs its kernels, and a replay runs live."""

import os
import subprocess
import sys

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts, pad, tensor
from peft import LoraConfig, get_peft_model
from test_attention import assert_is_attention
from transformers import Qwen2Config, Qwen2ForCausalLM

pytest.importorskip("triton", reason="Triton is for Linux")

from targets import started

import hf_cb
from hf_cb.backends.cuda import graphs, tables
from hf_cb.backends.cuda.capture import check_replayable
from hf_cb.model.kept import kept_for
from hf_cb.ops.errors import CannotReplay
from hf_cb.replay.replayer import Replayer

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 12, 9, 16, 3, 6]
GRAPHS = "always,no-numba,no-products,graphs"


@pytest.fixture
def passes(monkeypatch):
    """Switches graphs on, and notes for each pass of the model whether it was replayed."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", GRAPHS)
    if zoo.DEVICE == "cpu":  # the interpreter takes long even for programs that do nothing
        for module in (tables, graphs):
            monkeypatch.setattr(module, "EXTRA_PARTS", 2)
    seen, call = [], Replayer.__call__

    def noting(*arguments):
        logits = call(*arguments)
        seen.append(arguments[0].live_reason is None)
        return logits

    monkeypatch.setattr(Replayer, "__call__", noting)
    return seen


def newest_graphs(model):
    return next(iter(list(kept_for(model).recordings.values())[-1].graphs.values()))


def one_layer(kind="llama"):
    model = zoo.tiny_model(kind)
    del model.model.layers[1:]
    return model


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(10))
def test_kernels_against_the_definition(seed):
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (zoo.DEVICE != "cpu")
    rows = (0, 1, 3) if zoo.DEVICE == "cpu" else (0, 1, 70)
    assert_is_attention(
        started("cuda", zoo.DEVICE), seed, dtypes[seed % len(dtypes)], zoo.DEVICE, rows
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dims", [(6, 128, 128), (1, 64, 64), (4, 256, 256), (1, 192, 128), (32, 80, 80)]
)
def test_kernels_on_real_shapes_and_long_keys(dims):
    assert_is_attention(
        started("cuda", zoo.DEVICE),
        1,
        torch.bfloat16,
        zoo.DEVICE,
        rows=(9,),
        longest=2500,
        dims=dims,
    )


def test_scores_are_summed_in_float32():
    assert_is_attention(
        started("cuda", zoo.DEVICE), 3, torch.float16, zoo.DEVICE, rows=(2,), longest=40, size=200.0
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_part", [True, False])
def test_attention_compiles_for_a_real_gpu_with_wide_loads(is_part, tmp_path):
    program = f"""
import triton
from triton.backends.compiler import GPUTarget
from hf_cb.backends.cuda.kernels import attend
types = ["*bf16", "i32", "i32", *["*i64"] * 4, "*fp32", "*fp32", "fp32", *["constexpr"] * 10]
constants = [12, 6, 128, 128, 128, 128, 50.0, {is_part}, {16 if is_part else 64}, 64]
aligned = {{(i,): [["tt.divisibility", 16]] for i in range(9)}}
names = attend.arg_names
source = triton.compiler.ASTSource(attend, dict(zip(names, types)), dict(zip(names[10:], constants)), aligned)
ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={{"num_stages": 2}}).asm["ptx"]
print("cp.async" in ptx, "ld.global.b16" in ptx)"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["True", "False"], result.stderr[-2000:]


def test_replayed_passes_give_the_tokens_of_each_prompt_alone(passes):
    """With refills, a shared prefix, and a cache that is allocated anew in each call."""
    model, (prefix,) = one_layer(), make_prompts(70)
    prompts = [prefix + prompt for prompt in PROMPTS[:3]] + PROMPTS[3:]
    for _ in range(3):
        passes.clear()
        assert "graphs" in assert_as_alone(model, prompts, BUDGETS, 3).stats.accelerators
    assert len(passes) > 15 and sum(passes) >= 0.95 * len(passes)
    assert {bucket.has_prompts for bucket in newest_graphs(model).packs} == {True, False}


def test_a_pass_is_padded_alike_from_its_first_use(passes):
    model = one_layer()
    first, *_, last = (
        continuous(model, PROMPTS[:3], max_new_tokens=2, output_logits=True, drafts=False)
        for _ in range(4)
    )
    assert newest_graphs(model).packs.keys() == newest_graphs(model).uses.keys()
    assert torch.equal(torch.stack(first.logits), torch.stack(last.logits))
    assert first.stats.replayed_steps == 0 < last.stats.replayed_steps


@pytest.mark.slow
def test_calls_of_many_sizes_share_a_few_recordings(passes):
    model = one_layer()
    continuous(model, PROMPTS, max_new_tokens=2)
    first = newest_graphs(model)
    for seed in range(12):
        continuous(
            model,
            make_prompts(*[1 + seed % 3] * (1 + seed % 4), seed=seed),
            max_new_tokens=3,
            max_batch_size=4,
        )
    assert newest_graphs(model) is first and 3 <= len(first.packs) <= 4


def replace_a_weight(model):
    layer = model.base_model.model.model.layers[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(-layer.weight.detach())


def rescale_the_adapter(model):
    model.base_model.model.model.layers[0].self_attn.v_proj.scaling["default"] *= -3


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        (lambda model: model.get_output_embeddings().weight.data.neg_(), False),
        (replace_a_weight, True),
        (rescale_the_adapter, True),
        (lambda model: model.base_model.disable_adapter_layers(), True),
    ],
)
def test_a_recording_never_serves_old_weights_or_adapters(change, is_stale, passes):
    base = one_layer()
    torch.manual_seed(0)
    model = get_peft_model(
        base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    )
    before = completions(continuous(model, PROMPTS[:2], max_new_tokens=6))
    first = newest_graphs(base)
    change(model)
    passes.clear()
    assert (
        completions(continuous(model, PROMPTS[:2], max_new_tokens=6))
        == alone(model, PROMPTS[:2], 6)
        != before
    )
    assert passes[-1] and (newest_graphs(base) is not first) == is_stale


def test_a_replay_never_reads_a_cache_of_another_dtype(passes):
    model = one_layer()
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request(PROMPTS[1]))
    generator.step()
    for _ in range(4):
        with torch.autocast(zoo.DEVICE, torch.float16), pytest.raises(ValueError, match="autocast"):
            generator.step()
    assert [done.tokens for done in generator.run([])] == alone(model, PROMPTS[1:2], 6)


def test_a_hook_sees_every_pass(passes):
    model, seen = one_layer(), []
    continuous(model, PROMPTS[:1], max_new_tokens=6)
    model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    continuous(model, PROMPTS[:1], max_new_tokens=6)
    assert len(seen) == 6


@pytest.mark.parametrize("where", ["before", "halfway"])
def test_running_out_of_memory_in_a_graph_loses_nothing(where, passes, watch):
    model = one_layer()
    faults = watch(model)
    shortage = torch.OutOfMemoryError("out of memory")
    faults.fail(shortage, lambda one: one.is_replayed and not faults.failed, where)
    assert assert_as_alone(model, PROMPTS[1:4:2], 6).stats.out_of_memory_count == 1


@pytest.mark.parametrize(
    "reads", [torch.nonzero, lambda x: x[x > 0], lambda x: int(x.sum()), lambda x: x + tensor([1])]
)
def test_work_that_depends_on_the_data_or_the_host_is_not_recorded(reads):
    x = tensor([1, 0, 2])
    check_replayable(lambda: x[x] + 1, x.device)
    with pytest.raises(CannotReplay):
        check_replayable(lambda: reads(x), x.device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "gemma3_text", "opt", "gpt2", "gpt_oss", "mixtral", "deepseek_v3"]
)
def test_families_on_a_gpu(kind, passes):
    model, (prefix,) = zoo.tiny_model(kind), make_prompts(130)
    prompts = [prefix + prompt for prompt in PROMPTS[:3]] + PROMPTS
    for _ in range(3):
        assert (
            "triton" in assert_as_alone(model, prompts, BUDGETS + BUDGETS[:3], 4).stats.accelerators
        )
    assert any(passes) or kind in (
        "gpt_oss",
        "mixtral",
        "deepseek_v3",
    )  # routed experts may run live


@pytest.mark.gpu
def test_graphs_outlast_autocast_and_inference_mode(passes):
    model = zoo.tiny_model("llama")
    with torch.inference_mode():
        assert_as_alone(model, PROMPTS, BUDGETS, 3)
    assert_as_alone(model, PROMPTS, BUDGETS, 3)
    results = []
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            results.append(
                continuous(model, PROMPTS[:1], max_new_tokens=8, output_logits=True).logits
            )
        model.lm_head.weight.data.mul_(2)
    assert passes[-1]
    torch.testing.assert_close(
        torch.stack(results[1]), 2 * torch.stack(results[0]), atol=0.5, rtol=0.05
    )


@pytest.mark.gpu
@pytest.mark.parametrize("words", ["off", GRAPHS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_layers_of_a_real_size(dtype, words, monkeypatch):
    """Float32 gives stock's tokens. In half precision, our error is no larger than stock's own."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", words)
    sizes = {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    }
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen2ForCausalLM(Qwen2Config(vocab_size=8192, num_hidden_layers=3, **sizes)).eval()
    (prefix,) = make_prompts(1500)
    prompts = [prefix + own for own in make_prompts(*range(1, 40))] + make_prompts(
        5000, 700, 90, 9, 1
    )
    if dtype is torch.float32:
        assert_as_alone(
            model, prompts, [8 + row % 9 for row in range(len(prompts) - 1)] + [600], 40
        )
        return
    half = Qwen2ForCausalLM(model.config).to("cuda", dtype).eval()
    for ours, true in zip(half.parameters(), model.parameters(), strict=True):
        ours.data.copy_(true)
    half.model.rotary_emb = model.model.rotary_emb
    output = continuous(half, prompts, max_new_tokens=12, max_batch_size=40, output_logits=True)
    for row, (prompt, tokens) in enumerate(zip(prompts, completions(output), strict=True)):
        with torch.no_grad():
            ids = pad([prompt + tokens[:-1]])
            true, stock = (m(**ids, logits_to_keep=12).logits[0].float() for m in (model, half))
        assert (torch.stack(output.logits)[:, row] - true).abs().mean() < 1.5 * (
            stock - true
        ).abs().mean()
