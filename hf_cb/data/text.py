"""A file's text, a little at a time."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_ROW = 32_000_000  # characters; there is room for a photograph in base64
TOO_LONG = f"a row may take at most {MAX_ROW:,} characters, and this one has more"
FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[ \t]*(?:\w+[ \t]*)?(?:\n|\Z)")  # of Markdown
_CHUNK = 1 << 16
_LINE_END = re.compile(r"\r{1,8}\n|\r")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second are bytes that could not be decoded


@contextmanager
def located(where: str) -> Iterator[None]:
    """Says where a `ValueError` arose."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def chunks(path: Path) -> Iterator[str]:
    """Every line ends in a plain newline. Bad bytes come through, for `check_text` to place."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        text, held = io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), ""
        try:
            while chunk := text.read(_CHUNK):
                chunk = held + chunk
                cut = max(len(chunk.rstrip("\r\x1a")), len(chunk) - 64)
                held = chunk[cut:]
                yield _LINE_END.sub("\n", chunk[:cut])
        except UnicodeError:
            raise ValueError(f"{path} is not whole as {encoding}; save it as UTF-8") from None
        yield _LINE_END.sub("\n", held.rstrip("\x1a"))  # old Windows tools end a file with Ctrl-Z


def lines(path: Path) -> Iterator[str]:
    """One that is too long is cut, but stays too long for `check_text`."""
    start: list[str] = []
    size = 0
    for chunk in chunks(path):
        *whole, rest = chunk.split("\n")
        for end in whole:
            yield "".join(start) + end + "\n"
            start, size = [], 0
        if size <= MAX_ROW:
            start.append(rest)
            size += len(rest)
    if size:
        yield "".join(start)


def check_text(text: str) -> None:
    """For a row as it stands in its file."""
    if found := _NOT_TEXT.search(text):
        hint = " (it has a NUL)" if found[0] == "\0" else ""
        raise ValueError(f"this is not UTF-8 text{hint}; save the file as UTF-8")
    if len(text) > MAX_ROW:
        raise ValueError(TOO_LONG)


def utf8_size(text: str, name: str) -> int:
    """Raises for half of a surrogate pair, which JSON can spell and no tokenizer can read."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has half of a surrogate pair, {text[error.start]!a}, as when an emoji is "
            "cut in two; remove it"
        ) from None
