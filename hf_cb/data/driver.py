"""Runs a job of any kind and size: check, share out, generate, merge."""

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
from .processes import JobProcesses
from .results import JobResults


class _Assignment(NamedTuple):
    """What the main process tells the others."""

    files: JobFiles
    lines: list[int]  # for each process to make
    kept: int  # from earlier runs
    has_images: bool
    num_beams: int | None


def run(
    job: FileJob, model: JobModel, output: Path, source: str | Path | None = None
) -> JobSummary | None:
    """None in all processes but the main one. Only that reads `source`, the input."""
    processes = JobProcesses()
    with ExitStack() as stack:
        plan: _Assignment | Exception | None = None
        if processes.index == 0:
            try:
                files = JobFiles(output)
                stack.enter_context(files.locked(source))
                results = stack.enter_context(JobResults(files, job))
                plan = _prepare(job, model, files, results, processes.count)
            except (ValueError, OSError, ImportError) as error:
                plan = error
        plan = processes.gather(plan)[0]
        if not isinstance(plan, _Assignment):
            if plan and processes.local_index == 0:  # once on each machine
                raise plan
            return None
        tokens, seconds = zip(
            *processes.gather(_generate(job, model, plan, processes)), strict=True
        )
        if processes.index:
            return None
        return results.end()._replace(
            kept=plan.kept, throughput=Throughput(sum(tokens), max(seconds))
        )


def _prepare(
    job: FileJob, model: JobModel, files: JobFiles, results: JobResults, processes: int
) -> _Assignment:
    """Each task goes to the process that has least so far.

    They are written out, so what runs is what was checked, whatever becomes of the input.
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
    has_work = any(lines)
    has_images = has_work and job.check(model)
    results.check_checkpoint(checkpoint_digests(model.name, may_download=has_work), has_work)
    results.begin()
    return _Assignment(files, lines, kept, has_images, model.num_beams)


def _generate(
    job: FileJob, model: JobModel, plan: _Assignment, processes: JobProcesses
) -> Throughput:
    files, process = plan.files, processes.index
    if not plan.lines[process]:
        return Throughput()
    if not files.share(process).exists():
        raise ValueError(f"process {process} cannot see {files.folder}; all must share that folder")
    with (files.part(process) if process else files.output).open("ab") as output:
        model.device, model.has_images, model.num_beams = (
            processes.device(),
            plan.has_images,
            plan.num_beams,
        )
        tasks = _tasks(files.share(process))
        return answer(job, model, tasks, output, plan.lines[process], processes.local_index)


def _tasks(path: Path) -> Iterator[Task]:
    with path.open("rb") as lines:
        yield from (Task(*from_line(line)) for line in lines)
