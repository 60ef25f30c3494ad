"""Two checks on hf-cb alone: cost grows in step with the prompts, and an unused budget costs nothing."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

from .judge import useful_tokens
from .processes import measure
from .report import markdown
from .workloads import Workload

TIMES, LOOSE_BUDGET = 10, 4096


def scaling(
    work: Workload, arguments: argparse.Namespace, vocabulary: int, eos: set[int], tokenizer: Any
) -> dict[str, Any]:
    def run(variant: Workload) -> dict[str, Any]:
        result = measure("hf-cb", variant, arguments, vocabulary, eos)
        if "error" in result:
            raise ValueError(f"hf-cb failed: {result['error']}")
        tokens = useful_tokens(result.pop("tokens"), variant, eos, tokenizer)
        return result | {"lengths": [len(row) for row in tokens]}

    # Each copy of a prompt gets another first token, or the copies would share their prefill.
    def copies(count: int) -> Workload:
        rows = [
            [(100 + i) % vocabulary, *prompt[1:]] for i, prompt in enumerate(work.prompts * count)
        ]
        return replace(work, prompts=rows, budgets=work.budgets * count)

    results = {}
    if "min_new_tokens" in work.options:
        results = {"prompts": run(copies(1)), f"{TIMES}x the prompts": run(copies(TIMES))}
    else:
        lengths = run(work)["lengths"]
        early = work.take([row for row, length in enumerate(lengths) if length < work.budgets[row]])
        if not early.prompts:
            raise ValueError("no answer ends before its budget, so there is nothing to compare")
        tight = max(
            length for length, budget in zip(lengths, work.budgets, strict=True) if length < budget
        )
        for budget in (tight, LOOSE_BUDGET):
            results[f"budget {budget}"] = run(replace(early, budgets=[budget] * len(early.prompts)))
    return results


def scaling_table(results: dict[str, Any]) -> str:
    rows, first = (
        [["run", "rows", "tokens", "seconds", "x", "peak MiB", "x"]],
        next(iter(results.values())),
    )
    for name, result in results.items():
        seconds, memory = result["latency_seconds"], result["peak_memory_bytes"]
        counts = [str(len(result["lengths"])), str(sum(result["lengths"]))]
        ratios = [
            f"{seconds / first['latency_seconds']:.2f}",
            f"{memory / first['peak_memory_bytes']:.2f}",
        ]
        rows.append([name, *counts, f"{seconds:.2f}", ratios[0], str(memory >> 20), ratios[1]])
    return markdown(rows)
