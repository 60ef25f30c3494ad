"""Jobs from Python: `run_job` on a list of prompts, and `mean_metric` to score its answers."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..inputs.image_files import ImageFolder
from ..openai.messages import read_chat
from . import driver
from .files import JobFiles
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
        with JobFiles(path).output.open("rb") as lines:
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


def mean_metric(score: Callable[[str, str], dict[str, float]]) -> Any:
    """Return a metric that averages `score(prediction, reference)` over the rows, with no download.

    Use it as `metric.compute(predictions=..., references=...)`. It needs the `evaluate` extra.
    """
    import datasets
    import evaluate

    class MeanMetric(evaluate.Metric):
        def _info(self) -> Any:
            features = datasets.Features(
                dict.fromkeys(("predictions", "references"), datasets.Value("string"))
            )
            return evaluate.MetricInfo(
                description=score.__doc__ or "", citation="", features=features
            )

        def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
            rows = [score(*pair) for pair in zip(predictions, references, strict=True)]
            return {name: fmean(row[name] for row in rows) for name in rows[0]}

    return MeanMetric(keep_in_memory=True)
