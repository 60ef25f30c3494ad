"""JSON in and out, within limits, and with numbers as they were typed."""

from __future__ import annotations

import datetime
import json
import math
import re
import uuid
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from .text import FENCE, MAX_ROW, TOO_LONG, check_text, chunks

JsonObject = dict[str, Any]
MAX_DEPTH = 100
_TOO_DEEP = f"a row may be nested at most {MAX_DEPTH} deep, and this one is deeper"
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_WORD = 16  # an error this near the end of what has been read may be for want of more


class Typed(float):
    """A number that remembers its digits: `1.10` is a version, and not every id fits a float."""

    def __init__(self, text: str) -> None:
        self.text = text


_DECODER = json.JSONDecoder(parse_float=Typed)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def loads(text: str) -> Any:
    """For one value that a user wrote."""
    check_text(text)
    try:
        return _shallow(_DECODER.decode(text), text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _explained(error) from None


def loads_own(line: bytes) -> Any:
    """For what `dumps` made, which may pass the limits by what we have added."""
    return _DECODER.decode(line.decode())


def dumps(value: object) -> str:
    """As `json.dumps`, and for what a Parquet file holds. JSON has no NaN, so that is null."""
    if isinstance(value, dict):
        pairs = (f"{_ENCODER.encode(str(key))}: {dumps(one)}" for key, one in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(dumps, value))}]"
    if isinstance(value, Typed):
        return value.text
    if isinstance(value, float | Decimal):
        return str(value) if math.isfinite(value) else "null"
    if isinstance(value, datetime.date | datetime.time):
        return f'"{value.isoformat()}"'
    if isinstance(value, uuid.UUID):
        return f'"{value}"'
    if isinstance(value, str | int | None):
        return _ENCODER.encode(value)
    raise ValueError(f"JSON cannot hold a value of type {type(value).__name__}")


def as_line(value: object) -> bytes:
    """Half of a surrogate pair goes out as the escape that it came in as."""
    return f"{dumps(value)}\n".encode(errors="backslashreplace")


def json_rows(path: Path) -> Iterator[tuple[str, JsonObject]]:
    """Objects, each on any number of lines, one after another or in arrays."""
    stream = _Stream(path)
    while first := stream.peek():
        if first == "[":
            yield from _array(stream)
        elif not stream.skip_fence():
            yield stream.row()


def _array(stream: _Stream) -> Iterator[tuple[str, JsonObject]]:
    stream.take("[")
    count = 0
    while not stream.take("]"):
        if count and not stream.take(","):
            raise stream.fault(f"this is not valid JSON (item {count} needs ',' or ']' after it)")
        count += 1
        where, row = stream.row()
        yield f"{where}, item {count}", row


class _Stream:
    """Holds little more than the current row, even if the whole file is one line."""

    def __init__(self, path: Path) -> None:
        self._path, self._chunks = path, chunks(path)
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, if there is one."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if len(self._text) - self._at > 80 or not self._read_more():  # a fence fits in that
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        is_there = self.peek() == mark
        self._at += is_there
        return is_there

    def skip_fence(self) -> bool:
        if fence := FENCE.match(self._text, self._at):
            self._move(fence.end())
        return bool(fence)

    def row(self) -> tuple[str, JsonObject]:
        self.peek()
        while (found := self._decode()) is None:
            pass
        (row, end), where = found, f"line {self._line}"
        if not isinstance(row, dict):
            raise self.fault(f"a row must be a JSON object, not {row!r:.40}")
        self._move(end)
        return where, row

    def fault(self, why: object) -> ValueError:
        return ValueError(f"{self._path}, line {self._line}: {why}")

    def _decode(self) -> tuple[Any, int] | None:
        """None if more had to be read first."""
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
            check_text(source := self._text[self._at : end])
            return _shallow(value, source), end
        except json.JSONDecodeError as error:
            is_cut = "Unterminated" in error.msg or len(self._text) - error.pos < _LONGEST_WORD
            if is_cut and len(self._text) - self._at > MAX_ROW:
                raise self.fault(TOO_LONG) from None
            if is_cut and self._read_more():
                return None
            try:
                check_text(self._text[self._at : error.pos + _LONGEST_WORD])
            except ValueError as cause:
                raise self.fault(cause) from None
            raise self.fault(_explained(error)) from None
        except (ValueError, RecursionError) as error:
            raise self.fault(_explained(error)) from None

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that a long row is not parsed over and over."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        self._text, self._at = "".join(parts), 0
        return added > 0


def _explained(error: Exception) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        place = f"at {near!r}" if near else "at the end of a line"
        return ValueError(f"this is not valid JSON ({error.msg.removesuffix(' at')} {place})")
    return ValueError(_TOO_DEEP if isinstance(error, RecursionError) else str(error))


def _shallow(value: Any, source: str) -> Any:
    if source.count("[") + source.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (one.values() if isinstance(one, dict) else one for one in level if _nests(one))
        level = [part for group in groups for part in group]
    if any(map(_nests, level)):
        raise ValueError(_TOO_DEEP)
    return value


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
