"""`hf-cb batch`, which answers a file of requests in OpenAI's batch format."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..data import driver
from ..data.arguments import DTYPES, IMAGE_ROOT_HELP, NUM_BEAMS_HELP, positive
from ..inputs.image_files import image_folder
from . import add_model_arguments, model_of, report

HELP = "Answer a file of requests in OpenAI's batch format. Run the same command again to resume."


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
    add("--num-beams", type=positive, help=NUM_BEAMS_HELP)
    add("--image-root", type=Path, metavar="DIR", help=IMAGE_ROOT_HELP)
    add("--max-batch-size", type=positive, help="by default, chosen from free memory")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..data.batch_job import BatchJob  # here, so that --help does not wait for pydantic

    name, dtype, beams = arguments.model, arguments.dtype, arguments.num_beams
    images = image_folder(arguments.input.parent, arguments.image_root)
    job = BatchJob(
        arguments.input, images, name, dtype, arguments.seed, arguments.max_new_tokens, beams
    )
    if summary := driver.run(job, model_of(arguments), arguments.output, arguments.input):
        report(summary, job.unit, arguments.output)
        if job.other_model:
            print(f"requests name the model {job.other_model!a:.100}, but {name} answered them")
