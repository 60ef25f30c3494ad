"""The real harness, on local tasks."""

import json
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import zoo
import zoo_media
from helpers import alone
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from lm_eval.utils import RemoteTokenizer
from serving import serving
from texts import byte_level, save_chat_model, text_model

from hf_cb import lm_eval
from hf_cb.lm_eval import ContinuousLM

QUESTIONS = ["one", "a longer question", "two", "three and four", "five", "six?", "seven", "eight"]
CHOICES = ["a", "b", "cab", "a cabbage"]
TASKS = {
    "local": {
        "output_type": "generate_until",
        "doc_to_target": "{{a}}",
        "generation_kwargs": {
            "until": ["c", "ab"],
            "max_gen_toks": 12,
            "do_sample": False,
            "temperature": 0.0,
        },
        "filter_list": [
            {
                "name": "a",
                "filter": [
                    {"function": "regex", "regex_pattern": "(a)"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": CHOICES,
        "doc_to_target": "right",
        "target_delimiter": "",
        # The last also scores each choice after an empty context.
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "acc_mutual_info")],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": name} for name in ("byte_perplexity", "bits_per_byte")],
    },
}


@pytest.fixture
def evaluate(tmp_path):
    rows = [
        {"q": q, "a": "a", "right": i % 4, "text": " ".join(QUESTIONS[: i + 1] * (i + 1))}
        for i, q in enumerate(QUESTIONS)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "description": "A common start for all of the questions.\n",
        "doc_to_text": "{{q}}:",
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def run(model, task="local", **arguments):
        result = simple_evaluate(
            model, tasks=[task], task_manager=manager, bootstrap_iters=0, **arguments
        )
        return result["results"], [sample["resps"] for sample in result["samples"][task]]

    return run


def likelihoods(pairs):
    return [Instance("loglikelihood", {}, pair, idx=0) for pair in pairs]


def assert_close(ours, expected):
    """Of log-likelihoods, each perhaps with a flag."""
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-6)


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:the model 'hf-cb' drops the start")
@pytest.mark.parametrize("task", ["choices", "perplexity"])
@pytest.mark.parametrize(
    "options", [{}, {"max_length": 20, "prefix_token_id": 7, "batch_size": "auto"}]
)
def test_likelihood_tasks_give_the_stock_models_results(
    task, options, evaluate, saved_model, monkeypatch
):
    if options:
        monkeypatch.setattr(lm_eval, "REQUESTS_AT_ONCE", 7)
    ours = ContinuousLM(saved_model, device="cpu", **options)
    results, answers = evaluate(ours, task)
    expected = evaluate(HFLM(saved_model, device="cpu", **options | {"batch_size": 1}), task)
    assert results[task] == pytest.approx(expected[0][task])
    assert_close(answers, expected[1])
    stats = ours.generator.stats
    assert stats.runner == "packed" and stats.fallback_reason is None
    if task == "choices" and not options:  # each of the 32 contexts is longer than 40
        assert stats.prefill_tokens < 32 * 40 / 3


@pytest.mark.parametrize("task", TASKS)
def test_local_completions_on_our_server_gives_the_stock_models_results(
    task, evaluate, tmp_path, monkeypatch
):
    stock = HFLM(
        folder := save_chat_model(tmp_path / "model"), device="cpu", batch_size=1, max_length=200
    )
    with serving(stock.model, stock.tokenizer) as server:
        monkeypatch.setenv("OPENAI_API_KEY", server.api_key)
        # It takes two off its `max_length`, so these are the same windows.
        options = {"model": "tiny", "tokenizer": folder, "max_length": 202, "add_bos_token": True}
        remote = LocalCompletionsAPI(
            f"{server.url}/completions", "huggingface", batch_size=4, **options
        )
        results, answers = evaluate(remote, task)
        tokenizer = RemoteTokenizer(f"{server.url}/completions", auth_token=server.api_key)
        assert (tokenizer.eos_token_id, tokenizer.decode(tokenizer.encode("é"))) == (2, "é")
    expected = evaluate(stock, task)
    assert results[task] == pytest.approx(expected[0][task])
    if task == "local":
        assert answers == expected[1]
    else:
        assert_close(answers, expected[1])


def test_greedy_answers_truncation_and_the_harnesss_cache(saved_model, tmp_path):
    stock, ours = (kind(saved_model, device="cpu", max_length=12) for kind in (HFLM, ContinuousLM))
    said = {
        q: stock.tok_decode(alone(stock.model, [stock.tok_encode(q)], 1)[0]) for q in "wxyzWXYZ"
    }
    pairs = [(q, letter + more) for q, letter in said.items() if letter for more in ("", "#")]
    pairs += [("", "<bos>x"), ("two ", "x"), ("z", "y" * 12)]
    requests = likelihoods([*pairs, ("zyxwvutsr", "four"), ("zyxwvutsrq", "four")])
    cached, expected = CachingLM(ours, str(tmp_path / "cache.db")), stock.loglikelihood(requests)
    with pytest.warns(UserWarning, match="drops the start of each request"):
        assert_close(ours.loglikelihood(requests), expected)
    assert {is_greedy for _, is_greedy in expected} == {True, False}
    ours.generator = None  # the answers went into the cache as they came
    assert_close(cached.loglikelihood(requests), expected)
    with pytest.raises(ValueError, match="has 13 tokens, but `max_length` is 12"):
        ours.loglikelihood(likelihoods([("z", "y" * 13)]))


@pytest.mark.parametrize(
    ("options", "is_rounded"),
    [
        ({"dtype": "bfloat16"}, True),
        ({"mixed_precision_dtype": "bfloat16"}, True),
        ({"softmax_dtype": "bfloat16"}, True),
        ({"dtype": "bfloat16", "softmax_dtype": "float32"}, False),
    ],
)
def test_sums_have_the_harnesss_precision(saved_model, options, is_rounded):
    requests = likelihoods((question, "xyz") for question in QUESTIONS)
    ours, expected = (
        torch.tensor(kind(saved_model, device="cpu", **options).loglikelihood(requests))[:, 0]
        for kind in (ContinuousLM, HFLM)
    )
    torch.testing.assert_close(ours, expected, atol=0, rtol=0.02)
    assert ours.equal(ours.bfloat16().float()) == expected.equal(expected.bfloat16().float())
    assert ours.equal(ours.bfloat16().float()) == is_rounded


def test_an_encoder_decoder_model_runs_as_in_the_stock_model(evaluate, tokenizer):
    model = zoo_media.tiny_model("t5")
    options = {"tokenizer": tokenizer, "backend": "seq2seq", "batch_size": 3}
    with pytest.warns(UserWarning, match="encoder-decoder model as 'hf' does"):
        ours = ContinuousLM(model, **options)
    for task in ("local", "choices"):
        assert evaluate(ours, task) == evaluate(HFLM(model, **options), task)


def test_a_batch_size_is_not_silently_ignored(tokenizer):
    with pytest.warns(UserWarning, match="`batch_size` has no effect"):
        ContinuousLM(zoo.tiny_model("llama"), tokenizer=tokenizer, batch_size=8)


def test_a_process_with_fewer_windows_makes_as_many_calls(saved_model, monkeypatch):
    """Or one that shares a sharded model would wait for ever. On a CPU the harness has one process."""
    monkeypatch.setattr(lm_eval, "REQUESTS_AT_ONCE", 4)
    stock, ours = (kind(saved_model, device="cpu", max_length=8) for kind in (HFLM, ContinuousLM))
    texts = [Instance("loglikelihood_rolling", {}, (text,), idx=0) for text in ("xyz" * 5, "")]
    ours._world_size, ours.all_gather = 2, lambda own: torch.tensor([own, 9])
    with patch.object(ours.generator, "score", wraps=ours.generator.score) as score:
        assert_close(ours.loglikelihood_rolling(texts), stock.loglikelihood_rolling(texts))
    assert [len(call.args[0]) for call in score.call_args_list] == [4, 4, 1]


def test_scores_and_answers_are_the_stock_models(evaluate, saved_model):
    ours, expected = (
        ContinuousLM(saved_model, device="cpu", rows=3),
        evaluate(HFLM(saved_model, device="cpu")),
    )
    assert evaluate(ours) == expected and len({len(answer[0][0]) for answer in expected[1]}) > 2
    stats = ours.generator.stats
    assert (
        stats.peak_batch_size == 3 and stats.fallback_reason is None and stats.prefill_tokens < 120
    )
    assert evaluate("hf-cb", model_args={"pretrained": saved_model}, device="cpu") == expected


@pytest.mark.parametrize(
    "options", [{"max_length": 24, "max_gen_toks": 9}, {"num_beams": 2, "max_gen_toks": 5}]
)
def test_a_requests_own_options(saved_model, options, recwarn):
    def answers(kind):
        own = [options if i % 4 else {"max_gen_toks": 3} for i in range(len(QUESTIONS))]
        pairs = [(text, {"until": ["#"], **one}) for text, one in zip(QUESTIONS, own, strict=True)]
        requests = [Instance("generate_until", {}, pair, idx=0) for pair in pairs]
        return kind(saved_model, device="cpu").generate_until(requests)

    assert answers(ContinuousLM) == answers(HFLM)
    assert sum("one prompt at a time" in str(w.message) for w in recwarn) == (
        "num_beams" in options
    )


@pytest.mark.slow
def test_the_command(evaluate, saved_model, tmp_path):
    model = ["--model", "hf-cb", "--model_args", f"pretrained={saved_model}", "--device", "cpu"]
    task = ["--tasks", tmp_path / "local.yaml", "--output_path", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "hf_cb.lm_eval", *model, *task], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    scores = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"][
        "local"
    ]
    assert (
        scores["exact_match,a"]
        == evaluate(HFLM(saved_model, device="cpu"))[0]["local"]["exact_match,a"]
    )


@pytest.mark.parametrize("longest", ["<bos>the longest of them all", "the longest of them all"])
def test_a_context_that_starts_with_bos_decides_only_for_itself(longest, either_path):
    texts = [longest, "<bos>a goat", "two", "a", "<bos>b"]
    options = {"until": ["#"], "max_gen_toks": 8}
    requests = [Instance("generate_until", {}, (text, options), idx=0) for text in texts]
    ours, stock = (kind(text_model(), tokenizer=byte_level()) for kind in (ContinuousLM, HFLM))
    assert ours.generate_until(requests) == stock.generate_until(requests)
    assert ours.generator.stats.peak_batch_size == len(texts)
