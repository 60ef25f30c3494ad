"""Generates for every row of a dataset into a JSONL file. Run the same command again to resume."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

from hf_cb.data import job_parser, read_rows, run_job


def main() -> None:
    parser = job_parser(
        __doc__,
        data="databricks/databricks-dolly-15k",
        split="train",
        output=Path("generated.jsonl"),
    )
    parser.add_argument("--column", default="instruction", help="the one that holds the prompts")
    arguments = parser.parse_args()
    rows = read_rows(
        arguments.data,
        [arguments.column],
        config=arguments.config,
        split=arguments.split,
        limit=arguments.limit,
    )
    if results := run_job(arguments, [row[arguments.column] for row in rows]):
        reasons = Counter(result["finish_reason"] for result in results)
        print(f"{len(results)} rows in {arguments.output}; ended by {dict(reasons)}")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
