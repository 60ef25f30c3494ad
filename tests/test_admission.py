"""What the one admission lets rows, requests and pairs do, on tiny models and on one of 10M weights."""

import sys
import traceback
from functools import cache

import pytest
import sources
import torch
import zoo
from helpers import PACKAGE, alone, completions, continuous, make_prompts, pad, teacher_forced
from peft import LoraConfig, get_peft_model
from test_steering import as_hooks, assert_close, forward_pass, steered_alone
from transformers import AutoModelForCausalLM

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.api.admission import admit
from hf_cb.api.frontend import Frontend
from hf_cb.api.run import Run
from hf_cb.engine import Engine, Pace
from hf_cb.model.monitor import Monitor
from hf_cb.probe.verdicts import MIN_WEIGHTS

pytestmark = pytest.mark.filterwarnings("ignore:strategy=")
PROMPTS = make_prompts(9, 3, 6)
LAYER = "model.layers.1"
STEER = {LAYER: torch.linspace(-3, 3, zoo.HIDDEN)}


@cache
def large_model():
    """Its small calls take stock's steps without a probe, as those of a real model do."""
    config = zoo.tiny_model("llama").config
    config.vocab_size, config.tie_word_embeddings = MIN_WEIGHTS // zoo.HIDDEN // 2, False
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = zoo.tiny_model("llama").generation_config
    assert model.num_parameters() >= MIN_WEIGHTS
    return model.to(zoo.DEVICE)


@pytest.fixture(params=["tiny", "large"])
def any_size(request, either_path):
    return large_model() if request.param == "large" else zoo.tiny_model("llama")


@pytest.fixture
def hooked(any_size):
    """As a library for interpretability leaves a model: each module tells it what it has made."""
    seen = []
    hooks = [m.register_forward_hook(lambda *given: seen.append(1)) for m in any_size.modules()]
    yield any_size
    for hook in hooks:
        hook.remove()


def assert_scores_with_taps(model, pairs, **options):
    scores = ContinuousBatchGenerator(model).score(pairs, steer=STEER, capture=[LAYER], **options)
    for (context, tokens), score in zip(pairs, scores, strict=True):
        with as_hooks(model, STEER):
            assert_close(torch.tensor(score.logprobs), teacher_forced(model, context, tokens).cpu())
        expected = forward_pass(model, context + tokens[:-1], [LAYER], STEER)[LAYER]
        assert_close(score.activations[LAYER], expected[len(context) if options else 0 :])


@pytest.mark.parametrize("accelerators", ["", None])
def test_one_pair_with_steering_and_captures(any_size, accelerators, monkeypatch):
    if accelerators is not None:
        monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    assert_scores_with_taps(any_size, [PROMPTS[:2]])


def test_steering_and_captures_beside_another_librarys_hooks(hooked):
    taps = {"steer": STEER, "capture": [LAYER], "max_new_tokens": 4}
    expected = steered_alone(hooked, PROMPTS, [4] * 3, [STEER] * 3)
    assert expected != alone(hooked, PROMPTS, 4)
    with pytest.warns(UserWarning, match="one at a time"):
        output = continuous(hooked, PROMPTS, **taps)
    done = list(ContinuousBatchGenerator(hooked, **taps).run(map(Request, PROMPTS), ordered=True))
    assert completions(output) == expected == [one.tokens for one in done]
    assert completions(continuous(hooked, PROMPTS[:1], **taps)) == expected[:1]
    for row, (prompt, tokens) in enumerate(zip(PROMPTS, expected, strict=True)):
        states = forward_pass(hooked, prompt + tokens[:-1], [LAYER], STEER)[LAYER]
        assert_close(output.activations[LAYER][row], states)
        assert_close(done[row].activations[LAYER], states)
    assert_scores_with_taps(hooked, [PROMPTS[:2], (PROMPTS[2], [7])])
    assert_scores_with_taps(hooked, [PROMPTS[1:]], capture_positions="answer")


def test_steering_beside_hooks_on_a_model_with_an_encoder(either_path):
    model, seen = sources.tiny_model("t5"), []
    rows, name = sources.rows_for(model)[:3], "decoder.block.1"
    steer = {name: 10 * torch.linspace(-3, 3, model.config.d_model)}
    model.encoder.register_forward_hook(lambda *given: seen.append(1))
    answers = sources.answers(sources.continuous(model, rows, max_new_tokens=4, steer=steer))
    assert len(seen) == 3
    assert answers != [sources.alone(model, row, max_new_tokens=4)[0] for row in rows]
    with as_hooks(model, steer):
        assert answers == [sources.alone(model, row, max_new_tokens=4)[0] for row in rows]


def with_two_adapters(model, targets, **config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lora = LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=64, **config)
        model = get_peft_model(model, lora, "a")
        model.add_adapter("b", lora)
    return model.eval()


@pytest.mark.parametrize("beams", [1, 2, 3])
@pytest.mark.parametrize("side", ["encoder", "decoder", "(en|de)coder"])
def test_beams_and_adapter_names_on_either_side_of_t5(side, beams, either_path):
    base = sources.tiny_model("t5")
    model = with_two_adapters(base, rf"{side}\..*\.[qv]", task_type="SEQ_2_SEQ_LM")
    batch = sources.zoo_media.collate(base, sources.rows_for(base)[:3])
    batch |= {"num_beams": beams, "max_new_tokens": 5}
    expected = model.generate(**batch, adapter_names=["b", "__base__", "a"])
    assert not expected.equal(model.generate(**batch))
    ours = model.generate(**batch, adapter_names=["b", "__base__", "a"], strategy="continuous")
    assert ours.equal(expected)


def test_a_clip_is_encoded_under_its_own_adapter(either_path):
    base = sources.tiny_model("speech_to_text")
    model, rows = with_two_adapters(base, r".*encoder\..*\.v_proj"), sources.rows_for(base)[:2]
    options = {"max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
    batch = sources.zoo_media.collate(base, rows)
    output = base.generate(**batch, **options, adapter_names=["b", "a"], strategy="continuous")
    for row, name in enumerate("ba"):
        model.set_adapter(name)
        assert_close(output.scores[0][row], base.generate(**rows[row], **options).scores[0][0])


@pytest.mark.parametrize("rows", [1, 3])
def test_hidden_states_without_a_cache_are_of_whole_rows(any_size, rows):
    options = {"use_cache": False, "output_hidden_states": True, "return_dict_in_generate": True}
    stock = any_size.generate(**pad(PROMPTS[:rows]), max_new_tokens=3, **options)
    output = continuous(any_size, PROMPTS[:rows], max_new_tokens=3, **options)
    assert output.sequences.equal(stock.sequences) and output.hidden_states[2][0].shape[1] == 11
    torch.testing.assert_close(output.hidden_states, stock.hidden_states)


@pytest.mark.parametrize("value", [None, 0])
def test_one_row_with_a_cache_that_is_neither_on_nor_off(any_size, value):
    options = {"max_new_tokens": 5, "use_cache": value}
    expected = alone(any_size, PROMPTS[:1], **options)
    assert completions(continuous(any_size, PROMPTS[:1], **options)) == expected


@pytest.mark.parametrize("count", [0, 1, 2])
def test_any_count_of_logits_to_keep_refills(any_size, count):
    options = {"max_new_tokens": 4, "logits_to_keep": count}
    expected = alone(any_size, PROMPTS, **options)
    output = continuous(any_size, PROMPTS, **options, allow_fallback=False)
    assert completions(output) == expected and output.stats.runner == "packed"
    done = ContinuousBatchGenerator(any_size).run([Request(PROMPTS[0], **options)])
    assert next(done).tokens == expected[0]


def test_a_hook_sees_all_the_logits_that_were_asked_for():
    model, shapes = zoo.tiny_model("llama"), []
    model.lm_head.register_forward_hook(lambda _, given, output: shapes.append(output.shape[1]))
    continuous(model, PROMPTS[:1], max_new_tokens=2, logits_to_keep=0)
    assert shapes == [9, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 10**7},
        {"num_beams": 2.0},
        {"max_batch_size": 10**30},
        {"num_return_sequences": 10**9, "do_sample": True},
        {"num_return_sequences": 0, "do_sample": True},
    ],
    ids=str,
)
def test_a_count_past_its_limit_is_refused_by_name(model, options):
    name = f"`{next(iter(options))}`"
    with pytest.raises(ValueError, match=name):
        continuous(model, PROMPTS, max_new_tokens=2, **options)
    with pytest.raises(ValueError, match=name):
        ContinuousBatchGenerator(model, **options)
    with pytest.raises(ValueError, match=name):
        ContinuousBatchGenerator(model).submit(Request(PROMPTS[0], **options))


def test_the_largest_batch_size_runs(model):
    generator = ContinuousBatchGenerator(model, max_batch_size=sys.maxsize, max_new_tokens=3)
    done = generator.run(map(Request, PROMPTS), ordered=True)
    assert [one.tokens for one in done] == alone(model, PROMPTS, 3)


def test_a_pair_shares_a_pass_with_a_request(model, either_path):
    frontend = Frontend(model, max_new_tokens=3)
    run = Run(frontend.settings, Monitor())
    request, pair = frontend.read(Request(PROMPTS[0]), 0), frontend.read_pair(PROMPTS[1:], 1, 0)
    for one in (request, pair):
        admit(run, [one.job], one.settings, [one.variant])
        run.submit(one.job)
    assert set(run.step(Pace.BATCH)) == {request.job, pair.job}
    while jobs := run.step(Pace.BATCH):
        run.acknowledge(jobs)
    assert [request.completion().tokens] == alone(model, PROMPTS[:1], 3)
    assert_close(torch.tensor(pair.score().logprobs), teacher_forced(model, *PROMPTS[1:]).cpu())


def test_few_frames_lie_between_generate_and_the_engine(model, monkeypatch):
    def counted(*given):
        depths.add(sum(frame.filename.startswith(PACKAGE) for frame in traceback.extract_stack()))
        return step(*given)

    depths, step = set(), Engine.step
    monkeypatch.setattr(Engine, "step", counted)
    continuous(model, PROMPTS, max_new_tokens=2)
    assert 0 < max(depths) <= 8
