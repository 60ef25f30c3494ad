"""A job's results, as JSONL that survives `kill -9`, beside their settings."""

from __future__ import annotations

import codecs
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from .checkpoint import WEIGHTS
from .file_job import OUTDATED, FileJob, JobSummary, Task
from .files import JobFiles, write_through
from .index import LineIndex, LineLocation
from .json_text import from_line

FORMAT_VERSION = 3
# Stored beside the job's own settings. Only format 1 has the last, a digest of all prompts.
_ABOUT_THE_FILE = ("format_version", "began_in_format", "checkpoint", "prompts")
_MARK = f', "{OUTDATED}": true}}'.encode()  # in place of a line's closing brace


class JobResults(ExitStack):
    """What earlier runs have finished: it is found, checked, and merged with this run's lines.

    Only the main process uses it, while it holds the lock and no other process is writing.
    """

    def __init__(self, files: JobFiles, job: FileJob) -> None:
        super().__init__()
        self._files, self._job = files, job
        self._index, self._readers = LineIndex(), self.enter_context(ExitStack())
        self.callback(self._index.close)
        self._stored: dict[str, Any] = {}
        self._checkpoint: dict[str, str] = {}
        self._first_format = FORMAT_VERSION  # of the run that made the oldest finished line
        self.has_larger_budget = False  # than the last run, so what that cut off is done again
        self._paths: list[Path] = []
        self._open: list[BinaryIO] = []

    def read(self) -> None:
        """Index the lines of earlier runs. Raises if those runs had other settings."""
        files = self._files
        self._stored = self._stored_settings()
        filled = [path for path in self._find_paths() if path.stat().st_size]
        if filled and not self._stored:
            raise ValueError(
                f"{self._name(filled[0])} exists, but not {files.settings.name}; "
                "choose another output file"
            )
        old = {name: value for name, value in self._stored.items() if name not in _ABOUT_THE_FILE}
        new = json.loads(json.dumps(self._job.settings))
        budgets = old.get("max_new_tokens"), new.get("max_new_tokens")
        if isinstance(budgets[0], int) and isinstance(budgets[1], int) and budgets[0] < budgets[1]:
            self.has_larger_budget = old | {"max_new_tokens": budgets[1]} == new
            old["max_new_tokens"] = budgets[1]
        changes = [
            f"{name} was {old.get(name)!r:.60}, now {new.get(name)!r:.60}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        is_alike = old.get("command") == new.get("command")
        if is_alike:
            self._scan(outdates_cut_off=self.has_larger_budget)
        if changes and (self._index.any_finished() if is_alike else filled):
            raise ValueError(
                f"cannot resume {files.name} with other settings ({'; '.join(changes)}); "
                "choose another file"
            )
        if self._index.any_finished():
            self._first_format = self._stored.get("began_in_format", self._stored["format_version"])

    def left_of(self, task: Task) -> list[str]:
        """Return the task's keys that have no line yet. Call it once for each task, in order."""
        left = []
        for key in task.keys:
            self._index.want(key, task.where)
            if (location := self._index.finished(key)) is None:
                left.append(key)
            elif change := self._job.change(task, from_line(self._bytes(location))):
                raise ValueError(
                    f"{task.where}: {change} has changed since it was answered; put it back, delete "
                    f"{self._place(location)} to generate it again, or choose another output file"
                )
        return left

    def check_none_is_lost(self) -> None:
        """Raise if a finished line answers no task. Call it after the last `left_of`."""
        if location := self._index.any_unwanted():
            raise ValueError(
                f"{self._place(location)} answers a {self._job.unit} that the input no longer has; "
                "put it back, delete that line, or choose another output file"
            )

    def check_checkpoint(self, digests: dict[str, str], has_work: bool) -> None:
        """Raise if the model's files are not those that made the finished lines.

        A job that has no work left needs no model, so a missing file is then no error.
        """
        stored = self._stored.get("checkpoint") if self._index.any_finished() else None
        self._checkpoint = stored or (digests if has_work else {})
        name = self._job.settings["model"]
        if not stored:  # older formats have none, and gain them when they next generate
            return
        if has_work and not digests:
            raise ValueError(f"cannot resume {self._files.name}: {name} has no weights to read")
        names = stored | digests if has_work else digests
        if changed := [one for one in names if stored.get(one) != digests.get(one)]:
            what = " and ".join("the weights" if one == WEIGHTS else one for one in changed)
            raise ValueError(
                f"cannot resume {self._files.name}: {what} of the model {name} changed after it "
                "began; put the earlier model back, or choose another output file"
            )

    @property
    def predates_beams(self) -> bool:
        """Whether the job began in format 1 or 2, which used one beam whatever the model asked for."""
        return self._first_format < 3

    def begin(self) -> None:
        """Store this run's settings, and remove the failed lines so that they are generated again.

        What a smaller budget has cut off is marked first, since the new settings no longer tell.
        """
        record = {"format_version": FORMAT_VERSION, **self._job.settings}
        if self._first_format != FORMAT_VERSION:
            record["began_in_format"] = self._first_format
        record["checkpoint"] = self._checkpoint
        self._merge(with_failures=False)
        if self._stored != record:
            if self._is_format_1:
                for draft in self._files.parts_of_format_1(r"\.draft"):
                    draft.unlink()
            self._files.write_settings(json.dumps(record, indent=2) + "\n")
            self._stored = record

    def end(self) -> JobSummary:
        """Merge all lines into the output, in input order. Raises if one is missing."""
        self._scan()
        if where := self._index.first_missing():
            raise ValueError(
                f"{where}: its answer did not reach {self._files.name}; all processes must share "
                "that folder. Run the same command again"
            )
        self._merge(with_failures=True)
        return JobSummary(self._index.reasons(), self._index.first_error())

    @property
    def _is_format_1(self) -> bool:
        return self._stored.get("format_version") == 1

    def _stored_settings(self) -> dict[str, Any]:
        path = self._files.settings
        if not path.exists():
            return {}
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes())
            is_newer = stored["format_version"] > FORMAT_VERSION
            if not is_newer and not isinstance(stored.get("checkpoint", {}), dict):
                raise TypeError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(
                f"{path} is damaged, or is not a job's settings; choose another output file"
            ) from None
        if is_newer:
            raise ValueError(f"{self._files.name} is from a newer hf-cb; upgrade to resume it")
        return stored

    def _find_paths(self) -> list[Path]:
        old = self._files.parts_of_format_1() if self._is_format_1 else []
        return [path for path in (self._files.output, *self._files.parts(), *old) if path.exists()]

    def _scan(self, outdates_cut_off: bool = False) -> None:
        self._index.forget_lines()
        self._paths = self._find_paths()
        self._open = [self._readers.enter_context(path.open("rb")) for path in self._paths]
        for file, lines in enumerate(self._open):
            end = 0
            for number, raw in enumerate(lines, 1):
                # An editor that was used to delete a line may have left its marks.
                start, end, line = end, end + len(raw), raw.removeprefix(codecs.BOM_UTF8).strip()
                location = LineLocation(file, number, start + raw.find(line[:1]), len(line))
                try:
                    if line:
                        status = self._job.status(parsed := from_line(line))
                        is_cut_off = outdates_cut_off and status.reason == "length"
                        is_outdated = is_cut_off or OUTDATED in parsed
                        self._index.add(status, location._replace(is_outdated=is_outdated))
                except (ValueError, LookupError, TypeError, RecursionError):
                    if raw.endswith(b"\n"):  # only a last line can have been cut off by a kill
                        raise ValueError(
                            f"{self._place(location)} is damaged; delete it to generate it again"
                        ) from None

    def _merge(self, with_failures: bool) -> None:
        """Rewrite the output in place, so that its links, mode and owner stay.

        The merged lines are first saved as a part, so a kill in the middle of the copy loses
        nothing.
        """
        output, whole = self._files.output, self._files.part(0)
        is_tidy = self._is_tidy(with_failures)
        if not is_tidy:
            locations = self._index.locations(with_failures)
            write_through(self._files.temporary, map(self._marked_line, locations))
        self._readers.close()
        if not is_tidy:
            self._files.temporary.replace(whole)
            with whole.open("rb") as lines:
                write_through(output, lines)
        for path in self._find_paths()[1:]:
            path.unlink()

    def _is_tidy(self, with_failures: bool) -> bool:
        """Tell whether the output already holds these lines, in order, and nothing else."""
        if self._paths[:1] != [self._files.output]:
            return False
        end = 0
        for location in self._index.locations(with_failures):
            if location.file or location.start != end or location.is_outdated:
                return False
            end += location.size + 1
        self._open[0].seek(max(end - 1, 0))
        return self._open[0].read(2) == (b"\n" if end else b"")

    def _marked_line(self, location: LineLocation) -> bytes:
        line = self._bytes(location)
        needs_mark = location.is_outdated and OUTDATED not in from_line(line)
        return (line[:-1] + _MARK if needs_mark else line) + b"\n"

    def _bytes(self, location: LineLocation) -> bytes:
        self._open[location.file].seek(location.start)
        return self._open[location.file].read(location.size)

    def _place(self, location: LineLocation) -> str:
        return f"{self._name(self._paths[location.file])}, line {location.number}"

    def _name(self, path: Path) -> str:
        return self._files.name if path == self._files.output else str(path)
