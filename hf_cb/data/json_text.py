"""A job's JSON, read and written with the `json` library, but with numbers kept as typed.

A float cannot stand for a user's number: `1.10` may be a version, and a long id would be rounded.
"""

from __future__ import annotations

import datetime
import json
import re
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .text import check_size, check_text

MAX_DEPTH = 100
_TOO_DEEP = f"a row may be nested at most {MAX_DEPTH} deep, and this one is deeper"
# `json.dumps` cannot write a number from its digits. They go in as a string that starts with this
# mark, which no user's text has, and lose their quotes afterwards.
_MARK = uuid.uuid4().hex
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


@dataclass(frozen=True)
class TypedNumber:
    """The digits of a number that a float would print in another way."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def __float__(self) -> float:
        return float(self.text)


def _number(text: str) -> float | TypedNumber:
    return value if repr(value := float(text)) == text else TypedNumber(text)


DECODER = json.JSONDecoder(parse_float=_number)


def loads(text: str) -> Any:
    """Parse one value that a user wrote. Raises a `ValueError` that says what is wrong with it."""
    check_text(text)
    check_size(text)
    try:
        value = DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise explained(error) from None
    check_depth(value)
    return value


def from_line(line: bytes) -> Any:
    """Parse a line that `as_line` wrote. No limit applies, since we add fields to a user's row."""
    return DECODER.decode(line.decode())


def dumps(value: object) -> str:
    """Return the value as JSON, with Parquet's dates and decimals, and with null for NaN."""
    text = json.dumps(value, ensure_ascii=False, default=_as_string)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return _MARKED.sub(r"\1", text)


def as_line(value: object) -> bytes:
    """Return the value as a line of JSONL. Half of a surrogate pair is written as its escape."""
    return f"{dumps(value)}\n".encode(errors="backslashreplace")


def with_floats(value: object) -> Any:
    """Return a copy of a parsed value in which each `TypedNumber` is a float, to compute with."""
    return json.loads(json.dumps(value, default=float))


def explained(error: Exception) -> ValueError:
    """Turn an error of the `json` library into one that quotes the text at fault."""
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        place = f"at {near!r}" if near else "at the end of a line"
        return ValueError(f"this is not valid JSON ({error.msg.removesuffix(' at')} {place})")
    return ValueError(_TOO_DEEP if isinstance(error, RecursionError) else str(error))


def check_depth(value: object, room: int = MAX_DEPTH) -> None:
    """Raise if the value is nested so deep that later code could exhaust Python's stack on it."""
    if not isinstance(value, dict | list):
        return
    if not room:
        raise ValueError(_TOO_DEEP)
    for part in value.values() if isinstance(value, dict) else value:
        check_depth(part, room - 1)


def _as_string(value: object) -> str:
    if isinstance(value, TypedNumber | Decimal):
        return f"{_MARK}{value}"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    raise ValueError(f"JSON cannot hold a value of type {type(value).__name__}")
