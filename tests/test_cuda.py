"""The CUDA target through `generate`: its graphs, their launches, and what happens when they fail."""

import gc
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import sources
import torch
import zoo
from helpers import (
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_job,
    make_prompts,
    pad,
    tensor,
)
from peft import LoraConfig, get_peft_model
from real_shapes import model_like
from targets import recordings

pytest.importorskip("triton", reason="Triton is for Linux")

import pretend_gpu
from triton import OutOfResources

import hf_cb
from hf_cb.backends.base import WorkEstimate
from hf_cb.backends.cuda import capture, gpu, graphs, pointwise, target
from hf_cb.backends.switches import read_switches
from hf_cb.model.patches import within
from hf_cb.model.record import record_of
from hf_cb.runners.accelerators import target_for

pytestmark = [
    pytest.mark.filterwarnings("error:the accelerator"),
    pytest.mark.usefixtures("cuda_target"),
]
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 12, 9, 16, 3, 6]
on_a_cpu = pytest.mark.skipif("zoo.DEVICE != 'cpu'", reason="it counts on the pretend GPU")


def one_layer(kind="llama"):
    model = zoo.tiny_model(kind)
    del model.model.layers[1:]
    return model


def newest_graphs(model):
    kept = list(record_of(hf_cb.model.host.unwrap(model)).recordings.values())[-1]
    return kept.graphs[graphs.Graphs] if isinstance(kept.lowered, str) else kept.lowered.linked


def captured(model):
    return [one for one in newest_graphs(model).by_sizes.values() if one.replay]


def test_a_cuda_device_gets_triton_graphs_and_bursts_by_default(monkeypatch):
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    assert target_for(torch.device("cuda", 0), read_switches()) is target.CudaTarget
    monkeypatch.setattr(hf_cb.runners.accelerators, "target_for", lambda *_: target.CudaTarget)
    model = one_layer()
    assert not continuous(model, PROMPTS[:2], max_new_tokens=3).stats.accelerators
    stats = assert_as_alone(model, PROMPTS[1:4:2], 10).stats
    assert stats.accelerators == ("triton", "graphs", "fusion", "bursts") and captured(model)


@pytest.mark.parametrize("weights", [10**3, 10**10])
def test_it_starts_by_the_passes_of_a_call_whatever_the_weights(weights):
    for budget, repays in (2, False), (12, True):
        work = WorkEstimate(weights)
        work.add([make_job(i, [5] * 9, budget=budget) for i in range(4)], 4)
        assert target.CudaTarget.repays(work) == repays


@pytest.mark.parametrize("lack", ["Triton", "a C compiler", "Ampere"])
def test_one_plain_warning_names_what_is_missing(lack, monkeypatch):
    def build(*_):
        raise subprocess.CalledProcessError(1, ["gcc", "/some/path.c"])

    problem_with = target._problem_with
    monkeypatch.setattr(target, "_problem_with", lambda _: problem_with(torch.device("cuda", 0)))
    monkeypatch.setattr(
        target, "gpu_of", lambda _: gpu.Gpu(75 if lack == "Ampere" else 86, 1 << 16)
    )
    monkeypatch.setattr(type(sys.modules["triton"].runtime.driver), "active", property(build))
    if lack == "Triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning) as caught:
        stats = assert_as_alone(one_layer(), PROMPTS[:3], 3).stats
    (message,) = (str(one.message) for one in caught if "accelerator" in str(one.message))
    assert lack in message and "path.c" not in message and lack in stats.live_reason


@pytest.mark.sample(1)
@pytest.mark.parametrize("words", ["", ",no-fusion", ",no-graphs", ",no-bursts,no-products"])
def test_refills_a_shared_start_and_a_new_cache_in_each_call(words, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,triton" + words)
    model, (prefix,) = one_layer(), make_prompts(70)
    prompts = [prefix + prompt for prompt in PROMPTS[1:4:2]] + PROMPTS[4:]
    for _ in range(2):
        stats = assert_as_alone(model, prompts, BUDGETS[:4], 3).stats
    assert stats.replayed_steps >= 0.7 * stats.decode_steps
    assert bool(captured(model)) != ("no-graphs" in words)


@pytest.mark.slow
def test_a_pass_rounds_alike_before_and_after_its_capture():
    model = one_layer().half()
    first, *_, last = (
        continuous(model, PROMPTS[1:4:2], max_new_tokens=2, output_logits=True) for _ in range(4)
    )
    assert {one.tables.sizes.has_prompts for one in captured(model)} == {True, False}
    assert torch.equal(torch.stack(first.logits), torch.stack(last.logits))


@on_a_cpu
def test_calls_of_many_sizes_share_a_few_graphs_and_their_logits():
    model = one_layer().half()
    with pretend_gpu.without_kernels():
        for rows in [*range(1, 130, 3)] * 2:
            prompts = make_prompts(*[2] * rows, seed=rows)
            continuous(model, prompts, max_new_tokens=5, max_batch_size=rows, drafts=False)
    kept = newest_graphs(model)
    assert 8 <= sum(not one.tables.sizes.has_prompts for one in captured(model)) <= 12
    assert sum(map(len, kept.logits.values())) <= 256


def launches_of_a_step(name, layers, rows, options, **settings):
    model, (start,) = model_like(name, layers, **settings), make_prompts(70)
    prompts = [start + own for own in make_prompts(*[2] * rows)]
    options = {"max_new_tokens": 9, "max_batch_size": 64, "drafts": False} | options
    with torch.autocast("cpu", torch.bfloat16, enabled=options.pop("autocast", False)):
        continuous(model, prompts, **options)
    assert not newest_graphs(model).why_no_capture
    (graph, *_) = (one for one in captured(model) if not one.tables.sizes.has_prompts)
    assert not graph.replay.__self__.waits
    return len(graph.replay.__self__.launches)


@on_a_cpu
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "rows", "options", "lora", "most"),
    [
        ("Qwen2.5-1.5B", 1, {}, None, 11),
        ("Qwen2.5-1.5B", 64, {}, None, 12),
        ("Qwen2.5-1.5B", 16, {}, "all-linear", 20),
        ("Qwen2.5-1.5B", 4, {"adapter_names": ["default", "__base__"] * 2}, "all-linear", 21),
        ("Qwen2.5-1.5B", 2, {"autocast": True}, "all-linear", 20),
        ("Qwen3-0.6B", 4, {"num_beams": 4}, None, 12),
        ("Qwen3-30B-A3B", 8, {}, None, 19),
        ("Qwen3.5-0.8B", 4, {}, None, 30),
        ("T5-base", 4, {}, None, 22),
    ],
    ids=str,
)
def test_a_decode_step_has_few_launches_and_no_wait(name, rows, options, lora, most):
    with pretend_gpu.without_kernels():
        more, fewer = (launches_of_a_step(name, n, rows, options, lora=lora) for n in (3, 2))
    assert more - fewer <= most


def replace_a_weight(model):
    layer = model.base_model.model.model.layers[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(-layer.weight.detach())


def move_a_weight(model):
    weight = model.base_model.model.model.layers[0].mlp.down_proj.weight
    weight.data = -weight.data


def rescale_the_adapter(model):
    model.base_model.model.model.layers[0].self_attn.v_proj.scaling["default"] *= -3


def write_to_a_norm(model):
    """Gemma's pass reads `1 + weight`, which is made once."""
    model.base_model.model.model.layers[0].post_attention_layernorm.weight.data.sub_(3)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("change", "needs_new_graphs"),
    [
        (write_to_a_norm, False),
        (replace_a_weight, True),
        (move_a_weight, True),
        (rescale_the_adapter, True),
        (lambda model: model.base_model.disable_adapter_layers(), True),
    ],
)
def test_a_graph_never_serves_old_weights_or_adapters(change, needs_new_graphs):
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model, prompts = get_peft_model(one_layer("gemma2"), adapter), PROMPTS[1:4:2]
    before = assert_as_alone(model, prompts, 6).scores
    first = newest_graphs(model)
    change(model)
    assert not torch.allclose(assert_as_alone(model, prompts, 6).scores[-1], before[-1], atol=0.01)
    assert captured(model) and (newest_graphs(model) is not first) == needs_new_graphs


def test_a_graph_follows_a_write_between_two_steps():
    model = one_layer("gemma2")
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=9)
    generator.submit(hf_cb.Request(PROMPTS[1]))
    tokens = [generator.step()[0].token for _ in range(5)]
    assert captured(model)
    model.model.norm.weight.data.sub_(3)
    (done,) = generator.run([])
    assert done.tokens[5:] == alone(model, [PROMPTS[1] + tokens], 4)[0]


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["lfm2", "ministral"])
def test_a_graph_outlives_the_pools_that_it_was_captured_on(kind):
    model = zoo.tiny_model(kind)
    for prompts in PROMPTS[1:4:2], PROMPTS[3:5]:
        assert_as_alone(model, prompts, 5)
    assert len(captured(model)) == 1


@pytest.mark.parametrize(
    "kind",
    ["t5", *(pytest.param(k, marks=pytest.mark.slow) for k in ("bart", "t5gemma", "whisper"))],
)
def test_the_steps_of_an_encoder_decoder_are_captured(kind):
    """The second call outgrows the table of positions."""
    model = sources.tiny_model(kind)
    if kind == "t5":
        del model.decoder.block[1:]
    for rows, budget in (sources.rows_for(model)[1:3], 5), (sources.rows_for(model)[2:3], 18):
        assert sources.assert_as_alone(model, rows, [budget, 4]).stats.replayed_steps
    assert captured(model)


def test_a_quantised_layer_is_in_the_graph():
    quantization = pytest.importorskip("torchao.quantization")
    model = one_layer()
    quantization.quantize_(model.model, quantization.Int8WeightOnlyConfig())
    assert_as_alone(model, PROMPTS[1:4:2], 6)
    assert captured(model)


@pytest.mark.slow
def test_qlora_is_in_the_graph_and_follows_training(tmp_path, monkeypatch):
    quantising = pytest.importorskip("quantising")
    model, options = (
        quantising.qlora(tmp_path, torch.float32),
        {"max_new_tokens": 5, "output_logits": True},
    )
    for _ in range(2):
        ours = continuous(model, PROMPTS[3:4], **options)
        assert captured(model)
        with monkeypatch.context() as patch:
            patch.setenv("HF_CB_ACCELERATORS", "off")
            plain = continuous(model, PROMPTS[3:4], **options)
        torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=1e-3)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data.mul_(-1.5)


def test_steering_captures_and_an_adapter_for_each_row(monkeypatch):
    torch.manual_seed(0)
    model = get_peft_model(
        one_layer(), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model.add_adapter("other", LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
    layer, vector = "model.layers.0", torch.randn(64)
    options = {"adapter_names": ["default", "other", "__base__"], "max_batch_size": 3}
    options |= {"steer": {layer: vector}, "capture": [layer], "max_new_tokens": 6}
    ours = continuous(model.eval(), PROMPTS[3:], **options)
    assert captured(model)
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    plain = continuous(model, PROMPTS[3:], **options)
    assert completions(ours) == completions(plain)
    torch.testing.assert_close(ours.activations, plain.activations, atol=1e-3, rtol=1e-3)


def test_a_wrong_recording_gives_way_to_graphs_of_the_live_pass(monkeypatch):
    launch = pointwise.Pointwise.launch
    monkeypatch.setattr(pointwise.Pointwise, "launch", lambda *a: [t.neg_() for t in launch(*a)])
    model = one_layer()
    with pytest.warns(UserWarning, match="'fusion' is off"):
        assert_as_alone(model, PROMPTS[1:4:2], 9)
    assert isinstance(recordings(model)[0], str) and captured(model)


def test_wrong_graphs_give_way_to_live_passes(monkeypatch):
    capturer = type(capture.capturer_for(tensor(0).device))
    monkeypatch.setattr(capturer, "capture", lambda *_: lambda: None)
    model = one_layer()
    with pytest.warns(UserWarning, match="'graphs' is off"):
        assert_as_alone(model, PROMPTS[1:4:2], 20)
    stats = assert_as_alone(model, PROMPTS[1:4:2], 5).stats
    assert not stats.replayed_steps and "failed the check" in stats.live_reason


@on_a_cpu
def test_a_variant_that_does_not_compile_gives_way_to_pytorch(monkeypatch):
    model, run = one_layer().half(), pretend_gpu._run
    continuous(model, PROMPTS[3:4], max_new_tokens=2)

    def failing(kernel, *arguments, **options):
        if kernel.__name__ == "merge" and options["num_warps"] == 1:  # for more than 16 rows
            raise OutOfResources(300_000, 200_000, "shared memory")
        run(kernel, *arguments, **options)

    monkeypatch.setattr(pretend_gpu, "_run", failing)
    with pytest.warns(UserWarning, match="could not be built"):
        output = continuous(model, make_prompts(*[1] * 17), max_new_tokens=3, max_batch_size=17)
    assert completions(output) == alone(model, make_prompts(*[1] * 17), 3)


def test_a_replay_never_reads_a_cache_of_another_dtype():
    model = one_layer()
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request(PROMPTS[1]))
    generator.step()
    for _ in range(4):
        with torch.autocast(zoo.DEVICE, torch.float16), pytest.raises(ValueError, match="autocast"):
            generator.step()
    assert [done.tokens for done in generator.run([])] == alone(model, PROMPTS[1:2], 6)


@pytest.mark.slow
def test_graphs_outlast_autocast_and_inference_mode():
    model, results = one_layer(), []
    with torch.inference_mode():
        assert_as_alone(model, PROMPTS[3:4], 6)
    assert_as_alone(model, PROMPTS[3:4], 6)
    for _ in range(2):
        with torch.autocast(zoo.DEVICE, torch.float16):
            output = continuous(model, PROMPTS[3:4], max_new_tokens=6, output_logits=True)
        results.append(torch.stack(output.logits))
        model.lm_head.weight.data.mul_(2)
    assert captured(model)
    torch.testing.assert_close(results[1], 2 * results[0], atol=0.05, rtol=0.01)


def test_a_hook_sees_every_pass():
    model, seen = one_layer(), []
    continuous(model, PROMPTS[3:4], max_new_tokens=6)
    model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    continuous(model, PROMPTS[3:4], max_new_tokens=6)
    assert len(seen) == 6


def test_running_out_of_memory_in_a_graph_loses_nothing(watch):
    faults = watch(model := one_layer())
    shortage = torch.OutOfMemoryError("out of memory")
    faults.fail(shortage, lambda one: one.is_replayed and one.number > 4 and not faults.failed)
    assert assert_as_alone(model, PROMPTS[1:4:2], 9).stats.out_of_memory_count == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("words", ["", ",no-fusion"])
def test_graphs_do_not_keep_the_model_alive(words, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,triton" + words)
    continuous(model := one_layer(), PROMPTS[3:4], max_new_tokens=9)
    held = [weakref.ref(one) for one in (model.lm_head.weight, *captured(model))]
    del model
    gc.collect()
    assert len(held) > 1 and not any(one() is not None for one in held)


@pytest.mark.parametrize(
    "reads", [torch.nonzero, lambda x: x[x > 0], lambda x: int(x.sum()), lambda x: x + tensor([1])]
)
def test_work_that_depends_on_the_data_or_the_host_is_not_captured(reads):
    watch = capture.ReplayWatch((x := tensor([1, 0, 2])).device)
    within(watch, lambda: x[x] + 1)
    assert watch.can_replay
    within(watch, lambda: reads(x))
    assert not watch.can_replay


def test_only_our_own_waits_rule_out_a_capture(monkeypatch):
    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def let_another_thread_wait():
        (thread := threading.Thread(target=wait)).start()
        thread.join()

    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    capture._run_without_waiting(let_another_thread_wait)
    with pytest.raises(hf_cb.ops.base.CannotReplay):
        capture._run_without_waiting(wait)


@pytest.mark.gpu
def test_freed_models_leave_no_memory_behind():
    left = []
    for _ in range(3):
        continuous(zoo.tiny_model("llama").bfloat16(), PROMPTS, max_new_tokens=20)
        gc.collect()
        left.append(torch.cuda.memory_allocated())
    assert left[2] - left[0] < 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Qwen2.5-1.5B", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "heads of 512"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_layers_of_a_real_size(name, dtype):
    """Float32 gives stock's tokens. In half precision, our error is no larger than stock's own."""
    model, (prefix,) = model_like(name, dtype=dtype).cuda(), make_prompts(1500)
    prompts = [prefix + own for own in make_prompts(*range(1, 20))] + make_prompts(5000, 90, 9, 1)
    if dtype is torch.float32:
        assert_as_alone(model, prompts, [8 + row % 9 for row in range(22)] + [300], 20)
        return
    true = model_like(name, dtype=torch.float32).cuda()
    true.load_state_dict(model.state_dict())
    output = continuous(model, prompts, max_new_tokens=12, max_batch_size=20, output_logits=True)
    ours, stock = [], []
    for row, (prompt, tokens) in enumerate(zip(prompts, completions(output), strict=True)):
        with torch.no_grad():
            ids = pad([prompt + tokens[:-1]])
            wide, half = (m(**ids, logits_to_keep=12).logits[0].float() for m in (true, model))
        ours.append((torch.stack(output.logits)[:, row] - wide).abs().mean(1))
        stock.append((half - wide).abs().mean(1))
    assert captured(model) and torch.cat(ours).median() < 1.5 * torch.cat(stock).median()
