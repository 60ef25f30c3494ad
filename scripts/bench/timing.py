"""Times one contender. Uses only the standard library, since the peer runs it in an environment of its own."""

from __future__ import annotations

import contextlib
import json
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def serve(prepare: Callable[[dict[str, Any]], Any]) -> None:
    """Read a task from the file named first on the command line, and write its result to the second.

    `prepare(task)` returns an object with `before()`, which is not timed, and `run(workload)`.
    """
    task = json.loads(Path(sys.argv[1]).read_text())
    contender = prepare(task)

    def timed(work: dict[str, Any]) -> tuple[float, Any]:
        contender.before()
        started = time.perf_counter()
        outcome = _one_by_one(contender, work) if work["apart"] else contender.run(work)
        return time.perf_counter() - started, outcome

    warm_up = [timed(task["warm_up"])[0] for _ in range(task["warmup"])]
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text(
            "5"
        )  # restarts the peak, so that loading does not set it
    runs = [timed(task["work"]) for _ in range(task["iterations"])]
    tokens, details = runs[-1][1]
    result = {
        "warm_up_seconds": warm_up,
        "seconds": [run[0] for run in runs],
        "peak_memory_bytes": _peak_memory(),
    }
    Path(sys.argv[2]).write_text(json.dumps(result | details | {"tokens": tokens}))


def _one_by_one(contender: Any, work: dict[str, Any]) -> tuple[list[list[int]], dict[str, Any]]:
    """Besides the computed tokens, the details are the last call's."""
    rows = zip(work["prompts"], work["budgets"], strict=True)
    calls = [contender.run(work | {"prompts": [p], "budgets": [budget]}) for p, budget in rows]
    computed = sum(details["computed_tokens"] for _, details in calls)
    return [row for (row,), _ in calls], calls[-1][1] | {"computed_tokens": computed}


def _peak_memory() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS
