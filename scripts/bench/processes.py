"""Runs a contender in a process of its own."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .workloads import Workload

PEERS = ("baseline", "openvino", "ctranslate2")  # contenders that have an option of their own
# Stock code on a CPU compiles nothing, so a short call warms it as well as a long one.
STOCK_WARM_UP_ROWS = 2
_FROM_CHECKOUT = """import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("bench.worker", run_name="__main__")"""


def measure(
    name: str, work: Workload, arguments: argparse.Namespace, vocabulary: int, eos: set[int]
) -> dict[str, Any]:
    """The worker's result, or `{"error": ...}`. A set-up follows the name, as in `hf-cb+lora`."""
    name, _, setup = name.partition("+")
    warm_up = work.for_warming_up(vocabulary)
    if name not in ("hf-cb", *PEERS) and arguments.device == "cpu":
        warm_up = warm_up.take(list(range(min(STOCK_WARM_UP_ROWS, len(warm_up.prompts)))))
    shared = ("model", "dtype", "device", "batch_size", "seed", "warmup", "iterations")
    task = {key: getattr(arguments, key) for key in shared} | {"threads": torch.get_num_threads()}
    task |= {"contender": "hf-cb" if name == "baseline" else name, "eos": eos, "setup": setup}
    python = arguments.openvino if name == "openvino" else sys.executable
    worker = "bench.grpo_worker" if arguments.workload == "grpo" else "bench.worker"
    start = ["-m", f"bench.{name}_worker" if name in ("openvino", "ctranslate2") else worker]
    if name == "baseline":  # it must come before the current folder, and so before PYTHONPATH
        start = ["-c", _FROM_CHECKOUT, str(arguments.baseline.resolve())]
    search = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search))}
    with tempfile.TemporaryDirectory() as folder:
        given, returned = Path(folder, "task.pickle"), Path(folder, "result.json")
        given.write_bytes(pickle.dumps(task | {"work": vars(work), "warm_up": vars(warm_up)}))
        process = subprocess.run(
            [python, *start, given, returned], env=environment, capture_output=True, text=True
        )
        if process.returncode:
            lines = process.stderr.strip().splitlines()
            return {"error": lines[-1] if lines else f"exit status {process.returncode}"}
        result: dict[str, Any] = json.loads(returned.read_text())
    return result | {"latency_seconds": median(result["seconds"])}
