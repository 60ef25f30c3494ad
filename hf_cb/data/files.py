"""The names of a job's files, and its lock.

Process 0 appends to the output itself. Everything else that a running job needs is in a folder of
its own, so that it cannot collide with a user's file.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.checks import require
from .text import COMPRESSED

_SETTINGS, _LOCK, _FOLDER = ".settings.json", ".lock", ".parts"


class JobFiles:
    """The paths of a job's output, its settings and its working folder."""

    def __init__(self, path: Path) -> None:
        # A Parquet `table` is made from the JSONL at the end. Older jobs wrote JSONL under such a name.
        self.table: Path | None = None
        if path.suffix.lower() == ".parquet" and not any(
            _beside(one, _SETTINGS).exists() for one in (path, path.resolve())
        ):
            self.table, path = path.resolve(), _beside(path, ".jsonl")
        self.name = str(path)  # for messages
        self.output = Path(os.path.realpath(path))
        self.folder = _beside(self.output, _FOLDER)
        self.temporary = self.folder / "draft"
        self.settings = _beside(self.output, _SETTINGS)
        if not self.settings.exists() and _beside(path, _SETTINGS).exists():
            self.settings = _beside(path, _SETTINGS)  # the output was moved, and a link left

    def part(self, process: int) -> Path:
        """Return the file to which a process appends its lines.

        Process 0 appends to the output instead, so the merge uses its part.
        """
        return self.folder / f"{process}.part"

    def share(self, process: int) -> Path:
        """Return the file that holds a process's tasks."""
        return self.folder / f"{process}.share"

    def parts(self) -> list[Path]:
        return sorted(self.folder.glob("*.part"))

    def parts_of_format_1(self, suffix: str = r"\.part\d+") -> list[Path]:
        """Find the parts that a job of format 1 kept beside its output.

        A file that has settings of its own is another job's output, and is left out.
        """
        name = re.compile(re.escape(self.output.name) + suffix)
        found = (path for path in self.output.parent.iterdir() if name.fullmatch(path.name))
        return sorted(path for path in found if not _beside(path, _SETTINGS).exists())

    @contextmanager
    def locked(self, source: str | Path | None) -> Iterator[None]:
        """Hold the job's lock, and afterwards remove the working files that hold no results.

        Raises if another job holds the lock, or if a name would collide with `source`, the input.
        """
        path = _beside(self.output, _LOCK)
        self._check_names(source, path)
        self.output.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(path).acquire(timeout=0)
        except Timeout:
            raise ValueError(f"another job is writing {self.name}") from None
        with lock:
            try:
                self._clear()
                if self.table and self.table.exists():  # its lines are to be no less private
                    self.output.touch(stat.S_IMODE(self.table.stat().st_mode) | 0o600)
                self.folder.mkdir(self._mode | (self._mode & 0o444) >> 2 | 0o700, exist_ok=True)
                yield
            finally:
                self._clear()
                with suppress(OSError):  # Windows does so on release
                    path.unlink()  # while we hold it: whoever has it open will see that it is gone

    def write_settings(self, text: str) -> None:
        """Replace the settings atomically. They get the output's mode, as they may hold a prompt."""
        self.temporary.touch(self._mode | 0o600)
        write_through(self.temporary, [text.encode()])
        shutil.move(self.temporary, self.settings)

    @property
    def _mode(self) -> int:
        return stat.S_IMODE(self.output.stat().st_mode) if self.output.exists() else 0o666

    def _check_names(self, source: str | Path | None, lock: Path) -> None:
        if Path(self.name).exists() and not Path(self.name).is_file():
            raise ValueError(f"the output must be a file, and {self.name} is not")
        if self.output.name.endswith((_SETTINGS, _LOCK, _FOLDER)):
            raise ValueError(f"jobs use names like {self.output.name}; choose another output file")
        if self.output.suffix.lower() in COMPRESSED and not self.settings.exists():
            raise ValueError(
                f"the output cannot be compressed; drop {self.output.suffix}, or write Parquet"
            )
        if self.table:
            require("pyarrow", "datasets", "a Parquet file")
            if self.table.exists() and self.table.stat().st_size and not self.settings.exists():
                raise ValueError(
                    f"{self.table} exists, but not {self.settings.name}; choose another output file"
                )
        for own in (self.output, self.settings, self.table or self.output):
            if source and own.exists() and Path(source).exists() and own.samefile(source):
                raise ValueError(f"the job would write over its input, {source}")
        if lock.exists() and lock.stat().st_size:
            raise ValueError(f"{lock} is in the way of the job's lock; choose another output file")

    def _clear(self) -> None:
        for path in (*self.folder.glob("*.share"), self.temporary):
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()


def write_through(path: Path, content: Iterable[bytes]) -> None:
    """Write the file, and return only when it is on the disk."""
    with path.open("wb") as file:
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path}{suffix}")
