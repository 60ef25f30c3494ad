"""`last_stats`, the cures that warnings name, and what a refused request leaves behind."""

import pytest
import torch
import zoo
from helpers import continuous, pad

import hf_cb
from hf_cb import ContinuousBatchGenerator, Request, last_stats
from hf_cb.core.fallback import Fallback
from hf_cb.engine import Engine

PROMPTS = [[5, 6, 7, 8], [9, 10], [11, 12, 13]]


@pytest.fixture
def fresh():
    return zoo.tiny_model("llama")


def test_last_stats_follow_calls_runs_and_scores(fresh):
    assert last_stats(fresh) is None
    output = continuous(fresh, PROMPTS, max_new_tokens=2)
    assert last_stats(fresh) is output.stats
    generator = ContinuousBatchGenerator(fresh, max_new_tokens=3)
    list(generator.run([Request(PROMPTS[0])]))
    assert last_stats(fresh) is generator.stats and generator.stats.generated_tokens == 3
    generator.submit(Request(PROMPTS[0]))
    generator.score([([5, 6], [7, 8])])
    assert last_stats(fresh) is generator.stats and generator.stats.generated_tokens == 2
    generator.step()
    assert last_stats(fresh) is generator.stats and generator.stats.generated_tokens == 1
    hf_cb.release(fresh)
    assert last_stats(fresh) is None


def test_last_stats_of_a_wrapped_model(fresh):
    peft = pytest.importorskip("peft")
    wrapped = peft.get_peft_model(fresh, peft.LoraConfig(target_modules=["q_proj"]))
    wrapped.generate(**pad(PROMPTS), strategy="continuous", max_new_tokens=2)
    assert last_stats(wrapped).generated_tokens == 2 * len(PROMPTS)
    with pytest.raises(ValueError, match="takes a model, not a str"):
        last_stats("gpt2")


def test_last_stats_of_a_fallback_that_returns_a_tensor(fresh):
    with pytest.warns(UserWarning, match="falls back"):
        fresh.generate(
            **pad(PROMPTS), strategy="continuous", max_new_tokens=2, num_beams=2, do_sample=True
        )
    stats = last_stats(fresh)
    assert stats.runner == "stock" and "num_beams" in stats.fallback_reason
    assert stats.generated_tokens == 2 * len(PROMPTS) and stats.seconds > 0


@pytest.mark.parametrize(
    "name, value, cure",
    [
        ("num_beams", 2, 1),
        ("output_attentions", True, False),
        ("cache_config", {"nbits": 4}, None),
    ],
)
def test_a_warning_names_a_cure_that_works(fresh, name, value, cure):
    fresh.generation_config.update(**{name: value}, do_sample=True)
    with pytest.warns(UserWarning, match=f"To keep refill, pass `{name}={cure}`"):
        continuous(fresh, PROMPTS[:1], max_new_tokens=2)
    cured = continuous(fresh, PROMPTS, max_new_tokens=2, **{name: cure})
    assert cured.stats.fallback_reason is None


def test_a_refused_request_changes_no_other_sample(model):
    def sampled(has_bad_request):
        torch.manual_seed(0)
        generator = ContinuousBatchGenerator(model, do_sample=True, max_new_tokens=8)
        if has_bad_request:
            with pytest.raises(ValueError, match="vocabulary"):
                generator.submit(Request([10**6]))
        return list(generator.run([Request(PROMPTS[0])]))

    assert sampled(True) == sampled(False)


def test_a_pass_that_needs_stock_is_a_value_error_for_requests(model, monkeypatch):
    def gives_up(engine, *_):
        raise Fallback("of a hook")

    monkeypatch.setattr(Engine, "step", gives_up)
    generator = ContinuousBatchGenerator(model, max_new_tokens=2)
    generator.submit(Request(PROMPTS[0]))
    with pytest.raises(ValueError, match="of a hook"):
        generator.step()
    with pytest.raises(ValueError, match="of a hook"):
        list(generator.run([]))
