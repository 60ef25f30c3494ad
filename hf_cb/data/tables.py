"""Reads text columns from a Hub dataset or a local file, as people really save them."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

Located = tuple[str, dict[str, Any]]  # where a row is, for messages, and the row
TITLE_LINES = 20  # how far down a header may be
_FILE_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_rows(
    source: str | Path,
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    config: str | None = None,
    split: str = "train",
    limit: int | None = None,
) -> list[dict[str, str]]:
    """The named columns of each row. Blank rows are skipped; an `optional` column may be absent or empty.

    `source` is a JSONL, CSV or Parquet file, or else the id of a Hub dataset, with its `config` and `split`.
    """
    path = Path(source)
    kind = path.suffix.lower()
    if kind in _FILE_TYPES and not path.is_file():
        raise ValueError(f"there is no file {path}")
    if kind in (".jsonl", ".ndjson", ".json"):
        found = _json_rows(path)
    elif kind in (".csv", ".tsv"):
        found = _csv_rows(path, columns)
    elif kind == ".parquet":
        found = _parquet_rows(path)
    elif path.is_file():
        raise ValueError(
            f"cannot tell the format of {path}; its name must end in {', '.join(_FILE_TYPES)}"
        )
    else:
        from datasets import load_dataset

        found = _numbered(load_dataset(str(source), config, split=split))
    filled = ((where, row) for where, row in found if not all(map(_is_blank, row.values())))
    rows = [
        _pick(f"{source}, {where}", row, columns, optional) for where, row in islice(filled, limit)
    ]
    if not rows:
        raise ValueError(f"{source} has no rows")
    return rows


def _name(column: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(column).strip().lstrip("\ufeff").casefold())


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _pick(
    where: str, row: dict[str, Any], columns: Sequence[str], optional: Sequence[str]
) -> dict[str, str]:
    picked = {}
    for column in (*columns, *optional):
        keys = [column] if column in row else [key for key in row if _name(key) == _name(column)]
        if len(keys) > 1:
            raise ValueError(
                f"{where}: both {keys[0]!r} and {keys[1]!r} could be the column {column!r}; rename one"
            )
        if not keys and column in columns:
            raise ValueError(
                f"{where}: there is no column {column!r}, only {', '.join(map(repr, row))}"
            )
        value = row[keys[0]] if keys else None
        if _is_blank(value) and column in columns:
            raise ValueError(f"{where}: {column!r} is empty; fill it in or remove the row")
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{where}: {column!r} must be text, not a {type(value).__name__}")
        picked[column] = "" if value is None else str(value)
    return picked


def _numbered(rows: Iterable[dict[str, Any]]) -> Iterator[Located]:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(
            next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip(
        "\x1a"
    )  # old Windows tools end a file with Ctrl-Z


def _json_rows(path: Path) -> Iterator[Located]:
    """One object after another, each on any number of lines, or one array of them."""
    text, decoder, space, at, line = (
        _text(path),
        json.JSONDecoder(),
        re.compile(r"[\s\ufeff]*"),
        0,
        1,
    )
    counted = 0
    while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({error.msg})") from None
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise ValueError(
                    f"{path}, line {line}: a row must be a JSON object, not {row!r:.40}"
                )
            yield f"line {line}", row


def _parquet_rows(path: Path) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    try:
        yield from _numbered(
            row for batch in parquet.ParquetFile(path).iter_batches() for row in batch.to_pylist()
        )
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _csv_rows(path: Path, columns: Sequence[str]) -> Iterator[Located]:
    """The delimiter is the first under which some line names the columns and every row below it fits."""
    text, problems = _text(path), []
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    for delimiter in ",;\t|":
        try:
            if (rows := _parse_csv(text, delimiter, columns)) is not None:
                return iter(rows)
        except ValueError as error:
            problems.append(f"{path}, {error}")
    first = text.strip().partition("\n")[0][:80]
    raise ValueError(
        problems[0]
        if problems
        else f"{path} has no header with {list(columns)}; it starts {first!r}"
    )


def _parse_csv(text: str, delimiter: str, columns: Sequence[str]) -> list[Located] | None:
    lines = io.StringIO(text).readlines()
    heads = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        for line in lines[:TITLE_LINES]
    ]
    top = next(
        (i for i, cells in enumerate(heads) if {*map(_name, columns)} <= {*map(_name, cells)}), None
    )
    if top is None:
        return None
    header = heads[top]
    if twice := [column for column in columns if [*map(_name, header)].count(_name(column)) > 1]:
        raise ValueError(f"line {top + 1}: there are two columns named {twice[0]!r}; rename one")
    spaced = f"{delimiter} " in lines[top]  # as in `a, b`: the space then belongs to the delimiter
    reader = csv.reader(lines[top + 1 :], delimiter=delimiter, strict=True, skipinitialspace=spaced)
    rows, where = [], f"line {top + 2}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{where}: {len(cells)} cells under {len(header)} columns; quote text with {delimiter!r}"
                )
            if cells != header:  # files that were joined repeat it
                rows.append((where, dict.fromkeys(header) | dict(zip(header, cells, strict=False))))
            where = f"line {top + 2 + reader.line_num}"
    except csv.Error as error:
        raise ValueError(f"{where}: its quotes do not pair up ({error})") from None
    return rows
