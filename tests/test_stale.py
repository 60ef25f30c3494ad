"""Nothing that was computed by one state of a model is reused under another."""

import random

import pytest
import torch
import zoo
from helpers import alone, continuous, make_prompts, tensor
from test_turns import extended, turn

import hf_cb
from hf_cb.api.kept import release
from hf_cb.backends.cpu.checksum import sums
from hf_cb.model.checksum import COLUMNS, Checksum, plain_sums

core = pytest.mark.core


def one_row(model):
    model.model.layers[0].self_attn.v_proj.weight.data[3] += 1


def swap_rows(model):
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    weight[[1, 2]] = weight[[2, 1]]


CHANGES = {
    "one row through .data": one_row,
    "two rows swapped": swap_rows,
    "signs": lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_(),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(2),
    "a new state": lambda model: model.load_state_dict(zoo.tiny_model("llama", 1).state_dict()),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "a layer": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the dtype": lambda model: model.double(),
    "a hook": lambda model: model.model.layers[0].register_forward_hook(lambda _, a, h: h + 1),
}


@pytest.mark.sample(9)
@pytest.mark.core
@core
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(change, either_path):
    model = zoo.tiny_model("llama")
    histories, _ = turn(model, make_prompts(30, 20))
    CHANGES[change](model)
    histories, stats = turn(model, extended(histories, 3))
    assert stats.reused_tokens == 0 and turn(model, histories)[1].prefill_tokens == 2


@core
@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast(zoo.DEVICE, torch.bfloat16), torch.inference_mode]
)
def test_a_change_of_mode(mode):
    model, prompts = zoo.tiny_model("llama"), make_prompts(30, 20)

    def reuses():
        return continuous(model, prompts, max_new_tokens=2, keep_cache=True).stats.reused_tokens > 0

    seen = [reuses()]
    with mode():
        seen += reuses(), reuses()
    assert [*seen, reuses()] == [False, False, True, False]


def test_adapters():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = get_peft_model(zoo.tiny_model("llama"), config).eval()
    model.add_adapter("other", config)
    histories = make_prompts(20, 9)

    def reuses():
        histories[:], stats = turn(model, histories, 3)
        return stats.reused_tokens > 0

    assert [reuses(), reuses()] == [False, True]
    with model.disable_adapter():
        assert [reuses(), reuses()] == [False, True]
    for change in (lambda: None, lambda: model.set_adapter("other"), model.merge_adapter):
        change()
        assert [reuses(), reuses()] == [False, True]
    release(model)
    assert not reuses()


def test_quantized_weights_are_read_through_their_wrapper():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = zoo.tiny_model("llama")
    quantize_(model, Int8WeightOnlyConfig(version=2))
    histories, _ = turn(model, make_prompts(20))
    histories, stats = turn(model, histories)
    model.model.layers[0].self_attn.v_proj.weight.qdata.data[3] = 100
    assert stats.reused_tokens and not turn(model, histories)[1].reused_tokens


def test_offloaded_weights_cannot_be_checked():
    from accelerate import cpu_offload

    model = cpu_offload(zoo.tiny_model("llama"), torch.device(zoo.DEVICE))
    for _ in range(2):
        with pytest.warns(
            UserWarning, match="no effect, since the weights are sharded or offloaded"
        ):
            output = continuous(model, make_prompts(20), max_new_tokens=2, keep_cache=True)
        assert output.stats.reused_tokens == 0


@pytest.mark.sample(1)
@core
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_training_loop(kind, either_path):
    model, prompts = zoo.tiny_model(kind), make_prompts(20, 20)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    for step in range(3):
        histories, first = turn(model.train(), prompts)
        histories, second = turn(model, extended(histories, 3))
        assert (first.reused_tokens, second.prefill_tokens) == (0, 8)
        model(tensor(histories), labels=tensor(histories)).loss.backward()
        assert turn(model, histories)[1].prefill_tokens == 2  # gradients change nothing
        if step:
            optimizer.step()
        else:
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad


@core
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_keys_are_kept_under_a_pure_hook_until_its_vector_changes(kind):
    model, vector = zoo.tiny_model(kind), torch.linspace(-1, 1, zoo.HIDDEN, device=zoo.DEVICE)
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output + vector)
    histories, _ = turn(model, make_prompts(30, 20))
    histories, stats = turn(model, histories)
    assert stats.prefill_tokens == 2
    vector.data[3] = 9
    assert turn(model, histories)[1].reused_tokens == 0


def last_answer(generator, prompt):
    generator.submit(hf_cb.Request(prompt, id="last"))
    updates = [update for step in iter(generator.step, []) for update in step]
    return [update.token for update in updates if update.id == "last"]


@pytest.mark.sample(8)
@core
@pytest.mark.parametrize("steps", [2, 99])
@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("change", ["one row through .data", "a new state"])
def test_a_change_between_two_requests(keeps, change, steps, either_path):
    model, (start,) = zoo.tiny_model("llama"), make_prompts(40)
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=keeps, max_new_tokens=24)
    for token in (5, 6):
        generator.submit(hf_cb.Request([*start, token]))
    for _ in range(steps):
        generator.step()
    CHANGES[change](model)
    assert [last_answer(generator, [*start, 7])] == alone(model, [[*start, 7]], 24)
    assert generator.stats.reused_tokens == 0


@core
def test_a_change_that_is_undone_while_a_request_runs():
    model, (prompt,) = zoo.tiny_model("llama"), make_prompts(20)
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True, max_new_tokens=9)
    generator.submit(hf_cb.Request(prompt))
    attention, history = model.model.layers[0].self_attn, list(prompt)
    for attention.scaling in [0.25] * 3 + [5.0] * 3 + [0.25] * 3:
        history.append(generator.step()[0].token)
    assert turn(model, [history])[1].reused_tokens == 0


@core
def test_a_hook_that_is_set_anew_between_two_requests():
    model, (start,), strength = zoo.tiny_model("llama"), make_prompts(40), [0.1]
    model.model.layers[0].register_forward_hook(lambda module, inputs, h: h + strength[0])
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request([*start, 5]))
    generator.step()
    strength[0] = 3.0
    assert [last_answer(generator, [*start, 7])] == alone(model, [[*start, 7]], 6)
    assert generator.stats.reused_tokens == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_kernel_of_the_checksum_gives_the_same_sums(seed):
    draw = random.Random(seed)
    sizes = [1, 7, 8 * COLUMNS, *(draw.randrange(1, 50 * COLUMNS) for _ in range(9))]
    dtypes = [torch.float32, torch.bfloat16, torch.int8]
    tensors = [torch.randn(size + 1).mul(30).to(draw.choice(dtypes))[1:] for size in sizes]
    tensors += [torch.randn(70, 90).T, torch.tensor(1.5, dtype=torch.float64)]
    draw.shuffle(tensors)
    assert sums(tensors).equal(torch.cat(list(plain_sums(tensors))))


@core
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [1, 7, 8 * COLUMNS, 1_200_003])
def test_the_checksum_sees_every_bit_and_every_swap(dtype, size):
    draw = random.Random(size)
    weight = torch.randn(size + 1, device=zoo.DEVICE).mul(30).to(dtype)[1:]  # not aligned
    data, before = weight.view(torch.uint8), Checksum([weight])
    assert before.equals(Checksum([weight.clone()]))
    for at in (0, len(data) - 1, *(draw.randrange(len(data)) for _ in range(10))):
        for other in (at, (at + 8) % len(data), (at + 8 * COLUMNS) % len(data)):
            changed = data.clone()
            changed[at], changed[other] = data[other], data[at] ^ (128 if other == at else 0)
            assert before.equals(Checksum([changed.view(dtype)])) == changed.equal(data)
