"""The benchmark and the other scripts, on tiny inputs. Nothing here asserts a speed."""

import json
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import benchmark
import pytest
import torch
from accelerate.state import AcceleratorState
from bench import contenders, judge, report, workloads
from bench.models import load_model
from helpers import alone, make_prompts
from jobs import checkpoint, write
from matplotlib.figure import Figure
from programs import ROOT, run_here
from texts import EOS, byte_level, new_text_model, save_chat_model
from transformers import T5Config, T5ForConditionalGeneration

BENCHMARK = "scripts/benchmark.py"


@pytest.fixture
def charts(monkeypatch):
    """The axes of each figure that is saved, by its file."""
    saved, save = {}, Figure.savefig

    def noting(figure, path, **options):
        save(figure, path, **options)
        saved[Path(path)] = figure.axes

    monkeypatch.setattr(Figure, "savefig", noting)
    return saved


@pytest.mark.slow
def test_benchmark_end_to_end(saved_model, tmp_path, capsys):
    synthetic = [
        "--prompt-length",
        16,
        "--budgets",
        2,
        4,
        6,
        8,
        "--batch-size",
        2,
        "--require-exact-token-match",
    ]
    assert (
        run_here(
            BENCHMARK,
            "--model",
            saved_model,
            *synthetic,
            "--floor",
            "--json",
            tmp_path / "run.json",
        )
        is None
    )
    result, printed = report.read(tmp_path / "run.json"), capsys.readouterr().out
    computed = {name: run["computed_tokens"] for name, run in result["contenders"].items()}
    assert computed == {
        "alone": 20,
        "padded": 32,
        "sorted": 24,
        "static-cache": 24,
        "generate-batch": 20,
        "hf-cb": 20,
    }
    for name, run in result[
        "contenders"
    ].items():  # generate_batch cannot hold back EOS, so it may differ
        assert run["useful_tokens"] == 20 and (
            name == "generate-batch" or run["agreement"]["equal_tokens"] == 20
        )
    assert (
        result["floor"]["seconds"] > 0
        and result["versions"]["torch"]
        and result["hardware"]["threads"]
    )
    assert (
        run_here(BENCHMARK, "--show", tmp_path / "run.json") is None
        and capsys.readouterr().out == printed
    )

    result["contenders"]["hf-cb"]["agreement"]["equal_rows"] = 3
    assert "not those of each prompt alone" in benchmark.verdict(result, require_match=True)
    assert benchmark.verdict(result, require_match=False) is None


def test_rounds_take_turns_and_pool_their_seconds(saved_model, monkeypatch):
    order = []

    def measure(name, work, *_):
        order.append(name)
        return {"seconds": [float(len(order))], "tokens": [[5]] * len(work.prompts)}

    monkeypatch.setattr(benchmark, "measure", measure)
    options = "--prompt-length 4 --contenders padded hf-cb --openvino python --rounds 3".split()
    results = benchmark.run(benchmark.parse(["--model", saved_model, *options]))["contenders"]
    assert order == ["padded", *["hf-cb", "openvino"] * 3]
    assert results["hf-cb"]["seconds"] == [2, 4, 6] and results["openvino"]["latency_seconds"] == 5


@pytest.mark.parametrize("cause", ["logits_processor", "encoder-decoder"])
def test_contenders_on_a_fallback(cause, model):
    if cause == "encoder-decoder":
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = T5ForConditionalGeneration(
            T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
        ).eval()
        model.generation_config.use_cache = False  # or it would refill
    work = workloads.Workload(
        make_prompts(4, 6), [3, 3], {"min_new_tokens": 3}, cause == "logits_processor"
    )
    with pytest.warns(UserWarning, match=cause):
        tokens, details = contenders.ours(model, None, work, None)
    assert (
        tokens == contenders.alone(model, None, work, None)[0] and details["computed_tokens"] == 6
    )
    assert judge._next_logits(model, work.take([0]), tokens[0][:2]).argmax() == tokens[0][2]


def test_the_judge_cuts_rows_and_tells_a_mistake_from_a_near_tie(model, tokenizer, monkeypatch):
    work = workloads.Workload(make_prompts(4, 5, 6), [9, 2, 9], {"stop_strings": ["ba"]})
    assert judge.useful_tokens([[9, 2, 9], [9, 9, 9], [4, 3, 9]], work, {2}, tokenizer) == [
        [9, 2],
        [9, 9],
        [4, 3],
    ]
    right = alone(model, work.prompts, 3)
    wrong = [right[0], [right[1][0], 127 - right[1][1], 5], right[2]]
    counts = {"rows": 3, "equal_rows": 2, "near_ties": 0, "tokens": 9, "equal_tokens": 7}
    assert judge.agreement(wrong, right, work, lambda: model) == counts
    monkeypatch.setattr(judge, "NEAR_TIE", 100)
    assert judge.agreement(wrong, right, work, lambda: model) == counts | {"near_ties": 1}


def test_lone_prompts_are_warmed_up_with_their_own_budget(tokenizer):
    options = ["--workload", "single", "--count", "2", "--budgets", "40"]
    work = workloads.load(benchmark.parse(options), tokenizer, 128)
    assert work.for_warming_up(128).budgets == [40]


def test_workloads_from_a_file(tokenizer, tmp_path):
    path = tmp_path / "problems.jsonl"
    path.write_text(
        "".join(json.dumps({"question": f"q{i}", "answer": f"a{i}"}) + "\n" for i in range(40))
    )

    def load(*arguments):
        return workloads.load(benchmark.parse(list(arguments)), tokenizer, 128)

    rollout, fewshot = (
        load("--workload", name, "--prompts", str(path), "--start", "1")
        for name in ("rollout", "fewshot")
    )
    assert [tokenizer.decode(prompt) for prompt in rollout.prompts] == [
        f"q{1 + row // 8}" for row in range(64)
    ]
    assert len(fewshot.prompts) == 32 and tokenizer.decode(fewshot.prompts[0]).endswith(
        "a4\n\nQuestion: q5\nAnswer:"
    )
    assert len(load().prompts) == 32 and load("--workload", "uniform") == load(
        "--prompt-length", "64"
    )
    assert not set(map(tuple, rollout.prompts)) & set(
        map(tuple, rollout.for_warming_up(128).prompts)
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--batch-size 0",
        "--budgets 4 0",
        "--rounds 3 --contenders padded",
        "--scaling --openvino python",
        "--ctranslate2",
        "--early-stopping",
        "--workload choices --contenders padded",
        "--workload pictures --prompts rows.jsonl",
        "--workload agent --floor",
        "--workload rollout --references folder",
        "--workload chat --prompt-length 4",
        "--require-exact-token-match --contenders hf-cb",
    ],
)
def test_bad_benchmark_arguments(arguments, capsys):
    assert run_here(BENCHMARK, *arguments.split()) == 2 and "error: --" in capsys.readouterr().err


def test_a_result_of_format_1_opens_and_is_drawn(tmp_path, capsys, charts):
    stored = ROOT / "tests/stored/benchmark-v1.json"
    assert run_here(BENCHMARK, "--show", stored) is None
    printed = capsys.readouterr().out
    assert all(f"| {name} " in printed for name in json.loads(stored.read_text())["contenders"])
    assert run_here("scripts/draw_results.py", stored, "--output", tmp_path / "chart.png") is None
    (axes,) = charts[tmp_path / "chart.png"]
    assert [name.get_text() for name in axes.get_yticklabels()] == ["padded", "hf-cb", "openvino"]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([0.17, 1.26, 1], abs=0.005)
    assert [label.get_text() for label in axes.texts] == ["0.17x", "1.26x", "1.00x"]


def test_gpu_benchmark_on_a_cpu(saved_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", print)
    where = ["--model", saved_model, "--device", "cpu", "--dtype", "float32", "--output", tmp_path]
    cases = ["rollout", "beams", "scores", "lora-chat", "grpo"]
    what = ["--scale", 0.03, "--cases", *cases, "--contenders", "hf-cb", "padded"]
    assert run_here("scripts/gpu_benchmark.py", *where, *what) is None
    for name in cases[:2]:
        ours, stock = report.read(tmp_path / f"gpu-{name}.json")["contenders"].values()
        assert (
            ours["useful_tokens"] == stock["useful_tokens"] and not ours["stats"]["fallback_reason"]
        )
    steps = json.loads((tmp_path / "gpu-grpo.json").read_text())
    assert [0 < one["generation"] < one["whole step"] for one in steps.values()] == [True, True]
    assert "Not run" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "qwen2.5-1.5b": 1.5,
        "qwen3-0.6b": 0.6,
        "llama-3.1-8b": 8.0,
        "qwen3.5-0.8b": 0.8,
        "t5-base": 0.2,
    }.items(),
)
def test_random_models_have_the_size_of_their_namesakes(name, billions):
    assert (
        round(load_model(f"random:{name}", "bfloat16", "meta").num_parameters() / 1e9, 1)
        == billions
    )


@pytest.mark.slow
def test_host_time():
    line = [sys.executable, ROOT / "scripts/host_time.py", "--rounds", "1"]
    lines = subprocess.run(line, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 11 and all(line.endswith("of stock's") for line in lines)


def test_why_batching(tmp_path, capsys, charts):
    files = ["--json", tmp_path / "t.json", "--plot", tmp_path / "t.png"]
    assert (
        run_here("scripts/why_batching.py", "--hidden-size", 8, "--lengths", 3, 35, *files) is None
    )
    timings, (axes,) = json.loads((tmp_path / "t.json").read_text())["timings"], charts[files[-1]]
    drawn = [(line.get_label(), *point) for line in axes.lines for point in line.get_xydata()]
    assert len(timings) == 30 and drawn == [
        (str(one["length"]), one["rows"], one["one_at_a_time_seconds"] / one["batched_seconds"])
        for one in timings
    ]
    assert "| 15 " in capsys.readouterr().out


def test_support_table(tmp_path):
    assert (
        run_here(
            "scripts/support_table.py", "--only", "llama", "bart", "--output", tmp_path / "page.md"
        )
        == 0
    )
    assert (
        "1 of 2 refill rows, 1 fall back exactly, and 0 are wrong"
        in (tmp_path / "page.md").read_text()
    )


def test_demo_and_profile(saved_model, capsys, monkeypatch):
    monkeypatch.setenv(
        "HF_CB_ACCELERATORS", ""
    )  # so that the demo's own setting is undone afterwards
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    assert run_here("scripts/demo.py", "--model", saved_model, "--max-new-tokens", 4) is None
    printed = capsys.readouterr().out
    assert (
        "agreement with each prompt alone: 4 of 4" in printed and "'numba'" in printed
    )  # compiled however small
    assert (
        run_here("scripts/profile_step.py", "--model", saved_model, "--count", 2, "--budgets", 3)
        is None
    )
    assert "| attention " in capsys.readouterr().out


def test_the_picture_of_a_run_shows_its_refills(saved_model, tmp_path, charts):
    path = tmp_path / "run.png"
    assert run_here("scripts/draw_schedule.py", "--model", saved_model, "--output", path) is None
    rows, front = charts[path]
    assert {bars.get_label() for bars in rows.containers} == {"prefill", "refill", "decode"}
    lanes = defaultdict(list)
    for (bar,) in (bars for bars in rows.containers if bars.get_label() == "decode"):
        lanes[bar.get_y()].append((bar.get_x(), bar.get_x() + bar.get_width()))
    assert len(lanes) == 5  # and in each, a request starts soon after the one before has ended
    assert all(0 <= b[0] - a[1] <= 2 for lane in lanes.values() for a, b in pairwise(lane))
    assert "trim" in [line.get_label() for line in front.lines]


def test_agents_call_their_tools_in_one_batch(tmp_path, capsys):
    arguments = "--model", save_chat_model(tmp_path), "--agents", 5, "--max-new-tokens", 4
    assert run_here("examples/agents.py", *arguments) is None
    *lines, summary = capsys.readouterr().out.splitlines()
    reports = list(map(json.loads, lines))
    assert len({one["question"] for one in reports}) == 5 and "up to 5 rows" in summary
    for one in reports:
        assert all(word in one["result"] for word in one["call"]["arguments"].values())
        assert one["call"]["name"] in ("price", "stock") and one["answer"]


def test_the_served_agent_calls_its_tool_and_its_turns_are_kept(tmp_path, capsys):
    model = new_text_model()
    model.config.max_position_embeddings = 1000
    folder = checkpoint(tmp_path, model, byte_level(), eos_token_id=EOS)
    arguments = "--model", folder, "--max-new-tokens", 4
    assert run_here("examples/served_agent.py", *arguments) is None
    *lines, summary = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["result"].endswith("euros.") for line in lines] == [True] * 3
    assert int(summary.split()[0]) > 600


def test_the_benchmark_of_the_server(tmp_path, capsys):
    arguments = "--model", save_chat_model(tmp_path), "--count", 3, "--budgets", 4, "--server"
    arguments += "--prompts", write(tmp_path / "in.jsonl", [{"instruction": one} for one in "abc"])
    assert run_here("scripts/benchmark.py", *arguments) is None
    assert "3 of 3 rows have generate's tokens" in capsys.readouterr().out
