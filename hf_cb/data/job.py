"""Generates for every prompt of a dataset, in one process or under `accelerate launch`."""

from __future__ import annotations

import argparse
import hashlib
import heapq
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..api.generator import ContinuousBatchGenerator
from ..core.request import Request
from ..decoding import noise_key
from .results import Results

_DECIDE_THE_ANSWERS = (
    "model",
    "dtype",
    "max_new_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "raw",
)


def job_parser(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """The command-line options that `run_job` reads. `defaults` replace ours."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", help="a Hub dataset id, or a JSONL, CSV or Parquet file")
    add("--config", help="of a Hub dataset")
    add("--split", default="test", help="of a Hub dataset")
    add("--limit", type=_positive, help="read only this many rows")
    add("--output", type=Path, help="a JSONL file to write as the job goes, and to resume from")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add(
        "--dtype",
        default="float32",
        choices=("float32", "bfloat16", "float16"),
        help="of the model",
    )
    add("--max-new-tokens", type=_positive, default=256, help="the budget of each row")
    add("--temperature", type=float, default=0.0, help="0 is greedy")
    add("--top-p", type=float, default=1.0, help="when sampling")
    add("--seed", type=int, default=0, help="each row draws from this and its own number")
    add("--stop", action="append", help="a stop string; may be repeated")
    add("--raw", action="store_true", help="do not apply the tokenizer's chat template")
    add("--max-batch-size", type=_positive, help="by default, chosen from free memory")
    parser.set_defaults(**defaults)
    return parser


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def run_job(arguments: argparse.Namespace, prompts: Sequence[str]) -> list[dict[str, Any]] | None:
    """The result rows, in input order, in the main process; None in the others. Rows already written are kept."""
    from accelerate import PartialState
    from accelerate.utils import broadcast_object_list
    from filelock import FileLock, Timeout

    if arguments.temperature < 0 or not 0 < arguments.top_p <= 1:
        raise ValueError("--temperature must be at least 0, and --top-p above 0 and at most 1")
    if arguments.top_p < 1 and not arguments.temperature:
        raise ValueError("--top-p applies only when sampling; pass a --temperature above 0")
    # A process that is done waits for the slowest, which may be hours behind.
    state = PartialState(cpu=not torch.accelerator.is_available(), timeout=timedelta(days=7))
    with ExitStack() as stack:
        shared: list[Any] = [None, None]
        if state.is_main_process:
            path = arguments.output or Path(
                stack.enter_context(tempfile.TemporaryDirectory()), "results.jsonl"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(f"{path}.lock", timeout=0))
            except Timeout:
                raise ValueError(f"another job is writing {path}") from None
            results = Results(path)
            digest = hashlib.sha256(json.dumps(list(prompts)).encode()).hexdigest()[:16]
            results.claim(
                {name: getattr(arguments, name) for name in _DECIDE_THE_ANSWERS}
                | {"prompts": digest}
            )
            results.gather()
            shared = [path, set(results.read())]
        path, done = broadcast_object_list(shared)
        results = Results(path)

        left = {row: prompt for row, prompt in enumerate(prompts) if row not in done}
        # A prompt token takes about four characters, and costs about half as much as a new one.
        costs = {row: len(prompt) // 8 + arguments.max_new_tokens for row, prompt in left.items()}
        mine = {
            row: left[row] for row in split_by_cost(costs, state.num_processes)[state.process_index]
        }
        if mine:
            with results.open(state.process_index) as file:
                rows = _generate(arguments, mine, state.device)
                for row in tqdm(
                    rows, total=len(mine), unit="row", position=state.local_process_index
                ):
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
        state.wait_for_everyone()
        if not state.is_main_process:
            return None
        results.gather()
        return list(results.read().values())


def split_by_cost(costs: dict[int, int], parts: int) -> list[list[int]]:
    """The costliest row first, each to the part that has least so far."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for row in sorted(costs, key=lambda row: -costs[row]):
        load, part = loads[0]
        shares[part].append(row)
        heapq.heapreplace(loads, (load + costs[row], part))
    return [sorted(share) for share in shares]


def _generate(
    arguments: argparse.Namespace, prompts: dict[int, str], device: torch.device
) -> Iterator[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device)
    options: dict[str, Any] = {"do_sample": False}
    if arguments.temperature:
        options = {
            "do_sample": True,
            "temperature": arguments.temperature,
            "top_p": arguments.top_p,
            "top_k": 0,
        }
    generator = ContinuousBatchGenerator(
        model,
        tokenizer,
        max_new_tokens=arguments.max_new_tokens,
        max_batch_size=arguments.max_batch_size,
        stop_strings=arguments.stop,
        output_logprobs=False,
        **options,
    )
    chat = bool(tokenizer.chat_template) and not arguments.raw
    requests = (
        Request(encode(tokenizer, prompt, chat), id=row, seed=noise_key(arguments.seed, row))
        for row, prompt in prompts.items()
    )
    for completion in generator.run(requests):
        yield {
            "row": completion.id,
            "prompt": prompts[completion.id],  # type: ignore[index]
            "completion": tokenizer.decode(completion.tokens, skip_special_tokens=True),
            "tokens": len(completion.tokens),
            "finish_reason": completion.finish_reason,
        } | ({"error": completion.error} if completion.error else {})


def encode(tokenizer: Any, text: str, chat: bool) -> list[int]:
    if chat:
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=not chat))
