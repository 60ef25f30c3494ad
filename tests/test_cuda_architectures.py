"""What a CPU replays, the CUDA target replays too. With --everything, every packed architecture."""

import architectures
import pytest
import sources
import torch
import vision
import zoo
from helpers import assert_as_alone, completions, continuous, make_prompts, tensor
from targets import recordings

pytestmark = [
    pytest.mark.filterwarnings("error:the accelerator"),
    pytest.mark.usefixtures("cuda_target"),
]
PACKED = [kind for kind, runner in architectures.published_runners().items() if runner == "packed"]
PROMPTS, BUDGETS = (
    make_prompts(9, 2, 3),
    [4, 2, 2],
)  # a window of 8 is crossed, and a row is refilled


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        some = ["gpt_oss", "qwen3_next"] if "equals" in metafunc.function.__name__ else ["mixtral"]
        metafunc.parametrize("kind", PACKED if metafunc.config.getoption("everything") else some)


def packed(section):
    return [
        kind
        for kind, runner in architectures.published_runners(section).items()
        if runner == "packed"
    ]


def is_recorded(model):
    return any(not isinstance(one, str) for one in recordings(model))


def assert_is_replayed_as_on_a_cpu(model, stats, monkeypatch):
    if not (is_recorded(model) and stats.replayed_steps):
        monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
        ids = torch.tensor(PROMPTS[:1])
        options = {"strategy": "continuous", "max_new_tokens": 3, "return_dict_in_generate": True}
        assert not model.cpu().generate(ids, **options).stats.replayed_steps, stats.live_reason


def test_float32_equals_each_prompt_alone(kind, monkeypatch):
    model = zoo.tiny_model(kind)
    stats = assert_as_alone(model, PROMPTS, BUDGETS).stats
    assert_is_replayed_as_on_a_cpu(model, stats, monkeypatch)


def stocks_logits(model, prompt, tokens):
    def next_token(_, ids):
        return [tokens[len(ids) - len(prompt)]]

    options = {
        "max_new_tokens": len(tokens),
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.cat(
        model.generate(tensor([prompt]), prefix_allowed_tokens_fn=next_token, **options).logits
    )


def test_float16_is_as_near_to_float32_as_stock_is(kind, monkeypatch):
    true, half = zoo.tiny_model(kind), zoo.tiny_model(kind).half()
    output = continuous(half, PROMPTS, max_new_tokens=BUDGETS, output_logits=True)
    ours, stock, logits = [], [], torch.stack(output.logits, dim=1)
    for own, prompt, tokens in zip(logits, PROMPTS, completions(output), strict=True):
        expected, theirs = (stocks_logits(one, prompt, tokens) for one in (true, half))
        ours.append((own[: len(tokens)] - expected).nan_to_num(nan=0).abs().mean(1))
        stock.append((theirs - expected).nan_to_num(nan=0).abs().mean(1))
        assert not own[: len(tokens)].isnan().any()
    # The median, since rounding may give either of them another expert for a token.
    assert torch.cat(ours).median() < 3 * torch.cat(stock).median()
    assert_is_replayed_as_on_a_cpu(half, output.stats, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", packed("Encoder-decoder and speech models"))
def test_encoder_decoders(name):
    model = sources.tiny_model(name)
    stats = sources.assert_as_alone(model, sources.rows_for(model)[1:3], [4, 2]).stats
    assert is_recorded(model) and stats.replayed_steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [one for one in packed("Vision-language models") if one != "llama4"]
)
def test_the_steps_after_an_image(name):
    model = sources.tiny_model(name)
    stats = vision.assert_rows_as_alone(model, sources.rows_for(model)[:2], [4, 2]).stats
    assert is_recorded(model) and stats.replayed_steps
