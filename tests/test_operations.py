"""What a GPU would pay for on the portable back end: operations launched, and reads back to the host."""

import traceback
from functools import cache

import pytest
import torch
import zoo
from helpers import PACKAGE, continuous, make_prompts, pad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 12, 9, 16, 3, 6]
PROCESSORS = {
    "do_sample": True,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "encoder_repetition_penalty": 1.1,
    "min_new_tokens": 2,
    "eos_token_id": 2,
    "suppress_tokens": [2],
    "exponential_decay_length_penalty": (1, 1.1),
    "output_logprobs": True,
}


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")


class Operations(TorchDispatchMode):
    all = launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.all += 1
        self.launches += not func.is_view and "_unsafe_view" not in str(func)
        return func(*args, **kwargs or {})


def operations(call):
    call()  # the probe is not counted
    with Operations() as counter:
        call()
    return counter


@cache
def deep_model():
    config = zoo.tiny_model("llama").config
    config.num_hidden_layers, config.eos_token_id = 24, None
    torch.manual_seed(0)
    return zoo.model_class("llama")(config).eval().to(zoo.DEVICE)


def rows_that_share(what, count, width):
    own, starts = (
        make_prompts(*(4 + row % 9 for row in range(count))),
        make_prompts(*[width] * (count // 8), seed=1),
    )
    if what == "prompts":
        return [prompt for prompt in starts for _ in range(8)]
    return own if what == "nothing" else [starts[0] + prompt for prompt in own]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("what", "width"),
    [("nothing", 0), ("a prefix", 40), ("a prefix", 400), ("prompts", 20), ("prompts", 200)],
)
@pytest.mark.parametrize("budget", [1, 8])
def test_many_rows_launch_at_most_twice_the_operations_of_stock(what, width, budget):
    model, short, prompts = (
        deep_model(),
        pad(rows_that_share("nothing", 128, 0)),
        rows_that_share(what, 128, width),
    )
    stock = operations(lambda: model.generate(**short, max_new_tokens=budget))
    ours = operations(lambda: continuous(model, prompts, max_new_tokens=budget, max_batch_size=128))
    assert ours.launches <= 2 * stock.launches and ours.all <= 2 * stock.all


@pytest.mark.sample(1)
@pytest.mark.parametrize("what", ["nothing", "a prefix", "prompts"])
def test_operations_do_not_grow_with_rows(model, what):
    def launches(count):
        prompts, budgets = rows_that_share(what, count, 130), [3 + row % 4 for row in range(count)]
        settings = PROCESSORS | {
            "max_new_tokens": budgets,
            "max_batch_size": count // 2,
            "output_scores": True,
        }
        steps = continuous(model, prompts, **settings).stats.decode_steps
        return operations(lambda: continuous(model, prompts, **settings)).all / steps

    assert launches(128) <= 1.1 * launches(16)


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = frozenset(
        "item tolist numpy cpu nonzero __bool__ __int__ __float__ __index__ equal".split()
    )
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "settings", [{}, PROCESSORS, {"stop_strings": ["no such###"], "suppress_tokens": [71]}]
)
def test_one_read_from_the_device_in_each_step(model, tokenizer, settings):
    prompts = PROMPTS + rows_that_share("a prefix", 8, 130)[:3]

    def reads(budgets):
        with HostReads() as counter:
            output = continuous(
                model,
                prompts,
                max_new_tokens=budgets,
                max_batch_size=3,
                tokenizer=tokenizer,
                **settings,
            )
        return counter.count, output.stats.decode_steps

    reads(1)
    (few, few_steps), (many, many_steps) = reads(1), reads(BUDGETS + BUDGETS[:3])
    assert many - few == many_steps - few_steps > 10


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "gpt_neo"])
def test_no_tensor_is_made_on_the_default_device(kind, either_path):
    model, batch = (
        zoo.tiny_model(kind),
        pad(PROMPTS + PROMPTS[:1] + rows_that_share("a prefix", 8, 130)),
    )
    settings = PROCESSORS | {
        "strategy": "continuous",
        "max_new_tokens": 5,
        "max_batch_size": 2,
        "seed": 1,
    }
    del settings["output_logprobs"]
    with torch.device("meta"):
        output = model.generate(**batch, **settings)
    assert output.equal(model.generate(**batch, **settings))


def test_few_of_our_frames_lie_between_generate_and_forward(model, watch):
    passes, depths = watch(model), []
    passes.before = lambda _: depths.append(
        sum(frame.filename.startswith(PACKAGE) for frame in traceback.extract_stack())
    )
    continuous(model, PROMPTS, max_new_tokens=3)
    assert 0 < max(depths) <= 20
