"""The commands' flags for models and sampling, their file formats, and their answers under real templates."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import sys
from functools import partial

import pyarrow
import pytest
from families import TEMPLATES, TOOLS, family, model_for, parser_of, tokens_of
from helpers import REAL_MODEL
from jobs import (
    batch,
    checkpoint,
    command,
    generate,
    generated,
    instructions,
    names_in,
    read,
    request,
    responses,
    user,
    write,
)
from openai.types.chat import ChatCompletion
from programs import ROOT
from pyarrow import parquet
from test_resume import run_until
from texts import byte_level, save_chat_model, text_model

import hf_cb
from hf_cb.data import job_parser, run_job
from hf_cb.decoding import noise_key

CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def scripted(folder, name, text, after="assistant\n"):
    """Save a model that says the text, with the chat template and no response template."""
    tokenizer = family(name)
    tokenizer.response_template = None
    start, tokens = tokens_of(after, tokenizer), tokens_of(after + text, tokenizer)
    bias = [[tokens[:end], 50.0 + end] for end in range(len(start) + 1, len(tokens) + 1)]
    return checkpoint(folder / "model", model_for(tokenizer), tokenizer, sequence_bias=bias)


def messages(model, folder, *bodies, flags=()):
    common = {"messages": user("Hi"), "temperature": 0, "max_tokens": 99}
    lines = responses(
        model, folder, [request(str(i), **common | b) for i, b in enumerate(bodies)], *flags
    )
    assert [line["error"] for line in lines] == [None] * len(bodies)
    return [
        ChatCompletion.model_validate(line["response"]["body"], strict=True).choices[0]
        for line in lines
    ]


def test_a_batch_file_keeps_thoughts_calls_and_content_apart(tmp_path):
    model = scripted(tmp_path, "qwen3", f"<think>\n\n</think>\n\n{CALL} on<|im_end|>")
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "note_time"}}],
    }
    label, stopped, cut, narrowed, text, late = messages(
        model,
        tmp_path,
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}},
        {"tools": TOOLS, "stop": "</tool_call>"},
        {"tools": TOOLS, "max_tokens": 50},
        {
            "tools": TOOLS,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
            "parallel_tool_calls": False,
        },
        {"stop": ['"arg']},
        {"stop": ['"'], "min_tokens": 12},
    )
    assert label.message.content == "7"
    assert stopped.finish_reason == "tool_calls" and stopped.message.content is None
    assert json.loads(stopped.message.tool_calls[0].function.arguments) == {"text": "a"}
    assert (cut.finish_reason, cut.message.tool_calls, cut.message.content) == (
        "length",
        None,
        None,
    )
    assert narrowed.message.tool_calls[0].function.name == "note_time"
    assert text.message.content == CALL.partition('"arg')[0]
    assert late.message.content == '<tool_call>\n{"name'


def test_a_continued_message_in_a_batch_file(tmp_path):
    model = scripted(tmp_path, "qwen3", " late.<|im_end|>", after="It is")
    begun = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    (choice,) = messages(
        model, tmp_path, {"messages": begun, "continue_final_message": True, "tools": TOOLS}
    )
    assert choice.message.content == " late."


def test_our_own_call_runs_as_history_under_mistral(tmp_path):
    tokenizer = family("mistral_nemo")
    model = checkpoint(tmp_path / "model", model_for(tokenizer), tokenizer)
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "note_time"}}}
    (first,) = messages(model, tmp_path, named)
    (call,) = first.message.tool_calls
    chat = [
        *user("Hi"),
        first.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "Noon"},
    ]
    (tmp_path / "next").mkdir()
    (second,) = messages(model, tmp_path / "next", named | {"messages": chat})
    assert len(call.id) == 9 and second.finish_reason == "tool_calls"


@pytest.mark.parametrize("name", ["qwen3_thinking_2507", "gptoss", "olmo3_think"])
def test_with_a_budget_for_thought_every_row_has_a_label(name, tmp_path):
    tokenizer, data = family(name), instructions(tmp_path, 12)
    model = checkpoint(tmp_path / "model", model_for(tokenizer), tokenizer)
    flags = "--choices", "yes", "no", "--logprobs", "--temperature", 2, "--max-new-tokens", 50
    unbounded = generated(model, data, *flags, output=tmp_path / "unbounded.jsonl")
    assert "" in {line["completion"] for line in unbounded}
    for line in generated(model, data, *flags, "--thinking-token-budget", 7):
        assert line["completion"] in line["label_probabilities"] and line["finish_reason"] == "eos"
    body = {"structured_outputs": {"choice": ["yes", "no"]}, "thinking_token_budget": 7}
    (tmp_path / "batch").mkdir()
    assert messages(model, tmp_path / "batch", body)[0].message.content in ("yes", "no")


def test_templates_from_files_and_from_trl(tmp_path, monkeypatch):
    model = scripted(tmp_path, "qwen3", CALL + "<|im_end|>")
    data, flags = instructions(tmp_path, 1), ("--tools", json.dumps(TOOLS), "--max-new-tokens", 80)
    (line,) = generated(model, data, *flags, output=tmp_path / "trl.jsonl")
    assert line["parsed_message"]["tool_calls"][0]["function"]["name"] == "note"

    monkeypatch.setitem(sys.modules, "trl.chat_template_utils", None)
    assert "cannot parse tool calls" in generate(model, data, *flags)
    (model / "chat_template.jinja").unlink()
    chat = tmp_path / "chat.jinja"
    chat.write_text(TEMPLATES["qwen3"], encoding="utf-8-sig", newline="\r\n")
    flags += (
        "--chat-template",
        chat,
        "--response-template",
        write(tmp_path / "r.json", [parser_of("qwen3")]),
    )
    assert generated(model, data, *flags) == [line]
    chat.write_text(TEMPLATES["qwen2_5"])
    assert "chat_template was" in generate(model, data, *flags)


def test_the_flags_for_sampling_are_a_requests_options(folder, tmp_path):
    options = {
        "temperature": 3.0,
        "top_k": 9,
        "min_p": 0.3,
        "repetition_penalty": 1.4,
        "presence_penalty": -1.5,
    }
    generator = hf_cb.ContinuousBatchGenerator(
        text_model(), byte_level(), max_new_tokens=30, do_sample=True, eos_token_id=2
    )

    def answers(lines, **options):
        requests = [
            hf_cb.Request(user(one["prompt"]), seed=noise_key(0, one["row"]), **options)
            for one in lines
        ]
        return [done.text for done in generator.run(requests, ordered=True)]

    flags = [
        part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)
    ]
    lines = generated(
        folder, instructions(tmp_path, 4), *flags, "--max-new-tokens", 30, "--device", "cpu"
    )
    texts = [line["completion"] for line in lines]
    assert texts == answers(lines, **options)
    for off in (
        {"top_k": 0},
        {"min_p": None},
        {"repetition_penalty": None},
        {"presence_penalty": None},
    ):
        assert texts != answers(lines, **options | off)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--top-k 5", "--top-k applies only when sampling"),
        ("--min-p 2 --temperature 1", "--min-p must be from 0 to 1"),
        ("--repetition-penalty 0", "penalty"),
        ("--presence-penalty nan", "finite number"),
        ("--thinking-token-budget 6", "leaves no room"),
        ("--thinking-token-budget -1", "at least 0"),
        ("--thinking-token-budget 3", "no markers for a thought"),
        ("--device goat", "cannot use the device 'goat'"),
        ("--revision main", "is a folder"),
        ("--chat-template none.jinja", "No such file"),
        ("--chat-template in.jsonl", "is no chat template"),
        ("--response-template {}", "--response-template: "),
        ("--output out.jsonl.gz", "cannot be compressed"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(flags, error, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert error in generate(folder, instructions(tmp_path, 1), *flags.split())
    assert names_in(tmp_path) == ["in.jsonl"]


def test_a_revision_is_what_loads(folder, tmp_path, monkeypatch):
    """Two commits of one model lie in a cache of the Hub's, and nothing is downloaded."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache = tmp_path / "hub/models--some--model"
    commits = {"main": shutil.copytree(folder, cache / "snapshots" / ("a" * 40))}
    commits["tuned"] = scripted(tmp_path, "qwen3", "Tuned").rename(cache / "snapshots" / ("b" * 40))
    (cache / "refs").mkdir()
    for name, path in commits.items():
        (cache / "refs" / name).write_text(path.name)
    data = instructions(tmp_path, 2)
    lines = generated("some/model", data, "--revision", "tuned")
    assert lines == generated(commits["tuned"], data, output=tmp_path / "folder.jsonl")
    stored = [
        json.loads(path.read_text())["checkpoint"] for path in tmp_path.glob("*.settings.json")
    ]
    assert stored[0] == stored[1] and "revision was 'tuned'" in generate("some/model", data)


@pytest.mark.parametrize("suffix", ["gz", "BZ2", "xz", "zst"])
def test_compressed_input(suffix, folder, tmp_path):
    zstd = partial(pyarrow.compress, codec="zstd", asbytes=True)
    compress = {"gz": gzip.compress, "BZ2": bz2.compress, "xz": lzma.compress, "zst": zstd}[suffix]
    plain, data = instructions(tmp_path, 3), tmp_path / f"in.jsonl.{suffix}"
    whole = generated(folder, plain, output=tmp_path / "plain.jsonl")
    for damaged in (compress(plain.read_bytes())[:-12], plain.read_bytes()):
        data.write_bytes(damaged)
        assert f"cannot be read as .{suffix}" in generate(folder, data)
    data.write_bytes(compress(plain.read_text().encode("utf-16")))
    assert generated(folder, data) == whole
    data.write_bytes(compress(json.dumps(request("a", prompt="Hi")).encode()))
    assert command("batch", "--model", folder, "-i", data, "-o", tmp_path / "batch.jsonl") is None
    assert read(tmp_path / "batch.jsonl")[0]["error"] is None


def table_of(path):
    return parquet.read_table(path).to_pylist()


def test_parquet_output_has_the_lines_and_resumes(folder, tmp_path):
    table, flags = tmp_path / "out.parquet", ("--keep", "id", "--top-logprobs", 2, "--limit")
    table.touch(0o600)
    data = instructions(tmp_path, 5)
    for count in (3, 5):
        assert generate(folder, data, *flags, count, output=table) is None
        assert (
            table_of(table) == read(tmp_path / "out.parquet.jsonl")
            and len(table_of(table)) == count
        )
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out.parquet*")} == {0o600}
    arguments = job_parser("").parse_args(
        ["--model", folder, "--output", str(tmp_path / "b.parquet")]
    )
    arguments.max_new_tokens = 2
    assert run_job(arguments, ["Hi"]) == table_of(tmp_path / "b.parquet")
    assert (
        batch(folder, tmp_path, [request("a", prompt="Hi"), request("b")], output="c.parquet")
        is None
    )
    answered, refused = table_of(tmp_path / "c.parquet")
    assert json.loads(answered["response"])["status_code"] == 200 and refused["error"]["line"] == 2


def test_cells_that_no_one_type_holds_are_json(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_cb.data.parquet._ROWS", 2)
    columns = {
        "mixed": ["7", "a", 7],
        "huge": [1, 2, 10**30],
        "truth": [1.5, True, None],
        "empty": [{}, {}, {}],
        "uneven": [{"a": 1}, {"b": 2}, {"a": 3}],
    }
    rows = [
        {"instruction": "Hi", "late": [None, None, "x"][i]} | {n: c[i] for n, c in columns.items()}
        for i in range(3)
    ]
    table = tmp_path / "out.parquet"
    assert (
        generate(
            folder, write(tmp_path / "in.jsonl", rows), "--keep", "late", *columns, output=table
        )
        is None
    )
    found = parquet.read_table(table).to_pydict()
    assert found["late"] == [None, None, "x"]
    for name, cells in columns.items():
        assert repr([cell and json.loads(cell) for cell in found[name]]) == repr(cells)


def test_parquet_output_writes_over_no_other_table(folder, tmp_path):
    data = tmp_path / "in.parquet"
    parquet.write_table(pyarrow.table({"instruction": ["Hi"]}), data)
    other, before = shutil.copy(data, tmp_path / "other.parquet"), data.read_bytes()
    for output in (data, other):
        assert "choose another output file" in generate(folder, data, output=output)
        assert output.read_bytes() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_parquet_output_loses_nothing_to_a_kill(folder, tmp_path):
    data = instructions(tmp_path, 4)

    def job(name, *flags):
        return generate(folder, data, *flags, output=tmp_path / name / "out.parquet")

    assert job("half", "--limit", 2) is job("whole") is None
    half, whole = (table_of(tmp_path / name / "out.parquet") for name in ("half", "whole"))
    shutil.copytree(tmp_path / "half", tmp_path / "count")
    total = run_until(0, partial(job, "count"))
    for line in [*random.Random(0).sample(range(1, total), 3), total - 20]:
        shutil.copytree(tmp_path / "half", tmp_path / str(line))
        assert run_until(line, partial(job, str(line))) is None
        assert table_of(tmp_path / str(line) / "out.parquet") in (half, whole)
        assert job(str(line)) is None and table_of(tmp_path / str(line) / "out.parquet") == whole


def test_a_stored_job_under_a_parquet_name_stays_jsonl(tmp_path):
    stored, output = ROOT / "tests/stored", tmp_path / "answers.parquet"
    whole = (stored / "job-v3.jsonl").read_bytes()
    output.write_bytes(whole.split(b"\n", 1)[1])
    shutil.copy(stored / "job-v3.jsonl.settings.json", f"{output}.settings.json")
    flags = "--column messages --keep id --n 2 --max-new-tokens 4 --system".split()
    assert (
        generate(REAL_MODEL, stored / "job-v2-input.jsonl", *flags, "Be brief.", output=output)
        is None
    )
    assert output.read_bytes() == whole
