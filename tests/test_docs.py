"""The manual's snippets run, and its links and lists are whole."""

import dataclasses
import re
import shlex

import pytest
from helpers import REAL_MODEL
from jobs import read
from programs import ROOT, run_here
from texts import save_chat_model

import hf_cb
from hf_cb.api import options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


def test_readme_on_the_real_model(capsys):
    exec(snippets("README.md", "python")[0], {})
    assert "Paris" in capsys.readouterr().out


NEED_OTHER_MODELS = ("encoders", "images")  # the tests of those models run these pages
WITH_SNIPPETS = [
    page.stem
    for page in PAGES[1:]
    if page.stem not in NEED_OTHER_MODELS and "```python" in page.read_text(encoding="utf-8")
]


EXAMPLES = [
    line
    for page in PAGES
    for block in snippets(page, "sh")
    for line in block.splitlines()
    if line.startswith("python examples/") and "--data" in line
]


@pytest.fixture
def data_files(tmp_path, monkeypatch):
    """Those that the manual names, in the working folder."""
    monkeypatch.chdir(tmp_path)
    row = '{"instruction": "one", "question": "two", "answer": "#### 3", "document": "four", "summary": "five"}\n'
    for name in ("prompts.jsonl", "problems.jsonl", "articles.jsonl"):
        (tmp_path / name).write_text(row * 3)


@pytest.mark.parametrize("page", WITH_SNIPPETS)
def test_snippets_on_a_tiny_model(page, saved_model, tmp_path, data_files):
    if page in (
        "requests",
        "chats",
        "server",
    ):  # they need a chat template, and a tokenizer that spells JSON
        saved_model = save_chat_model(tmp_path / "model")
    names = {}
    for block in snippets(f"docs/{page}.md", "python"):
        exec(block.replace(REAL_MODEL, saved_model), names)
    assert names.keys() - {"__builtins__"}, "no snippet has run"


def test_the_manuals_commands_answer_every_row(saved_model, tmp_path, data_files):
    assert {shlex.split(line)[1] for line in EXAMPLES} == {
        f"examples/{name}.py" for name in ("bulk_generate", "gsm8k", "summarize")
    }
    for number, line in enumerate(EXAMPLES):
        flags = "--model", saved_model, "--max-new-tokens", 4, "--output", f"{number}.jsonl"
        assert run_here(*shlex.split(line)[1:], *flags) is None
        assert [row["tokens"] > 0 for row in read(tmp_path / f"{number}.jsonl")] == [True] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]


def test_the_reference_names_every_option_and_figure():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    names = [
        *options.OURS,
        *options.HONOURED,
        *options.WITHOUT_EFFECT,
        *options.FOR_STOCK,
        *options.STOCK_ARGUMENTS,
    ]
    names += [*(field.name for field in dataclasses.fields(hf_cb.Stats)), *hf_cb.__all__]
    assert set(names) - set(re.findall(r"`(\w+)(?:\(\))?`", text)) == set()
