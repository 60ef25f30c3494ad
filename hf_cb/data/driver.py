"""Runs a job of any kind and size: check, share out, generate, merge."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from .answering import answer
from .checkpoint import checkpoint_digests
from .files import Files
from .json_text import as_line, loads_own
from .model import Model
from .processes import Processes
from .results import Results
from .work import Effort, Summary, Task, Work


class _Plan(NamedTuple):
    """What the main process tells the others."""

    files: Files
    lines: list[int]  # for each process to make
    kept: int  # from earlier runs
    sees: bool
    num_beams: int | None


def run(work: Work, model: Model, output: Path, source: str | Path | None = None) -> Summary | None:
    """None in all processes but the main one. Only that reads `source`, the input."""
    processes = Processes()
    with ExitStack() as stack:
        plan: _Plan | Exception | None = None
        if processes.index == 0:
            try:
                files = Files(output)
                stack.enter_context(files.locked(source))
                results = stack.enter_context(Results(files, work))
                plan = _prepare(work, model, files, results, processes.count)
            except (ValueError, OSError, ImportError) as error:
                plan = error
        plan = processes.gather(plan)[0]
        if not isinstance(plan, _Plan):
            if plan and processes.local_index == 0:  # once on each machine
                raise plan
            return None
        tokens, seconds = zip(
            *processes.gather(_generate(work, model, plan, processes)), strict=True
        )
        if processes.index:
            return None
        return results.end()._replace(kept=plan.kept, effort=Effort(sum(tokens), max(seconds)))


def _prepare(work: Work, model: Model, files: Files, results: Results, processes: int) -> _Plan:
    """Each task goes to the process that has least so far.

    They are written out, so what runs is what was checked, whatever becomes of the input.
    """
    results.read()
    lines, kept, loads = [0] * processes, 0, [(0, process) for process in range(processes)]
    with ExitStack() as stack:
        shares = [stack.enter_context(files.share(i).open("wb")) for i in range(processes)]
        for task in work.tasks():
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
    sees = has_work and work.check(model)
    results.check_checkpoint(checkpoint_digests(model.name, may_download=has_work), has_work)
    results.begin()
    return _Plan(files, lines, kept, sees, model.num_beams)


def _generate(work: Work, model: Model, plan: _Plan, processes: Processes) -> Effort:
    files, process = plan.files, processes.index
    if not plan.lines[process]:
        return Effort()
    if not files.share(process).exists():
        raise ValueError(f"process {process} cannot see {files.folder}; all must share that folder")
    with (files.part(process) if process else files.output).open("ab") as output:
        model.device, model.sees, model.num_beams = processes.device(), plan.sees, plan.num_beams
        tasks = _tasks(files.share(process))
        return answer(work, model, tasks, output, plan.lines[process], processes.local_index)


def _tasks(path: Path) -> Iterator[Task]:
    with path.open("rb") as lines:
        yield from (Task(*loads_own(line)) for line in lines)
