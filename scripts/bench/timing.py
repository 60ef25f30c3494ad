"""Times one contender. Uses only the standard library, since the peer runs it in an environment of its own."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

# Each row's raw new tokens, or the log-probabilities of its continuation; and the work done.
Outcome = tuple[list[list[Any]], dict[str, Any]]
# Of hf-cb's stats over several calls. The others are the last call's.
_SUMMED = """seconds decode_steps replayed_steps drafted_tokens accepted_tokens computed_tokens
    prefill_tokens reused_tokens trim_count trim_bytes_moved trim_seconds""".split()


class Contender(Protocol):
    def before(self) -> None:
        """Forget all earlier prompts. It is not timed."""

    def run(self, work: dict[str, Any]) -> Outcome:
        """One call, on the fields of a `Workload`."""


def read_task() -> dict[str, Any]:
    """A worker's command line names the file of its task, and then that for its result."""
    task: dict[str, Any] = pickle.loads(Path(sys.argv[1]).read_bytes())
    return task


def write_result(result: dict[str, Any]) -> None:
    Path(sys.argv[2]).write_text(json.dumps(result))


def serve(prepare: Callable[[dict[str, Any]], Contender]) -> None:
    """Do a worker's task."""
    task = read_task()
    contender = prepare(task)
    loaded = _memory("VmRSS")

    def timed(work: dict[str, Any]) -> tuple[float, Outcome]:
        contender.before()
        started = time.perf_counter()
        outcome = in_calls(contender.run, work, task["eos"])
        return time.perf_counter() - started, outcome

    warm_up = [timed(task["warm_up"])[0] for _ in range(task["warmup"])]
    with contextlib.suppress(OSError):
        # Restarts the peak, so that loading does not set it.
        Path("/proc/self/clear_refs").write_text("5")
    runs = [timed(task["work"]) for _ in range(task["iterations"])]
    tokens, details = runs[-1][1]
    result = {
        "warm_up_seconds": warm_up,
        "seconds": [run[0] for run in runs],
        "peak_memory_bytes": peak_memory(),
        "loaded_memory_bytes": loaded,
    }
    write_result(result | details | {"tokens": tokens})


def in_calls(
    run: Callable[[dict[str, Any]], Outcome], work: dict[str, Any], eos: set[int]
) -> Outcome:
    """Makes the calls of a workload. A conversation's row is all that follows its first prompt."""
    if work["apart"]:
        pairs = zip(work["prompts"], work["budgets"], strict=True)
        calls = [run(work | {"prompts": [p], "budgets": [budget]}) for p, budget in pairs]
        rows = [row for (row,), _ in calls]
    elif work["replies"]:
        calls, rows = [], [[] for _ in work["prompts"]]
        for replies in [*zip(*work["replies"], strict=True), [[]] * len(rows)]:
            prompts = [prompt + row for prompt, row in zip(work["prompts"], rows, strict=True)]
            calls.append(run(work | {"prompts": prompts}))
            for row, raw, budget, reply in zip(
                rows, calls[-1][0], work["budgets"], replies, strict=True
            ):
                length = next((i for i, token in enumerate(raw, 1) if token in eos), budget)
                row += raw[: min(length, budget)] + reply
    else:
        return run(work)
    details = [details for _, details in calls]
    totals = {"computed_tokens": sum(one["computed_tokens"] for one in details)}
    if "stats" in details[-1]:
        sums = {name: sum(one["stats"].get(name, 0) for one in details) for name in _SUMMED}
        return rows, details[-1] | totals | {"stats": details[-1]["stats"] | sums}
    return rows, details[-1] | totals


def peak_memory() -> int:
    return _memory("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def _memory(field: str) -> int | None:
    with contextlib.suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024
    return None
