"""The driver of a job: it checks the input, shares out the tasks, generates, and merges."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .answering import answer
from .checkpoint import checkpoint_digests
from .file_job import FileJob, JobSummary, Task, Throughput
from .files import JobFiles
from .json_text import as_line, from_line
from .model import JobModel
from .parquet import write_parquet
from .processes import JobProcesses
from .results import JobResults


class _Assignment(NamedTuple):
    """What the main process tells the others once the input is checked."""

    files: JobFiles
    lines: list[int]  # how many each process must write
    kept: int  # how many lines earlier runs had finished
    has_images: bool
    num_beams: int | None


def run(
    job: FileJob, model: JobModel, output: Path, source: str | Path | None = None
) -> JobSummary | None:
    """Run or resume the job. Returns its summary in the main process, and None in the others.

    `source` is the input's path, which the job must not write over. Only the main process reads it.
    """
    processes = JobProcesses()
    job.settings |= model.settings
    if model.device:
        processes.device(model.device)  # a wrong one raises before the input is read
    with ExitStack() as stack:
        assignment: _Assignment | Exception | None = None
        if processes.index == 0:
            try:
                files = JobFiles(output)
                stack.enter_context(files.locked(source))
                results = stack.enter_context(JobResults(files, job))
                assignment = _prepare(job, model, files, results, processes.count)
            except (ValueError, OSError, ImportError) as error:
                assignment = error
        assignment = processes.gather(assignment)[0]
        if not isinstance(assignment, _Assignment):
            if assignment and processes.local_index == 0:  # once on each machine
                raise assignment
            return None
        tokens, seconds = zip(
            *processes.gather(_generate(job, model, assignment, processes)), strict=True
        )
        if processes.index:
            return None
        summary = results.end()
        if files.table:
            write_parquet(files.output, files.table, files.temporary)
        return summary._replace(
            kept=assignment.kept, throughput=Throughput(sum(tokens), max(seconds))
        )


def _prepare(
    job: FileJob, model: JobModel, files: JobFiles, results: JobResults, processes: int
) -> _Assignment:
    """Check every task, and give each unfinished one to the process that has least work so far.

    The tasks are written to files, so what runs is what was checked, even if the input changes.
    """
    results.read()
    lines, kept, loads = [0] * processes, 0, [(0, process) for process in range(processes)]
    with ExitStack() as stack:
        shares = [stack.enter_context(files.share(i).open("wb")) for i in range(processes)]
        for task in job.tasks():
            left = results.left_of(task)
            kept += len(task.keys) - len(left)
            if left:
                load, process = loads[0]
                heapq.heapreplace(loads, (load + task.cost * len(left), process))
                shares[process].write(as_line(task._replace(keys=left)))
                lines[process] += len(left)
    results.check_none_is_lost()
    if results.predates_beams:
        model.num_beams = 1
    if results.has_larger_budget and kept and model.beams > 1:
        raise ValueError(
            f"cannot resume {files.name} with a larger --max-new-tokens, since that can change "
            "every answer of a beam search; choose another file"
        )
    has_work = any(lines)
    if has_work:
        model.has_images = job.has_images
        job.check(model)
    results.check_checkpoint(checkpoint_digests(model.name, has_work, model.revision), has_work)
    results.begin()
    return _Assignment(files, lines, kept, model.has_images, model.num_beams)


def _generate(
    job: FileJob, model: JobModel, assignment: _Assignment, processes: JobProcesses
) -> Throughput:
    files, process = assignment.files, processes.index
    if not assignment.lines[process]:
        return Throughput()
    if not files.share(process).exists():
        raise ValueError(f"process {process} cannot see {files.folder}; all must share that folder")
    with (files.part(process) if process else files.output).open("ab") as output:
        model.device = processes.device(model.device)
        model.has_images, model.num_beams = assignment.has_images, assignment.num_beams
        tasks = _tasks(files.share(process))
        return answer(job, model, tasks, output, assignment.lines[process], processes.local_index)


def _tasks(path: Path) -> Iterator[Task]:
    with path.open("rb") as lines:
        yield from (Task(*from_line(line)) for line in lines)
