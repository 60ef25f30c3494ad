"""Our options, put around stock's own loop of greedy search and sampling."""

from __future__ import annotations

from typing import Any

import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MaxTimeCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from ...core.job import Job
from ...decoding.noise import draw
from ...decoding.scores import read_top
from ...model import compat
from ...model.compat import Model
from ...model.ranks import needs_sync
from ...ops.sampling import top_of
from ..options import CACHE_ARGUMENTS
from ..settings import Settings

# Of the options that only stock runs, those that leave it in that loop.
_SAME_LOOP = {
    *"output_attentions cache_implementation cache_config compile_config".split(),
    *CACHE_ARGUMENTS,
}


def is_plain_loop(settings: Settings) -> bool:
    return (
        set(settings.for_stock) <= _SAME_LOOP
        and not settings.has_beams
        and settings.config.cache_implementation != "paged"
        and not compat.has_own_loop(settings.model)
    )


class StockLoop:
    """A `custom_generate` that adds seeds, budgets and log-probabilities to stock's loop.

    Its steps read nothing back from the device.
    """

    def __init__(
        self, settings: Settings, budgets: list[int] | None, keys: list[int] | None
    ) -> None:
        self.settings, self.budgets, self.keys = settings, budgets, keys
        self.width = 0  # of the prompts
        self.stops: list[torch.Tensor] = []  # for each step, the rows that met a criterion
        self._logprobs: list[torch.Tensor] = []  # of each row's token, then `top_of`
        self._scores: list[torch.Tensor] = []

    def __call__(
        self,
        model: Model,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        settings, self.width = self.settings, input_ids.shape[1]
        self._limits = input_ids.new_tensor(self.budgets or [])
        processors = [self._note_logits] * bool(settings.logprobs_option) + logits_processor
        criteria = _Criteria(stopping_criteria, self)
        if strings := settings.config.stop_strings:  # stock gives us no tokenizer to build it
            criteria.append(StopStringCriteria(settings.tokenizer, strings))
        output = compat.sample_loop(
            model,
            input_ids,
            logits_processor=LogitsProcessorList(processors + [self._draw] * bool(self.keys)),
            stopping_criteria=criteria,
            generation_config=generation_config,
            synced_gpus=needs_sync(model, settings.synced_gpus),
            streamer=settings.streamer,
            **model_kwargs,
        )
        if self.keys and getattr(output, "scores", None):
            output.scores = tuple(self._scores[: len(output.scores)])
        return output

    def add_logprobs(self, jobs: list[Job]) -> None:
        """Give each row's job those of its tokens, if they were asked for."""
        table = torch.stack(self._logprobs, dim=1).tolist() if self._logprobs else ()
        for job, steps in zip(jobs, table, strict=False):
            job.details.logprobs = [step[0] for step in steps[: len(job.tokens)]]
            job.details.tops = [read_top(step[1:]) for step in steps[: len(job.tokens)]]

    def after_step(self, ids: torch.Tensor, stopped: torch.Tensor) -> torch.Tensor:
        """Return the rows that have ended."""
        self.stops.append(stopped)
        if self.settings.logprobs_option:
            own = self._all_logprobs.gather(1, ids[:, -1:])
            top = top_of(self._all_logprobs, self.settings.top_count)
            self._logprobs.append(torch.cat([own, top], dim=1))
        return stopped | (self._limits <= len(self.stops)) if self.budgets else stopped

    def _note_logits(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self._all_logprobs = (logits / (self.settings.config.temperature or 1)).log_softmax(-1)
        return logits

    def _draw(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Leave stock no choice but the token that the seed gives in any other call."""
        if self.settings.config.output_scores:
            self._scores.append(scores)
        tokens = draw(scores, self.keys or [], [ids.shape[1] - self.width] * len(ids))
        others = torch.arange(scores.shape[1], device=scores.device) != tokens[:, None]
        return scores.masked_fill(others, -torch.inf)


class _Criteria(StoppingCriteriaList):
    """Criteria that report to a `StockLoop`. They stay a list, since stock looks at their types."""

    def __init__(self, criteria: StoppingCriteriaList, loop: StockLoop) -> None:
        super().__init__(criteria)
        self.loop = loop

    def __call__(self, ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        stopped = spent = ids.new_zeros(len(ids), dtype=torch.bool)
        for criterion in self:
            if type(criterion) in (MaxLengthCriteria, MaxTimeCriteria):
                spent = spent | criterion(ids, scores, **options)
            else:
                stopped = stopped | criterion(ids, scores, **options)
        return self.loop.after_step(ids, stopped) | spent
