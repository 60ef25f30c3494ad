"""The command-line options that the commands and `run_job` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
IMAGE_ROOT_HELP = "images are read only under it; by default, the input's folder"
NUM_BEAMS_HELP = "by default, as many as the model's generation config asks for"


def job_parser(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """Return a parser for the options that `run_job` reads. `defaults` replace our defaults."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_job_arguments(parser)
    parser.set_defaults(**defaults)
    return parser


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", help="a Hub dataset id, or a JSONL, CSV or Parquet file")
    add("--config", help="of a Hub dataset")
    add("--split", default="test", help="of a Hub dataset")
    add("--limit", type=positive, help="read only this many rows")
    add("--output", type=Path, help="a JSONL or Parquet file to write, and to resume from")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--dtype", default="float32", choices=DTYPES, help="of the model")
    add("--max-new-tokens", type=positive, default=256, help="the budget of each row")
    add("--temperature", type=float, default=0.0, help="0 is greedy")
    add("--top-p", type=float, default=1.0, help="when sampling")
    add("--seed", type=int, default=0, help="each row draws from this and its own number")
    add("--stop", action="append", help="a stop string; may be repeated")
    add("--raw", action="store_true", help="do not apply the tokenizer's chat template")
    add("--max-batch-size", type=positive, help="by default, chosen from free memory")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)
