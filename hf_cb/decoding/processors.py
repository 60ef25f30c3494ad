"""Stock's logits processors, in stock's order, on rows that have different lengths and histories.

We reimplement none of them. Each is shown *stand-in* ids that make it treat a row as it would that row alone, and that
many rows have in common, so it still runs on a batch.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import logits_process as stock

from ..core.job import Job
from ..core.rules import Stage
from ..model import compat
from ..model.compat import Model
from .lockstep import Lockstep

TEMPLATE_WIDTH = 2  # the shared processors are built for a prompt of this width

# They never look at the ids.
SCORES_ONLY = (
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.TopHLogitsWarper,
    stock.MinPLogitsWarper,
    stock.TypicalLogitsWarper,
    stock.EpsilonLogitsWarper,
    stock.EtaLogitsWarper,
    stock.SuppressTokensLogitsProcessor,
    stock.InfNanRemoveLogitsProcessor,
    stock.LogitNormalization,
)

# They read the whole history, in which a token outside the vocabulary can serve as padding.
WHOLE_HISTORY = (stock.RepetitionPenaltyLogitsProcessor, stock.NoRepeatNGramLogitsProcessor)


def _is_first_free_step(processor: Any, job: Job) -> bool:
    """After a prompt of one token, a forced BOS takes the first step."""
    return len(job.tokens) == int(len(job.prompt) <= 1 and processor.follows_forced_bos)


# They read only the length. Each entry gives the length to show, or None where the processor would change nothing.
LENGTH_ONLY: dict[type, Callable[[Any, Job], int | None]] = {
    stock.MinLengthLogitsProcessor: lambda p, job: 0 if job.length < p.min_length else None,
    stock.MinNewTokensLengthLogitsProcessor: (
        lambda p, job: TEMPLATE_WIDTH if len(job.tokens) < p.min_new_tokens else None
    ),
    stock.ForcedBOSTokenLogitsProcessor: lambda p, job: 1 if len(job.prompt) + len(job.tokens) == 1 else None,
    stock.ForcedEOSTokenLogitsProcessor: lambda p, job: p.max_length - 1 if len(job.tokens) == job.budget - 1 else None,
    stock.SuppressTokensAtBeginLogitsProcessor: (lambda p, job: p.begin_index if _is_first_free_step(p, job) else None),
    stock.ExponentialDecayLengthPenalty: (
        lambda p, job: length if (length := TEMPLATE_WIDTH + len(job.tokens)) > p.regulation_start else None
    ),
}

# They read only the last few tokens. Each entry says how many.
TAIL_ONLY: dict[type, Callable[[Any], int]] = {
    stock.SequenceBiasLogitsProcessor: lambda p: max(map(len, p.sequence_bias), default=1),
    stock.NoBadWordsLogitsProcessor: lambda p: max(map(len, p.sequence_bias), default=1),
    stock.WatermarkLogitsProcessor: lambda p: p.context_width,
}


class Callbacks(NamedTuple):
    """The user's own."""

    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    allowed_tokens: Callable[[int, torch.Tensor], list[int]] | None

    def with_state(self) -> list[str]:
        """The names of the options whose callbacks may keep state by row."""
        given = {
            "logits_processor": any(type(processor) not in SCORES_ONLY for processor in self.processors),
            "stopping_criteria": self.criteria,
            "prefix_allowed_tokens_fn": self.allowed_tokens,
        }
        return [name for name, callbacks in given.items() if callbacks]


def scores_device(model: Model) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Processors:
    def __init__(self, model: Model, config: GenerationConfig, callbacks: Callbacks, lockstep: Lockstep | None) -> None:
        self.model, self.config, self.callbacks, self.lockstep = model, config, callbacks, lockstep
        self.device = scores_device(model)

    def stages(self) -> list[Stage]:
        template = self._build([0] * TEMPLATE_WIDTH, budget=1)
        return [self._stage(index, processor) for index, processor in enumerate(template)]

    def _build(self, prompt: list[int], budget: int, negative: tuple[int, ...] | None = None) -> list[Any]:
        config = copy.copy(self.config)
        config.max_length = len(prompt) + budget
        if config.min_new_tokens is not None:
            config.min_length = 0
        return compat.logits_processors(
            self.model,
            config,
            self.device,
            input_ids_seq_length=len(prompt),
            encoder_input_ids=torch.tensor([prompt], dtype=torch.long, device=self.device),
            prefix_allowed_tokens_fn=self.callbacks.allowed_tokens,
            logits_processor=self.callbacks.processors,
            negative_prompt_ids=None if negative is None else torch.tensor([negative], device=self.device),
        )

    def _stage(self, index: int, processor: Any) -> Stage:
        kind = type(processor)
        if kind in SCORES_ONLY:
            return lambda jobs, scores: processor(None, scores)
        if kind is stock.PrefixConstrainedLogitsProcessor or any(processor is p for p in self.callbacks.processors):
            return lambda jobs, scores: self._users(processor, jobs, scores)
        if kind in WHOLE_HISTORY:
            return lambda jobs, scores: _on_padded_history(processor, jobs, scores)
        if kind is stock.SuppressTokensAtBeginLogitsProcessor:
            processor.follows_forced_bos = self.config.forced_bos_token_id is not None
        if kind in LENGTH_ONLY:
            return lambda jobs, scores: _on_lengths(processor, [LENGTH_ONLY[kind](processor, j) for j in jobs], scores)
        if kind in TAIL_ONLY:
            tail = TAIL_ONLY[kind](processor)
            return lambda jobs, scores: _on_ids(processor, [job.history(tail) for job in jobs], scores)
        return lambda jobs, scores: self._one_each(index, jobs, scores)

    def _users(self, processor: Any, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
        if self.lockstep:
            return self.lockstep.process(processor, jobs, scores)
        return _on_ids(processor, [job.history() for job in jobs], scores)

    def _one_each(self, index: int, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
        """For processors that hold a row's prompt or state, and for those that we have never seen."""
        for row, job in enumerate(jobs):
            if job.own_processors is None:
                job.own_processors = self._build(list(job.prompt), job.budget, job.negative_prompt)
            scores[row : row + 1] = _on_ids(job.own_processors[index], [job.history()], scores[row : row + 1])
        return scores


def _on_padded_history(processor: Any, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
    vocabulary = scores.shape[1]
    histories = [job.history() for job in jobs]
    ids = np.full((len(jobs), max(map(len, histories))), vocabulary)
    for row, history in zip(ids, histories, strict=True):
        row[len(row) - len(history) :] = history
    padded: torch.Tensor = processor(torch.from_numpy(ids).to(scores.device, non_blocking=True), F.pad(scores, (0, 1)))
    return padded[:, :vocabulary]


def _on_lengths(processor: Any, lengths: list[int | None], scores: torch.Tensor) -> torch.Tensor:
    def ids(rows: list[int], length: int) -> torch.Tensor:
        return scores.new_zeros((), dtype=torch.long).expand(len(rows), length)

    return _by_length(processor, lengths, ids, scores)


def _on_ids(processor: Any, histories: list[list[int]], scores: torch.Tensor) -> torch.Tensor:
    def ids(rows: list[int], length: int) -> torch.Tensor:
        chosen = torch.tensor([histories[row] for row in rows], dtype=torch.long, device="cpu")
        return chosen.to(scores.device, non_blocking=True)

    return _by_length(processor, [len(history) for history in histories], ids, scores)


def _by_length(
    processor: Any, lengths: list[Any], ids: Callable[[list[int], int], torch.Tensor], scores: torch.Tensor
) -> torch.Tensor:
    groups = defaultdict(list)
    for row, length in enumerate(lengths):
        if length is not None:
            groups[length].append(row)
    for length, rows in groups.items():
        if len(rows) == len(scores):
            return processor(ids(rows, length), scores)
        scores[rows] = processor(ids(rows, length), scores[rows])
    return scores
