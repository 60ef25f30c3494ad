"""Measures the GPU figures of docs/performance.md, on random weights and tokens, so that nothing is downloaded."""

from __future__ import annotations

import argparse
import gc
import json
import os
import time
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bench import contenders, report
from bench.gpu_cases import CASES, Case, workload
from bench.models import load_model
from bench.setups import SETUPS
from bench.worker import synchronize

# Each is a contender and its HF_CB_ACCELERATORS. Time runs out for the last ones first.
RUNS = {
    "hf-cb": ("hf-cb", ""),
    "padded": ("padded", "off"),
    "hf-cb no-fusion": ("hf-cb", "no-fusion,no-bursts"),
}
GRPO = "grpo"


def measure(model: Any, contender: str, case: Case, scale: float) -> dict[str, Any]:
    """Every call has new tokens, so that no cache of prefixes carries anything over."""
    is_ours, is_cuda = contender == "hf-cb", model.device.type == "cuda"
    warm_ups, seconds = 1 + is_ours, []
    for seed in range(warm_ups + 1):
        work = workload(case.work, model.config.vocab_size, seed, scale)
        work.options.update(
            {"drafts": False} if is_ours else {}
        )  # random weights repeat themselves
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        synchronize(model.device)
        started = time.perf_counter()
        tokens, details = contenders.CONTENDERS[contender](model, None, work, None)
        synchronize(model.device)
        seconds.append(time.perf_counter() - started)
    useful = sum(min(len(row), budget) for row, budget in zip(tokens, work.budgets, strict=True))
    return details | {
        "warm_up_seconds": seconds,
        "seconds": seconds[-1:],
        "latency_seconds": seconds[-1],
        "useful_tokens": useful,
        "useful_tokens_per_second": useful / seconds[-1],
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if is_cuda else 0,
        "reserved_memory_bytes": torch.cuda.max_memory_reserved() if is_cuda else 0,
        "agreement": None,
    }


def _model(case: Case, arguments: argparse.Namespace) -> Any:
    name = arguments.model or f"random:{case.model}"
    model = load_model(name, arguments.dtype or case.dtype, arguments.device)
    model.generation_config.eos_token_id = None
    return SETUPS[case.setup](model).model if case.setup else model


def run_cases(label: str, arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    contender, words = RUNS[label]
    model_for = lru_cache(1)(lambda case: _model(case, arguments))
    for name in (name for name in arguments.cases if name != GRPO):
        if (
            not (contender == "hf-cb" or CASES[name].has_stock)
            or time.monotonic() > arguments.deadline
        ):
            continue
        case, header = CASES[name], report.header(arguments.device)
        settings = case._asdict() | {"device": arguments.device, "scale": arguments.scale}
        result = results.setdefault(name, header | {"settings": settings, "contenders": {}})
        try:
            with patch.dict(os.environ, HF_CB_ACCELERATORS=words):
                model = model_for(case._replace(work="", has_stock=False))
                measured = measure(model, contender, case, arguments.scale)
        except Exception as error:  # the others still count
            measured = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
        result["contenders"][label], model = measured, None
        print(name, label, measured.get("error") or measured["warm_up_seconds"], flush=True)
        _write(arguments.output / f"gpu-{name}.json", result)
        gc.collect()
        torch.cuda.empty_cache()


def run_grpo(label: str, arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    if GRPO in arguments.cases and find_spec("trl") and time.monotonic() < arguments.deadline:
        from bench.grpo_step import seconds_of_a_step

        contender, words = RUNS[label]
        with patch.dict(os.environ, HF_CB_ACCELERATORS=words):
            model = _model(Case(GRPO), arguments)
            results[label] = seconds_of_a_step(model, contender == "hf-cb", arguments.scale)
        _write(arguments.output / f"gpu-{GRPO}.json", results)


def _write(path: Path, result: dict[str, Any]) -> None:
    path.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*CASES, GRPO], default=[*CASES, GRPO])
    add("--contenders", nargs="+", choices=RUNS, default=list(RUNS))
    add("--model", help="a folder, in the place of each case's own")
    add("--dtype", help="likewise")
    add("--device", default="cuda")
    add("--scale", type=float, default=1.0, help="of all counts and lengths")
    add("--seconds", type=float, default=300, help="no case starts after this")
    add("--output", type=Path, default=Path("build/gpu"))
    arguments = parser.parse_args()
    arguments.deadline = time.monotonic() + arguments.seconds
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, which slows stock

    results: dict[str, Any] = {}
    steps: dict[str, Any] = {}
    for label in arguments.contenders:
        run_cases(label, arguments, results)
        run_grpo(label, arguments, steps)
    for name, result in results.items():
        print(f"\n{name}\n{report.table(result)}")
    for label, seconds in steps.items():
        print(
            f"{GRPO}, {label}:", ", ".join(f"{part} {own:.1f} s" for part, own in seconds.items())
        )
    if missing := [
        name for name in arguments.cases if not (name in results or (name == GRPO and steps))
    ]:
        print("Not run, for lack of time or of TRL:", ", ".join(missing))
    runs = [pair for result in results.values() for pair in result["contenders"].items()]
    return next((run["error"] for label, run in runs if "hf-cb" in label and "error" in run), None)


if __name__ == "__main__":
    raise SystemExit(main())
