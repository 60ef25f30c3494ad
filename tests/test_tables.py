"""Files as people save them."""

import json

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
    "clean.jsonl": JSONL.encode(),
    "messy.jsonl": JSONL.replace("\n", "\r\n\r\n")
    .replace("question", "Question")
    .encode("utf-8-sig"),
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
