"""Trains a model to use a calculator with GRPO, and counts the tokens that each turn prefills.

With `keep_cache`, the turn after a tool call prefills only the tool's answer.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import hf_cb  # noqa: F401  (registers the strategy)


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def problems(count: int) -> Dataset:
    draw, rows = random.Random(0), []
    for _ in range(count):
        a, b = draw.randint(100, 999), draw.randint(100, 999)
        question = {"role": "user", "content": f"What is {a} times {b}? Use the tool."}
        rows.append({"prompt": [question], "answer": str(a * b)})
    return Dataset.from_list(rows)


def gives_the_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    replies = (str(messages[-1].get("content")).replace(",", "") for messages in completions)
    return [float(true in reply) for reply, true in zip(replies, answer, strict=True)]


def report_turns(model: Any) -> None:
    """The trainer asks for plain tensors, so it never sees the stats. This only prints them."""
    generate = model.generate

    def reporting(**arguments: Any) -> torch.Tensor:
        output = generate(**arguments, return_dict_in_generate=True)
        stats = output.stats
        print(f"turn: {stats.prefill_tokens} tokens prefilled, {stats.reused_tokens} reused")
        sequences: torch.Tensor = output.sequences
        return sequences

    model.generate = reporting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="its template must take tools")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=96, help="over all turns")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    report_turns(model)
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            generation_kwargs={"strategy": "continuous", "keep_cache": True},
            chat_template_kwargs={"enable_thinking": False},
            max_steps=arguments.steps,
            num_generations=2,
            per_device_train_batch_size=2,
            max_completion_length=arguments.max_new_tokens,
            max_tool_calling_iterations=2,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model,
            gives_the_answer,
            config,
            problems(arguments.steps),
            processing_class=AutoTokenizer.from_pretrained(arguments.model),
            tools=[multiply],
        ).train()


if __name__ == "__main__":
    main()
