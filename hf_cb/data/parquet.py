"""A finished job's lines as a Parquet file."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .json_text import as_line, from_line

_ROWS = 1024  # of a row group
_AS_JSON = ("parsed_message", "response")  # their fields differ from line to line


def write_parquet(lines: Path, table: Path, draft: Path) -> None:
    """Replace the table atomically. A column that no one type holds exactly gets each cell as JSON."""
    import pyarrow
    from pyarrow import parquet

    types: dict[str, Any] = {}
    for rows in _batches(lines):
        for name in {name: None for row in rows for name in row}:
            known = None if name in _AS_JSON else types.get(name, pyarrow.null())
            types[name] = known and _type_of([row.get(name) for row in rows], known)
    schema = pyarrow.schema((name, kind or pyarrow.string()) for name, kind in types.items())
    with parquet.ParquetWriter(draft, schema) as writer:
        for rows in _batches(lines):
            for row in rows:
                for name in (name for name in row if not types[name] and row[name] is not None):
                    row[name] = as_line(row[name]).decode().rstrip()
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))
    shutil.copymode(lines, draft)
    shutil.move(draft, table)


def _type_of(cells: list[Any], known: Any) -> Any:
    """Return a type that Parquet can store, for these cells and those of the `known` one, or None."""
    import pyarrow
    from pyarrow import parquet

    try:
        array = pyarrow.array(cells)
        schemas = [pyarrow.schema({"": kind}) for kind in (known, array.type)]
        schema = pyarrow.unify_schemas(schemas)
        parquet.ParquetWriter(pyarrow.BufferOutputStream(), schema).close()
    except (pyarrow.ArrowException, ValueError, OverflowError):
        return None
    # Arrow would turn True into 1.0 among floats, and fill in the fields that an object lacks.
    return schema.types[0] if repr(array.to_pylist()) == repr(cells) else None


def _batches(lines: Path) -> Iterator[list[dict[str, Any]]]:
    with lines.open("rb") as file:
        while rows := [from_line(line) for line in islice(file, _ROWS)]:
            yield rows
