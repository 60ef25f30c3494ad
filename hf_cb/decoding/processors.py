"""Stock's logits processors, in stock's order, on rows of different lengths and histories.

Each is shown *stand-in* ids that make it treat a row as it would that row alone, and that many rows
have in common, so it still runs on a batch. Only `filters.py` has twins of ours.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import logits_process as stock

from ..cache.memory import upload
from ..core.job import Job
from ..core.options import Stage
from ..model import compat
from ..model.compat import Model
from ..ops.sampling import NUMBERS
from . import filters
from .callbacks import ALLOWED, Processor, on_each_alone, own_processors
from .lockstep import Lockstep
from .penalties import penalise_jobs
from .rows import GAP, RowBatch, padded
from .schema import Schemas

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


def _prompt_ids(rows: RowBatch) -> np.ndarray:
    """Count the ids of each prompt, of which embeddings have none."""
    return rows.once("ids", lambda: np.array([len(job.prompt.ids) for job in rows]))


# They read only the length. Each entry gives the rows that the processor would change, and the length to show it.
LENGTH_ONLY: dict[type, Callable[[stock.LogitsProcessor, RowBatch], tuple[np.ndarray, int]]] = {
    stock.MinLengthLogitsProcessor: lambda p, rows: (
        rows.widths + rows.counts < rows.values("min_length", p.min_length),
        0,
    ),
    stock.MinNewTokensLengthLogitsProcessor: lambda p, rows: (
        rows.counts < rows.values("min_new_tokens", p.min_new_tokens),
        TEMPLATE_WIDTH,
    ),
    stock.ForcedBOSTokenLogitsProcessor: lambda p, rows: (_prompt_ids(rows) + rows.counts == 1, 1),
    stock.ForcedEOSTokenLogitsProcessor: lambda p, rows: (
        rows.counts == rows.budgets - 1,
        p.max_length - 1,
    ),
    # After a prompt of one token, a forced BOS takes the first step.
    stock.SuppressTokensAtBeginLogitsProcessor: lambda p, rows: (
        rows.counts == (_prompt_ids(rows) <= 1) * p.follows_forced_bos,
        p.begin_index,
    ),
}
# They read only the last few tokens. Each entry says how many.
TAIL_ONLY: dict[type, Callable[[stock.LogitsProcessor], int]] = {
    stock.SequenceBiasLogitsProcessor: lambda p: max(map(len, p.sequence_bias), default=1),
    stock.NoBadWordsLogitsProcessor: lambda p: max(map(len, p.sequence_bias), default=1),
    stock.WatermarkLogitsProcessor: lambda p: p.context_width,
}

# Whisper passes these as a user would. They read only the tokens from their `begin_index` on.
FROM_BEGIN = (stock.SuppressTokensAtBeginLogitsProcessor, stock.WhisperTimeStampLogitsProcessor)


# Their one number may be a column, with each job's row option. These are its option and its attribute.
TAKE_COLUMNS = {
    stock.TemperatureLogitsWarper: ("temperature", "temperature"),
    stock.TopPLogitsWarper: ("top_p", "top_p"),
    stock.MinPLogitsWarper: ("min_p", "min_p"),
    stock.TypicalLogitsWarper: ("typical_p", "mass"),
    stock.EpsilonLogitsWarper: ("epsilon_cutoff", "epsilon"),
    stock.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
}

# A target's sampler can stand for these. Likewise.
AS_NUMBERS = {
    **{kind: entry for kind, entry in TAKE_COLUMNS.items() if entry[0] in NUMBERS},
    stock.TopKLogitsWarper: ("top_k", "top_k"),
    stock.MinLengthLogitsProcessor: ("min_length", "min_length"),
    stock.MinNewTokensLengthLogitsProcessor: ("min_new_tokens", "min_new_tokens"),
}
# They take no column, so they run once for each value that some job has of this row option.
TAKE_ONE_VALUE = {
    stock.EtaLogitsWarper: "eta_cutoff",
    stock.TopHLogitsWarper: "top_h",
    stock.EncoderRepetitionPenaltyLogitsProcessor: "encoder_repetition_penalty",
    stock.NoRepeatNGramLogitsProcessor: "no_repeat_ngram_size",
    stock.EncoderNoRepeatNGramLogitsProcessor: "encoder_no_repeat_ngram_size",
}
MAX_VALUES = 64  # of such an option, whose stages are kept
LEAST_TOP_P = 1e-4  # below it, rounding could ban the best token too


def jobs_own(batch: int, ids: torch.Tensor) -> list[int]:
    """Stand for the `prefix_allowed_tokens_fn` that each job brings."""
    raise AssertionError("its stage asks the jobs")


class Callbacks(NamedTuple):
    """The user's own logits processors, stopping criteria and prefix function."""

    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    allowed_tokens: Callable[[int, torch.Tensor], list[int]] | None
    begin: int | None = None  # the width of the decoder's prompts, if the model has an encoder

    def reads_only_answers(self, processor: stock.LogitsProcessor) -> bool:
        return type(processor) in FROM_BEGIN and processor.begin_index == self.begin

    def with_state(self) -> list[str]:
        """Name the options whose callbacks may keep state by row."""
        given = {
            "logits_processor": any(
                type(processor) not in SCORES_ONLY and not self.reads_only_answers(processor)
                for processor in self.processors
            ),
            "stopping_criteria": self.criteria,
            "prefix_allowed_tokens_fn": self.allowed_tokens,
        }
        return [name for name, callbacks in given.items() if callbacks]


def scores_device(model: Model) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Stages(list[Stage]):
    """The stages of some rules, in order, with what a burst must know of them."""

    read_tokens = False  # some stage needs the newest token on the host
    numbers: dict[str, float] | None = None  # if all are among `NUMBERS`, those that are there
    eos: Sequence[int] = ()  # that a least length bans


class Processors:
    """The logits processors that stock builds for a config, each turned into a stage that serves a batch of jobs."""

    def __init__(
        self,
        model: Model,
        config: GenerationConfig,
        callbacks: Callbacks,
        lockstep: Lockstep | None,
    ) -> None:
        self.model, self.config, self.callbacks, self.lockstep = model, config, callbacks, lockstep
        self.device = scores_device(model)
        self.keep_state = False  # whether some stage must see each token once, and no other

    def stages(self) -> Stages:
        self._template = template = self.from_stock([0] * TEMPLATE_WIDTH, budget=1)
        stages = Stages(
            self._for_each_value(index)
            if self._is_stocks(one, TAKE_ONE_VALUE)
            else self._stage(index, one)
            for index, one in enumerate(template)
        )
        stages.read_tokens = any(map(self._reads_tokens, template))
        stages.eos = sorted(compat.eos_tokens(self.config))
        others = [one for one in template if one is not penalise_jobs]
        if all(self._is_stocks(one, AS_NUMBERS) for one in others):
            options = ((one, *AS_NUMBERS[type(one)]) for one in others)
            numbers = {name: getattr(one, attribute) for one, name, attribute in options}
            is_in_order = list(numbers) == [name for name in NUMBERS if name in numbers]
            stages.numbers = numbers if is_in_order else None
        return stages

    def _reads_tokens(self, processor: stock.LogitsProcessor) -> bool:
        kind = type(processor)
        if processor is penalise_jobs or kind in SCORES_ONLY:
            return False
        on_device = [*LENGTH_ONLY, stock.RepetitionPenaltyLogitsProcessor]
        is_served = self._is_stocks(processor, on_device)
        if kind is stock.SuppressTokensAtBeginLogitsProcessor:
            return not (is_served or self.callbacks.reads_only_answers(processor))
        return not is_served

    def _is_stocks(self, processor: object, kinds: Container[type]) -> bool:
        """Tell whether stock has built it from an option, and it is of one of these kinds."""
        is_users = any(processor is given for given in self.callbacks.processors)
        return type(processor) in kinds and not is_users

    def _for_each_value(self, index: int) -> Stage:
        name = TAKE_ONE_VALUE[type(self._template[index])]

        @lru_cache(MAX_VALUES)
        def stage_for(value: float) -> Stage:
            twin = copy.copy(self)
            twin.config = copy.copy(self.config)
            setattr(twin.config, name, value)
            return self._stage(index, twin.from_stock([0] * TEMPLATE_WIDTH, budget=1)[index])

        def stage(jobs: RowBatch, scores: torch.Tensor) -> torch.Tensor:
            def apply(value: float, rows: list[int], theirs: torch.Tensor) -> torch.Tensor:
                return stage_for(value)(RowBatch(jobs[row] for row in rows), theirs)

            return _by_value(apply, jobs.values(name, getattr(self.config, name)).tolist(), scores)

        return stage

    def from_stock(
        self, prompt: list[int], budget: int, negative: tuple[int, ...] | None = None
    ) -> list[stock.LogitsProcessor]:
        """Return the processors that stock builds for this prompt alone."""
        config = copy.copy(self.config)
        config.max_length = len(prompt) + budget
        if config.min_new_tokens is not None:
            config.min_length = 0
        negatives = None if negative is None else torch.tensor([negative], device=self.device)
        return compat.logits_processors(
            self.model,
            config,
            self.device,
            input_ids_seq_length=len(prompt),
            encoder_input_ids=torch.tensor([prompt], dtype=torch.long, device=self.device),
            prefix_allowed_tokens_fn=self.callbacks.allowed_tokens,
            logits_processor=self.callbacks.processors,
            negative_prompt_ids=negatives,
        )

    def _stage(self, index: int, processor: stock.LogitsProcessor) -> Stage:
        if isinstance(processor, Schemas) or processor is penalise_jobs:
            return processor
        kind = type(processor)
        is_users = any(processor is given for given in self.callbacks.processors)
        if processor is own_processors or (
            kind is stock.PrefixConstrainedLogitsProcessor
            and self.callbacks.allowed_tokens is jobs_own
            and not is_users
        ):
            self.keep_state = True
            return own_processors if is_users else partial(own_processors, option=ALLOWED)
        if self._is_stocks(processor, [stock.TopKLogitsWarper]):
            return partial(_top_k, processor)
        before = self._template[index - 1] if index else None
        follows_top_k = self._is_stocks(before, [stock.TopKLogitsWarper])
        if follows_top_k and self._is_stocks(processor, [stock.TopPLogitsWarper]):
            return partial(_top_p_after, before, processor)
        if kind in TAKE_COLUMNS and not is_users:
            return partial(_with_row_option, processor)
        if kind in SCORES_ONLY:
            return partial(_on_scores, processor)
        if is_users and self.callbacks.reads_only_answers(processor):
            return partial(_on_answers, processor)
        if is_users or kind is stock.PrefixConstrainedLogitsProcessor:
            self.keep_state = True
            if self.lockstep:
                return partial(self.lockstep.process, processor)
            return partial(on_each_alone, lambda job: [(0, processor)], index)
        if kind in WHOLE_HISTORY:
            return partial(_on_histories, processor)
        if kind in BY_ROW:
            return partial(BY_ROW[kind], processor)
        if kind is stock.SuppressTokensAtBeginLogitsProcessor:
            processor.follows_forced_bos = self.config.forced_bos_token_id is not None
        if kind in LENGTH_ONLY:
            return partial(_when_due, processor)
        if kind in TAIL_ONLY:
            return partial(_on_tails, processor, TAIL_ONLY[kind](processor))
        self.keep_state = True
        return partial(self._one_each, index)

    def _one_each(self, index: int, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
        """Give each job a processor of its own, as those need that hold a row's state, or that we do not know."""
        for row, job in enumerate(jobs):
            own, history = scores[row : row + 1], job.history()
            if index not in job.processors.own:
                ids, negative = list(job.prompt.ids), job.prompt.negative_ids
                processor = self.from_stock(ids, job.options.budget, negative)[index]
                for length in range(len(job.prompt.ids), len(history)):  # catches up after a fault
                    _on_ids(processor, [history[:length]], own.clone())
                job.processors.own[index] = processor
            own[:] = _on_ids(job.processors.own[index], [history], own)
        return scores


def _on_scores(
    processor: stock.LogitsProcessor, jobs: list[Job], scores: torch.Tensor
) -> torch.Tensor:
    return processor(None, scores)


def _on_histories(processor: Processor, rows: RowBatch, scores: torch.Tensor) -> torch.Tensor:
    return _on_table(processor, rows.history(scores.device), rows.highest_id, scores)


def _when_due(processor: Processor, rows: RowBatch, scores: torch.Tensor) -> torch.Tensor:
    return _on_length(processor, *LENGTH_ONLY[type(processor)](processor, rows), scores)


def _on_tails(
    processor: Processor, size: int, rows: RowBatch, scores: torch.Tensor
) -> torch.Tensor:
    return _on_ids(processor, [job.history(size) for job in rows], scores)


def _on_answers(
    processor: stock.LogitsProcessor, jobs: RowBatch, scores: torch.Tensor
) -> torch.Tensor:
    prompt = [0] * processor.begin_index
    if type(processor) is stock.SuppressTokensAtBeginLogitsProcessor:  # it would look at every step
        return _on_length(processor, jobs.counts == 0, len(prompt), scores)
    return _on_ids(processor, [prompt + job.tokens for job in jobs], scores)


def _with_row_option(
    processor: stock.LogitsProcessor, jobs: RowBatch, scores: torch.Tensor
) -> torch.Tensor:
    option, attribute = TAKE_COLUMNS[type(processor)]
    twin = copy.copy(processor)
    setattr(twin, attribute, jobs.column(option, getattr(twin, attribute), scores.device))
    return (_on_scores if type(twin) in SCORES_ONLY else _on_histories)(twin, jobs, scores)


def _top_k(processor: stock.LogitsProcessor, jobs: RowBatch, scores: torch.Tensor) -> torch.Tensor:
    counts = jobs.values("top_k", processor.top_k)
    if (counts != counts[0]).any():
        column = jobs.once("top_k", partial(upload, counts[:, None], scores.device))
        return filters.top_k(scores, column, int(counts.max()))
    return stock.TopKLogitsWarper(int(counts[0]))(None, scores) if counts[0] else scores


def _top_p_after(
    top_k: stock.LogitsProcessor, top_p: stock.LogitsProcessor, jobs: RowBatch, scores: torch.Tensor
) -> torch.Tensor:
    counts, shares = jobs.values("top_k", top_k.top_k), jobs.values("top_p", top_p.top_p)
    if not counts.min() or counts.max() > filters.MAX_TOP_K or shares.min() < LEAST_TOP_P:
        return _with_row_option(top_p, jobs, scores)
    share = jobs.column("top_p", top_p.top_p, scores.device)
    return filters.top_p_after_top_k(scores, share, int(counts.max()))


def _on_padded(
    processor: Processor, histories: Sequence[Sequence[int]], scores: torch.Tensor
) -> torch.Tensor:
    ids = padded(histories)
    return _on_table(processor, upload(ids, scores.device).long(), int(ids.max(initial=0)), scores)


def _on_table(
    processor: Processor, ids: torch.Tensor, most: int, scores: torch.Tensor
) -> torch.Tensor:
    """Run a processor on padded ids, which go up to `most`. Each `GAP` becomes an id beyond those and the scores."""
    vocabulary = scores.shape[1]
    pad = max(vocabulary, most + 1)
    wider = F.pad(scores, (0, pad + 1 - vocabulary))
    return processor(ids.masked_fill(ids == GAP, pad), wider)[:, :vocabulary]


def _encoder_ids(job: Job) -> tuple[int, ...]:
    """Return what stock takes for the encoder's input, which is the prompt where there is no encoder."""
    return job.prompt.source.ids if job.prompt.source else job.prompt.ids


def _favour_the_prompt(
    processor: stock.LogitsProcessor, jobs: list[Job], scores: torch.Tensor
) -> torch.Tensor:
    def with_prompts(prompts: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        processor.encoder_input_ids = prompts
        return processor(None, scores)

    return _on_padded(with_prompts, [list(_encoder_ids(job)) for job in jobs], scores)


def _ban_the_prompts_ngrams(
    processor: stock.LogitsProcessor, jobs: list[Job], scores: torch.Tensor
) -> torch.Tensor:
    """Ban them by the plain processor, which does so if it is shown the prompt, a gap, and the last few tokens."""
    size = processor.ngram_size
    tails = [job.history(size - 1) if size > 1 else () for job in jobs]
    histories = [[*_encoder_ids(job), GAP, *tail] for job, tail in zip(jobs, tails, strict=True)]
    return _on_padded(stock.NoRepeatNGramLogitsProcessor(size), histories, scores)


def _decay(processor: stock.LogitsProcessor, jobs: list[Job], scores: torch.Tensor) -> torch.Tensor:
    """Apply the length penalty. It raises its factor to the steps so far, so show it one step, and a factor a row."""
    steps = np.array([[len(job.tokens)] for job in jobs]) + TEMPLATE_WIDTH
    steps = steps - processor.regulation_start
    if steps.max() <= 0:
        return scores
    twin = copy.copy(processor)
    factors = torch.from_numpy(float(processor.regulation_factor) ** steps.clip(0)).float()
    twin.regulation_start, twin.regulation_factor = 0, upload(factors, scores.device)
    return twin(scores.new_zeros((len(jobs), 1), dtype=torch.long), scores)


# They hold one value for a whole batch, where our rows need one each.
BY_ROW = {
    stock.EncoderRepetitionPenaltyLogitsProcessor: _favour_the_prompt,
    stock.EncoderNoRepeatNGramLogitsProcessor: _ban_the_prompts_ngrams,
    stock.ExponentialDecayLengthPenalty: _decay,
}


def _on_length(
    processor: Processor, is_due: np.ndarray, length: int, scores: torch.Tensor
) -> torch.Tensor:
    """Show a processor ids of this length, and keep its result for the rows where it `is_due`."""
    if not is_due.any():
        return scores
    changed = processor(scores.new_zeros((), dtype=torch.long).expand(len(scores), length), scores)
    if is_due.all():
        return changed
    return torch.where(upload(is_due[:, None], scores.device), changed, scores)


def _on_ids(processor: Processor, histories: list[list[int]], scores: torch.Tensor) -> torch.Tensor:
    def apply(_: int, rows: list[int], own: torch.Tensor) -> torch.Tensor:
        ids = np.array([histories[row] for row in rows], np.int64)
        return processor(upload(ids, own.device), own)

    return _by_value(apply, list(map(len, histories)), scores)


def _by_value(
    apply: Callable[[Any, list[int], torch.Tensor], torch.Tensor],
    values: Sequence[object],
    scores: torch.Tensor,
) -> torch.Tensor:
    """Call `apply` with each value, the rows that have it, and their scores."""
    groups = defaultdict(list)
    for row, value in enumerate(values):
        groups[value].append(row)
    for value, rows in groups.items():
        if len(rows) == len(scores):
            return apply(value, rows, scores)
        index = upload(np.array(rows), scores.device)
        scores[index] = apply(value, rows, scores[index])
    return scores
