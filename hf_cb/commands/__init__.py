"""The subcommands of `hf-cb`, a module each.

Each has `HELP`, `add_arguments(parser)` and `run(arguments)`. None imports torch until it needs the
model, so `--help` and a bad row are answered at once.
"""

import sys
from pathlib import Path

from ..data.file_job import JobSummary


def report(summary: JobSummary, unit: str, output: Path) -> None:
    """Print the summary with which a job ends."""
    reasons, (tokens, seconds) = summary.reasons, summary.throughput
    print(f"{reasons.total()} {unit}s in {output}; ended by {dict(reasons)}")
    counts = f"{reasons['length']} cut off at the token limit, {reasons['error']} failed"
    counts += f", {summary.kept} kept from an earlier run" if summary.kept else ""
    if tokens:
        counts += f"; {tokens:,} new tokens in {seconds:,.1f} s, {tokens / seconds:,.0f} tokens/s"
    print(counts)
    if summary.first_error:
        print(f"first failure: {summary.first_error}", file=sys.stderr)
