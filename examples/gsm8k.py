"""Accuracy on GSM8K: the last number of each answer against the number after `####`."""

from __future__ import annotations

import re
import sys
from decimal import Decimal

from hf_cb.data import job_parser, mean_metric, read_rows, run_job

NUMBER = re.compile(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def is_right(answer: str, solution: str) -> dict[str, float]:
    return {"accuracy": last_number(answer) == last_number(solution)}


def main() -> None:
    arguments = job_parser(__doc__, data="openai/gsm8k").parse_args()
    config = arguments.config or ("main" if arguments.data == "openai/gsm8k" else None)
    rows = read_rows(
        arguments.data,
        ["question", "answer"],
        config=config,
        split=arguments.split,
        limit=arguments.limit,
    )
    for number, row in enumerate(rows):
        if last_number(row["answer"]) is None:
            raise ValueError(f"the answer of row {number} has no number in it: {row['answer']!r}")
    if results := run_job(
        arguments,
        [f"{row['question']}\nReason step by step, and end with the answer." for row in rows],
    ):
        score = mean_metric(is_right).compute(
            predictions=[result["completion"] for result in results],
            references=[row["answer"] for row in rows],
        )
        print(f"accuracy {score['accuracy']:.3f} on {len(rows)} problems")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
