"""The recorded pass on a CPU: that it is used, is right, and is never stale."""

import gc
import random
import weakref

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts
from passes import as_a_librarys
from processors import PROCESSORS
from targets import linked, lowered_for_cpu, recordings
from transformers.models.llama import modeling_llama

import hf_cb
from hf_cb.backends.cpu import compiler, halves, product
from hf_cb.backends.cpu.playback import CpuPlayback
from hf_cb.backends.cpu.program import Program
from hf_cb.model.record import record_of
from hf_cb.ops.base import CannotReplay, run_plainly
from hf_cb.ops.linear import Linear
from hf_cb.ops.pack import dummy_pack
from hf_cb.replay.recorder import Recorder
from hf_cb.replay.replayer import Replayer

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 12, 9, 16, 3, 6]


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Notes for each pass that may be replayed whether it was."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    # For the kernels, whatever torch has. A function of the user's in torch would end replay.
    monkeypatch.setattr(torch, "get_num_threads", as_a_librarys(lambda: 2))
    seen, call = [], Replayer.__call__

    def noting(*arguments):
        logits = call(*arguments)
        seen.append(logits is not None)
        return logits

    monkeypatch.setattr(Replayer, "__call__", noting)
    return seen


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(a) or original(*a))
    return calls


@pytest.mark.sample(3)
@pytest.mark.core
@pytest.mark.parametrize(
    "kind", "llama qwen2 qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox cohere".split()
)
def test_every_pass_is_replayed_with_refills_and_shared_prefixes(kind, passes):
    (prefix,) = make_prompts(140)
    prompts = [prefix + prompt for prompt in PROMPTS[:3]] + PROMPTS
    stats = assert_as_alone(zoo.tiny_model(kind), prompts, BUDGETS + BUDGETS[:3], 4).stats
    assert all(passes) and len(passes) >= stats.decode_steps and stats.prefill_tokens < 250


@pytest.mark.sample(1)
@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: str(processor.lanes))
def test_on_lesser_processors(processor, passes, monkeypatch):
    monkeypatch.setattr(compiler, "PROCESSOR", processor)
    assert_as_alone(zoo.tiny_model("llama"), PROMPTS * 2, BUDGETS * 2, 12)
    assert passes and all(passes)


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["weights", "autocast", "matrix unit"])
def test_bfloat16_is_as_close_to_float32_as_stock_is(how, passes, monkeypatch):
    model = zoo.tiny_model("llama").bfloat16().float()
    if how == "matrix unit":
        name, features = compiler.PROCESSOR
        monkeypatch.setattr(
            compiler, "PROCESSOR", compiler.Processor(name, f"{features},+amx-bf16")
        )
        assert not product.serves(torch.bfloat16, 64, is_few=False)

    def logits(ours):
        wanted = {"max_new_tokens": 1, "output_logits": True, "max_batch_size": 6}
        return (
            continuous(model, PROMPTS, **wanted).logits[0]
            if ours
            else torch.cat(
                [model(torch.tensor([prompt])).logits[:, -1].float() for prompt in PROMPTS]
            )
        )

    true = logits(ours=False)
    model.to(torch.float32 if how == "autocast" else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        assert (logits(ours=True) - true).norm() < 1.5 * (logits(ours=False) - true).norm()
    assert passes and all(passes)


def test_twenty_calls_of_different_sizes_make_one_recording(monkeypatch):
    model, made = zoo.tiny_model("llama"), spy(monkeypatch, Replayer, "_record")
    for seed in range(20):
        model.train(seed % 2 == 0).lm_head.weight.data.mul_(1.01)
        continuous(
            model, make_prompts(*[1 + seed] * (1 + seed), seed=seed), max_batch_size=1 + seed
        )
    assert len(made) == 1


def test_a_replayed_step_runs_no_module_and_one_program_for_all_layers(model, monkeypatch):
    generator = hf_cb.ContinuousBatchGenerator(model)
    for prompt in PROMPTS:
        generator.submit(hf_cb.Request(prompt))
    generator.step()
    programs, forwards = (
        spy(monkeypatch, Program, "run"),
        spy(monkeypatch, hf_cb.model.host.Host, "call"),
    )
    assert len(generator.step()) == 6 and not forwards
    assert len(programs) <= 3  # two are for RoPE's table


def test_the_last_layer_works_only_on_tokens_whose_logits_are_read(model):
    continuous(model, PROMPTS, max_new_tokens=1)
    steps = recordings(model)[-1].steps
    counts = [
        step.count for step in steps for node, _ in step.kernels if isinstance(node.op, Linear)
    ]
    assert (
        counts.count("wanted") == 6 and len(counts) == 7 * 4 + 1
    )  # all but keys and values; the head


def lora():
    peft = pytest.importorskip("peft")  # the oldest environment has none
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=["v_proj", "up_proj"], init_lora_weights=False, lora_alpha=64
    )
    model = peft.get_peft_model(zoo.tiny_model("llama").bfloat16().float(), config)
    model.add_adapter("other", config)
    return model.eval()


def first(model):
    return model.get_base_model().model.layers[0]


CHANGES = {
    "in place": lambda m, _: first(m).mlp.down_proj.weight.detach().neg_(),
    "new data": lambda m, _: setattr(w := first(m).mlp.down_proj.weight, "data", -w.data),
    "new weight": lambda m, _: setattr(
        down := first(m).mlp.down_proj, "weight", torch.nn.Parameter(-down.weight.data)
    ),
    "adapter": lambda m, _: m.set_adapter("other"),
    "no adapter": lambda m, _: m.base_model.disable_adapter_layers(),
    "adapter's scale": lambda m, _: first(m).self_attn.v_proj.scaling.update(default=-9.0),
    "number": lambda m, _: setattr(first(m).input_layernorm, "variance_epsilon", 5.0),
    "module": lambda m, _: setattr(first(m).mlp, "act_fn", torch.nn.Tanh()),
    "function": lambda _, patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    ),
    "method": lambda _, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
}


@pytest.mark.sample(5)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("between", ["calls", "steps"])
def test_a_recording_never_serves_what_has_changed(change, between, passes, monkeypatch):
    model = lora()
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=24)

    def tokens():
        if between == "calls":
            return completions(continuous(model, PROMPTS[:1], max_new_tokens=24))
        generator.submit(hf_cb.Request(PROMPTS[0]))
        return [[update.token for updates in iter(generator.step, []) for update in updates]]

    before = tokens()
    assert passes and all(passes)
    CHANGES[change](model, monkeypatch)
    assert tokens() == alone(model, PROMPTS[:1], 24) != before


def test_half_size_weights_are_kept_and_follow_one_row_written_through_data(monkeypatch):
    model, made = zoo.tiny_model("llama").bfloat16().float(), spy(monkeypatch, halves, "room_for")
    (before,) = completions(assert_as_alone(model, PROMPTS[:1], 24))
    model.lm_head.weight.data[before[3]] *= -1
    assert completions(assert_as_alone(model, PROMPTS[:1], 24)) != [before]
    assert [len(weights) for (weights,) in made] == [29, 0]
    model.lm_head.weight.data[-1] *= 1.001  # bfloat16 cannot hold that
    assert_as_alone(model, PROMPTS[:1], 24)
    assert len(record_of(model).copies["copies"]) == 28


@pytest.mark.parametrize("how", ["step", "run", "processor"])
@pytest.mark.parametrize("copy", ["half size", "autocast", "transposed"])
def test_no_step_after_the_users_code_reads_an_unchecked_copy(copy, how):
    """The write is to a few values of a weight that is too large to be made again each time."""
    size = {"n_inner": 2048} if copy == "transposed" else {"intermediate_size": 2048}
    model = zoo.tiny_model("gpt2" if copy == "transposed" else "llama", **size).bfloat16().float()
    weight = [one for one in model.parameters() if one.numel() == 2048 * zoo.HIDDEN][-1].data

    def write():
        weight.view(-1)[5000:5300] = 64

    def processor(ids, scores):
        if ids.shape[1] == 3 + 29:
            write()
        return scores

    own = {"logits_processor": [processor]} if how == "processor" else {}
    requests = [hf_cb.Request(PROMPTS[1], max_new_tokens=n, **own) for n in (30, 40)]
    generator = hf_cb.ContinuousBatchGenerator(model, output_logprobs=True, drafts=False)
    with torch.autocast("cpu", torch.bfloat16, enabled=copy == "autocast"):
        *_, before = generator.run(hf_cb.Request(PROMPTS[1], max_new_tokens=n) for n in (30, 40))
        if how == "step":
            generator.submit(requests.pop())
            for _ in range(30):
                generator.step()
            write()
        for after in generator.run(requests[:0] if how == "step" else requests):  # noqa: B007
            write()
    assert after.logprobs[:30] == pytest.approx(before.logprobs[:30], abs=0.1)
    assert after.logprobs[30] != pytest.approx(before.logprobs[30], abs=1e-3)


def test_many_rows_and_bfloat16_hold_no_copy(monkeypatch):
    model, made = zoo.tiny_model("llama").bfloat16(), spy(monkeypatch, halves, "room_for")
    continuous(model, PROMPTS[:1], max_new_tokens=24)
    continuous(model.float(), make_prompts(*[3] * 12), max_new_tokens=24, max_batch_size=12)
    assert not any(weights for (weights,) in made)


def test_a_recording_keeps_neither_the_model_nor_its_weights_alive():
    model = lora()
    continuous(model, PROMPTS[:1], max_new_tokens=24)
    watched = [weakref.ref(model.get_base_model()), weakref.ref(first(model).mlp.down_proj.weight)]
    assert [bool(one) for one in record_of(watched[0]()).recordings.values()] == [True]
    del model
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


class Counting(torch.nn.SiLU):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("why", ["experts", "a library's hook"])
def test_what_a_replay_would_skip_runs_live(why, passes):
    model = zoo.tiny_model("jetmoe" if why == "experts" else "llama")
    if why != "experts":
        model.model.norm.register_forward_hook(as_a_librarys(lambda *_: None))
    assert "products" in assert_as_alone(model, PROMPTS, 4).stats.accelerators
    assert passes and not any(passes)


def test_a_module_that_counts_is_never_replayed_and_counts_stocks_passes(passes):
    model, before = zoo.tiny_model("llama"), Counting.calls
    model.model.layers[0].mlp.act_fn = Counting()
    with pytest.warns(UserWarning, match="changes what it holds"):
        output = continuous(model, PROMPTS, max_new_tokens=4)
    assert Counting.calls - before == 4 and not any(passes)
    assert completions(output) == alone(model, PROMPTS, 4)


def test_a_wrong_replay_gives_way(passes, monkeypatch):
    monkeypatch.setattr(CpuPlayback, "run", lambda *_: torch.zeros(2, zoo.VOCAB))
    with pytest.warns(UserWarning, match="the accelerator 'fusion' is off"):
        assert_as_alone(zoo.tiny_model("llama"), PROMPTS, 4)
    assert not any(passes)


def replayed(function, held, ids, wanted):
    recorder = Recorder(held)
    recording = recorder.record(lambda: function(recorder.ids)[0, recorder.keep])
    return linked(lowered_for_cpu(recording), held).run(
        dummy_pack(run_plainly, []).load(ids, ids, wanted)
    )


STEPS = [
    lambda x, w: x * w[0] - x / 3,
    lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    lambda x, w: torch.cat([-x[..., 40:], x[..., :40]], -1),
    lambda x, w: torch.stack([x[..., 1::2], -x[..., ::2]], -1).flatten(-2),
    lambda x, w: (
        x.view(1, -1, 4, 16).transpose(1, 2).contiguous().tanh().transpose(1, 2).flatten(2)
    ),
    lambda x, w: torch.nn.functional.gelu(x, approximate="tanh") + torch.nn.functional.gelu(x),
    lambda x, w: torch.nn.functional.silu(x @ w.T / 8) * (x @ w / 8).sigmoid(),
    lambda x, w: torch.nn.functional.linear(x[..., 32:], w[:, :32] / 8, w[1] + 1).relu(),
    lambda x, w: (y := x + 1, y[..., :7].mul_(2), y.sub_(x.sin()))[2],
    lambda x, w: x.view(1, -1, 8, 8)[:, :, :1].expand(-1, -1, 8, -1).flatten(2) + x.softmax(-1),
    lambda x, w: x.double().cumsum(-1).float() / 8,
]


@pytest.mark.sample(10)
@pytest.mark.parametrize("seed", range(20))
def test_random_chains_of_operations(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    table, weight, chain = torch.randn(50, 64), torch.randn(64, 64), draw.choices(STEPS, k=5)

    def function(ids):
        x = skipped = torch.nn.functional.embedding(ids, table)
        for step in chain:
            x, skipped = step(x, weight) + skipped, x
        return x

    ids = [draw.randrange(50) for _ in range(draw.choice([1, 4, 64]))]
    wanted = sorted(draw.sample(range(len(ids)), draw.randint(0, len(ids))))
    expected = function(torch.tensor([ids]))[0, wanted]
    ours = replayed(function, [table, weight], ids, wanted)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, _: x * x.sum().item(),
        lambda x, _: x * x.tolist()[0][0][0],
        lambda x, _: x + torch.rand_like(x),
        lambda x, _: x + torch.arange(x.shape[1])[:, None],
        lambda x, _: x + x[:, :1],
        lambda x, _: x - x.mean(1, keepdim=True),
        lambda x, _: x + torch.from_numpy(torch.ones(64).numpy()),
        lambda x, table: x + table.add_(1)[0],
    ],
)
def test_what_is_not_the_same_for_every_token_and_pass_is_not_recorded(step):
    table = torch.randn(50, 64)
    with pytest.raises(CannotReplay):
        replayed(lambda ids: step(table[ids], table), [table], [1], [0])
