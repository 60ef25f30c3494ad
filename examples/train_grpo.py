"""Trains SmolLM2 with GRPO, and times a step with the flag, without it, and with TRL's own continuous batching."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import hf_cb  # noqa: F401  (registers the strategy)

MODES: dict[str, dict[str, Any]] = {
    "hf-cb": {"generation_kwargs": {"strategy": "continuous"}},
    "stock": {},
    "trl-continuous": {
        "use_transformers_continuous_batching": True,
        # Left to itself, it spends most of a step on allocating most of the machine's memory.
        "transformers_continuous_batching_config": {"num_blocks": 128, "max_batch_tokens": 512},
    },
}


def problems(count: int) -> Dataset:
    draw, rows = random.Random(0), []
    for _ in range(count):
        boxes, each, eaten = draw.randint(3, 9), draw.randint(4, 12), draw.randint(1, 9)
        question = f"A shop has {boxes} boxes of {each} pears and sells {eaten} pears. How many pears are left?"
        rows.append(
            {"prompt": [{"role": "user", "content": question}], "answer": str(boxes * each - eaten)}
        )
    return Dataset.from_list(rows)


def ends_on_the_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [
        float(re.findall(r"\d+", c[0]["content"])[-1:] == [true])
        for c, true in zip(completions, answer, strict=True)
    ]


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.started)


class TimedTrainer(GRPOTrainer):
    generations: list[tuple[float, int]]  # seconds and tokens of each

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate_single_turn(*args, **kwargs)
        self.generations.append((time.perf_counter() - started, sum(map(len, result[0]))))
        return result


def train(mode: str, arguments: argparse.Namespace) -> tuple[float, float, float]:
    """Seconds per step, seconds of generation in it, and tokens generated per second, without the first step."""
    clock, on_gpu = StepClock(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=arguments.steps + 1,
            num_generations=8,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=arguments.prompts,
            max_completion_length=arguments.max_new_tokens,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **MODES[mode],
        )
        trainer = TimedTrainer(
            AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
            ends_on_the_answer,
            config,
            problems(arguments.prompts * (arguments.steps + 1)),
            processing_class=AutoTokenizer.from_pretrained(arguments.model),
            callbacks=[clock],
        )
        trainer.generations = []
        trainer.train()
    seconds, tokens = zip(*trainer.generations[1:], strict=True)
    return fmean(clock.seconds[1:]), fmean(seconds), sum(tokens) / sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed, after one that is not")
    parser.add_argument(
        "--prompts", type=int, default=4, help="in each step, with 8 completions each"
    )
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.prompts, arguments.max_new_tokens) < 1:
        parser.error("--steps, --prompts and --max-new-tokens must be at least 1")
    lines = [f"{'mode':16}{'s/step':>8}{'generating':>12}{'tokens/s':>10}"]
    for mode in arguments.modes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                lines.append(
                    "{:16}{:8.1f}{:12.1f}{:10.0f}".format(
                        mode, *process.submit(train, mode, arguments).result()
                    )
                )
            except Exception as error:
                if mode != "trl-continuous":
                    raise
                lines.append(f"{mode:16}failed: {error!r}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
