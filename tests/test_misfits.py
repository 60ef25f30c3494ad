"""No kernel runs on a shape, stride, dtype or device that it was not made for."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import alone, make_prompts
from targets import attend, linked, lowered_for_cpu, multiply, started

import hf_cb
from hf_cb.backends.cpu.program import Program
from hf_cb.cache import Pools
from hf_cb.core.window import FULL, Window
from hf_cb.ops.base import CannotReplay, run_plainly
from hf_cb.ops.pack import Pack
from hf_cb.ops.plain.attention_call import AttentionCall, is_regular
from hf_cb.replay.recorder import Recorder
from hf_cb.scheduling.block_table import BlockTable

IDS = [3, 1, 4, 1, 5]
REACH = BlockTable(FULL, FULL, 0, np.array([0, 5]), np.array([0, 1]), np.array([[2, 0, 5]]), None)


@pytest.fixture
def programs(monkeypatch):
    """One entry for each run of the CPU kernels."""
    started()  # its self-check
    seen, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *a: seen.append(1) or run(*a))
    return seen


def lowered(function, held):
    recorder = Recorder(held)
    recording = recorder.record(lambda: function(recorder, *held)[0, recorder.keep])
    return lowered_for_cpu(recording)


def played(playback, pools=None, block_table=REACH, ids=IDS):
    pack = Pack(lambda _: block_table, pools or Pools(), run_plainly, [])
    return playback.run(pack.load(ids, ids, list(range(len(ids)))))


# The model's tensors


def dense(recorder, table, weight, bias, gain):
    return F.linear(F.embedding(recorder.ids, table) * gain, weight, bias)


def dense_tensors():
    torch.manual_seed(0)
    shapes = (50, 64), (64, 64), (64,), (64,)
    return [torch.nn.Parameter(torch.randn(shape).bfloat16().float(), False) for shape in shapes]


def expected_of(table, weight, bias, gain):
    return F.linear(table[IDS] * gain, weight, bias)


CHANGES = {
    "narrower": lambda t: t[..., :32].clone(),
    "strides": lambda t: t.T.contiguous().T if t.ndim == 2 else t.repeat(2)[::2],
    "expanded": lambda t: t[..., :1].clone().expand_as(t),
    "dtype": lambda t: t.bfloat16(),
    "axes": lambda t: t[None],
    "device": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_of_another_form_is_not_bound(change):
    held = dense_tensors()
    recorded = lowered(dense, held)
    for index, tensor in enumerate(held):
        others = [*held[:index], CHANGES[change](tensor), *held[index + 1 :]]
        with pytest.raises(CannotReplay):
            linked(recorded, others)
        with pytest.raises(CannotReplay):
            linked(recorded, held).replace_tables(others)


@pytest.mark.parametrize("change", ["narrower", "strides", "dtype"])
def test_an_assignment_to_data_cannot_reach_a_playback_and_stops_the_next(change):
    held = dense_tensors()
    recorded, expected = lowered(dense, held), expected_of(*held)
    playback = linked(recorded, held)
    for tensor in held:
        tensor.data = CHANGES[change](tensor.data)
    torch.testing.assert_close(played(playback), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(CannotReplay):
        linked(recorded, held)


def test_tensors_that_were_tied_must_still_be_and_none_may_be_missing():
    table, weight, bias, gain = dense_tensors()
    recorded = lowered(dense, [table, weight, bias, bias])
    for held in [table, weight, bias, gain], [table, weight, bias]:
        with pytest.raises(CannotReplay):
            linked(recorded, held)


def test_a_constant_that_comes_out_in_another_dtype_reaches_no_kernel(programs):
    table, *_ = dense_tensors()
    recorded = lowered(lambda r, table: F.embedding(r.ids, table) * torch.ones(64), [table])
    torch.set_default_dtype(torch.bfloat16)
    try:
        with pytest.raises(CannotReplay):
            played(linked(recorded, [table]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert not programs


def test_a_table_may_have_any_length_and_its_indices_are_checked():
    table, *rest = dense_tensors()
    playback = linked(lowered(dense, [table, *rest]), [table[:6].clone(), *rest])
    torch.testing.assert_close(played(playback), expected_of(table, *rest), atol=1e-4, rtol=1e-4)
    for stray in 6, -1:
        with pytest.raises(IndexError):
            played(playback, ids=[stray])


def test_a_table_that_is_also_the_head_has_one_length():
    table, *_ = dense_tensors()
    recorded = lowered(lambda r, table: F.linear(F.embedding(r.ids, table), table), [table])
    with pytest.raises(CannotReplay):
        linked(recorded, [table[:6].clone()])


def test_a_copy_of_another_weight_at_the_same_address_is_replaced():
    held, room = dense_tensors(), torch.zeros(64, 64, dtype=torch.bfloat16)
    kept = {(held[1].data_ptr(), (1, 64)): room[:1]}
    playback = linked(lowered(dense, held), held, kept)
    playback.use_halves()
    assert playback.halved and len(kept) == 1 and not room.any()
    torch.testing.assert_close(played(playback), expected_of(*held), atol=1e-4, rtol=1e-4)


def test_a_live_product_leaves_odd_operands_to_pytorch(programs):
    _, weight, bias, _ = dense_tensors()
    x = torch.randn(3, 64)
    for operands in (x, weight.T, bias), (x, weight, bias[:1]), (x.T.contiguous().T, weight, bias):
        torch.testing.assert_close(multiply(*operands), F.linear(*operands))
    for operands in (
        (x, weight, bias[:32]),
        (x, weight.view(-1, 32), None),
        (x, weight.half(), None),
    ):
        with pytest.raises(RuntimeError):
            multiply(*operands)
    assert not programs


# Attention


def attention(recorder, table, bias):
    states = F.embedding(recorder.ids, table).view(1, -1, 4, 16).transpose(1, 2)
    return recorder.pack.attend_in(
        0, AttentionCall(states, states, states, 1.0, bias=bias), FULL
    ).flatten(2)


def pools_with(heads=4, dims=(16, 16), dtype=torch.float32, device="cpu", pool=FULL, slots=7):
    pools = Pools()
    pools.sizes |= {FULL: 7, pool: slots}
    new = (torch.empty(1, heads, 0, dim, dtype=dtype, device=device) for dim in dims)
    pools.layer(0, replace(REACH, pool=pool), *new)
    return pools


@pytest.mark.parametrize(
    ("cached", "cause"),
    [
        ({"heads": 2}, "keys of 4 heads of size 16.* began with 2 heads"),
        ({"dims": (8, 16)}, "keys of 4 heads of size 16.* began with 4 heads of size 8"),
        ({"dims": (16, 8)}, "values of 4 heads of size 16.* began with 4 heads of size 8"),
        ({"dtype": torch.bfloat16}, "computes in torch.float32.* began in torch.bfloat16"),
        ({"device": "meta"}, "on cpu.* began with .* on meta"),
        ({"pool": Window(2), "slots": 2}, "another attention window"),
    ],
)
def test_cached_keys_of_another_form_are_an_error_that_names_the_cause(cached, cause, programs):
    held, new = [torch.randn(50, 64), torch.randn(4, 9)], torch.randn(1, 4, 5, 16)
    with pytest.raises(ValueError, match=cause):
        played(linked(lowered(attention, held), held), pools_with(**cached))
    with pytest.raises(ValueError, match=cause):
        pools_with(**cached).layer(0, REACH, new, new)
    assert not programs


@pytest.mark.parametrize("short", ["slots", "distances", "tokens"])
def test_a_replay_stays_within_the_cache_the_bias_and_the_pass(short, programs):
    table = torch.randn(50, 64)
    recorded = lowered(attention, [table, torch.randn(4, 31)])

    def play(slots=7, distances=9, tokens=5):
        playback = linked(recorded, [table, torch.randn(4, distances)])
        return played(playback, pools_with(slots=slots), ids=IDS[:tokens])

    with pytest.raises(CannotReplay):
        play(**{short: {"slots": 6, "distances": 7, "tokens": 4}[short]})
    assert not programs
    assert play().isfinite().all() and programs


ODD = {
    "fewer heads cached": {"keys": (1, 7, 16), "values": (1, 7, 16)},
    "smaller keys cached": {"keys": (2, 7, 8)},
    "fewer slots": {"keys": (2, 6, 16), "values": (2, 6, 16)},
    "fewer heads of keys": {"key": (1, 1, 5, 16)},
    "smaller keys": {"key": (1, 2, 5, 8), "keys": (2, 7, 8)},
    "fewer values": {"value": (1, 2, 4, 16)},
    "heads that form no groups": {"query": (1, 3, 5, 16), "sinks": (3,), "bias": (3, 9)},
    "fewer sinks": {"sinks": (1,)},
    "fewer biases": {"bias": (1, 9)},
}


def live_arguments(**shapes):
    usual = {"query": (1, 4, 5, 16), "key": (1, 2, 5, 16), "value": (1, 2, 5, 16), "sinks": (4,)}
    usual |= {"bias": (4, 9), "keys": (2, 7, 16), "values": (2, 7, 16)}
    *new, sinks, bias, keys, values = map(torch.randn, (usual | shapes).values())
    return AttentionCall(*new, 1.0, None, sinks, bias), keys, values, REACH


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_live_kernel_leaves_an_odd_call_to_pytorch(backend, odd, programs):
    if backend == "cuda":
        pytest.importorskip("triton")
    arguments = live_arguments(**ODD[odd])
    with pytest.raises((RuntimeError, IndexError, ValueError)) as plain:
        attend(started("portable"), *arguments)
    if backend == "cpu":
        attend(started(backend), *live_arguments())  # its self-check
        programs.clear()
    with pytest.raises(plain.type):
        attend(started(backend), *arguments)
    assert not programs


def test_a_kernel_takes_one_dtype():
    call, *_ = live_arguments()
    assert is_regular(call) and not is_regular(call._replace(query=call.query.bfloat16()))


def test_more_key_heads_between_two_steps_give_right_tokens_or_a_clear_error(either_path):
    model, prompts, done = zoo.tiny_model("llama"), make_prompts(20, 3, 9), None
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    for prompt in prompts:
        generator.submit(hf_cb.Request(prompt))
    generator.step()
    for layer in model.model.layers:  # each query head gets a copy, which changes no answer
        layer.self_attn.num_key_value_groups //= 2
        for linear in layer.self_attn.k_proj, layer.self_attn.v_proj:
            heads = linear.weight.data.unflatten(0, (2, -1))
            linear.weight.data = heads.repeat_interleave(2, 0).flatten(0, 1)
    try:
        done = list(generator.run([], ordered=True))
    except ValueError as error:
        assert re.search(r"keys of 4 heads .* began with 2 heads .* reset\(\)", str(error))
        generator.reset()
    done = done or generator.run(map(hf_cb.Request, prompts), ordered=True)
    assert [completion.tokens for completion in done] == alone(model, prompts, 6)
