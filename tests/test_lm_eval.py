"""The real harness, on a local task."""

import json
import subprocess
import sys

import pytest
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from hf_cb.lm_eval import ContinuousLM

QUESTIONS = ["one", "a longer question", "two", "three and four", "five", "six?", "seven", "eight"]


@pytest.fixture
def evaluate(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"q": q, "a": "a"}) + "\n" for q in QUESTIONS)
    )
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "generate_until",
        "description": "A common start for all of the questions.\n",
        "doc_to_text": "{{q}}:",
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
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def run(model, **arguments):
        result = simple_evaluate(
            model, tasks=["local"], task_manager=manager, bootstrap_iters=0, **arguments
        )
        return result["results"], [sample["resps"] for sample in result["samples"]["local"]]

    return run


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
