"""Vision-language models: each row is what stock makes of that row alone."""

import random
from functools import cache

import pytest
import torch
import vision
import zoo_media
from helpers import snapshot
from vision import BUDGETS, assert_rows_as_alone
from zoo_media import IMAGE, collate

import hf_cb
from hf_cb.runners import image_cache

pytestmark = pytest.mark.core

shared = cache(zoo_media.tiny_model)
# One for each layout of images, positions and masks.
FAMILIES = "qwen3_vl qwen3_5 smolvlm llava_onevision gemma3 gemma4 paligemma mistral3".split()
SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": 6, "return_dict_in_generate": True}


def pytest_generate_tests(metafunc):
    if "any_kind" in metafunc.fixturenames:
        kinds = zoo_media.VISION_TYPES if metafunc.config.getoption("everything") else FAMILIES
        metafunc.parametrize("any_kind", [kind for kind in kinds if kind != "mllama"])


def with_text(row, before=(), after=()):
    """The same images, with more text around them."""
    changed = dict(row)
    for name in {*row} & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        ends = [torch.tensor([text], dtype=torch.long) for text in (before, after)]
        if name != "input_ids":
            ends = [torch.full_like(end, name == "attention_mask") for end in ends]
        changed[name] = torch.cat([ends[0], row[name], ends[1]], dim=1)
    changed.pop("labels", None)
    return changed


def alone(model, row, budget):
    return model.generate(**row, max_new_tokens=budget)[0, row["input_ids"].shape[1] :].tolist()


def continuous(model, rows, **options):
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, **options}
    return model.generate(**collate(model, rows), strategy="continuous", **options)


def tower_batches(passes):
    """Grows by the number of images in each pass of a Llava's tower."""
    sizes = []
    patches = passes.model.model.vision_tower.embeddings.patch_embedding
    passes.hooks[patches] = lambda module, inputs, output: sizes.append(len(output))
    return sizes


@pytest.mark.sample(3)
def test_rows_refill_and_are_as_alone(any_kind, either_path):
    stats = vision.check(shared(any_kind))
    assert stats.fallback_reason is None and stats.peak_batch_size == 3


def test_cross_attention_gets_each_row_alone():
    stats = vision.check(shared("mllama"))
    assert "Mllama" in stats.fallback_reason and stats.runner in ("alone", "cohorts")


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_rows_texts_and_chunks(seed, either_path):
    draw = random.Random(seed)
    model = shared(FAMILIES[seed % len(FAMILIES)])
    texts = [[], [5], *([draw.randrange(3, 99) for _ in range(20)] for _ in "ab")]
    rows = [
        with_text(row, draw.choice(texts[::2]), draw.choice(texts))
        for row in draw.choices(zoo_media.rows(model, seed)[:4], k=7)
    ]
    ours = {"prefill_chunk_size": draw.choice([None, 3, 11]), "max_batch_size": draw.randint(2, 5)}
    output = assert_rows_as_alone(model, rows, [draw.randint(1, 12) for _ in rows], ours)
    assert output.stats.fallback_reason is None


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl", "gemma3"])
def test_questions_about_one_picture_share_its_prefill(kind):
    model = shared(kind)
    first, twin, *_ = (with_text(row, before=range(3, 23)) for row in zoo_media.rows(model))
    rows = [with_text(row, after=[token, 9]) for token in range(3, 7) for row in (first, twin)]
    stats = assert_rows_as_alone(model, rows, [3] * 8).stats
    assert stats.prefill_tokens <= 2 * first["input_ids"].shape[1] + 8 * 2


def test_the_tower_sees_each_picture_once_in_bounded_batches_as_rows_are_admitted(
    monkeypatch, watch
):
    monkeypatch.setattr(image_cache, "MAX_PICTURES", 4)
    model = zoo_media.tiny_model("llava")
    passes = watch(model)
    sizes, seen_by_pass = tower_batches(passes), []
    passes.before = lambda _: seen_by_pass.append(sum(sizes))
    rows = [zoo_media.rows(model, seed)[0] for seed in range(20)]
    rows += [with_text(row, before=[7]) for row in rows[:5]]  # so their keys cannot be shared
    continuous(model, rows, max_batch_size=8)
    assert (sum(sizes), max(sizes)) == (20, 4) and seen_by_pass[0] <= 9


def test_samples_of_one_row_cost_one_prefill_and_do_not_depend_on_the_batch():
    model = shared("qwen2_5_vl")
    rows = zoo_media.rows(model)
    options = SAMPLING | {"num_return_sequences": 8, "output_logprobs": True}
    all_rows = continuous(model, rows, seed=list(range(7)), max_batch_size=5, **options)
    one = continuous(model, rows[3:4], seed=[3], **options)
    assert one.stats.prefill_tokens == rows[3]["input_ids"].shape[1]
    assert len({tuple(row) for row in one.sequences.tolist()}) > 4
    assert one.sequences[:, -6:].equal(all_rows.sequences[24:32, -6:])
    whole = with_text(rows[3], after=one.sequences[0, -6:].tolist())
    logprobs = model(**whole).logits[0, -7:-1].log_softmax(-1)
    expected = logprobs.gather(1, one.sequences[0, -6:, None])[:, 0]
    torch.testing.assert_close(one.logprobs[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl", "smolvlm"])
@pytest.mark.parametrize("change", [IMAGE, 7])
def test_image_tokens_that_do_not_match_name_their_row(kind, change, watch):
    model = zoo_media.tiny_model(kind)
    rows, passes = zoo_media.rows(model), watch(model)
    ids = rows[3]["input_ids"][0]
    ids[-1 if change == IMAGE else ids.tolist().index(IMAGE)] = change
    with pytest.raises(ValueError, match=r"row 3 has \d+ image tokens, but"):
        continuous(model, rows)
    generator = hf_cb.ContinuousBatchGenerator(model)
    with pytest.raises(ValueError, match=r"request 'a' has \d+ image tokens, but its images"):
        generator.submit(hf_cb.Request(rows[3], id="a"))
    assert not passes


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm", "gemma3", "paligemma", "lfm2_vl"])
def test_requests_with_images_join_running_ones(kind):
    model = shared(kind)
    rows = zoo_media.rows(model)
    rows += [with_text(rows[0], after=[5, 6]), rows[3]]
    generator, updates = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=7), []
    for row in rows:
        generator.submit(hf_cb.Request(row))
        updates += generator.step()
    updates += [update for some in iter(generator.step, []) for update in some]
    answers = [[u.token for u in updates if u.id == id] for id in range(len(rows))]
    assert answers == [alone(model, row, 7) for row in rows]
    assert generator.stats.fallback_reason is None


def test_requests_go_on_one_at_a_time_where_images_cannot_refill():
    model = shared("mllama")
    rows = zoo_media.rows(model)[2:5]
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5)
    done = generator.run(map(hf_cb.Request, rows), ordered=True)
    assert [one.tokens for one in done] == [alone(model, row, 5) for row in rows]
    assert generator.stats.fallback_reason


def test_a_later_turn_reuses_the_picture_until_the_tower_changes(watch):
    model = zoo_media.tiny_model("llava")
    first, twin, *_ = zoo_media.rows(model)
    sizes = tower_batches(watch(model))
    answer = continuous(model, [first], keep_cache=True).sequences[0, -4:].tolist()
    turn, other = (with_text(row, after=[*answer, 5, 6]) for row in (first, twin))
    stats = continuous(model, [turn], keep_cache=True).stats
    assert stats.prefill_tokens == 3 and sum(sizes) == 1
    assert_rows_as_alone(model, [other, turn], [4, 4], {"keep_cache": True})
    model.model.multi_modal_projector.linear_2.weight.data.mul_(2)
    assert_rows_as_alone(model, [other, turn], [4, 4], {"keep_cache": True})


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3", "qwen3_5"])
def test_a_row_is_prefilled_again_after_memory_runs_out(kind, monkeypatch, either_path):
    """Its answer holds the image token, which then stands for no picture."""
    model = shared(kind)
    rows, passes, sample = zoo_media.rows(model), [], hf_cb.decoding.Sampler.draw
    options = {"sequence_bias": [[[IMAGE], 30.0], [[IMAGE, IMAGE], -60.0]]}
    assert_rows_as_alone(model, rows, BUDGETS, **options)

    def fails_once(*args, **kwargs):
        passes.append(1)
        if len(passes) == 8:
            raise torch.OutOfMemoryError("out of memory")
        return sample(*args, **kwargs)

    monkeypatch.setattr(hf_cb.decoding.Sampler, "draw", fails_once)
    output = assert_rows_as_alone(model, rows, BUDGETS, **options)
    assert output.stats.out_of_memory_count == 1 and IMAGE in output.sequences[0, -14:]


def test_a_hook_that_knows_images_gets_stocks_batch():
    model = zoo_media.tiny_model("llava")

    def blind_the_first(module, inputs, output):
        output[0] = 0

    model.model.multi_modal_projector.register_forward_hook(blind_the_first)
    batch = collate(model, zoo_media.rows(model))
    with pytest.warns(UserWarning, match="hook on `model.multi_modal_projector`"):
        ours = model.generate(**batch, max_new_tokens=5, strategy="continuous")
    assert ours.equal(model.generate(**batch, max_new_tokens=5))


def test_a_tower_that_mixes_pictures_gets_each_row_alone():
    model = zoo_media.tiny_model("llava")
    projector = model.model.multi_modal_projector
    mixes = {"forward": lambda self, x: type(self).__base__.forward(self, x - x.mean(0) / 2)}
    projector.__class__ = type("Mixer", (type(projector),), mixes)
    with pytest.warns(UserWarning, match="one at a time, since the features of an image"):
        assert_rows_as_alone(model, zoo_media.rows(model), BUDGETS)


def test_the_model_is_left_as_it_was():
    model = zoo_media.tiny_model("qwen2_vl")
    before = snapshot(model)
    continuous(model, zoo_media.rows(model))
    assert snapshot(model) == before and model.model.rope_deltas is None
