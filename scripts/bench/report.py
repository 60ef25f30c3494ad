"""A benchmark's result, as JSON and as a table."""

from __future__ import annotations

import contextlib
import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import hf_cb

FORMAT_VERSION = 1


def header(device: str) -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    hardware = {
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
    }
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "llvmlite")}
    versions |= {"hf-cb": hf_cb.__version__, "python": platform.python_version()}
    return {"format_version": FORMAT_VERSION, "versions": versions, "hardware": hardware}


def read(path: Path) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if (
        not isinstance(report, dict)
        or report.get("format_version") != FORMAT_VERSION
        or "contenders" not in report
    ):
        raise ValueError(f"{path} is not a benchmark result of format version {FORMAT_VERSION}")
    return report


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def table(report: dict[str, Any]) -> str:
    results = {
        name: result for name, result in report["contenders"].items() if "error" not in result
    }
    base = next(
        (name for name in ("padded", "sorted", "alone") if name in results), next(iter(results), "")
    )
    rows = [
        [
            "contender",
            "seconds",
            "useful tokens/s",
            f"x {base}",
            "computed",
            "peak MiB",
            "equal rows",
            "first call",
        ]
    ]
    for name, result in results.items():
        same, warm_up = result["agreement"], result["warm_up_seconds"]
        ties = f" + {same['near_ties']} near-tie" if same and same["near_ties"] else ""
        rows.append([
            name,
            f"{result['latency_seconds']:.2f}",
            f"{result['useful_tokens_per_second']:.1f}",
            f"{result['useful_tokens_per_second'] / results[base]['useful_tokens_per_second']:.2f}",
            str(result["computed_tokens"]),
            str(result["peak_memory_bytes"] >> 20),
            f"{same['equal_rows']}/{same['rows']}{ties}" if same else "-",
            f"{warm_up[0] - warm_up[-1]:+.1f} s" if len(warm_up) > 1 else "-",
        ])  # fmt: skip
    lines = [markdown(rows), ""]
    lines += [
        f"{name} failed: {result['error']}"
        for name, result in report["contenders"].items()
        if "error" in result
    ]
    stats = results.get("hf-cb", {}).get("stats")
    if stats and stats["fallback_reason"]:
        lines.append(f"hf-cb fell back: {stats['fallback_reason']}")
    if stats:
        reused = f", {stats['reused_tokens']} reused" if stats.get("reused_tokens") else ""
        lines.append(
            f"hf-cb: cache of {stats['cache_capacity']} columns ({stats['peak_cache_length']} used, "
            f"{stats['cache_memory_bytes'] >> 20} MiB reserved); {stats['trim_count']} trims moved "
            f"{stats['trim_bytes_moved'] >> 20} MiB and took {stats['trim_seconds'] / stats['seconds']:.2%} of the "
            f"run; {stats['prefill_tokens']} prompt tokens prefilled{reused}; "
            f"{stats.get('replayed_steps', 0)} of {stats['decode_steps']} steps replayed; "
            f"accelerators: {', '.join(stats['accelerators']) or 'none'}"
        )
    if size := results.get("ctranslate2", {}).get("batch_size"):
        lines.append(f"ctranslate2: batches of {size}")
    if floor := report.get("floor"):
        weights = (
            f" (or {floor['weight_bytes'] / 1e9:.1f} GB of weights)"
            if "weight_bytes" in floor
            else ""
        )
        lines.append(
            f"floor: {floor['seconds']:.2f} s = {floor['flops'] / 1e12:.2f} TFLOP at "
            f"{floor['flops_per_second'] / 1e9:.0f} GFLOP/s{weights} + {floor['cache_bytes'] / 1e9:.1f} GB of cache "
            f"at {floor['bytes_per_second'] / 1e9:.0f} GB/s"
        )
    return "\n".join(lines)
