"""The user's own processors and criteria, and calls that go to stock generate."""

import warnings

import pytest
import torch
import zoo
from helpers import alone, completions, continuous, make_prompts, pad, shared_model
from transformers import (
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
    TopKLogitsWarper,
)

pytestmark = pytest.mark.core
PROMPTS = make_prompts(9, 3, 6, 4)


class ByRow:
    """Keeps state by row index, and slices at the padded width."""

    def __init__(self):
        self.seen = []

    def process(self, ids, scores):
        self.seen.append(ids.tolist())
        for row in range(len(ids)):
            scores[row, 10 + 7 * row + ids[:, 9:].shape[1]] += 3
        return scores

    def stop(self, ids, scores, **_):
        self.seen.append((ids.tolist(), None if scores is None else len(scores)))
        return torch.arange(len(ids), device=ids.device) + 2 <= ids[:, 9:].shape[1]

    def allowed(self, row, ids):
        self.seen.append((row, ids.tolist()))
        return [2, *range(20 + 10 * row, 30 + 10 * row)]


@pytest.mark.parametrize(
    "name", ["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"]
)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_callbacks_see_a_stock_batch(kind, name):
    def call(state):
        given = {"logits_processor": [state.process], "stopping_criteria": [state.stop]}.get(
            name, state.allowed
        )
        return {
            name: given,
            "max_new_tokens": 7,
            "eos_token_id": [2, 11, 24],
            "output_scores": True,
        }

    model, ours, stock = shared_model(kind), ByRow(), ByRow()
    with pytest.warns(UserWarning, match=f"{name}.*lockstep") as caught:
        output = continuous(model, PROMPTS, **call(ours))
    assert output.sequences.equal(
        model.generate(**pad(PROMPTS), **call(stock), return_dict_in_generate=True).sequences
    )
    assert ours.seen == stock.seen
    assert (
        name in output.stats.fallback_reason
        and sum("lockstep" in str(w.message) for w in caught) == 1
    )
    with pytest.raises(ValueError, match=f"allow_fallback=False.*{name}"):
        continuous(model, PROMPTS, allow_fallback=False, **call(ByRow()))


def test_a_fallback_warns_once(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            continuous(
                model, PROMPTS, max_new_tokens=1, logits_processor=[lambda ids, scores: scores]
            )
    assert sum("lockstep" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:strategy=")
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_our_options_work_on_a_fallback(kind):
    model, idle = shared_model(kind), [lambda ids, scores: scores]
    settings = {
        "do_sample": True,
        "seed": 3,
        "max_new_tokens": [2, 5, 3, 4],
        "output_logprobs": True,
    }
    output, plain = (
        continuous(model, PROMPTS, logits_processor=idle, **settings),
        continuous(model, PROMPTS, **settings),
    )
    assert output.sequences.equal(plain.sequences) and output.lengths == [2, 5, 3, 4]
    torch.testing.assert_close(output.logprobs, plain.logprobs, atol=1e-4, rtol=0)


def test_no_fallback_where_none_is_needed(model):
    given = {"logits_processor": [TopKLogitsWarper(3)], "stopping_criteria": []}
    assert (
        continuous(
            model, PROMPTS, max_new_tokens=2, allow_fallback=False, **given
        ).stats.peak_batch_size
        == 2
    )
    assert continuous(
        model, PROMPTS[:1], stopping_criteria=[ByRow().stop], allow_fallback=False
    ).lengths == [2]


@pytest.fixture
def t5():
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 128,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 2,
    }
    config = T5Config(**sizes, decoder_start_token_id=0, initializer_factor=5.0)
    return T5ForConditionalGeneration(config).eval().to(zoo.DEVICE)


def test_encoder_decoder_that_goes_to_stock(t5):
    batch = pad(PROMPTS, "right") | {"max_new_tokens": 5, "use_cache": False}
    with pytest.warns(UserWarning, match="encoder-decoder"):
        assert t5.generate(**batch, strategy="continuous").equal(stock := t5.generate(**batch))
        budgets = {
            "max_new_tokens": [1, 5, 2, 3],
            "max_batch_size": 3,
            "return_dict_in_generate": True,
        }
        output = t5.generate(**batch | budgets, strategy="continuous")
    assert completions(output) == [
        row[1 : 1 + n] for row, n in zip(stock.tolist(), [1, 5, 2, 3], strict=True)
    ]
    assert "encoder-decoder" in output.stats.fallback_reason and output.stats.peak_batch_size == 3
    with pytest.raises(ValueError, match="allow_fallback"):
        t5.generate(**batch, strategy="continuous", allow_fallback=False)


def test_multimodal_checkpoint_refills_but_for_inputs_that_we_cannot_cut():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    vision = CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = LlavaConfig(
        vision_config=vision,
        text_config=shared_model("llama").config.to_dict(),
        image_token_index=1,
    )
    model = LlavaForConditionalGeneration(config).eval().to(zoo.DEVICE)
    text = continuous(model, PROMPTS, max_new_tokens=5, allow_fallback=False)
    assert completions(text) == alone(model, PROMPTS, 5)

    prompts, images = (
        [[1] * 4 + prompt for prompt in PROMPTS],
        {"pixel_values": torch.randn(4, 3, 8, 8).to(zoo.DEVICE), "max_new_tokens": 4},
    )
    stock = model.generate(**pad(prompts), **images)
    assert continuous(model, prompts, allow_fallback=False, **images).sequences.equal(stock)
    right = model.generate(**pad(prompts, "right"), strategy="continuous", **images)
    assert right[:, -4:].equal(stock[:, -4:])
    images["vision_feature_layer"] = -1
    with pytest.warns(UserWarning, match="vision_feature_layer"):
        output = continuous(model, prompts, max_batch_size=None, **images)
    assert output.sequences.equal(model.generate(**pad(prompts), **images))
    with pytest.raises(ValueError, match="max_batch_size"):
        continuous(model, prompts, **images)


def test_token_types_that_change_the_answer_go_to_stock():
    model, batch = shared_model("gpt2"), pad(PROMPTS) | {"max_new_tokens": 4}
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    with pytest.warns(UserWarning, match="token_type_ids"):
        assert model.generate(**batch, strategy="continuous", max_batch_size=2).equal(
            model.generate(**batch)
        )
