"""Answer a file of requests in OpenAI's batch format. Run the same command again to resume."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..data import driver
from ..data.batch.work import Batch
from ..data.job import DTYPES, positive
from ..data.model import Model
from .report import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hub id or a folder; it answers every request")
    add("--input", "-i", required=True, type=Path, help="a JSONL file of requests")
    add(
        "--output", "-o", required=True, type=Path, help="a JSONL file to write, and to resume from"
    )
    add("--dtype", default="float32", choices=DTYPES, help="of the model")
    add("--max-new-tokens", type=positive, help="for requests that name no limit")
    add("--seed", type=int, default=0, help="a request with none draws from this and its custom_id")
    add("--max-batch-size", type=positive, help="by default, chosen from free memory")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def run(arguments: argparse.Namespace) -> None:
    name, dtype = arguments.model, arguments.dtype
    work = Batch(arguments.input, name, dtype, arguments.seed, arguments.max_new_tokens)
    model = Model(name, dtype, arguments.max_batch_size, arguments.trust_remote_code)
    if summary := driver.run(work, model, arguments.output, arguments.input):
        report(summary, work.unit, arguments.output)
        if work.other_model:
            print(f"requests name the model {work.other_model!a:.100}, but {name} answered them")
