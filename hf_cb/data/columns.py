"""The cells of a row, found whatever the case and spacing of a column's name."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any

from ..core.chat import JsonObject
from ..core.checks import utf8_size
from .json_text import TypedNumber


@lru_cache(maxsize=4096)
def plain_name(column: object) -> str:
    """Return the form in which column names are compared."""
    return re.sub(r"[\s_-]+", "_", str(column).strip().lstrip("\ufeff").casefold())


def is_blank(value: object) -> bool:
    """Tell whether a cell is empty. NaN counts, since pandas writes it for an empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def key_of(row: JsonObject, column: str) -> str | None:
    """Return the row's own spelling of the column's name, or None if it has no such column."""
    if column in row:
        return column
    keys = [key for key in row if plain_name(key) == plain_name(column)]
    if len(keys) > 1:
        raise ValueError(
            f"both {keys[0]!r} and {keys[1]!r} could be the column {column!r}; rename one"
        )
    return keys[0] if keys else None


def cell(row: JsonObject, column: str, may_be_empty: bool = False) -> Any:
    """Return the row's value for a column. Raises if the column is missing."""
    if (key := key_of(row, column)) is None:
        raise ValueError(f"there is no column {column!r}, only {', '.join(map(repr, row)):.400}")
    if is_blank(row[key]) and not may_be_empty:
        raise ValueError(f"{column!r} is empty; fill it in or remove the row")
    return row[key]


def as_text(value: object, column: str) -> str:
    """Return a cell as text. Raises for a list or an object."""
    if isinstance(value, TypedNumber):
        return str(float(value))
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{column!r} must be text, not a {type(value).__name__}")
    if not isinstance(value, str):
        return "" if is_blank(value) else str(value)
    utf8_size(value, repr(column))
    return value
