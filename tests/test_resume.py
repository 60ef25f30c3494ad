"""A job's files: resuming row by row, kills at any point, neighbours, and the stored formats."""

import json
import os
import random
import shutil
import signal
import sys
import tracemalloc
from functools import partial

import pytest
import torch
from filelock import FileLock
from helpers import PACKAGE, REAL_MODEL
from jobs import batch, command, generate, generated, instructions, names_in, read, request, write
from programs import ROOT

from hf_cb.api.frontend import Frontend
from hf_cb.data import driver
from hf_cb.data.file_job import OUTDATED

SAMPLED = "--temperature", 0.9, "--keep", "id"
FILES = ["in.jsonl", "out.jsonl", "out.jsonl.settings.json"]


@pytest.fixture
def encoded(monkeypatch):
    """The text of each prompt that is generated for."""
    seen, original = [], Frontend.encode

    def encode(self, prompt, *how):
        seen.append(prompt if isinstance(prompt, str) else prompt[-1]["content"])
        return original(self, prompt, *how)

    monkeypatch.setattr(Frontend, "encode", encode)
    return seen


def test_only_appended_and_deleted_rows_are_generated(saved_model, tmp_path, encoded):
    whole = generated(saved_model, instructions(tmp_path, 6), *SAMPLED, output=tmp_path / "whole")
    first = generated(saved_model, instructions(tmp_path, 4), *SAMPLED)
    # As an editor on Windows leaves it.
    text = "\r\n".join(json.dumps(row) for row in first if row["row"] != 1)
    (tmp_path / "out.jsonl").write_text(text, encoding="utf-8-sig")
    encoded.clear()
    assert generated(saved_model, instructions(tmp_path, 6), *SAMPLED) == whole
    assert encoded == [whole[row]["prompt"] for row in (1, 4, 5)]


def test_a_change_is_refused_by_its_line_and_nothing_is_lost(saved_model, tmp_path):
    data, output = instructions(tmp_path, 5), tmp_path / "out.jsonl"
    generated(saved_model, data, *SAMPLED)
    rows, written = read(data), output.read_bytes()
    for column, what in (("instruction", "its prompt"), ("id", "'id'")):
        write(data, [*rows[:3], rows[3] | {column: "new"}, rows[4]])
        assert f"in.jsonl, line 4: {what} has changed" in generate(saved_model, data, *SAMPLED)
    assert "out.jsonl, line 5 answers a row" in generate(
        saved_model, write(data, rows[:4]), *SAMPLED
    )
    write(data, rows)
    for flag, value in (("--seed", 1), ("--n", 2), ("--system", "a"), ("--dtype", "float16")):
        assert f"{flag[2:]} was " in generate(saved_model, data, *SAMPLED, flag, value)
    assert "command was None" in batch(saved_model, tmp_path, [request("a", prompt="a")])
    with FileLock(f"{output}.lock"):
        assert "another job" in generate(saved_model, data, *SAMPLED)
    assert output.read_bytes() == written
    output.write_bytes(written.replace(b"}\n", b"\n", 1))
    assert "out.jsonl, line 1 is damaged" in generate(saved_model, data, *SAMPLED)


def test_a_finished_job_is_left_as_it_is(saved_model, tmp_path):
    folder = shutil.copytree(saved_model, tmp_path / "model")
    generated(folder, data := instructions(tmp_path, 3))
    shutil.rmtree(folder)
    written = (tmp_path / "out.jsonl").stat().st_mtime_ns
    assert len(generated(folder, data)) == 3 and names_in(tmp_path) == FILES
    assert (tmp_path / "out.jsonl").stat().st_mtime_ns == written


def test_neighbours_are_neither_read_nor_deleted(saved_model, tmp_path):
    data = instructions(tmp_path, 3)
    for name in ("a.jsonl.part2", "a.jsonl.draft"):
        generated(saved_model, data, "--temperature", 2, output=tmp_path / name)
    write(tmp_path / "a.jsonl.part1", ["notes"])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    rows = generated(saved_model, data, output=tmp_path / "a.jsonl")
    assert rows == generated(saved_model, data) and all(p.read_bytes() == before[p] for p in before)
    write(tmp_path / "uv.lock", ["a file of another tool"])
    for name, message in [
        ("a.jsonl.lock", "jobs use names like"),
        ("a.jsonl.settings.json", "jobs use names like"),
        ("uv", "is in the way"),
        ("in.jsonl", "over its input"),
        ("a.jsonl.part1", "exists, but not"),
        (".", "must be a file"),
    ]:
        assert message in generate(saved_model, data, output=tmp_path / name)
    assert all(path.read_bytes() == before[path] for path in before)


def test_the_output_keeps_its_links_and_its_mode(saved_model, tmp_path):
    (tmp_path / "disk").mkdir()
    (real := tmp_path / "disk/real.jsonl").touch(0o600)
    (link := tmp_path / "out.jsonl").symlink_to(real)
    os.link(real, tmp_path / "hard")
    generated(saved_model, data := instructions(tmp_path, 4))
    whole = real.read_bytes()
    real.write_bytes(whole.split(b"\n", 1)[1])  # so the merge has a line to move
    generated(saved_model, data)
    assert link.is_symlink() and (tmp_path / "hard").read_bytes() == real.read_bytes() == whole
    assert {path.stat().st_mode & 0o777 for path in real.parent.iterdir()} == {0o600}
    with FileLock(f"{real}.lock"):
        assert "another job" in generate(saved_model, data)


def run_until(lines, job, sign=signal.SIGKILL):
    """In a child, which gets the signal at that line of the code that touches files.

    Returns how many lines it ran, or None if it did not come to the end.
    """
    if torch.accelerator.is_available():
        pytest.skip("a child of fork cannot use the device")
    watched = tuple(
        f"{PACKAGE}/data/{name}.py" for name in ("files", "results", "answering", "parquet")
    )
    out, into = os.pipe()
    if child := os.fork():
        os.close(into)
        os.waitpid(child, 0)
        with open(out) as told:
            return int(told.read() or 0) or None
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if (count := count + (event == "line")) == lines and event == "line":
            os.kill(os.getpid(), sign)
        return trace if frame.f_code.co_filename in watched else None

    try:
        torch.set_num_threads(1)  # OpenMP's threads do not outlive a fork
        sys.settrace(trace)
        if job() is None:
            os.write(into, str(count).encode())
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["generate", "batch"])
def test_a_cut_off_answer_stays_until_its_successor_is_stored(
    saved_model, tmp_path, kind, pytestconfig
):
    def job(folder, budget):
        flags = "--max-new-tokens", budget
        if kind == "batch":
            requests = [request(str(i), prompt="ab" * i, temperature=0) for i in range(1, 6)]
            return batch(saved_model, folder, requests, *flags)
        return generate(saved_model, instructions(folder, 5), *flags)

    def stored(folder):
        """The whole lines of the output and of its parts, without the mark."""
        paths = [folder / "out.jsonl", *folder.glob("*.parts/*.part")]
        lines = [line for path in paths for line in path.read_bytes().splitlines(keepends=True)]
        return [json.loads(line) | {OUTDATED: None} for line in lines if line.endswith(b"\n")]

    for name, budget in (("small", 2), ("large", 6)):
        (tmp_path / name).mkdir()
        assert job(tmp_path / name, budget) is None
    pairs = list(zip(stored(tmp_path / "small"), stored(tmp_path / "large"), strict=True))
    assert sum(old != new for old, new in pairs) >= 3
    counted = shutil.copytree(tmp_path / "small", tmp_path / "counted")
    total, trials = (
        run_until(0, lambda: job(counted, 6)),
        60 if pytestconfig.getoption("everything") else 4,
    )
    for trial in range(1, trials + 1):
        folder = shutil.copytree(tmp_path / "small", tmp_path / str(trial))
        assert run_until(total * trial // (trials + 1), partial(job, folder, 6)) is None
        assert all(old in stored(folder) or new in stored(folder) for old, new in pairs)
        assert job(folder, 6) is None
        assert (folder / "out.jsonl").read_bytes() == (tmp_path / "large/out.jsonl").read_bytes()


def test_a_cut_off_answer_outlasts_a_successor_that_fails(
    saved_model, tmp_path, monkeypatch, capsys
):
    def fail(*_):
        raise ValueError("not now")

    data = instructions(tmp_path, 3)
    small = generated(saved_model, data, "--max-new-tokens", 1)
    with monkeypatch.context() as patched:
        patched.setattr(Frontend, "encode", fail)
        assert generated(saved_model, data) == [line | {OUTDATED: True} for line in small]
    printed = capsys.readouterr()
    assert "3 failed" in printed.out and "line 1: not now" in printed.err
    assert "other settings" in generate(saved_model, data, "--max-new-tokens", 1)
    assert generated(saved_model, data) == generated(saved_model, data, output=tmp_path / "b.jsonl")


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["generate", "batch"])
def test_kill_9_at_seeded_lines(saved_model, tmp_path, kind, pytestconfig):
    requests = [request(str(i), prompt="ab" * i, n=2, max_tokens=7 - i) for i in range(1, 6)]

    def job(folder):
        folder.mkdir(exist_ok=True)
        if kind == "batch":
            return batch(saved_model, folder, [*requests, "{", requests[0]])
        return generate(saved_model, instructions(folder, 5), *SAMPLED, "--n", 2)

    assert job(whole := tmp_path / "whole") is None
    total, draw = run_until(0, lambda: job(tmp_path / "counted")), random.Random(0)
    for trial in range(100 if pytestconfig.getoption("everything") else 4):
        folder = tmp_path / str(trial)
        # Half of the first kills fall in the merge.
        first = draw.randrange(1, total) if trial % 2 else total - draw.randrange(1, 120)
        assert run_until(first, lambda folder=folder: job(folder)) is None
        run_until(draw.randrange(1, total), lambda folder=folder: job(folder))
        assert job(folder) is None and names_in(folder) == names_in(whole)
        assert (folder / "out.jsonl").read_bytes() == (whole / "out.jsonl").read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_leaves_no_lock(saved_model, tmp_path):
    data = instructions(tmp_path, 60)
    total = run_until(0, lambda: generate(saved_model, data, output=tmp_path / "a/whole.jsonl"))
    shutil.rmtree(tmp_path / "a")
    assert run_until(total // 2, lambda: generate(saved_model, data), signal.SIGTERM) is None
    assert names_in(tmp_path) == FILES


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "batch"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, kind):
    """Through the check and the merge. The model is left out, and each line says that it failed."""

    def answer(work, model, tasks, output, total, position):
        for task in tasks:
            output.write(driver.as_line(work.failure(task, task.keys[0], ValueError("none"))))
        output.write(b"\n")  # which takes a merge to remove
        return driver.Throughput()

    monkeypatch.setattr(driver, "answer", answer)
    (tmp_path / "model").mkdir()
    monkeypatch.setattr("hf_cb.data.generate_job.GenerateJob.check", lambda *_: False)
    monkeypatch.setattr("hf_cb.data.batch_job.BatchJob.check", lambda *_: False)
    peaks, text = [], "word " * 200
    for count in (300, 300, 3000):
        data, output = tmp_path / f"in.{kind}", tmp_path / f"{len(peaks)}.jsonl"
        rows = [{"instruction": text}] * count
        requests = [request(str(i), prompt=text) for i in range(count)]
        forms = {"csv": ["instruction", *[text] * count], "batch": requests}
        write(data, forms.get(kind, rows))
        flags = ("batch", "--input") if kind == "batch" else ("generate", "--data")
        tracemalloc.start()
        assert command(*flags, data, "--output", output, "--model", tmp_path / "model") is None
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(read(output)) == count
    assert peaks[2] < 1.2 * peaks[1]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_format_1_opens_whole(stored):
    before = (stored / "job-v1.jsonl").read_bytes()
    data = write(stored / "in.jsonl", read(stored / "job-v1.jsonl"))
    flags = "--column", "prompt", "--max-new-tokens", 12
    assert generate(REAL_MODEL, data, *flags, output="job-v1.jsonl") is None
    assert (stored / "job-v1.jsonl").read_bytes() == before


def test_a_half_done_job_of_format_1_resumes(stored, encoded):
    """It was killed on two processes. The whole file is from the same release."""
    for name in ("part2", "part2.settings.json", "draft", "lock"):
        (stored / f"job-v1-half.jsonl.{name}").touch()
    flags = "--max-new-tokens", 8, "--temperature", 0.8
    assert generate(REAL_MODEL, "job-v1-input.jsonl", *flags, output="job-v1-half.jsonl") is None
    assert (stored / "job-v1-half.jsonl").read_bytes() == (
        stored / "job-v1-whole.jsonl"
    ).read_bytes()
    left = {path.name.partition("jsonl.")[2] for path in stored.glob("job-v1-half.jsonl.*")}
    assert len(encoded) == 6 and left == {"settings.json", "part2", "part2.settings.json"}
    assert (
        json.loads((stored / "job-v1-half.jsonl.settings.json").read_text())["format_version"] == 3
    )


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", ["job", "batch"])
def test_formats_2_and_3_resume(stored, encoded, kind, version):
    """Both have the same input."""
    output = stored / f"{kind}-v{version}.jsonl"
    whole = output.read_bytes()
    output.write_bytes(whole.split(b"\n", 1)[1])
    flags = "--column messages --keep id --n 2 --max-new-tokens 4 --system".split()
    own = ["batch", "--input"] if kind == "batch" else ["generate", *flags, "Be brief.", "--data"]
    assert (
        command(*own, f"{kind}-v2-input.jsonl", "--output", output, "--model", REAL_MODEL) is None
    )
    assert output.read_bytes() == whole and encoded == ["Name a fruit."]


def test_a_newer_format_is_refused(stored):
    write(stored / "job-v1.jsonl.settings.json", [{"format_version": 4}])
    assert "newer hf-cb" in generate("none", "job-v1-input.jsonl", output="job-v1.jsonl")
