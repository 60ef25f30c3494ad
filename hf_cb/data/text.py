"""The lines of a text file, whatever its compression, its encoding and its line ends."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.checks import require

MAX_ROW = 32_000_000  # characters; there is room for a photograph in base64
TOO_LONG = f"a row may take at most {MAX_ROW:,} characters, and this one has more"
FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[ \t]*(?:\w+[ \t]*)?(?:\n|\Z)")  # of Markdown
_LINE_END = re.compile(r"\r{1,8}\n|\r")
_LINE = re.compile(r".*\n|.+")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second are bytes that could not be decoded


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` before the message of any `ValueError` that the block raises."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _open_zstd(path: Path) -> Any:
    require("pyarrow", "datasets", "a .zst file")
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, "zstd"))


COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def lines(path: Path) -> Iterator[str]:
    """Yield the file's lines with plain newlines. Bad bytes come through, for `check_text` to find."""
    decompress = COMPRESSED.get(path.suffix.lower())
    with decompress(path) if decompress else path.open("rb") as file:
        try:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for line in io.TextIOWrapper(file, encoding, "surrogateescape", newline="\n"):
                # Some Windows tools end a file with Ctrl-Z.
                yield from _LINE.findall(_LINE_END.sub("\n", line.rstrip("\x1a")))
        except UnicodeError:
            raise ValueError(f"{path} is not whole as {encoding}; save it as UTF-8") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} cannot be read as {path.suffix}: {error}") from None


def checked_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, and raise at the first that is not text."""
    for number, line in enumerate(lines(path), 1):
        try:
            check_text(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        yield line


def check_text(text: str) -> None:
    """Raise if text from `lines` has a NUL, or bytes that could not be decoded."""
    if found := _NOT_TEXT.search(text):
        hint = " (it has a NUL)" if found[0] == "\0" else ""
        raise ValueError(f"this is not UTF-8 text{hint}; save the file as UTF-8")


def check_size(row: str) -> None:
    """Raise if a row, as its file spells it, is longer than `MAX_ROW`."""
    if len(row) > MAX_ROW:
        raise ValueError(TOO_LONG)
