"""The prompts and options that a benchmark runs."""

from __future__ import annotations

import argparse
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_cb.data import read_rows
from hf_cb.data.job import encode

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
NAMES = ("chat", "rollout", "fewshot", "uniform", "documents", "single")
WARM_UP_BUDGET = 32


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    budgets: list[int]
    options: dict[str, Any] = field(default_factory=dict)  # of generate, besides the budget
    has_callback: bool = False  # a logits processor that does nothing, but makes hf-cb fall back
    apart: bool = False  # each prompt has a call of its own

    def take(self, rows: list[int]) -> Workload:
        return replace(
            self,
            prompts=[self.prompts[row] for row in rows],
            budgets=[self.budgets[row] for row in rows],
        )

    def for_warming_up(self, vocabulary: int) -> Workload:
        """The same shapes and sharing in other tokens, so that no cache can carry anything into the timed run."""
        prompts = [[(token * 7 + 101) % vocabulary for token in prompt] for prompt in self.prompts]
        options = self.options | {"min_new_tokens": WARM_UP_BUDGET}
        budgets = [min(budget, WARM_UP_BUDGET) for budget in self.budgets]
        return replace(self, prompts=prompts, budgets=budgets, options=options)


def load(arguments: argparse.Namespace, tokenizer: Any, vocabulary: int) -> Workload:
    start, name = arguments.start, arguments.workload
    options: dict[str, Any] = {"do_sample": False}

    def rows(
        source: Any, count: int, columns: list[str], optional: tuple[str, ...] = ()
    ) -> list[dict[str, str]]:
        found = read_rows(
            source, columns, optional=optional, config="main", split="test", limit=start + count
        )[start:]
        if not found:
            raise ValueError(f"{source} has no rows from --start {start} on")
        return found

    def chat(text: str) -> list[int]:
        return encode(tokenizer, text, chat=bool(tokenizer.chat_template))

    gsm8k = arguments.prompts or "openai/gsm8k"
    if name in ("chat", "single"):
        count, budget = (64, 256) if name == "chat" else (6, 96)
        tasks = rows(
            arguments.prompts or OWN_PROMPTS,
            arguments.count or count,
            [arguments.column],
            ("input",),
        )
        prompts = [chat(f"{task[arguments.column]}\n\n{task['input']}".strip()) for task in tasks]
    elif name == "rollout":
        problems = rows(gsm8k, arguments.count or 8, ["question"])
        prompts, budget = [chat(problem["question"]) for problem in problems for _ in range(8)], 384
        options = {"do_sample": True, "temperature": 0.8, "top_k": 0}
    elif name == "fewshot":
        problems = rows(gsm8k, 4 + (arguments.count or 32), ["question", "answer"])
        shots = "".join(
            f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n" for shot in problems[:4]
        )
        prompts = [
            tokenizer.encode(f"{shots}Question: {problem['question']}\nAnswer:")
            for problem in problems[4:]
        ]
        budget, options["stop_strings"] = 128, ["Question:"]
    elif name == "documents":
        short = arguments.count or 30
        problems = rows(gsm8k, short + 47, ["question", "answer"])
        solved = [f"{problem['question']}\n{problem['answer']}" for problem in problems[short:]]
        texts = ["\n\n".join([*solved[first : first + 22], "Summarise this."]) for first in (0, 25)]
        prompts, budget = (
            [*map(chat, [*(problem["question"] for problem in problems[:short]), *texts])],
            48,
        )
    else:
        draw, count = random.Random(start), arguments.count or len(arguments.budgets or range(32))
        low, high = min(100, vocabulary // 2), min(40000, vocabulary)
        prompts = [
            [draw.randrange(low, high) for _ in range(arguments.prompt_length or 64)]
            for _ in range(count)
        ]
        budget = 64
    budgets = arguments.budgets or [budget]
    if name == "uniform":
        options["min_new_tokens"] = max(budgets)  # every row runs to its budget
    return Workload(
        prompts,
        [budgets[row % len(budgets)] for row in range(len(prompts))],
        options,
        arguments.callback,
        apart=name == "single",
    )
