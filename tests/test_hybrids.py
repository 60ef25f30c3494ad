"""Recurrent layers and routed experts in the packed pass, against stock on each prompt alone."""

import random
import threading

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
    snapshot,
    workspace_of,
)
from targets import multiply_experts
from transformers.models.lfm2 import modeling_lfm2

import hf_cb
from hf_cb.backends.cpu import recurrent as cpu_recurrent
from hf_cb.backends.cpu.program import Program, Stage, kernel
from hf_cb.cache.states import StatePool, StateTable, Transition
from hf_cb.model.compat import TorchDispatchMode
from hf_cb.model.record import record_of
from hf_cb.ops.plain import experts, recurrent

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
KINDS = """qwen3_5_text qwen3_5_moe_text qwen3_next olmo_hybrid lfm2 lfm2_moe granitemoehybrid nemotron_h
    bamba falcon_h1 qwen3_moe gpt_oss mixtral granitemoe olmoe deepseek_v3 jamba mamba2 kimi_linear""".split()
SOME = ["qwen3_5_text", "lfm2", "bamba"]
PROMPTS, BUDGETS = make_prompts(5, 2, 20, 1, 1, 9), [3, 9, 6, 4, 5, 7]


@pytest.mark.sample(8)
@pytest.mark.parametrize("kind", KINDS)
def test_packed_replayed_proven_and_as_alone(kind, either_path):
    model = zoo.tiny_model(kind)
    before = snapshot(model)
    stats = architectures.check(kind, model)
    assert stats.runner == "packed" and snapshot(model) == before
    assert all(verdict.choice.is_proven for verdict in record_of(model).verdicts.values())
    if either_path == "always" and zoo.DEVICE == "cpu":
        assert stats.replayed_steps == stats.decode_steps


@pytest.mark.sample(4)
@pytest.mark.parametrize("chunk", [None, 1, 3])
@pytest.mark.parametrize("kind", SOME)
def test_nothing_crosses_between_prompts_and_a_used_slot_starts_from_zero(kind, chunk, either_path):
    assert_as_alone(zoo.tiny_model(kind), PROMPTS, BUDGETS, 3, ours={"prefill_chunk_size": chunk})


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), torch.OutOfMemoryError("out of memory")], ids=repr
)
@pytest.mark.parametrize("kind", SOME)
def test_a_step_that_fails_halfway_is_repeated_without_a_new_prefill(
    kind, error, watch, either_path
):
    model = zoo.tiny_model(kind)
    passes = watch(model).fail(error, lambda one: one.number in (2, 5))
    generator, tokens = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6), {}
    for prompt in PROMPTS:
        generator.submit(hf_cb.Request(prompt))
    while len(tokens) < len(PROMPTS):
        try:
            tokens |= {u.id: u.completion.tokens for u in generator.step() if u.completion}
        except KeyboardInterrupt:
            continue
    assert [tokens[id] for id in range(len(PROMPTS))] == alone(model, PROMPTS, 6)
    assert len(passes.failed) == 2 and generator.stats.prefill_tokens == sum(map(len, PROMPTS))


def test_rows_come_and_go_in_two_slots_each_and_no_state_moves(either_path):
    model, prompts = zoo.tiny_model("qwen3_5_text"), make_prompts(*range(1, 13))
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=3, drafts=False)
    for number, prompt in enumerate(prompts):
        generator.submit(hf_cb.Request(prompt, max_new_tokens=2 + number % 5))
    generator.step()
    pool = workspace_of(generator).runner.pools.states
    addresses = [layer.data_ptr() for layer in pool.layers.values()]
    while generator.step():
        pass
    assert pool.size == 7 and addresses == [layer.data_ptr() for layer in pool.layers.values()]
    assert generator.stats.cache_memory_bytes > pool.nbytes() == 7 * pool.slot_bytes > 0


def test_a_pool_keeps_what_is_held_when_it_grows_and_shrinks():
    draw, pool, held = random.Random(0), StatePool(), {}
    for number in range(1, 200):
        (state,) = pool.take(1)
        pool.layer(0, (3,), torch.float32, torch.device("cpu"))[state.slot] = number
        held[number] = state
        del state
        if draw.random() < 0.4:
            del held[draw.choice(list(held))]
        if draw.random() < 0.05:
            pool.shrink()
            assert pool.size == 1 + len(held)
        assert pool.layers[0][[0, *(one.slot for one in held.values())], 0].tolist() == [0, *held]


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "bamba"])
def test_a_plain_decode_step_has_as_many_operations_for_any_rows(kind, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    model, counts = zoo.tiny_model(kind), []
    for rows in (8, 32):
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=9)
        for prompt in make_prompts(*[3] * rows):
            generator.submit(hf_cb.Request(prompt))
        generator.step(), generator.step()
        with Counter() as counter:
            generator.step()
        counts.append(counter.count)
    assert counts[0] == counts[1]


def test_mamba_limits_its_step_in_a_prompt_only_also_when_a_row_is_prefilled_again(
    watch, either_path
):
    model = zoo.tiny_model("bamba")
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.5, 0.6)
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number in (4, 5))
    stats = assert_as_alone(model, PROMPTS, 8, 6).stats
    assert stats.runner == "packed" and stats.prefill_tokens > sum(map(len, PROMPTS))


@pytest.mark.parametrize("name", ["causal_conv1d_forward", "causal_conv1d_update", "conv1d"])
def test_a_patched_function_of_a_recurrent_layer_is_not_replaced(name, monkeypatch):
    holder = torch.nn.functional if name == "conv1d" else modeling_lfm2
    original, model = getattr(holder, name), zoo.tiny_model("lfm2")
    monkeypatch.setattr(holder, name, lambda *args, **kwargs: original(*args, **kwargs) * 1.00001)
    assert assert_as_alone(model, PROMPTS, 4).stats.runner != "packed"


def test_another_thread_runs_the_same_file_as_stock(watch):
    model, other, answers = zoo.tiny_model("lfm2"), zoo.tiny_model("lfm2"), []

    def meanwhile(_):
        thread = threading.Thread(target=lambda: answers.append(alone(other, PROMPTS[:1], 3)))
        thread.start()
        thread.join()

    watch(model).halfway = meanwhile
    ours = completions(continuous(model, PROMPTS[:1], max_new_tokens=3))
    assert answers == [ours] * 3


@pytest.mark.parametrize("setting", ["negative scores", "no normalising", "an idle expert"])
def test_the_router_stays_the_models(setting, either_path):
    model = zoo.tiny_model("deepseek_v3")
    for router in (one for one in model.modules() if hasattr(one, "e_score_correction_bias")):
        if setting == "negative scores":
            router.e_score_correction_bias -= 5
            router.num_group, router.topk_group = 2, 1
        elif setting == "an idle expert":
            router.e_score_correction_bias[0] = -100
    for module in (one for one in model.modules() if hasattr(one, "norm_topk_prob")):
        module.norm_topk_prob = setting != "no normalising"
    assert assert_as_alone(model, PROMPTS, BUDGETS, 3).stats.runner == "packed"


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "lfm2", "bamba"])
def test_a_hybrid_with_adapters_steering_and_quantised_weights(kind, either_path):
    from test_mixed_adapters import adapted, each_alone
    from torchao import quantization as ao

    base, names = zoo.tiny_model(kind), ["a", "b", "__base__"] * 2
    targets = {"target_modules": r".*\.(in_proj(_qkv)?|q_proj)"}
    model = adapted(base, a=targets, b=targets)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    steer = {"model.layers.0": torch.ones(zoo.HIDDEN, device=zoo.DEVICE)}
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=names, steer=steer)

    def add_one(_, inputs, output):
        return (output[0] + 1, *output[1:]) if isinstance(output, tuple) else output + 1

    with base.model.layers[0].register_forward_hook(add_one):
        assert completions(output) == each_alone(model, PROMPTS, BUDGETS, names)
    assert output.stats.runner == "packed"
    assert either_path == "off" or zoo.DEVICE != "cpu" or output.stats.live_reason is None


@pytest.mark.sample(6)
@pytest.mark.parametrize("seed", range(24))
def test_products_of_experts_against_their_definition(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens, count, choices = draw.choice([1, 7, 300]), draw.choice([2, 9]), draw.choice([1, 2])
    width, depth, dtype = (
        draw.choice([32, 288]),
        draw.choice([32, 160]),
        [torch.float32, torch.bfloat16][seed % 2],
    )
    weight = torch.randn(count, width, depth).to(dtype) / 8
    weight = weight.mT.contiguous().mT if seed % 4 > 1 else weight
    x = torch.randn(tokens, draw.choice([1, choices]), depth).to(dtype)
    index = torch.randn(tokens, count).topk(choices).indices
    bias = draw.choice([None, torch.randn(count, width).to(dtype)])
    plain = (weight[index].float() @ x.float()[..., None])[..., 0]
    tolerance = {"atol": 1e-4 if dtype is torch.float32 else 0.06, "rtol": 0.01}
    for product in (experts.by_all_experts, experts.by_tiles):
        torch.testing.assert_close(product(x, index, weight).float(), plain, **tolerance)
    expected = plain if bias is None else plain + bias[index]
    for multiply in (experts.multiply, multiply_experts):
        torch.testing.assert_close(multiply(x, index, weight, bias).float(), expected, **tolerance)


@pytest.mark.sample(5)
@pytest.mark.parametrize("seed", range(15))
def test_scans_against_their_definition(seed):
    """Two rows, a long prompt, and a second prompt that goes on from it in the same pass."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    heads, shared, values, keys = (
        *draw.choice([(1, 1), (4, 2)]),
        draw.choice([4, 96]),
        draw.choice([4, 48]),
    )
    decays = [(1, 1), (1, 1), (1, keys), (values, 1), (1, 1)][seed % 5]
    query, key = torch.nn.functional.normalize(torch.randn(2, 75, shared, keys), dim=-1)
    strength = torch.rand(75, heads) if seed % 5 in (1, 2) else None
    rates = torch.rand(heads, values, keys) if seed % 5 == 3 else None
    given = query, key, torch.randn(75, heads, values), -torch.rand(75, heads, *decays) / 4
    table = StateTable(
        [
            Transition(0, 1, 1, 3),
            Transition(1, 2, 1, 4),
            Transition(2, 72, 2, 5),
            Transition(72, 75, 5, 6),
        ],
        2,
    )
    states, expected = torch.randn(7, heads, values, keys), []
    true = states.clone()
    for first, last, source, target in table.transitions:
        state = true[source]
        for at in range(first, last):
            q, k = (one[at].repeat_interleave(heads // shared, 0)[:, None] for one in (query, key))
            state, new = (
                state * (given[3][at] * (1 if rates is None else rates)).exp(),
                given[2][at],
            )
            if strength is not None:
                new = strength[at, :, None] * (new - (state * k).sum(-1))
            state = state + new[..., None] * k
            expected.append((state * q).sum(-1))
        true[target] = state

    plain, ours, out = states.clone(), states.clone(), torch.empty(75, heads, values)
    result = recurrent.scan(recurrent.ScanInputs(*given, strength, rates), plain, table, None)
    order = torch.randperm(75)
    numbers = cpu_recurrent.table_for(table, order.numpy())
    tensors = [
        ours,
        *(None if one is None else one[order] for one in (*given, strength)),
        rates,
        out,
    ]
    form = cpu_recurrent.ScanForm(
        heads, shared, values, keys, decays, strength is not None, rates is not None
    )
    addresses = (0 if one is None else one.data_ptr() for one in tensors)
    Program([Stage(kernel(cpu_recurrent._scan, form=form), (numbers.ctypes.data, *addresses))]).run(
        {}
    )
    for pair in (result, plain), (out[order.argsort()], ours):
        torch.testing.assert_close(pair, (torch.stack(expected), true), atol=1e-4, rtol=1e-4)


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", "qwen4_text qwen4_exp_text deepseek_v32 deepseek_v4 hy_v4".split())
def test_a_sparse_indexer_refills_with_chunks_and_kept_turns(kind, either_path):
    model, (prefix,) = zoo.tiny_model(kind), make_prompts(37)
    prompts = [*PROMPTS, prefix + PROMPTS[0], prefix + PROMPTS[1]]
    ours = {"prefill_chunk_size": 7, "keep_cache": True, "allow_fallback": False}
    first = assert_as_alone(model, prompts, [*BUDGETS, 12, 3], 3, ours=ours)
    turns = [
        prompt + answer + [7, 8] for prompt, answer in zip(prompts, completions(first), strict=True)
    ]
    assert assert_as_alone(model, turns, 5, 3, ours=ours).stats.reused_tokens > 37


def test_renamed_weights_of_a_checkpoint_are_no_code_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    (model := zoo.tiny_model("granitemoe")).save_pretrained(tmp_path)
    generator = hf_cb.ContinuousBatchGenerator(
        type(model).from_pretrained(tmp_path), max_new_tokens=3
    )
    (done,) = generator.run([hf_cb.Request(PROMPTS[0])])
    assert [done.tokens] == alone(model, PROMPTS[:1], 3) and generator.stats.live_reason is None
