"""The rows of a CSV file, whose delimiter and header are found."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..core.chat import JsonObject
from .columns import plain_name
from .text import FENCE, MAX_ROW, TOO_LONG, checked_lines

TITLE_LINES = 20  # how far down a header may be
_RULE = re.compile(r"[ \t]*\|?(?:[ \t]*:?-+:?[ \t]*\|)+(?:[ \t]*:?-+:?)?\s*")  # of a Markdown table


class _CsvLayout(NamedTuple):
    """The layout of a CSV file."""

    delimiter: str
    top: int  # lines above the header
    header: list[str]
    is_spaced: bool  # as in `a, b`: the space then belongs to the delimiter


def csv_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, JsonObject]]:
    """Return each row with its place in the file.

    The delimiter is the first under which some line names the `columns` and every row fits.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    head, problems = list(islice(checked_lines(path), TITLE_LINES)), []
    for delimiter in ",;\t|":
        try:
            if layout := _layout(path, head, delimiter, columns):
                deque(_rows(path, layout), maxlen=0)
                return _rows(path, layout)
        except ValueError as error:
            problems.append(error)
    first = "".join(head).strip().partition("\n")[0][:80]
    problems.append(ValueError(f"{path} has no header with {list(columns)}; it starts {first!r}"))
    raise problems[0]


def _layout(
    path: Path, head: list[str], delimiter: str, columns: Sequence[str]
) -> _CsvLayout | None:
    for top, line in enumerate(head):
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [*map(plain_name, header)]
        if {*map(plain_name, columns)} <= {*names}:
            if twice := [column for column in columns if names.count(plain_name(column)) > 1]:
                raise ValueError(
                    f"{path}, line {top + 1}: there are two columns named {twice[0]!r}; rename one"
                )
            return _CsvLayout(delimiter, top, header, f"{delimiter} " in line)
    return None


def _rows(path: Path, layout: _CsvLayout) -> Iterator[tuple[str, JsonObject]]:
    header, fence, is_markdown = layout.header, None, False
    for number, source, cells in _records(path, layout):
        where = f"line {number}"
        if FENCE.fullmatch(source):
            fence = fence or where
        elif fence and source.strip():
            raise ValueError(
                f"{path}, {fence}: this Markdown fence has text after it; remove both, "
                "or put it in quotes if it is a cell"
            )
        elif number == layout.top + 2 and layout.delimiter == "|" and _RULE.fullmatch(source):
            is_markdown = True
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, {where}: {len(cells)} cells under {len(header)} columns; "
                f"quote text with {layout.delimiter!r}"
            )
        elif cells != header:  # files that were joined repeat it
            cells = [cell.strip() for cell in cells] if is_markdown else cells
            yield where, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _records(path: Path, layout: _CsvLayout) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the number of each record's first line, its text, and its cells."""
    source: list[str] = []
    number, size = layout.top + 2, 0

    def below_the_header() -> Iterator[str]:
        nonlocal size
        for line in islice(checked_lines(path), layout.top + 1, None):
            if (size := size + len(line)) > MAX_ROW:
                raise ValueError(f"{path}, line {number}: {TOO_LONG}; is a quote left open?")
            # Each of several joined files may have begun with a byte-order mark.
            source.append(line if source else line.removeprefix("\ufeff"))
            yield source[-1]

    reader = csv.reader(
        below_the_header(),
        delimiter=layout.delimiter,
        skipinitialspace=layout.is_spaced,
        strict=True,
    )
    try:
        for cells in reader:
            yield number, "".join(source), cells
            number, size = number + len(source), 0
            source.clear()
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: its quotes do not pair up ({error})") from None
