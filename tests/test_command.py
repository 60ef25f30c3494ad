"""The `hf-cb` command as a program, and what an install must bring."""

import ast
import configparser
import re
import shlex
import socket
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from helpers import PACKAGE, REAL_MODEL
from jobs import batch, command, generate, instructions, read, request, user, write
from programs import ROOT
from texts import save_chat_model

from hf_cb.commands import serve
from hf_cb.core import checks

# As pip writes it.
SCRIPT = "import sys\nfrom hf_cb.__main__ import main\nsys.exit(main())\n"


def run(*arguments, folder):
    """Returns the process, and the packages that it imported."""
    line = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-X", "importtime", *map(str, arguments)]
    process = subprocess.run(line, capture_output=True, text=True, cwd=folder)
    return process, set(re.findall(r"\| +(\w+)", process.stderr))


@pytest.mark.parametrize("start", ["hf-cb", "-m hf_cb", "-u -mhf_cb"])
def test_help_and_a_bad_row_need_no_torch(tmp_path, start):
    (tmp_path / "hf-cb").write_text(SCRIPT)
    for name in ("", "generate", "batch", "serve", "warm-up"):
        process, imported = run(*f"{start} {name} --help".split(), folder=tmp_path)
        assert process.returncode == 0 and process.stdout.startswith(f"usage: hf-cb {name}")
        assert "hf_cb" in imported and not imported & {"torch", "transformers", "numpy"}
    data = write(tmp_path / "in.jsonl", ["{"])
    process, imported = run(*start.split(), "generate", "--data", data, folder=tmp_path)
    said = [line for line in process.stderr.splitlines() if not line.startswith("import time")]
    assert process.returncode == 1 and "torch" not in imported and len(said) == 1
    assert said[0].startswith(f"hf-cb generate: {data}, line 1: this is not valid JSON")


@pytest.mark.slow
def test_a_users_package_that_runs_with_m_still_gets_the_strategy(tmp_path):
    (tmp_path / "mine").mkdir()
    write(tmp_path / "mine/__init__.py", ["import hf_cb"])
    check = "print('trimmable_static' in configuration_utils.ALL_CACHE_IMPLEMENTATIONS)"
    lines = ["from transformers.generation import configuration_utils", check]
    write(tmp_path / "mine/__main__.py", lines)
    assert run("-m", "mine", "-m", "hf_cb", folder=tmp_path)[0].stdout == "True\n"


def test_any_fault_is_one_line(saved_model, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("the device\nis lost")

    monkeypatch.setattr("hf_cb.data.model.JobModel.generator", fail)
    said = generate(saved_model, instructions(tmp_path, 1))
    assert said == "hf-cb generate: RuntimeError: the device is lost"


def test_a_missing_extra_is_named_and_plain_jobs_need_none(saved_model, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    monkeypatch.delitem(sys.modules, "accelerate", raising=False)
    data, as_json = instructions(tmp_path, 1), {"response_format": {"type": "json_object"}}
    (tmp_path / "in.parquet").touch()
    for extra, said in [
        ("datasets", generate("none", tmp_path / "in.parquet")),
        ("datasets", generate("none", tmp_path)),
        ("json", generate("none", data, "--json-schema", "{}")),
        ("json", batch("none", tmp_path, [request("a", messages=user("a"), **as_json)])),
        ("images", generate("none", data, "--image-column", "id")),
    ]:
        assert said.endswith(f"pip install 'hf-cb[{extra}]'")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert "needs accelerate" in generate("none", data)


def test_every_package_that_we_import_is_declared():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = [text for name, text in setup["options.extras_require"].items() if name != "dev"]
    text = "\n".join([setup["options"]["install_requires"], *lists])
    declared, imported = set(re.findall(r"^\w+", text.replace("-", "_"), re.MULTILINE)), set()
    for path in Path(PACKAGE).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {name.name.partition(".")[0] for name in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    homes = packages_distributions()
    needed = {
        homes[name][0].lower().replace("-", "_") for name in imported - sys.stdlib_module_names
    }
    assert "torch" in needed and needed - declared == set()


@pytest.mark.parametrize("page", ["README.md", "docs/dataset-jobs.md", "docs/batch-files.md"])
def test_the_manuals_commands(page, tmp_path, monkeypatch):
    """Those whose input the page shows."""
    monkeypatch.chdir(tmp_path)
    model = save_chat_model(tmp_path / "model")
    text = (ROOT / page).read_text(encoding="utf-8").replace("\\\n", "").replace(REAL_MODEL, model)
    for content, name in re.findall(r"^echo '(.*)' >>? (\S+)$", text, re.MULTILINE):
        with open(name, "a", encoding="utf-8") as file:
            print(content, file=file)
    lines = [
        shlex.split(line, comments=True) for line in re.findall(r"^hf-cb (.*)", text, re.MULTILINE)
    ]
    lines = [line for line in lines if any(Path(word).is_file() for word in line if len(word) < 99)]
    for line in lines:
        assert command(*line, "--model", model, "--max-new-tokens", 4) is None
        assert not any(row.get("error") for row in read(Path(line[line.index("--output") + 1])))
    assert lines


def test_serve_reports_its_address_its_key_and_its_load_until_it_is_stopped(
    tmp_path, capsys, monkeypatch
):
    model, printed = save_chat_model(tmp_path), []

    def between_reports(_):
        printed.extend(capsys.readouterr().out.splitlines())
        if len(printed) > 2:
            raise KeyboardInterrupt
        client = openai.OpenAI(base_url=printed[0].split()[-1], api_key=printed[1].split()[-1])
        done = client.chat.completions.create(model=model, messages=user("Hi"), temperature=0)
        assert done.usage.completion_tokens == 20

    monkeypatch.setattr(serve, "time", SimpleNamespace(sleep=between_reports))
    assert command("serve", "--model", model, "--port", 0, "--max-new-tokens", 20) is None
    assert printed[0].startswith(f"serving {model} at http://127.0.0.1:")
    assert re.fullmatch(r"[01] choices open, 2 tokens/s", printed[2])


def test_serve_checks_its_flags_before_it_loads_the_model(monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)
    flags = "serve", "--model", "missing"
    assert "must listen on loopback" in command(*flags, "--host", "0.0.0.0", "--no-api-key")
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    assert "pip install 'hf-cb[serve]'" in command(*flags)
