"""Runs a contender in a process of its own."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .workloads import Workload

STOCK_WARM_UP_ROWS = (
    2  # stock code on a CPU compiles nothing, so a short call warms it as well as a long one
)
_FROM_CHECKOUT = """import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("bench.worker", run_name="__main__")"""


def measure(
    name: str, work: Workload, arguments: argparse.Namespace, vocabulary: int
) -> dict[str, Any]:
    """The worker's result, or `{"error": ...}`."""
    warm_up = work.for_warming_up(vocabulary)
    if name not in ("hf-cb", "baseline", "openvino") and arguments.device == "cpu":
        warm_up = warm_up.take(list(range(min(STOCK_WARM_UP_ROWS, len(work.prompts)))))
    shared = ("model", "dtype", "device", "batch_size", "seed", "warmup", "iterations")
    task = {key: getattr(arguments, key) for key in shared} | {"threads": torch.get_num_threads()}
    task["contender"] = "hf-cb" if name == "baseline" else name
    python, module = (
        (arguments.openvino, "openvino_worker")
        if name == "openvino"
        else (sys.executable, "worker")
    )
    search = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as folder:
        given, returned = Path(folder, "task.json"), Path(folder, "result.json")
        given.write_text(json.dumps(task | {"work": asdict(work), "warm_up": asdict(warm_up)}))
        start = ["-m", f"bench.{module}"]
        if name == "baseline":  # it must come before the current folder, and so before PYTHONPATH
            start = ["-c", _FROM_CHECKOUT, str(arguments.baseline.resolve())]
        command = [python, *start, given, returned]
        process = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True
        )
        if process.returncode:
            return {
                "error": (
                    process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
                )[-1]
            }
        result: dict[str, Any] = json.loads(returned.read_text())
    return result | {"latency_seconds": median(result["seconds"])}
