"""The log-probabilities of given tokens, and of the likeliest ones in their places."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ..cache.memory import upload
from ..core.job import Job
from ..core.options import JobOptions, Rules
from ..core.prompt import Prompt
from ..core.request import Score
from ..ops.sampling import top_of

_SCORER = "scorer"  # the key of a job's `Scorer` among its callbacks


class Scorer:
    """The log-probabilities of one continuation. They stay on the device until all are in."""

    def __init__(self, context: tuple[int, ...], tokens: tuple[int, ...], top: int) -> None:
        self.context, self.tokens, self.top = context, tokens, top
        self.inputs = context + tokens[:-1]
        self.first = len(context) - 1  # the position whose logits judge the first token
        self._table: torch.Tensor | None = None

    def add(self, position: int, logits: torch.Tensor) -> None:
        """Take the logits of this position and of the next ones. It is safe to repeat."""
        rows = slice(position - self.first, position - self.first + len(logits))
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        tokens = upload(torch.tensor(self.tokens[rows], device="cpu"), logits.device)[:, None]
        is_greedy = logprobs.argmax(-1, keepdim=True) == tokens
        own = logprobs.gather(1, tokens)
        likelier = (logprobs > own).sum(1, keepdim=True) if self.top else own
        table = torch.cat([own, is_greedy, likelier, top_of(logprobs, self.top)], 1)
        if self._table is None:
            self._table = table.new_zeros(len(self.tokens), table.shape[1])
        self._table[rows] = table

    def score(self) -> Score:
        assert self._table is not None
        rows = self._table.tolist()
        logprobs, is_greedy = [row[0] for row in rows], [bool(row[1]) for row in rows]
        if not self.top:
            return Score(list(self.tokens), logprobs, is_greedy)
        tops = unzipped([read_top(row[3:]) for row in rows])
        ranks = [1 + int(row[2]) for row in rows]
        return Score(list(self.tokens), logprobs, is_greedy, *tops, ranks=ranks)


def scoring_job(id: Hashable, name: str, scorer: Scorer) -> Job:
    """Make a job whose prefill scores a continuation, and whose one step scores its last token."""
    prompt = Prompt(name, scorer.inputs)
    options = JobOptions(1, _SCORING, callbacks={_SCORER: scorer})
    if len(scorer.tokens) > 1:  # what is scored must go through the model, so it is not shared
        prompt.keys = prompt.keys[: scorer.first]
        options.scored = range(scorer.first, prompt.width - 1)
    return Job(id, prompt, options)


def scorer_of(job: Job) -> Scorer:
    return job.options.callbacks[_SCORER]


def force_by_steps(job: Job) -> None:
    """Make a scoring job decode its continuation, for a runner that has only a prompt's last logits."""
    scorer = scorer_of(job)
    job.prompt = Prompt(job.prompt.name, scorer.context)
    job.options.budget, job.options.scored = len(scorer.tokens), range(0)


def _score_next(jobs: list[Job], logits: torch.Tensor) -> torch.Tensor:
    for job, row in zip(jobs, logits.split(1), strict=True):
        scorer = scorer_of(job)
        scorer.add(job.length - 1, row)
        if len(job.tokens) + 1 < job.options.budget:
            row[0, scorer.tokens[len(job.tokens)]] = torch.inf
    return logits


_SCORING = Rules(stages=[_score_next], scorer=lambda job, *given: scorer_of(job).add(*given))


def read_top(row: list[float]) -> tuple[list[int], list[float]]:
    count = len(row) // 2
    return list(map(int, row[:count])), row[count:]


def unzipped(
    tops: list[tuple[list[int], list[float]]],
) -> tuple[list[list[int]], list[list[float]]]:
    return [tokens for tokens, _ in tops], [values for _, values in tops]
