"""The text-generation pipeline at its defaults, which calls `generate` once for each prompt."""

import copy
import warnings

import pytest
import torch
import zoo
from transformers import GenerationConfig, TextGenerationPipeline, pipeline
from transformers.pipelines.pt_utils import KeyDataset

import hf_cb
from hf_cb.api import call
from hf_cb.integrations import pipeline as ours

pytestmark = pytest.mark.core
TEXTS = ["one prompt", "b", "and a longer one", "two"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": list(range(2, 20))}
FLAG = {"strategy": "continuous"}


@pytest.fixture
def runs(monkeypatch):
    """The rows of each run of the engine."""
    seen, run = [], call.admit
    monkeypatch.setattr(call, "admit", lambda *given: seen.append(len(given[1])) or run(*given))
    return seen


@pytest.fixture
def make(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    tokenizer.pad_token = None  # which stock's own batches need

    def made(model=None, **options):
        model = model or zoo.tiny_model("llama")
        return pipeline("text-generation", model, tokenizer=tokenizer, device=zoo.DEVICE, **options)

    return made


@pytest.mark.parametrize("inputs", [TEXTS, CHATS], ids=["texts", "chats"])
@pytest.mark.parametrize("where", ["call", "construction", "config", "model"])
@pytest.mark.filterwarnings("error:strategy")
def test_a_list_is_one_run(make, runs, inputs, where):
    expected, model = make()(inputs, **GREEDY), zoo.tiny_model("llama")
    if where == "model":
        model.generation_config.strategy = "continuous"
    options = {
        "call": GREEDY | FLAG,
        "config": {"generation_config": GenerationConfig(**GREEDY, **FLAG)},
    }
    pipe = make(model, **FLAG if where == "construction" else {})
    assert pipe(inputs, **options.get(where, GREEDY)) == expected
    assert runs == [4]


@pytest.mark.parametrize(
    "options",
    [
        {"return_tensors": True},
        {"max_length": 20, "max_new_tokens": None, "truncation": True, "eos_token_id": 2},
        {"return_full_text": False, "prefix": "so "},
    ],
)
def test_each_output_is_that_of_its_own_call(make, runs, options):
    assert make()(TEXTS, **GREEDY | options, **FLAG) == make()(TEXTS, **GREEDY | options)
    assert runs == [4]


def test_an_empty_prompt_is_a_call_of_its_own(make, runs):
    texts, options = ["", *TEXTS], GREEDY | {"bos_token_id": 1}
    assert make()(texts, **options, **FLAG) == make()(texts, **options)
    assert runs == [1, 4]


def test_a_seed_gives_each_prompt_the_samples_of_its_own_call(make):
    pipe = make(max_new_tokens=5, num_return_sequences=2, do_sample=True, seed=3, **FLAG)
    assert pipe(TEXTS) == [pipe(text) for text in TEXTS]


def test_a_dataset_is_read_in_parts(make, runs, monkeypatch):
    monkeypatch.setattr(ours, "DATASET_ROWS", 3)
    results = make()(KeyDataset([{"text": text} for text in TEXTS], "text"), **GREEDY, **FLAG)
    assert len(results) == 4 and runs == []
    assert list(results) == make()(TEXTS, **GREEDY) and runs == [3, 1]


def by_length(ids, scores):
    return scores.index_fill(1, torch.tensor([30 + ids.shape[1]], device=ids.device), 9)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (lambda texts: (text for text in texts), {}),
        (list, {"num_beams": 2, "logits_processor": [by_length]}),
        (list, {"logits_processor": [by_length]}),
        (list, {"max_time": 600.0}),
    ],
)
def test_one_at_a_time_warns_once(make, kind, options):
    expected = make()(TEXTS, **GREEDY, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(make()(kind(TEXTS), **GREEDY, **options, **FLAG)) == expected
    (notice,) = [str(one.message) for one in caught if "strategy" in str(one.message)]
    assert "`batch_size`" in notice


def test_a_generate_of_the_models_own_gets_no_keyword_of_ours(make):
    model, seen = zoo.tiny_model("llama"), set()
    model.generate = lambda input_ids, **options: seen.update(options) or input_ids
    with pytest.warns(UserWarning, match="of its own.*batch_size"):
        make(model)(TEXTS, **FLAG)
    assert "strategy" in seen and ours.KEYWORD not in seen


def test_unregister_undoes_it():
    assert "get_iterator" in vars(TextGenerationPipeline)
    hf_cb.unregister()
    try:
        assert "get_iterator" not in vars(TextGenerationPipeline)
    finally:
        hf_cb.register()
