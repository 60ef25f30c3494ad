"""An index of where each line of a job's output is, and in what order the lines belong.

It uses SQLite on disk, so memory does not grow with the job.
"""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .file_job import LineStatus

_TABLES = """
CREATE TABLE lines (key TEXT PRIMARY KEY, reason, error, file, number, start, size, is_outdated)
    WITHOUT ROWID;
CREATE TABLE wanted (key TEXT UNIQUE, place);
"""
_LOCATION = "file, number, start, size, is_outdated"
_IN_ORDER = "FROM wanted CROSS JOIN lines USING (key) WHERE {} ORDER BY wanted.rowid"


class LineLocation(NamedTuple):
    """The place of a line, in one of a job's files."""

    file: int
    number: int  # of the line
    start: int  # in bytes, as is the size
    size: int
    is_outdated: bool = False  # a smaller budget has cut it off, and it awaits its successor


def scratch_database(tables: str) -> sqlite3.Connection:
    """Open a database with these tables, in a temporary file that not even `kill -9` leaves."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; {tables}")
    return database


class LineIndex:
    """The lines that a job has written, matched with those that its input wants."""

    def __init__(self) -> None:
        self._database = scratch_database(_TABLES)
        self._run = self._database.execute

    def close(self) -> None:
        self._database.close()

    def forget_lines(self) -> None:
        self._run("DELETE FROM lines")

    def add(self, status: LineStatus, location: LineLocation) -> None:
        """Record a line. Of those with one key, the first that is neither failed nor outdated counts.

        An outdated line outlasts a failed one, and takes on its error.
        """
        error = status.error and status.error.encode(errors="backslashreplace").decode()
        known = self._location("key = ?", status.key)
        if not known or (known.is_outdated and status.reason != "error"):
            values = status.key, status.reason, error, *location
            self._run("REPLACE INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
        elif known.is_outdated:
            self._run("UPDATE lines SET error = ? WHERE key = ?", (error, status.key))

    def want(self, key: str, where: str) -> None:
        self._run("INSERT INTO wanted VALUES (?, ?)", (key, where.encode(errors="replace")))

    def finished(self, key: str) -> LineLocation | None:
        return self._location("key = ? AND NOT is_outdated", key)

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
        query = "SELECT IIF(is_outdated, 'error', reason), COUNT(*) FROM lines GROUP BY 1"
        return Counter(dict(self._run(query)))

    def first_error(self) -> str | None:
        query = "SELECT place, error " + _IN_ORDER.format("error IS NOT NULL")
        found = self._run(query).fetchone()
        if not found:
            return None
        place, error = found[0].decode(), found[1]
        line = place.rpartition(", ")[2]  # with which the error may begin already
        return f"{place}: {error.removeprefix(f'{line}: ')}"

    def first_missing(self) -> str | None:
        query = "SELECT place FROM wanted WHERE key NOT IN (SELECT key FROM lines WHERE {})"
        found = self._run(query.format("NOT is_outdated OR error IS NOT NULL")).fetchone()
        return found[0].decode() if found else None

    def _location(self, condition: str, *values: str) -> LineLocation | None:
        query = f"SELECT {_LOCATION} FROM lines WHERE reason != 'error' AND {condition} LIMIT 1"
        found = self._run(query, values).fetchone()
        return LineLocation(*found) if found else None
