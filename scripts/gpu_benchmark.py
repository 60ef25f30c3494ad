"""The GPU figures of docs/performance.md, on random weights and tokens, so that nothing is downloaded."""

from __future__ import annotations

import argparse
import gc
import json
import os
import random
import time
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bench import contenders, report
from bench.floor import floor
from bench.models import SHAPES, load_model
from bench.setups import SETUPS
from bench.worker import synchronize
from bench.workloads import Workload

# Name -> contender, HF_CB_ACCELERATORS, and its workloads if not all. The slowest to set up go last.
RUNS: dict[str, tuple[str, str, tuple[str, ...] | None]] = {
    "hf-cb": ("hf-cb", "graphs", None),
    "hf-cb no-graphs": ("hf-cb", "triton", None),
    "hf-cb off": ("hf-cb", "off", None),
    "padded": ("padded", "off", None),
    "generate-batch": ("generate-batch", "off", None),
    "static-cache": ("static-cache", "off", ("single", "mixed")),  # each shape compiles anew
}
NAMES = ("single", "mixed", "rollout", "documents")
# Other set-ups, on which only we and a stock batch run. Name -> workload, model, set-ups and options.
CASES: dict[str, tuple[str, str | None, tuple[str, ...], dict[str, Any]]] = {
    "trainer-lora": ("rollout", None, ("lora", "wrapper"), {}),
    "hybrid": ("mixed", "random:qwen3.5", (), {}),
    "experts": ("mixed", "random:granite-moe", (), {}),
    "drafts": ("single", None, (), {"drafts": True}),
    "beams": ("beams", None, (), {"num_beams": 4}),
}
IN_CASES = ("hf-cb", "hf-cb off", "padded")


def workload(name: str, vocabulary: int, seed: int, scale: float) -> Workload:
    """The same shapes for every seed. Budgets stand in for answers of different lengths."""
    shapes, tokens = random.Random(0), random.Random(seed)

    def scaled(count: float) -> int:
        return max(int(count * scale), 1)

    def prompt(width: float) -> list[int]:
        return [tokens.randrange(vocabulary) for _ in range(scaled(width))]

    def around(median: int, most: int) -> float:
        return min(median * shapes.lognormvariate(0, 0.7), most)

    if name == "single":
        return Workload([prompt(64)], [scaled(128)], {"do_sample": False})
    options: dict[str, Any] = {"do_sample": False}
    if name == "beams":
        prompts = [prompt(around(100, 512)) for _ in range(scaled(32))]
        return Workload(prompts, [scaled(64)] * len(prompts), options)
    if name == "mixed":
        prompts = [prompt(around(100, 512)) for _ in range(scaled(256))]
    elif name == "rollout":
        system = prompt(256)
        prompts = [system + prompt(around(60, 256)) for _ in range(scaled(32))] * 8
        options = {"do_sample": True, "temperature": 0.8, "top_k": 0}
    else:
        prompts = [prompt(around(100, 512)) for _ in range(scaled(30))] + [
            prompt(4000),
            prompt(4000),
        ]
    most = 64 if name == "documents" else 192
    return Workload(prompts, [scaled(around(64, most)) for _ in prompts], options)


def measure(
    model: Any, contender: str, name: str, more: dict[str, Any], arguments: argparse.Namespace
) -> dict[str, Any]:
    """Every call has new tokens, so that no cache of prefixes carries anything over."""
    is_ours, is_cuda = contender == "hf-cb", model.device.type == "cuda"
    warm_ups, timed = (2, 3) if is_ours else (1, 1)
    more = {key: value for key, value in more.items() if is_ours or key != "drafts"}
    seconds = []
    for seed in range(warm_ups + timed):
        work = workload(name, model.config.vocab_size, seed, arguments.scale)
        work.options.update(more)
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        synchronize(model.device)
        started = time.perf_counter()
        size = len(work.prompts) if contender == "static-cache" else None
        tokens, details = contenders.CONTENDERS[contender](model, None, work, size)
        synchronize(model.device)
        seconds.append(time.perf_counter() - started)
    useful = sum(min(len(row), budget) for row, budget in zip(tokens, work.budgets, strict=True))
    latency = sorted(seconds[warm_ups:])[timed // 2]
    return details | {
        "warm_up_seconds": [*seconds[:warm_ups], latency],
        "seconds": seconds[warm_ups:],
        "latency_seconds": latency,
        "useful_tokens": useful,
        "useful_tokens_per_second": useful / latency,
        "peak_memory_bytes": torch.cuda.max_memory_allocated() if is_cuda else 0,
        "agreement": None,
    }


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="random:qwen2.5-1.5b", help=f"a folder, or {' or '.join(SHAPES)}")
    add("--dtype", default="bfloat16")
    add("--device", default="cuda")
    add("--workloads", nargs="+", choices=[*NAMES, *CASES], default=[*NAMES, *CASES])
    add("--contenders", nargs="+", choices=RUNS, default=list(RUNS))
    add("--scale", type=float, default=1.0, help="of all counts and lengths")
    add("--seconds", type=float, default=330, help="no contender starts on a workload after this")
    add("--output", type=Path, default=Path("build/gpu"))
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    arguments.output.mkdir(parents=True, exist_ok=True)

    @cache
    def model_for(shape: str | None, setups: tuple[str, ...]) -> Any:
        model = load_model(shape or arguments.model, arguments.dtype, arguments.device)
        model.generation_config.eos_token_id = None
        for setup in setups:
            model = SETUPS[setup](model).model
        return model

    results: dict[str, dict[str, Any]] = {}
    for label in arguments.contenders:
        contender, words, only = RUNS[label]
        for name in arguments.workloads:
            if not (label in IN_CASES if name in CASES else name in (only or NAMES)):
                continue
            work, shape, setups, more = CASES.get(name, (name, None, (), {}))
            settings = {key: getattr(arguments, key) for key in ("dtype", "device", "scale")}
            settings |= {"model": shape or arguments.model, "workload": name}
            header = report.header(arguments.device) | {"settings": settings, "contenders": {}}
            result, model = results.setdefault(name, header), None
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("no time was left for it")
                model = model_for(shape, setups)
                if name in NAMES and "floor" not in result:
                    one = workload(work, model.config.vocab_size, 0, arguments.scale)
                    result["floor"] = floor(model, one.prompts, [[0] * n for n in one.budgets])
                with patch.dict(os.environ, HF_CB_ACCELERATORS=words):
                    measured = measure(model, contender, work, more, arguments)
            except Exception as error:  # the others still count
                measured = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
            if model and contender == "generate-batch":  # the next workload has other options
                model.destroy_cached_continuous_batching_manager()
            result["contenders"][label] = measured
            print(name, label, measured.get("error") or measured["warm_up_seconds"], flush=True)
            path = arguments.output / f"gpu-{name}.json"
            path.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
            gc.collect()
    for name, result in results.items():
        print(f"\n{name}\n{report.table(result)}")
    runs = [pair for result in results.values() for pair in result["contenders"].items()]
    return next((run["error"] for label, run in runs if "hf-cb" in label and "error" in run), None)


if __name__ == "__main__":
    raise SystemExit(main())
