"""Adapters, quantised weights and trainers' wrappers stay in the recorded pass."""

import pytest
import torch
import zoo
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState
from accelerate.utils import convert_outputs_to_fp32
from helpers import assert_as_alone, continuous, make_prompts
from peft import LoraConfig, get_peft_model
from quantising import loaded, qlora
from targets import recordings
from torchao import quantization as ao

from hf_cb.backends.cpu import halves
from hf_cb.backends.cpu.linking import ProgramKey
from hf_cb.backends.cpu.playback import CpuPlayback
from hf_cb.backends.cpu.program import Program
from hf_cb.model.host import Host
from hf_cb.ops.quantised import OpaqueLayer
from hf_cb.ops.steps import Step
from hf_cb.probe import choose

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1), [5, 8, 3, 6]


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or original(*a))
    return calls


def assert_replayed_as_alone(model):
    stats = assert_as_alone(model, PROMPTS, BUDGETS, 3).stats
    assert stats.live_reason is None and stats.replayed_steps == stats.decode_steps


def python_steps(model):
    """What runs between the programs of the model's latest recording, in narrow and wide passes."""
    lowered = recordings(model)[-1]
    keys = (ProgramKey(frozenset(few), frozenset()) for few in ([], ["tokens", "wanted"]))
    return [p.call for key in keys for p in lowered.linked.programs(key) if isinstance(p, Step)]


def with_lora(model, **settings):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(model, config).eval()


@pytest.fixture(scope="module")
def bare_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_CB_ACCELERATORS", "always")
        continuous(model := zoo.tiny_model("llama"), PROMPTS, max_new_tokens=1)
    return len(python_steps(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 1, "lora_alpha": 1},
        {"r": 8, "modules_to_save": ["lm_head", "norm"]},
        {"r": 13},
        {"r": 11, "use_dora": True},
    ],
    ids=str,
)
def test_lora_runs_within_our_programs_and_no_weight_is_written(settings, bare_steps):
    model = with_lora(zoo.tiny_model("llama"), **settings)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_replayed_as_alone(model)
    assert len(python_steps(model)) == bare_steps
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_dora_follows_its_weights_and_holds_nothing_as_large_as_one(monkeypatch):
    model, runs = (
        with_lora(zoo.tiny_model("llama"), use_dora=True),
        spy(monkeypatch, CpuPlayback, "run"),
    )
    assert_replayed_as_alone(model)
    for name, weight in model.named_parameters():
        weight.data.mul_(1.5 if "lora_" in name else 1)
    assert_replayed_as_alone(model)
    assert max(map(torch.numel, made_by(runs[-1][0]))) < 64 * 32


def made_by(playback):
    """The constants that have memory of their own."""
    held = {t.data_ptr() for t in playback.constants.held}
    return [t for t in playback.constants.tensors.values() if t.data_ptr() not in held]


WEIGHT_ONLY = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 in groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "int4": ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32)),
    "int4 with zeros": ao.IntxWeightOnlyConfig(
        weight_dtype=torch.int4, granularity=ao.PerAxis(0), mapping_type=ao.MappingType.ASYMMETRIC
    ),
}


def quantised(config, kind="llama"):
    model = zoo.tiny_model(kind)
    ao.quantize_(model, config)
    return model


@pytest.mark.parametrize("weights", WEIGHT_ONLY)
def test_weight_only_integers_are_read_where_they_lie(weights, bare_steps, monkeypatch):
    model, runs = quantised(WEIGHT_ONLY[weights], "qwen2"), spy(monkeypatch, CpuPlayback, "run")
    assert_replayed_as_alone(model)
    assert len(python_steps(model)) == bare_steps
    assert max(map(torch.numel, made_by(runs[-1][0])), default=0) < 64
    model.lm_head.weight.qdata.copy_(model.lm_head.weight.qdata.flip(0))
    assert_replayed_as_alone(model)


def test_a_live_pass_reads_the_integers_too(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always,no-fusion")
    model, runs = quantised(WEIGHT_ONLY["int4"]), spy(monkeypatch, Program, "run")
    stats = assert_as_alone(model, PROMPTS, BUDGETS, 3).stats
    assert len(runs) >= 29 * stats.decode_steps


def test_lora_on_quantised_weights(bare_steps):
    model = with_lora(quantised(WEIGHT_ONLY["int8"]))
    assert_replayed_as_alone(model)
    assert len(python_steps(model)) == bare_steps


def has_opaque_layers(model):
    return any(isinstance(getattr(call, "op", None), OpaqueLayer) for call in python_steps(model))


def test_another_layer_of_torchaos_is_one_opaque_node():
    model = quantised(ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()))
    assert_replayed_as_alone(model)
    assert has_opaque_layers(model)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_qlora_is_replayed_and_probed_once(dtype, is_training, tmp_path, probes):
    model = qlora(tmp_path, dtype).train(is_training)
    for _ in range(2):
        assert_close_to_stock(model)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data.mul_(-1.5)
    assert has_opaque_layers(model) and len(probes) == len(recordings(model)) == 1


def in_8_bits(folder, kind):
    return loaded(folder, kind, load_in_8bit=True)


def dynamic(_, kind):
    return quantised(ao.Int8DynamicActivationInt8WeightConfig(), kind)


@pytest.mark.sample(4)
@pytest.mark.parametrize("build", [in_8_bits, dynamic])
@pytest.mark.parametrize(("kind", "runner"), [("llama", "packed"), ("bloom", "padded")])
def test_layers_that_round_their_input_refill(build, kind, runner, tmp_path, probes, either_path):
    model = build(tmp_path, kind)
    expected = stocks_logits(model)
    for _ in range(2):
        output = continuous(model, PROMPTS, max_new_tokens=2, output_logits=True)
    assert (output.stats.runner, output.stats.fallback_reason, len(probes)) == (runner, None, 1)
    assert (output.logits[0] - expected).norm() < 0.1 * expected.norm()


def test_the_probe_expands_no_integer_weight(monkeypatch):
    model = zoo.large_model()
    ao.quantize_(model, WEIGHT_ONLY["int4"])
    expansions = spy(monkeypatch, type(model.lm_head.weight), "dequantize")
    choice = choose.choose_runner(Host(model))
    assert choice.is_proven and not expansions
    stocks_logits(model)
    assert expansions


def first_logits(model):
    output = continuous(model, PROMPTS, max_new_tokens=1, output_logits=True)
    assert output.stats.live_reason is None
    return output.logits[0]


def stocks_logits(model):
    with torch.no_grad():
        return torch.cat([model(torch.tensor([p])).logits[:, -1].float() for p in PROMPTS])


def assert_close_to_stock(model):
    expected = stocks_logits(model)
    assert (first_logits(model) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_weights_under_autocast(weights):
    with torch.autocast("cpu", torch.bfloat16):
        assert_close_to_stock(quantised(WEIGHT_ONLY[weights]))


def test_accelerates_wrapper_is_replayed_and_its_casts_are_kept_but_never_stale(monkeypatch):
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(zoo.tiny_model("llama"))
    made = spy(monkeypatch, halves, "room_for")
    assert_close_to_stock(model)
    assert sum(len(weights) for (weights,) in made) == 29
    model.lm_head.weight.data[:100].neg_()
    with torch.autocast("cpu", torch.bfloat16):  # it keeps casts too, until it is left
        assert_close_to_stock(model)
    assert sum(len(weights) for (weights,) in made) == 29


def test_a_wrapper_with_other_settings_gets_another_recording():
    model = zoo.tiny_model("llama")
    own = model.forward
    for is_on in (True, False):
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=is_on)
        model.forward = convert_outputs_to_fp32(autocast(own))
        logits = first_logits(model)
    torch.testing.assert_close(logits, stocks_logits(model), atol=1e-4, rtol=1e-4)


def test_a_hook_that_moves_weights_ends_replay_even_under_a_wrapper():
    model = cpu_offload(zoo.tiny_model("llama"), execution_device=torch.device(zoo.DEVICE))
    for module in (module for module in model.modules() if "forward" in vars(module)):
        module.forward = convert_outputs_to_fp32(module.forward)
    stats = assert_as_alone(model, PROMPTS, 2).stats
    assert not stats.replayed_steps and "`accelerate` has wrapped" in stats.live_reason
