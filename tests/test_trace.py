"""What the trace of a pass sees, and the recorder on other devices and dtypes."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import assert_as_alone, make_prompts
from passes import as_a_librarys
from transformers.models.llama import modeling_llama

from hf_cb.core.stats import Stats
from hf_cb.model.host import Host
from hf_cb.ops.base import CannotReplay
from hf_cb.ops.recording import Node
from hf_cb.probe.choose import choose_runner
from hf_cb.replay.recorder import Recorder
from hf_cb.runners.kinds import PACKED

PROMPTS = make_prompts(9, 3, 6)


def recorded(model):
    """The operations of a packed pass, with what their results are for one token."""
    host = Host(model)

    def record():
        runner, recorder = PACKED.start(host, Stats()), Recorder(host.identity.tensors)
        recorder.pack.windows = runner.windows
        given = recorder.pack, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
        return recorder.record(lambda: runner.run_model(*given))

    return [
        (type(one.op) if isinstance(one, Node) else one.function, one.results[0].shape)
        for one in host.borrow(record).operations
    ]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "lfm2"])
def test_float16_is_recorded_as_bfloat16_is(kind):
    expected = recorded(zoo.tiny_model(kind).bfloat16())
    assert recorded(zoo.tiny_model(kind).half()) == expected and len(expected) > 40


def test_the_recorder_takes_the_device_of_the_models_tensors():
    table = torch.empty(50, 8, device="meta", dtype=torch.float16)
    recorder = Recorder([table, gain := torch.ones(8)])
    assert {one.device for one in (recorder.ids, recorder.positions, recorder.keep)} == {
        table.device
    }

    def forward():
        hidden = F.embedding(recorder.ids, table) * gain.to(table) * torch.tensor(2.0)
        return F.linear(hidden, table)[0, recorder.keep]

    recording = recorder.record(forward)
    assert (recording.logits.shape, recording.logits.dtype) == ((1, 50), torch.float16)
    recorder = Recorder([gain, table], device=table.device)
    with pytest.raises(CannotReplay, match="more than one device"):
        recorder.record(
            lambda: F.embedding(recorder.ids, table)[0, recorder.keep].new_ones(37, 8, device="cpu")
        )


def by_its_address(x):
    ctypes.memset(x.data_ptr(), 0, 0)
    return F.silu(x)


def behind_torchs_back(x):
    out = torch.empty_like(x)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        out.copy_(F.silu(x))
    return out


@pytest.mark.filterwarnings("error:the accelerator", "ignore:strategy=")
@pytest.mark.parametrize("launch", [by_its_address, behind_torchs_back])
@pytest.mark.parametrize("is_users", [False, True])
def test_a_launch_that_the_trace_cannot_see(launch, is_users, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    model, own = zoo.tiny_model("llama"), modeling_llama.rotate_half
    launch = launch if is_users else as_a_librarys(launch)

    def rotate_half(x):
        return own(launch(x))

    patched = rotate_half if is_users else as_a_librarys(rotate_half)
    monkeypatch.setattr(modeling_llama, "rotate_half", patched)
    stats = assert_as_alone(model, PROMPTS, 3).stats
    assert stats.runner == ("alone" if is_users else "packed") and not stats.replayed_steps
    assert is_users or ("kernel" in stats.live_reason and not choose_runner(Host(model)).is_proven)


@pytest.mark.sample(2)
@pytest.mark.filterwarnings("error:the accelerator")
@pytest.mark.parametrize("kind", ["phi3", "phimoe", "deepseek_v2", "hrm_text"])
def test_empty_parts_unused_sums_complex_views_and_first_states_are_recorded(kind, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    assert assert_as_alone(zoo.tiny_model(kind), PROMPTS, 3).stats.live_reason is None
