"""Runs a tiny model of every causal architecture against each prompt alone, and writes docs/models.md."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import transformers

ROOT = Path(__file__).parents[1]
RUNNERS = {
    "packed": "Refills rows, on the tuned path",
    "padded": "Refills rows, with the model's own attention",
    "cohorts": "Falls back: prompts of equal width run together",
    "alone": "Falls back: one prompt at a time",
}
INTRODUCTION = """# Supported models

`make models` writes this page. It builds a tiny random model of each causal architecture in transformers {version},
runs seven mixed prompts three rows at a time, and compares tokens and scores with stock on each prompt alone.
**{refills} of {built} refill rows, {falls_back} fall back exactly, and {wrong} are wrong or crash.**

The product has no such list: it [probes](how-it-works.md#choosing-a-runner) the model that you pass. Encoder-decoder
models, and calls with images or audio, [go to stock `generate`](reference.md#fallbacks).

| runner | what it does | count | model types |
| --- | --- | --- | --- |
"""


def main() -> int:
    sys.path.insert(0, str(ROOT / "tests"))
    architectures, zoo = import_module("architectures"), import_module("zoo")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/models.md")
    parser.add_argument("--only", nargs="+", default=zoo.MODEL_TYPES, metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    groups, reasons = defaultdict(list), defaultdict(list)
    for kind in arguments.only:
        group = "untested"
        if kind not in architectures.UNBUILDABLE:
            try:
                stats = architectures.check(kind, zoo.tiny_model(kind))
                group = stats.runner
                if stats.fallback_reason:
                    reasons[
                        stats.fallback_reason.partition(", since ")[2].partition(" (")[0]
                    ].append(kind)
            except Exception as error:
                group = "wrong"
                print(f"{kind}: {error!r}", file=sys.stderr)
        groups[group].append(kind)

    refills, falls_back = (
        sum(len(groups[name]) for name in pair)
        for pair in (("packed", "padded"), ("cohorts", "alone"))
    )
    counts = {"refills": refills, "falls_back": falls_back, "wrong": len(groups["wrong"])}
    page = INTRODUCTION.format(
        version=transformers.__version__, built=sum(counts.values()), **counts
    )
    for name, meaning in (
        RUNNERS | {"wrong": "Wrong, or crashes", "untested": "No tiny model can be built"}
    ).items():
        if groups[name]:
            page += f"| {name} | {meaning} | {len(groups[name])} | {', '.join(groups[name])} |\n"
    page += "\n## Why some fall back\n\n" + "".join(
        f"- {', '.join(kinds)}: {why}.\n" for why, kinds in reasons.items()
    )
    arguments.output.write_text(page, encoding="utf-8")
    print(counts)
    return counts["wrong"]


if __name__ == "__main__":
    sys.exit(main())
