"""Runs a tiny model of every architecture against each row alone, and writes docs/models.md."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import transformers

from hf_cb import Stats

ROOT = Path(__file__).parents[1]
RUNNERS = {
    "replayed": "Refills rows, in one unpadded pass",
    "packed": "Refills rows, in one unpadded pass",
    "padded": "Refills rows, with the model's own attention",
    "cohorts": "Falls back: prompts of equal width run together",
    "alone": "Falls back: one prompt at a time",
    "stock": "Falls back: stock runs the batch",
    "wrong": "Wrong, or crashes",
    "untested": "No tiny model can be built",
}
INTRODUCTION = """# Supported models

`make models` writes this page. It builds a tiny random model of each causal architecture in transformers {version}, and
of a selection of the others. It runs seven mixed rows three at a time, and compares tokens and scores with stock on
each row alone, with the accelerators on. The product has no such list: it
[probes](how-it-works.md#choosing-a-runner) the model that you pass.

A model that is *replayed* ran at least 90% of its decode steps from a [recording](how-it-works.md#the-recorded-pass),
which is the fastest way on a CPU.
"""
TABLE = """
## {title}

**{refills} of {built} refill rows, {falls_back} fall back exactly, and {wrong} are wrong or crash.**

| runner | replayed | what it does | count | model types |
| --- | --- | --- | --- | --- |
"""


class Section(NamedTuple):
    title: str
    kinds: Sequence[str]
    check: Callable[[str], Stats]  # raises if a row is wrong
    untested: Sequence[str] = ()


def sections() -> list[Section]:
    sys.path.insert(0, str(ROOT / "tests"))
    modules = map(import_module, ["architectures", "sources", "vision", "zoo", "zoo_media"])
    architectures, sources, vision, zoo, media = modules
    return [
        Section(
            "Causal models",
            zoo.MODEL_TYPES,
            lambda kind: architectures.check(kind, zoo.tiny_model(kind)),
            architectures.UNBUILDABLE,
        ),
        Section(
            "Vision-language models",
            sorted(media.VISION_TYPES),
            lambda kind: vision.check(media.tiny_model(kind)),
        ),
        Section(
            "Encoder-decoder and speech models",
            sorted([*media.SEQ2SEQ_TYPES, *media.SPEECH_TYPES]),
            lambda kind: sources.check(media.tiny_model(kind)),
        ),
    ]


def run(section: Section) -> tuple[str, int]:
    """Return its part of the page, and how many models are wrong."""
    groups, reasons = defaultdict(list), defaultdict(list)
    for kind in section.kinds:
        group = "untested"
        if kind not in section.untested:
            try:
                stats = section.check(kind)
                is_replayed = 0 < stats.replayed_steps >= 0.9 * stats.decode_steps
                group = "replayed" if is_replayed else stats.runner
                if stats.fallback_reason:
                    why = re.split(", since |model, and ", stats.fallback_reason, maxsplit=1)[-1]
                    reasons[re.split(r" \(|, so stock", why)[0]].append(kind)
            except Exception as error:
                group = "wrong"
                print(f"{kind}: {error!r}", file=sys.stderr)
        groups[group].append(kind)

    counts = {
        "refills": len(groups["replayed"] + groups["packed"] + groups["padded"]),
        "falls_back": len(groups["cohorts"] + groups["alone"] + groups["stock"]),
        "wrong": len(groups["wrong"]),
    }
    print(section.title, counts)
    text = TABLE.format(title=section.title, built=sum(counts.values()), **counts)
    for name, meaning in RUNNERS.items():
        if groups[name]:
            runner = "packed | yes" if name == "replayed" else f"{name} | no"
            text += f"| {runner} | {meaning} | {len(groups[name])} | {', '.join(groups[name])} |\n"
    whys = "".join(f"- {', '.join(kinds)}: {why}.\n" for why, kinds in reasons.items())
    return text + (whys and f"\nWhy some fall back:\n\n{whys}"), counts["wrong"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/models.md")
    parser.add_argument("--only", nargs="+", metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    whole = sections()
    if unknown := set(arguments.only or ()).difference(*(section.kinds for section in whole)):
        parser.error(f"there is no tiny model of the type {min(unknown)!r}")
    page, wrong = INTRODUCTION.format(version=transformers.__version__), 0
    for section in whole:
        if kinds := [kind for kind in section.kinds if kind in (arguments.only or [kind])]:
            with patch.dict(os.environ, HF_CB_ACCELERATORS="always"):
                text, count = run(section._replace(kinds=kinds))
            page, wrong = page + text, wrong + count
    arguments.output.write_text(page, encoding="utf-8")
    return wrong


if __name__ == "__main__":
    sys.exit(main())
