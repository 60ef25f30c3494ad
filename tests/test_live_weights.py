"""Weights that change while requests run, with no call to tell the generator."""

import asyncio
import copy

import pytest
import torch
import zoo
import zoo_media
from helpers import alone, make_prompts, tensor
from test_stale import last_answer
from transformers import DynamicCache

import hf_cb
from hf_cb.model import identity
from hf_cb.model.checksum import WeightSample

(START,) = make_prompts(40)


def fused_adamw(model):
    model(tensor([START]), labels=tensor([START])).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.03, fused=True).step()


def through_data(model):
    for weight in model.parameters():
        weight.data.add_(weight.data.roll(1, 0), alpha=0.5)


def transposed(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T


def one_value(model):
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 32


WRITES = [fused_adamw, through_data, transposed, one_value]


def busy_generator(model, steps, **options):
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=24, **options)
    for token in (5, 6):
        generator.submit(hf_cb.Request([*START, token]))
    for _ in range(steps):
        generator.step()
    return generator


@pytest.mark.sample(16)
@pytest.mark.core
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("steps", [20, 99], ids=["between steps", "idle"])
@pytest.mark.parametrize("start", [START, START[::-1]], ids=["same start", "other start"])
def test_a_new_request_gets_the_new_weights(write, steps, start, either_path):
    model = zoo.tiny_model("llama").bfloat16().float()  # a replay then reads half-size copies
    generator, old = busy_generator(model, steps), alone(model, [[*start, 7]], 24)
    write(model)
    assert [last_answer(generator, [*start, 7])] == alone(model, [[*start, 7]], 24) != old


@pytest.mark.sample(6)
@pytest.mark.parametrize("options", [{}, {"keep_cache": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "gemma2", "bloom"])
def test_a_half_prefilled_prompt_begins_again(kind, options, either_path):
    model, (prompt,) = zoo.tiny_model(kind), make_prompts(70, seed=1)
    beams = {name: value for name, value in options.items() if name == "num_beams"}
    generator = busy_generator(model, 2, prefill_chunk_size=8, keep_cache="keep_cache" in options)
    for _ in range(10):
        generator.step()
    generator.submit(hf_cb.Request(prompt, id="long", max_new_tokens=6, **beams))
    assert all(update.id != "long" for _ in range(3) for update in generator.step())
    through_data(model)
    (done,) = (one for one in generator.run([]) if one.id == "long")
    assert [done.tokens] == alone(model, [prompt], 6, **beams)


def test_a_change_after_every_step_starves_no_prompt(either_path):
    model, (prompt,), layer = zoo.tiny_model("llama"), make_prompts(70, seed=1), "model.layers.0"
    generator = busy_generator(model, 6, prefill_chunk_size=8, drafts=False)
    generator.submit(hf_cb.Request(prompt, id="long", max_new_tokens=1, capture=[layer]))
    generator.step()
    through_data(model)
    updates = {update.id: update for update in generator.step()}
    assert updates.keys() == {0, 1, "long"}
    (fresh,) = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=1).run(
        [hf_cb.Request(prompt, capture=[layer])]
    )
    captured = updates["long"].completion.activations
    torch.testing.assert_close(captured, fresh.activations, atol=1e-3, rtol=1e-3)


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", ["gpt2", "lfm2", "mixtral"])
def test_other_runners_and_layers(kind, either_path):
    model = zoo.tiny_model(kind)
    generator = busy_generator(model, 3)
    through_data(model)
    assert [last_answer(generator, [*START, 7])] == alone(model, [[*START, 7]], 24)


def test_quantised_weights(either_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, other = (zoo.tiny_model("llama", seed) for seed in (0, 1))
    generator = busy_generator(model, 3)
    for one in (model, other):
        quantize_(one, Int8WeightOnlyConfig(version=2))
    generator.step()
    model.load_state_dict(other.state_dict())
    assert [last_answer(generator, [*START, 7])] == alone(other, [[*START, 7]], 24)


@pytest.mark.sample(4)
@pytest.mark.core
@pytest.mark.parametrize("index", [..., 3, (slice(None), 5)], ids=["all", "a row", "a column"])
def test_a_write_that_is_undone_before_the_next_request(index, either_path):
    model = zoo.tiny_model("llama")
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True, max_new_tokens=20)
    generator.submit(hf_cb.Request(START))
    history = [*START, generator.step()[0].token]
    weight[index] *= -8
    history += [updates[0].token for updates in iter(generator.step, [])]
    weight[index] /= -8
    assert [last_answer(generator, history)] == alone(model, [history], 20)
    assert generator.stats.reused_tokens == 0


@pytest.mark.parametrize("shape", [(40, 40), (100, 33), (33, 100), (3, 20, 30), (50,), ()])
def test_a_wide_sample_sees_any_row_and_any_column(shape):
    for weight in (
        torch.zeros(shape),
        torch.zeros(shape[::-1]).permute(*range(len(shape))[::-1] or [[]]),
    ):
        sample = WeightSample([weight], is_wide=True)
        before = sample.read(1)
        lines = [weight.select(axis, i) for axis, n in enumerate(shape) for i in range(n)]
        for line in lines or [weight]:
            line.fill_(1)
            assert not sample.read(1).equals(before)
            line.zero_()


@pytest.mark.core
def test_a_running_request_keeps_its_keys_and_goes_on_with_the_new_weights(either_path):
    model = zoo.tiny_model("llama")
    old = copy.deepcopy(model)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request(START))
    for _ in range(2):
        generator.step()
    fused_adamw(model)
    (done,) = generator.run([])
    cache, ids, expected = DynamicCache(config=model.config), START, []
    for one in [old] * 2 + [model] * 4:
        ids = [int(one(tensor([ids]), past_key_values=cache).logits[0, -1].argmax())]
        expected += ids
    assert done.tokens == expected != alone(old, [START], 6)[0]
    assert done.weight_versions == [0, 0, 1, 1, 1, 1]
    assert generator.stats.prefill_tokens == len(START)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "recurrent_gemma"])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_versions_count_changes_across_runs_and_nothing_else(kind, either_path):
    model = zoo.tiny_model(kind)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3)

    def versions():
        return next(generator.run([hf_cb.Request(START)])).weight_versions

    seen = [versions()]
    model.train()
    seen.append(versions())
    for _ in range(2):
        through_data(model)
        seen.append(versions())
    assert seen == [[0] * 3, [0] * 3, [1] * 3, [2] * 3]


def test_all_weights_are_read_only_before_an_arrival_reuses_something(monkeypatch, model):
    reads, checksum = [], identity.Checksum
    monkeypatch.setattr(identity, "Checksum", lambda *given: reads.append(1) or checksum(*given))
    generator = busy_generator(model, 3)
    for prompt in make_prompts(9, 5, 12, seed=3):
        generator.submit(hf_cb.Request(prompt))
        generator.step()
    assert len(reads) == 1
    generator.submit(hf_cb.Request([*START, 7]))
    generator.step()
    assert len(reads) == 2 and generator.stats.reused_tokens == len(START)


@pytest.mark.core
def test_more_key_heads_between_two_steps(either_path):
    model = zoo.tiny_model("llama")
    generator, expected = busy_generator(model, 3), alone(model, [[*START, 5], [*START, 6]], 24)
    config = model.config
    times = config.num_attention_heads // config.num_key_value_heads
    assert times > 1
    for layer in model.model.layers:  # each head is repeated, so the answers stay the same
        attention = layer.self_attn
        for linear in (attention.k_proj, attention.v_proj):
            heads = linear.weight.data.unflatten(0, (config.num_key_value_heads, -1))
            linear.weight.data = heads.repeat_interleave(times, 0).flatten(0, 1)
        attention.num_key_value_groups = 1
    assert [done.tokens for done in generator.run([], ordered=True)] == expected


@pytest.mark.core
def test_a_pause_drops_nothing_and_holds_every_step(either_path):
    model = zoo.tiny_model("llama")

    async def main():
        async with hf_cb.AsyncBatchGenerator(model, max_new_tokens=200) as generator:
            stream = generator.stream(hf_cb.Request(START))
            updates = [await anext(stream)]
            async with generator.paused(), generator.paused():
                steps = generator.stats.decode_steps
                late = asyncio.create_task(
                    generator.complete(hf_cb.Request(START, max_new_tokens=9))
                )
                await asyncio.sleep(0.05)
                one_value(model)
                assert generator.stats.decode_steps == steps
                with pytest.raises(RuntimeError, match="inside `paused"):
                    await generator.complete(hf_cb.Request(START))
            updates += [update async for update in stream]
            return steps, updates[-1].completion, await late

    steps, first, late = asyncio.run(main())
    assert first.weight_versions == [0] * steps + [1] * (200 - steps)
    assert [late.tokens] == alone(model, [START], 9) and late.weight_versions == [1] * 9


def test_a_pause_that_fails_or_is_cancelled_lets_requests_go_on(model):
    async def pause(generator):
        async with generator.paused():
            await asyncio.sleep(60)

    async def main():
        async with hf_cb.AsyncBatchGenerator(model, max_new_tokens=4) as generator:
            with pytest.raises(ZeroDivisionError):
                async with generator.paused():
                    _ = 1 / 0
            for wait in (0, 0.05):
                task = asyncio.create_task(pause(generator))
                await asyncio.sleep(wait)
                task.cancel()
            done = await generator.complete(hf_cb.Request(START))
            left_open = asyncio.create_task(pause(generator))
            await asyncio.sleep(0.05)
        left_open.cancel()
        return done

    assert [asyncio.run(asyncio.wait_for(main(), 30)).tokens] == alone(model, [START], 4)


def test_only_a_request_that_ends_in_an_image_runs_alone(either_path):
    model = zoo_media.tiny_model("qwen2_vl")
    row = next(row for row in zoo_media.rows(model) if "pixel_values" in row)
    end = int((row["input_ids"][0] == model.config.image_token_id).nonzero()[-1]) + 1
    by_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    row = {name: value[:, :end] if name in by_token else value for name, value in row.items()}
    generator, prompts = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4), [[9, 8], [7] * 5]
    with pytest.warns(UserWarning, match="ends in an image"):
        generator.submit(hf_cb.Request(row))
    generator.step()
    done = list(generator.run(map(hf_cb.Request, prompts), ordered=True))
    expected = [model.generate(**row, max_new_tokens=4)[0, end:].tolist()]
    assert [one.tokens for one in done] == expected + alone(model, prompts, 4)
    assert (generator.stats.runner, generator.stats.peak_batch_size) == ("packed", 2)
