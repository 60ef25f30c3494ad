"""Generates for every prompt of a list, in one process or under `accelerate launch`."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import driver
from .chats import read_chat
from .generate_job import GenerateJob, GenerateOptions, PromptRow
from .images import ImageFolder
from .model import JobModel
from .text import located

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DTYPES = ("float32", "bfloat16", "float16")
IMAGE_ROOT_HELP = "images are read only under it; by default, the input's folder"
NUM_BEAMS_HELP = "by default, as many as the model's generation config asks for"


def job_parser(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """The command-line options that `run_job` reads. `defaults` replace ours."""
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
    add("--output", type=Path, help="a JSONL file to write as the job goes, and to resume from")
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


def run_job(arguments: argparse.Namespace, prompts: Sequence[str]) -> list[dict[str, Any]] | None:
    """The result rows, in input order, in the main process; None in the others. Rows already written are kept."""
    beams = getattr(arguments, "num_beams", None)  # a caller may add the command's flag
    job = GenerateJob(arguments, _prompt_rows(prompts), GenerateOptions(num_beams=beams))
    model = JobModel(arguments.model, arguments.dtype, arguments.max_batch_size, None, beams)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(arguments.output or Path(folder, "results.jsonl"))
        if driver.run(job, model, path) is None:
            return None
        with path.open("rb") as lines:
            return [json.loads(line) for line in lines]


def _prompt_rows(prompts: Sequence[str]) -> Iterator[PromptRow]:
    for row, prompt in enumerate(prompts):
        with located(where := f"row {row}"):
            chat = read_chat([{"role": "user", "content": prompt}], ImageFolder())
        yield PromptRow(where, prompt, chat, {})


def encode(tokenizer: PreTrainedTokenizerBase, text: str, chat: bool) -> list[int]:
    if not chat:
        return list(tokenizer.encode(text))
    from ..api.chats import encode_chat

    return list(encode_chat([{"role": "user", "content": text}], tokenizer, False)["input_ids"])
