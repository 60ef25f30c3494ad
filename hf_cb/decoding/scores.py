"""This module computes the log-probabilities of given tokens, and of the likeliest ones in their places."""

from __future__ import annotations

import torch

from ..cache.memory import upload
from ..core.job import Job
from ..core.options import JobOptions, Rules
from ..core.prompt import Prompt
from ..core.request import Score


class Sheet:
    """A sheet collects the log-probabilities of one continuation.

    They stay on the device until all are in.
    """

    def __init__(self, context: tuple[int, ...], tokens: tuple[int, ...], top: int) -> None:
        self.tokens, self.top = tokens, top
        self.inputs = context + tokens[:-1]
        self.first = len(context) - 1  # the position whose logits judge the first token
        self._marks: torch.Tensor | None = None

    def mark(self, position: int, logits: torch.Tensor) -> None:
        """`logits` are those of this position and of the next ones. Safe to repeat."""
        rows = slice(position - self.first, position - self.first + len(logits))
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        tokens = upload(torch.tensor(self.tokens[rows], device="cpu"), logits.device)[:, None]
        is_greedy = logprobs.argmax(-1, keepdim=True) == tokens
        marks = torch.cat([logprobs.gather(1, tokens), is_greedy, top_of(logprobs, self.top)], 1)
        if self._marks is None:
            self._marks = marks.new_zeros(len(self.tokens), marks.shape[1])
        self._marks[rows] = marks

    def score(self) -> Score:
        assert self._marks is not None
        rows = self._marks.tolist()
        logprobs, is_greedy = [row[0] for row in rows], [bool(row[1]) for row in rows]
        tops = unzipped([read_top(row[2:]) for row in rows]) if self.top else (None, None)
        return Score(list(self.tokens), logprobs, is_greedy, *tops)


def jobs_for(sheets: list[Sheet]) -> list[Job]:
    """A job's one step marks the last token. The others are marked as its prompt is prefilled."""

    def mark(job: Job, position: int, logits: torch.Tensor) -> None:
        assert isinstance(job.id, int)
        sheets[job.id].mark(position, logits)

    def mark_last(jobs: list[Job], logits: torch.Tensor) -> torch.Tensor:
        for job, row in zip(jobs, logits.split(1), strict=True):
            mark(job, job.prompt.width - 1, row)
        return logits

    rules = Rules(stages=[mark_last], scorer=mark)
    jobs = []
    for index, sheet in enumerate(sheets):
        prompt, options = Prompt(f"pair {index}", sheet.inputs), JobOptions(1, rules)
        if len(sheet.tokens) > 1:  # what is scored must go through the model, so it is not shared
            prompt.keys = prompt.keys[: sheet.first]
            options.scored = range(sheet.first, prompt.width - 1)
        jobs.append(Job(index, prompt, options))
    return jobs


def top_of(logprobs: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's likeliest tokens, then their values. float32 holds ids exactly up to 16 million."""
    if not count:
        return logprobs[:, :0]
    values, tokens = logprobs.topk(count)
    return torch.cat([tokens.float(), values], dim=1)


def read_top(row: list[float]) -> tuple[list[int], list[float]]:
    count = len(row) // 2
    return list(map(int, row[:count])), row[count:]


def unzipped(
    tops: list[tuple[list[int], list[float]]],
) -> tuple[list[list[int]], list[list[float]]]:
    return [tokens for tokens, _ in tops], [values for _, values in tops]
