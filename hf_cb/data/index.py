"""This module records where each line of a job's output is, and in what order the lines belong.

It uses SQLite on disk, so memory does not grow with the job.
"""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .file_job import LineStatus

_TABLES = """
CREATE TABLE lines (key TEXT PRIMARY KEY, reason, error, file, number, start, size) WITHOUT ROWID;
CREATE TABLE wanted (key TEXT UNIQUE, place);
"""
_LOCATION = "file, number, start, size"
_IN_ORDER = "FROM wanted CROSS JOIN lines USING (key) WHERE {} ORDER BY wanted.rowid"


class LineLocation(NamedTuple):
    """This record says where a line is, in one of a job's files."""

    file: int
    number: int  # of the line
    start: int  # in bytes, as is the size
    size: int


def scratch_database(tables: str) -> sqlite3.Connection:
    """Open a database with these tables, in a temporary file that not even `kill -9` leaves."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; {tables}")
    return database


class LineIndex:
    """This class matches the lines that a job has written with the lines that its input wants."""

    def __init__(self) -> None:
        self._database = scratch_database(_TABLES)
        self._run = self._database.execute

    def close(self) -> None:
        self._database.close()

    def forget_lines(self) -> None:
        self._run("DELETE FROM lines")

    def add(self, status: LineStatus, location: LineLocation) -> None:
        """Record a line. Of two lines with one key, the first that did not fail counts."""
        if self.finished(status.key) is None:
            error = status.error and status.error.encode(errors="backslashreplace").decode()
            values = status.key, status.reason, error, *location
            self._run("REPLACE INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def want(self, key: str, where: str) -> None:
        self._run("INSERT INTO wanted VALUES (?, ?)", (key, where.encode(errors="replace")))

    def finished(self, key: str) -> LineLocation | None:
        return self._location("key = ?", key)

    def any_finished(self) -> LineLocation | None:
        return self._location("TRUE")

    def any_unwanted(self) -> LineLocation | None:
        return self._location("key NOT IN (SELECT key FROM wanted) ORDER BY file, number")

    def locations(self, with_failures: bool) -> Iterator[LineLocation]:
        which = "TRUE" if with_failures else "reason != 'error'"
        return (
            LineLocation(*found)
            for found in self._run(f"SELECT {_LOCATION} {_IN_ORDER.format(which)}")
        )

    def reasons(self) -> Counter[str]:
        return Counter(dict(self._run("SELECT reason, COUNT(*) FROM lines GROUP BY reason")))

    def first_error(self) -> str | None:
        query = "SELECT place, error " + _IN_ORDER.format("reason = 'error'")
        found = self._run(query).fetchone()
        if not found:
            return None
        place, error = found[0].decode(), found[1]
        line = place.rpartition(", ")[2]  # with which the error may begin already
        return f"{place}: {error.removeprefix(f'{line}: ')}"

    def first_missing(self) -> str | None:
        query = "SELECT place FROM wanted WHERE key NOT IN (SELECT key FROM lines)"
        found = self._run(query).fetchone()
        return found[0].decode() if found else None

    def _location(self, condition: str, *values: str) -> LineLocation | None:
        query = f"SELECT {_LOCATION} FROM lines WHERE reason != 'error' AND {condition} LIMIT 1"
        found = self._run(query, values).fetchone()
        return LineLocation(*found) if found else None
