"""The rows of a local file or a Hub dataset, one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ..core.chat import JsonObject
from ..core.checks import require
from .columns import as_text, cell, is_blank, key_of
from .csv_rows import csv_rows
from .json_rows import json_rows
from .text import COMPRESSED, located

LocatedRow = tuple[str, JsonObject]  # where a row is, for messages, and the row
_FILE_TYPES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(
    source: str | Path,
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    config: str | None = None,
    split: str = "train",
    limit: int | None = None,
) -> list[dict[str, str]]:
    """Return the named columns of each row, as text. Blank rows are skipped.

    `source` is a JSONL, CSV or Parquet file, or else the id of a Hub dataset, with its `config` and
    `split`. An `optional` column may be absent or empty.
    """
    rows = []
    for where, row in stream_rows(source, columns, config, split, limit):
        with located(where):
            values = {column: cell(row, column) for column in columns}
            values |= {column: row.get(key_of(row, column) or column) for column in optional}
            rows.append({column: as_text(value, column) for column, value in values.items()})
    return rows


def stream_rows(
    source: str | Path, columns: Sequence[str], config: str | None, split: str, limit: int | None
) -> Iterator[LocatedRow]:
    """Yield each row that is not blank, with all its cells. `columns` identify a CSV header."""
    path = Path(source)
    kind = path.suffix.lower()
    kind = Path(path.stem).suffix.lower() if kind in COMPRESSED else kind
    if kind in _FILE_TYPES and not path.is_file():
        raise ValueError(f"there is no file {path}")
    if kind in (".jsonl", ".ndjson", ".json"):
        found = json_rows(path)
    elif kind in (".csv", ".tsv"):
        found = csv_rows(path, columns)
    elif kind == ".parquet":
        found = _numbered(_parquet_rows(path))
    elif path.exists() and not path.is_dir():
        raise ValueError(
            f"cannot tell the format of {path}; its name must end in {', '.join(_FILE_TYPES)}"
        )
    else:
        found = _numbered(_dataset_rows(str(source), config, split))
    filled = ((where, row) for where, row in found if not all(map(is_blank, row.values())))
    where = None
    for where, row in islice(filled, limit):
        yield f"{source}, {where}", row
    if where is None:
        raise ValueError(f"{source} has no rows")


def _numbered(rows: Iterable[JsonObject]) -> Iterator[LocatedRow]:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def _parquet_rows(path: Path) -> Iterator[JsonObject]:
    require("pyarrow", "datasets", "a Parquet file")
    import pyarrow
    from pyarrow import parquet

    try:
        # By default a whole row group is read at once, and pandas writes a million rows as one.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _dataset_rows(name: str, config: str | None, split: str) -> Iterable[JsonObject]:
    require("datasets", "datasets", f"there is no file {name}, and a Hub dataset")
    import datasets

    dataset = datasets.load_dataset(name, config, split=split)
    for feature in dataset.info.features.values():
        feature = getattr(feature, "feature", feature)  # of a list
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            feature.decode = False  # which would open any address that a row names
    rows: Iterable[JsonObject] = dataset
    return rows
