"""Ops, further inputs and outputs of a pass, and the stats that say why a pass runs live."""

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts
from passes import as_a_librarys
from targets import linked, lowered_for_cpu

from hf_cb.model.patches import replace_forward
from hf_cb.ops.base import CannotReplay, Op, run_plainly
from hf_cb.ops.pack import current_pack, dummy_pack
from hf_cb.replay.recorder import Recorder
from hf_cb.runners.packed import PackedRunner

PROMPTS = make_prompts(9, 3, 6)


class RunningSum(Op):
    """Its result depends on the order of the tokens."""

    def run(self, pack, x):
        return x.cumsum(1)


def further_pass(pack, ids, keep, table):
    hidden = torch.nn.functional.embedding(ids, table) + pack.inputs["shift"]
    hidden = pack.apply(RunningSum(), hidden * pack.inputs["count"][..., None]).tanh()
    pack.outputs["hidden"] = hidden.view(1, -1, 2, table.shape[1] // 2)
    return pack.apply(RunningSum(), hidden[:, keep] * pack.inputs["shift"][:, keep])[0]


@pytest.mark.parametrize("width", [8, 22, 26])
def test_further_inputs_outputs_and_callbacks_keep_the_callers_order(width):
    table, packs = torch.randn(50, width), [dummy_pack(run_plainly, []) for _ in "12"]
    inputs = {"shift": torch.randn(1, 7, width), "count": torch.arange(7)[None]}
    for pack in packs:
        pack.inputs = inputs
    recorder = Recorder([table], packs[0])
    recording = recorder.record(
        lambda: further_pass(recorder.pack, recorder.ids, recorder.keep, table)
    )
    ids, wanted = [3, 1, 4, 1, 5, 9, 2], [0, 4, 6]
    logits = linked(lowered_for_cpu(recording), [table]).run(packs[0].load(ids, ids, wanted))
    expected = further_pass(packs[1], torch.tensor([ids]), torch.tensor(wanted), table)
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(packs[0].outputs, packs[1].outputs)


def test_an_output_must_cover_all_tokens():
    recorder = Recorder([table := torch.randn(50, 8)])

    def forward():
        recorder.pack.outputs["some"] = table[recorder.ids][:, recorder.keep]
        return recorder.pack.outputs["some"][0]

    with pytest.raises(CannotReplay):
        recorder.record(forward)


@pytest.mark.parametrize("switches", ["off", "always"])
def test_a_runner_passes_further_tensors_alike_live_and_replayed(switches, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", switches)
    model, vector, packs = zoo.tiny_model("llama"), torch.randn(64), []
    mlp, make, run = model.model.layers[-1].mlp, PackedRunner._pack, PackedRunner.run_model
    continuous(model, PROMPTS, max_new_tokens=1)  # the probe sees the model as it is

    def steered(x):
        pack = current_pack()
        pack.outputs["shift"] = pack.inputs["shift"] * 2
        return type(mlp).forward(mlp, x) + pack.inputs["shift"]

    def with_inputs(runner, plan, segments):
        packs.append(pack := make(runner, plan, segments))
        tokens = sum(segment.last - segment.first for segment in segments)
        pack.inputs, pack.patch_key = {"shift": vector.repeat(1, tokens, 1)}, "steered"
        return pack

    monkeypatch.setattr(PackedRunner, "_pack", with_inputs)
    monkeypatch.setattr(
        PackedRunner,
        "run_model",
        lambda *a, **_: run(*a[:5], None, [replace_forward(mlp, steered)]),
    )
    output = continuous(model, PROMPTS, max_new_tokens=5)
    assert output.stats.replayed_steps == (switches == "always") * output.stats.decode_steps
    assert all(pack.outputs["shift"].equal(pack.inputs["shift"] * 2) for pack in packs)
    plain = alone(model, PROMPTS, 5)
    mlp.register_forward_hook(lambda _, __, result: result + vector)
    assert completions(output) == alone(model, PROMPTS, 5) != plain


@pytest.mark.parametrize(
    ("kind", "switches", "words"),
    [
        ("llama", "always", None),
        ("llama", "off", "HF_CB_ACCELERATORS is set to off"),
        ("llama", "", "too small"),
        ("llama", "always,no-fusion", "has no-fusion"),
        ("mixtral", "always", None),
        ("bloom", "always", "'padded' one, since"),
        ("hooked", "always", "a hook of `accelerate`"),
    ],
)
def test_stats_count_replayed_steps_and_say_why_the_others_ran_live(
    kind, switches, words, monkeypatch
):
    monkeypatch.setenv("HF_CB_ACCELERATORS", switches)
    model = zoo.tiny_model("llama" if kind == "hooked" else kind)
    if kind == "hooked":
        model.model.norm.register_forward_hook(as_a_librarys(lambda *_: None))
    stats = assert_as_alone(model, PROMPTS, 3).stats
    if words is None:
        assert stats.replayed_steps == stats.decode_steps > 0 and stats.live_reason is None
    else:
        assert stats.replayed_steps == 0 and words in stats.live_reason


def test_stats_say_so_when_stock_runs_the_call(model):
    with pytest.warns(UserWarning, match="stock generate runs"):
        stats = continuous(model, PROMPTS, max_new_tokens=2, output_attentions=True).stats
    assert stats.replayed_steps == 0 and "stock generate" in stats.live_reason
