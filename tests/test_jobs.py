"""The dataset examples, on local files."""

import json
import runpy
import subprocess
import sys
import time

import pandas as pd
import pytest
from filelock import FileLock
from helpers import alone
from jobs import command, read
from programs import ROOT, launch_two, run_here
from transformers import AutoModelForCausalLM

from hf_cb.data import driver, job_parser, run_job
from hf_cb.data.files import JobFiles
from hf_cb.data.generate_job import GenerateFlags, GenerateJob
from hf_cb.data.job import _prompt_rows
from hf_cb.data.model import JobModel
from hf_cb.data.results import JobResults

BULK = "examples/bulk_generate.py"


def bulk(model, folder, rows=12):
    pd.DataFrame({"instruction": [f"row {i} {'ab' * (i % 7)}" for i in range(rows)]}).to_csv(
        folder / "in.csv"
    )
    return [
        "--model",
        model,
        "--data",
        folder / "in.csv",
        "--max-new-tokens",
        10,
        "--temperature",
        0.9,
        "--output",
    ]


def test_bulk_rows_are_each_prompt_alone(saved_model, tokenizer, tmp_path):
    assert (
        run_here(BULK, *bulk(saved_model, tmp_path), tmp_path / "out.jsonl", "--temperature", 0)
        is None
    )
    rows, model = read(tmp_path / "out.jsonl"), AutoModelForCausalLM.from_pretrained(saved_model)
    expected = alone(model, [tokenizer.encode(row["prompt"]) for row in rows], 10)
    assert [row["row"] for row in rows] == list(range(12))
    assert [row["completion"] for row in rows] == tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


@pytest.mark.slow
def test_resumes_after_kill_9(saved_model, tmp_path):
    arguments, output = bulk(saved_model, tmp_path, 400), tmp_path / "killed.jsonl"
    line = [sys.executable, ROOT / BULK, *map(str, arguments), output, "--max-batch-size", "1"]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            output.exists() and output.read_bytes().count(b"\n") > 10
        ):
            time.sleep(0.01)
        process.kill()
    assert 10 < output.read_bytes().count(b"\n") < 400
    output.write_bytes(output.read_bytes()[:-9])  # as if it died within a write
    assert run_here(BULK, *arguments, output) is None
    run_here(BULK, *arguments, tmp_path / "whole.jsonl")
    assert read(output) == read(tmp_path / "whole.jsonl") and len(read(output)) == 400


def test_refuses_to_mix_results(saved_model, tmp_path):
    arguments = [*bulk(saved_model, tmp_path), output := tmp_path / "out.jsonl"]
    run_here(BULK, *arguments)
    written = output.read_bytes()
    assert "seed was 0, now 1" in run_here(BULK, *arguments, "--seed", 1)
    assert "line 4 answers a row" in run_here(BULK, *arguments, "--limit", 3)
    with FileLock(f"{output}.lock"):
        assert "another job" in run_here(BULK, *arguments)
    (tmp_path / "out.jsonl.settings.json").unlink()
    assert "choose another output file" in run_here(BULK, *arguments)
    assert output.read_bytes() == written


def test_two_processes_give_one_processs_output(saved_model, tmp_path):
    arguments = bulk(saved_model, tmp_path, 31)
    assert launch_two(BULK, *arguments, tmp_path / "two.jsonl").count("31 rows") == 1
    run_here(BULK, *arguments, tmp_path / "one.jsonl")
    assert (tmp_path / "two.jsonl").read_bytes() == (tmp_path / "one.jsonl").read_bytes()
    assert not list(tmp_path.glob("*.part*"))


@pytest.mark.slow
def test_torchrun_as_the_manual_has_it(saved_model, tmp_path):
    arguments = [*bulk(saved_model, tmp_path)[:-1], "--n", 2, "--output"]
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = ["env", "GLOO_SOCKET_IFNAME=lo", "CUDA_VISIBLE_DEVICES=", sys.executable]
    line += f"{launcher} -m -- hf_cb generate".split()
    subprocess.run([*line, *map(str, arguments), tmp_path / "two.jsonl"], check=True, cwd=ROOT)
    assert command("generate", *arguments, tmp_path / "one.jsonl") is None
    assert (tmp_path / "two.jsonl").read_bytes() == (tmp_path / "one.jsonl").read_bytes()


def test_run_job_gives_the_commands_rows(saved_model, tmp_path):
    arguments = bulk(saved_model, tmp_path)
    run_here(BULK, *arguments, tmp_path / "out.jsonl")
    rows, parser = read(tmp_path / "out.jsonl"), job_parser(None)
    parser.add_argument("--n", default="a flag of the user's own")
    options = parser.parse_args([*map(str, arguments[:-1])])
    assert run_job(options, [row["prompt"] for row in rows]) == rows
    assert run_job(options, []) == []
    with pytest.raises(ValueError, match="row 1: the prompt has half of a surrogate pair"):
        run_job(options, ["a", "\ud83d"])


def test_work_is_split_by_cost(saved_model, tmp_path):
    parser = job_parser(None, model=saved_model, max_new_tokens=1)
    questions = _prompt_rows(["a" * 80, "b" * 32, "c" * 32, "d", "e"])
    work, files = (
        GenerateJob(parser.parse_args([]), questions, GenerateFlags()),
        JobFiles(tmp_path / "out.jsonl"),
    )
    with files.locked(None), JobResults(files, work) as results:
        plan = driver._prepare(
            work, JobModel(saved_model, "float32", None, False), files, results, 2
        )
    assert plan.lines == [2, 3]


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_scored_examples(saved_model, tmp_path, capsys, kind):
    """The references are then set from the model's own answers, so the right scores are known."""
    path, last_number = (
        tmp_path / f"rows.{kind}",
        runpy.run_path(str(ROOT / "examples/gsm8k.py"))["last_number"],
    )
    texts = [f"{'text ' * i}{i}" for i in range(10)]

    def score(script, columns, references, *more):
        table = pd.DataFrame(dict(zip(columns, (texts, references), strict=True)))
        {"csv": table.to_csv, "parquet": table.to_parquet}.get(
            kind, lambda p: table.to_json(p, orient="records", lines=True)
        )(path)
        output = tmp_path / f"{columns[0]}.jsonl"
        assert (
            run_here(
                script,
                "--model",
                saved_model,
                "--data",
                path,
                "--output",
                output,
                "--max-new-tokens",
                20,
            )
            is None
        )
        return [row["completion"] for row in read(output)], capsys.readouterr().out

    answers, printed = score("examples/gsm8k.py", ("question", "answer"), ["#### -77"] * 10)
    numbers = [last_number(answer) for answer in answers]
    right = sum(number is not None for number in numbers)
    assert "accuracy 0.000 on 10" in printed and right
    _, printed = score(
        "examples/gsm8k.py",
        ("question", "answer"),
        [f"#### {-77 if n is None else n}" for n in numbers],
    )
    assert f"accuracy {right / 10:.3f}" in printed

    summaries, printed = score("examples/summarize.py", ("document", "summary"), ["unrelated"] * 10)
    assert "rouge1 0.000" in printed
    _, printed = score(
        "examples/summarize.py",
        ("document", "summary"),
        [s if s.strip() else "x" for s in summaries],
    )
    assert f"rouge1 {sum(any(c.isalnum() for c in s) for s in summaries) / 10:.3f}" in printed


def test_last_number():
    last_number = runpy.run_path(str(ROOT / "examples/gsm8k.py"))["last_number"]
    assert [
        last_number(text) for text in ("so 3, then $1,200.", "10-3", "it is -4.50", "none")
    ] == [
        1200,
        3,
        -4.5,
        None,
    ]


def test_json_grammar(capsys):
    assert run_here("examples/json_grammar.py") is None
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(answers) == 5 and all(
        set(answer) == {"country", "capital", "landlocked"} for answer in answers
    )
