"""A model's numbers are arguments of its kernels, so a new value compiles nothing."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import assert_as_alone, make_prompts
from targets import linked, lowered_for_cpu

from hf_cb.backends.cpu import program
from hf_cb.ops.base import run_plainly
from hf_cb.ops.pack import dummy_pack
from hf_cb.replay.recorder import Recorder

pytestmark = pytest.mark.filterwarnings("error:the accelerator")


@pytest.fixture
def kernels(monkeypatch):
    """One entry for each kernel that is compiled, or loaded from disk."""
    seen, compiled = [], program.compiled
    monkeypatch.setattr(program, "compiled", lambda *a: seen.append(a) or compiled(*a))
    return seen


def test_new_values_of_a_models_attributes_need_no_new_kernel(either_path, kernels):
    model, prompts = zoo.tiny_model("gemma2"), make_prompts(9, 4)
    model.set_attn_implementation("eager")  # which caps its scores
    for turn, value in enumerate([0.3, 1.0, 2.0, 7.5]):
        model.config.final_logit_softcapping = 3 * value
        for layer in model.model.layers:
            layer.input_layernorm.eps, layer.self_attn.scaling = value / 8, value / 4
            layer.self_attn.attn_logit_softcapping = value
        stats = assert_as_alone(model, prompts, 3).stats
        assert ("fusion" in stats.accelerators) == (either_path == "always" and zoo.DEVICE == "cpu")
        assert not (turn and kernels)
        kernels.clear()


def replayed(step, table):
    recorder = Recorder([table])
    recording = recorder.record(lambda: step(F.embedding(recorder.ids, table))[0, recorder.keep])
    ids = list(range(len(table)))
    return linked(lowered_for_cpu(recording), [table]).run(
        dummy_pack(run_plainly, []).load(ids, ids, ids)
    )


def test_twenty_values_share_one_kernel(kernels):
    table = torch.randn(5, 70)
    values = [0, 1, 2, True, -0.0, 1e-30, 1e38, torch.inf, *torch.linspace(-3, 3, 12).tolist()]
    for turn, value in enumerate(values):

        def step(x, value=value):
            return (x * value + 2) / 3 + value

        torch.testing.assert_close(replayed(step, table), step(table), equal_nan=True)
        assert not (turn and kernels)
        kernels.clear()


@pytest.mark.parametrize("exponent", [2, 2.0, 3, -0.5, 2.000001])
def test_only_the_exact_exponent_takes_a_special_formula(exponent):
    table = torch.rand(5, 70) * 1e12
    ours = replayed(lambda x: x.pow(exponent), table)
    torch.testing.assert_close(ours, table.pow(exponent), atol=0, rtol=2e-6)
