"""The rows of a JSONL or JSON file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..core.chat import JsonObject
from .json_text import DECODER, check_depth, explained
from .text import FENCE, check_size, checked_lines, located

_BETWEEN_VALUES = re.compile(rf"(?:[\s\ufeff]|{FENCE.pattern})*")


def json_rows(path: Path) -> Iterator[tuple[str, JsonObject]]:
    """Yield each object with its place in the file. The items of an array are rows too."""
    for number, value in _values(path):
        is_array = isinstance(value, list)
        for item, row in enumerate(value if is_array else [value], 1):
            where = f"item {item}" if is_array else f"line {number}"
            with located(f"{path}, {where}"):
                if not isinstance(row, dict):
                    raise ValueError(f"a row must be a JSON object, not {row!r:.40}")
                check_depth(row)
            yield where, row


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each outermost value, with the number of the line on which it starts."""
    lines, text, number = checked_lines(path), "", 1
    # While a value is unfinished, its lines are doubled, so that it is parsed only a few times.
    while more := "".join(islice(lines, text.count("\n") + 1)):
        text, end = text + more, 0
        while True:
            start = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
            number += text.count("\n", end, start)
            if not (found := _value_at(text, start, path, number, may_go_on=True)):
                break
            value, end = found
            yield number, value
            number += text.count("\n", start, end)
        text = text[start:]
    if text:
        _value_at(text, 0, path, number, may_go_on=False)


def _value_at(
    text: str, start: int, path: Path, number: int, may_go_on: bool
) -> tuple[Any, int] | None:
    """Return the value that starts on line `number`, and its end, or None if the text ends first."""
    if start == len(text):
        return None
    is_array = text[start] == "["
    try:
        value, end = DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        place = getattr(error, "pos", start)
        if may_go_on and place == len(text):
            return None
        number += text.count("\n", start, place) if is_array else 0
        raise ValueError(f"{path}, line {number}: {explained(error)}") from None
    if not is_array:
        with located(f"{path}, line {number}"):
            check_size(text[start:end])
    return value, end
