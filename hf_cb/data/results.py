"""The result file of a job: JSONL that survives `kill -9`, beside a record of the settings that made it.

Process 0 appends to the file itself and each other process to a part file. `gather` merges them, in input order.
"""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path
from typing import Any, TextIO

FORMAT_VERSION = 1


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_path = path.with_name(f"{path.name}.settings.json")

    def claim(self, settings: dict[str, Any]) -> None:
        """Start a file, or make sure that the one there came from the same settings."""
        record = json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}))
        if not any(file.stat().st_size for file in self._files()):
            _replace(self.settings_path, [json.dumps(record, indent=2)])
            return
        if not self.settings_path.exists():
            raise ValueError(
                f"{self.path} exists, but not {self.settings_path.name}; choose another output file"
            )
        stored = json.loads(self.settings_path.read_text(encoding="utf-8"))
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise ValueError(f"{self.path} was written by a newer hf-cb; upgrade to resume it")
        changes = [
            f"{k} was {stored.get(k)!r}, now {record.get(k)!r}"
            for k in stored | record
            if stored.get(k) != record.get(k)
        ]
        if changes:
            raise ValueError(
                f"cannot resume {self.path} with other settings ({'; '.join(changes)}); choose another file"
            )

    def read(self) -> dict[int, dict[str, Any]]:
        rows = {}
        for file in self._files():
            with file.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    try:
                        row = json.loads(line) if line.strip() else None
                        if row is not None:
                            rows[row["row"]] = row
                    except (ValueError, KeyError, TypeError):
                        if line.endswith(b"\n"):  # only a last line can have been cut off by a kill
                            raise ValueError(
                                f"{file}, line {number} is damaged; delete it to generate it again"
                            ) from None
        return dict(sorted(rows.items()))

    def gather(self) -> None:
        """Only while no process is writing."""
        _replace(self.path, [json.dumps(row, ensure_ascii=False) for row in self.read().values()])
        for part in self._files()[1:]:
            part.unlink()

    def open(self, process: int) -> TextIO:
        path = self.path.with_name(f"{self.path.name}.part{process}") if process else self.path
        return path.open("a", encoding="utf-8", buffering=1)

    def _files(self) -> list[Path]:
        parts = sorted(self.path.parent.glob(f"{glob.escape(self.path.name)}.part[0-9]*"))
        return [file for file in (self.path, *parts) if file.exists()]


def _replace(path: Path, lines: list[str]) -> None:
    """All or nothing."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
