"""This module runs a job on a list of prompts from Python, in one process or under a launcher."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..inputs.image_files import ImageFolder
from ..openai.messages import read_chat
from . import driver
from .generate_job import GenerateFlags, GenerateJob, PromptRow
from .model import JobModel
from .text import located

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def run_job(arguments: argparse.Namespace, prompts: Sequence[str]) -> list[dict[str, Any]] | None:
    """Generate for each prompt, resuming from `arguments.output` if that is set.

    Returns the output's lines in input order in the main process, and None in the others.
    """
    beams = getattr(arguments, "num_beams", None)  # a caller may add the command's flag
    job = GenerateJob(arguments, _prompt_rows(prompts), GenerateFlags(num_beams=beams))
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
    """Return the token ids of a text, as a user's message if `chat` is true."""
    if not chat:
        return list(tokenizer.encode(text))
    from ..inputs.chats import encode_chat

    return list(encode_chat([{"role": "user", "content": text}], tokenizer, False)["input_ids"])
