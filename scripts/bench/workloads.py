"""The prompts and options that a benchmark runs."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoProcessor

from hf_cb.data import read_rows
from hf_cb.data.job import encode

if TYPE_CHECKING:
    from PIL.Image import Image

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
WARM_UP_BUDGET = 32
GREEDY = {"do_sample": False}
Ids = list[int]


@dataclass(frozen=True)
class Workload:
    prompts: list[Ids]
    budgets: list[int]
    options: dict[str, Any] = field(default_factory=dict)  # of generate, besides the budget
    has_callback: bool = False  # a logits processor that does nothing, but makes hf-cb fall back
    apart: bool = False  # each prompt has a call of its own
    # Each of these is empty, or has an entry for each prompt.
    replies: list[list[Ids]] = field(default_factory=list)  # each follows an answer, for a new turn
    continuations: list[Ids] = field(default_factory=list)  # to score, instead of generating
    media: list[dict[str, torch.Tensor]] = field(default_factory=list, repr=False)

    def take(self, rows: list[int]) -> Workload:
        lists = {name: all for name, all in vars(self).items() if isinstance(all, list) and all}
        taken: dict[str, Any] = {name: [all[row] for row in rows] for name, all in lists.items()}
        return replace(self, **taken)

    def for_warming_up(self, vocabulary: int) -> Workload:
        """The same shapes and sharing in other tokens, so that no cache can carry anything into the timed run."""
        prompts = [[(token * 7 + 101) % vocabulary for token in prompt] for prompt in self.prompts]
        other = replace(
            self,
            # An image's tokens must stay, so its pixels change instead.
            prompts=self.prompts if self.media else prompts,
            media=[
                {name: -x if x.is_floating_point() else x for name, x in row.items()}
                for row in self.media
            ],
            budgets=[min(budget, WARM_UP_BUDGET) for budget in self.budgets],
            options=self.options | {"min_new_tokens": WARM_UP_BUDGET},
            replies=[replies[:1] for replies in self.replies],
        )
        # A lone prompt with so small a budget takes stock's steps, and would warm nothing of ours.
        return replace(other, budgets=self.budgets).take([0]) if self.apart else other


class Source:
    """Reads and encodes the texts that the command line names."""

    def __init__(self, arguments: argparse.Namespace, tokenizer: Any, vocabulary: int) -> None:
        self.arguments, self.tokenizer, self.vocabulary = arguments, tokenizer, vocabulary

    def count(self, default: int) -> int:
        return self.arguments.count or default

    def problems(self, count: int, *columns: str) -> list[dict[str, str]]:
        return self._rows(self.arguments.prompts or "openai/gsm8k", count, ["question", *columns])

    def instructions(self, count: int) -> list[str]:
        column = self.arguments.column
        tasks = self._rows(self.arguments.prompts or OWN_PROMPTS, count, [column], "input")
        return [f"{task[column]}\n\n{task['input']}".strip() for task in tasks]

    def chat(self, text: str) -> Ids:
        return encode(self.tokenizer, text, chat=bool(self.tokenizer.chat_template))

    def behind(self, examples: list[dict[str, str]], problem: dict[str, str]) -> Ids:
        solved = (f"Question: {one['question']}\nAnswer: {one['answer']}\n\n" for one in examples)
        return self.tokenizer.encode(f"{''.join(solved)}Question: {problem['question']}\nAnswer:")

    def _rows(
        self, source: str | Path, count: int, columns: list[str], *optional: str
    ) -> list[dict[str, str]]:
        start = self.arguments.start
        found = read_rows(
            source, columns, optional=optional, config="main", split="test", limit=start + count
        )[start:]
        if not found:
            raise ValueError(f"{source} has no rows from --start {start} on")
        return found


def _generating(
    prompts: list[Ids], budget: int, options: dict[str, Any] = GREEDY, **rest: Any
) -> Workload:
    return Workload(prompts, [budget] * len(prompts), options, **rest)


def chat(source: Source) -> Workload:
    return _generating([*map(source.chat, source.instructions(source.count(64)))], 256)


def single(source: Source) -> Workload:
    return _generating([*map(source.chat, source.instructions(source.count(6)))], 96, apart=True)


def edit(source: Source) -> Workload:
    """The answers mostly repeat their prompts, as in proofreading or a change to code."""
    ask = "Rewrite this text with any spelling mistakes corrected, and change nothing else:\n\n"
    texts = [ask + problem["question"] for problem in source.problems(source.count(6))]
    return _generating([*map(source.chat, texts)], 96, apart=True)


def rollout(source: Source) -> Workload:
    problems = source.problems(source.count(8))
    prompts = [source.chat(problem["question"]) for problem in problems for _ in range(8)]
    return _generating(prompts, 384, {"do_sample": True, "temperature": 0.8, "top_k": 0})


def grpo(source: Source) -> Workload:
    """The samples of one training step. `grpo_worker` has the trainer make them, with its own options."""
    (problem,) = source.problems(1)
    return _generating(
        [source.chat(problem["question"])] * source.count(8), 64, {"do_sample": True}
    )


def fewshot(source: Source) -> Workload:
    problems = source.problems(4 + source.count(32), "answer")
    prompts = [source.behind(problems[:4], problem) for problem in problems[4:]]
    return _generating(prompts, 128, GREEDY | {"stop_strings": ["Question:"]})


def uniform(source: Source) -> Workload:
    given, vocabulary = source.arguments, source.vocabulary
    draw, low, high = random.Random(given.start), min(100, vocabulary // 2), min(40000, vocabulary)
    prompts = [
        [draw.randrange(low, high) for _ in range(given.prompt_length or 64)]
        for _ in range(source.count(len(given.budgets or range(32))))
    ]
    return _generating(prompts, 64, GREEDY | {"min_new_tokens": max(given.budgets or [64])})


def documents(source: Source) -> Workload:
    short = source.count(30)
    problems = source.problems(short + 47, "answer")
    solved = [f"{problem['question']}\n{problem['answer']}" for problem in problems[short:]]
    texts = [problem["question"] for problem in problems[:short]]
    texts += ["\n\n".join([*solved[first : first + 22], "Summarise this."]) for first in (0, 25)]
    return _generating([*map(source.chat, texts)], 48)


def agent(source: Source) -> Workload:
    """Conversations of six turns. Other problems' solutions stand in for a tool's results."""

    def turn(text: str) -> Ids:
        return source.tokenizer.encode(
            f"\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        )

    count = source.count(16)
    problems = _exactly(6 * count, source)
    results = [turn(f"Search result:\n{problem['answer']}") for problem in problems[count:]]
    prompts = [turn(problem["question"]) for problem in problems[:count]]
    return _generating(prompts, 24, replies=[results[row::count] for row in range(count)])


def choices(source: Source) -> Workload:
    """Questions behind three examples. The starts of four solutions are each one's choices."""
    count = source.count(16)
    problems = _exactly(count + 6, source)
    examples, asked = problems[:3], problems[3:]
    contexts = [source.behind(examples, problem) for problem in asked[:count] for _ in range(4)]
    starts = [source.tokenizer.encode(" " + problem["answer"][:60]) for problem in asked]
    answers = [answer for first in range(count) for answer in starts[first : first + 4]]
    return Workload(contexts, [*map(len, answers)], GREEDY, continuations=answers)


def _exactly(count: int, source: Source) -> list[dict[str, str]]:
    problems = source.problems(count, "answer")
    if len(problems) < count:
        raise ValueError(f"this workload needs {count} rows, and --start leaves {len(problems)}")
    return problems


def seq2seq(source: Source) -> Workload:
    return _generating([*map(source.tokenizer.encode, source.instructions(source.count(96)))], 128)


def beams(source: Source) -> Workload:
    prompts = [*map(source.tokenizer.encode, source.instructions(source.count(32)))]
    stopping = {"early_stopping": True} if source.arguments.early_stopping else {}
    return _generating(prompts, 128, GREEDY | {"num_beams": 4} | stopping)


QUESTIONS = (
    "Describe this picture in detail.",
    "What does the text say?",
    "Is there a circle?",
    "List the colours.",
)


def pictures(source: Source) -> Workload:
    """Each question about each picture, in an order that puts a picture's rows far apart."""
    draw = random.Random(source.arguments.start)
    images = [_drawn(draw) for _ in range(source.count(4))]
    processor, rows = AutoProcessor.from_pretrained(source.arguments.model), []
    for question in QUESTIONS:
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        rows += [
            dict(
                processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
            )
            for image in images
        ]
    return _generating([row.pop("input_ids")[0].tolist() for row in rows], 96, media=rows)


def _drawn(draw: random.Random) -> Image:
    """A circle, a square and a room's number."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (384, 384), "white")
    pen = ImageDraw.Draw(image)
    for shape in (pen.ellipse, pen.rectangle):
        left, top = draw.randrange(220), draw.randrange(60, 220)
        colour = draw.choice(["red", "green", "blue", "orange", "purple"])
        shape((left, top, left + 150, top + 150), fill=colour)
    pen.text((20, 10), f"Room {draw.randrange(100, 999)}", fill="black", font_size=40)
    return image


_ON_TEXT = chat, rollout, fewshot, uniform, documents, single, edit
_ALL = *_ON_TEXT, grpo, agent, choices, pictures, seq2seq, beams
BY_NAME: dict[str, Callable[[Source], Workload]] = {make.__name__: make for make in _ALL}


def load(arguments: argparse.Namespace, tokenizer: Any, vocabulary: int) -> Workload:
    work = BY_NAME[arguments.workload](Source(arguments, tokenizer, vocabulary))
    budgets = arguments.budgets or work.budgets
    budgets = [budgets[row % len(budgets)] for row in range(len(work.prompts))]
    return replace(work, budgets=budgets, has_callback=arguments.callback)
