"""Files as people save them."""

import csv
import json
import random

import pandas as pd
import pytest

from hf_cb.data import read_rows

ROWS = [
    {"question": 'Café, "two"; lines\nof text', "answer": "12"},
    {"question": "plain", "answer": "007"},
]
CSV = 'question,answer\n"Café, ""two""; lines\nof text",12\nplain,007\n'
SEMICOLONS = 'question;answer\n"Café, ""two""; lines\nof text";12\nplain;007\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

SAME = {
    "clean.csv": CSV.encode(),
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "crlf.CSV": CSV.replace("\n", "\r\n").encode(),
    "semicolons.csv": SEMICOLONS.encode(),
    "hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs.tsv": SEMICOLONS.replace("n;a", "n\ta")
    .replace(";12", "\t12")
    .replace(";007", "\t007")
    .encode(),
    "blank.csv": CSV.replace("plain", "\n,\n  \nplain").encode() + b"\n\n",
    "case.csv": CSV.replace("question,answer", " Question ,ANSWER").encode(),
    "title.csv": f"My questions, March\n\n{CSV}".encode(),
    "trailing.csv": CSV.replace("007", "007,,").encode(),
    "utf32.csv": CSV.encode("utf-32"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "twice-converted.csv": CSV.replace("\n", "\r\r\n").encode() + b"\x1a",
    "joined.csv": CSV.replace("plain", "\ufeffquestion,answer\nplain").encode(),
    "fenced.csv": f"Here it is:\n```csv\n{CSV}```\n\n".encode(),
    "fenced.jsonl": f"```json\n{JSONL}```".encode(),
    "clean.jsonl": JSONL.encode(),
    "messy.jsonl": JSONL.replace("\n", "\r\n\r\n")
    .replace("question", "Question")
    .encode("utf-8-sig"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "joined.jsonl": JSONL.replace("\n", "\ufeff").encode(),
    "mac.csv": CSV.replace("\n", "\r").encode(),
    "array.json": json.dumps(ROWS, indent=1).encode(),
}
AMBIGUOUS = {
    "latin.csv": (CSV.encode("latin-1"), "line 2: this is not UTF-8"),
    "unquoted.csv": (b"question,answer\none, two,3\n", "line 2: 3 cells under 2 columns"),
    "quote.csv": (b'question,answer\n"open,1\nnext,2\n', "line 2: its quotes do not pair up"),
    "empty-cell.csv": (b"question,answer\na,1\n,2\n", "line 3: 'question' is empty"),
    "twice.csv": (b"question,Question,answer\na,b,1\n", "two columns named 'question'"),
    "other.csv": (b"prompt,answer\na,1\n", "no header with"),
    "header.csv": (b"question,answer\n", "no rows"),
    "chatter.csv": (f"```\n{CSV}```\nAnything else?".encode(), "line 6: this Markdown fence"),
    "latin.jsonl": (b"\n" + JSONL.encode("latin-1"), "line 2: this is not UTF-8"),
    "binary.jsonl": (b"\x89PNG\r\n", "line 1: this is not UTF-8"),
    "cut.csv": (CSV.encode("utf-16")[:-1], "not whole as utf-16"),
    "cut.json": (json.dumps(ROWS, indent=1).encode()[:-1], "line 10: this is not valid JSON"),
    "item.json": (json.dumps([*ROWS, {"question": "a"}]).encode(), "json, item 3: there is no"),
    "later.jsonl": (f"{json.dumps(ROWS[0], indent=1)}\n{JSONL}7".encode(), "line 7: a row must be"),
    "half.jsonl": (b'{"question": "\\ud83d", "answer": 1}', "line 1: 'question' has half of a"),
    "cut.jsonl": (JSONL.encode()[:-5], "line 2: this is not valid JSON"),
    "column.jsonl": (b'{"prompt": "a"}', "line 1: there is no column 'question', only 'prompt'"),
    "nested.jsonl": (b'{"question": ["a"], "answer": 1}', "must be text"),
    "fake.parquet": (b"question", "not a readable Parquet"),
    "sheet.xlsx": (b"", "cannot tell the format"),
}


@pytest.mark.parametrize("name", SAME)
def test_gives_the_clean_files_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    assert read_rows(tmp_path / name, ["question", "answer"]) == ROWS


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_names_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(AMBIGUOUS[name][0])
    with pytest.raises(ValueError, match=AMBIGUOUS[name][1]):
        read_rows(tmp_path / name, ["question", "answer"])


def test_parquet_and_a_dataset_repository(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "test.parquet")
    assert read_rows(tmp_path / "test.parquet", ["question", "answer"]) == ROWS
    assert read_rows(tmp_path, ["answer"], optional=["note"], split="test", limit=1) == [
        {"answer": "12", "note": ""}
    ]
    with pytest.raises(ValueError, match="no file"):
        read_rows(tmp_path / "missing.csv", ["question"])


@pytest.mark.parametrize(
    "text", ["```\nq\na, b\nc\n```\n", "~~~csv\nq\na, b\nc\n~~~", "| q |\n|:--|\n| a, b |\n| c |\n"]
)
def test_one_column_in_markdown(tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    assert read_rows(tmp_path / "in.csv", ["q"]) == [{"q": "a, b"}, {"q": "c"}]


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_a_row_past_the_limit(tmp_path, name):
    start = 'q\n"' if name == "in.csv" else '\n{"q": "'
    (tmp_path / name).write_text(start + "a" * 33_000_000 + '"}')
    with pytest.raises(ValueError, match="line 2: a row may take at most 32,000,000"):
        read_rows(tmp_path / name, ["q"])


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives(tmp_path, seed):
    draw = random.Random(seed)
    words = [*'a,;"\\ []{}é🐐\u2028', "\n", "\n```\n", "null"]
    rows = [{"q": "x" + "".join(draw.choices(words, k=draw.randrange(60)))} for _ in range(8)]
    more = [row | {"n": [-1.5e-7, True, None, float("-inf")]} for row in rows]
    encoding, newline = draw.choice(["utf-8", "utf-8-sig", "utf-16"]), draw.choice(["\n", "\r\n"])
    for name in ("in.csv", "in.json", "in.jsonl"):
        with (tmp_path / name).open("w", encoding=encoding, newline=newline) as file:
            if name == "in.csv":
                csv.writer(file, lineterminator="\n").writerows([["q"], *map(dict.values, rows)])
            elif name == "in.json":
                json.dump(more, file, indent=draw.choice([None, 1]), ensure_ascii=seed % 2)
            else:
                file.writelines(f"{json.dumps(row, ensure_ascii=seed % 2)}\n" for row in more)
        assert read_rows(tmp_path / name, ["q"]) == rows
