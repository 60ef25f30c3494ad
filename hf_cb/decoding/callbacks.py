"""A request's own logits processors and stopping criteria, which see that request alone.

They belong to its job and not to its rules. So its row is still sampled in one batch with the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from transformers import PrefixConstrainedLogitsProcessor, StoppingCriteriaList

from ..cache.memory import is_out_of_memory, upload
from ..core.job import Job

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # ids and scores to scores
PROCESSORS, CRITERIA, ALLOWED = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"


def take_callbacks(options: dict[str, Any]) -> dict[str, Any]:
    """Take out of a request's options the callbacks that its job can carry.

    Those of transformers' own classes stay, since they may replace an option.
    """
    own = {
        name: list(given)
        for name in (PROCESSORS, CRITERIA)
        if isinstance(given := options.get(name), list | tuple)
        and given
        and all(callable(one) and not _is_stocks(one) for one in given)
    }
    options |= {name: [] for name in own}  # they still replace the generator's defaults
    if callable(options.get(ALLOWED)):
        own[ALLOWED] = [PrefixConstrainedLogitsProcessor(options.pop(ALLOWED), num_beams=1)]
    return own


def _is_stocks(callback: object) -> bool:
    return any(
        kind.__module__.startswith("transformers.")
        and kind.__name__ not in ("LogitsProcessor", "StoppingCriteria")
        for kind in type(callback).__mro__
    )


def own_processors(jobs: list[Job], scores: torch.Tensor, option: str = PROCESSORS) -> torch.Tensor:
    """Give each row to the processors that its job has for this option."""
    return on_each_alone(lambda job: enumerate(job.options.callbacks[option]), option, jobs, scores)


def on_each_alone(
    processors_of: Callable[[Job], Iterable[tuple[int, Processor]]],
    name: Hashable,
    jobs: list[Job],
    scores: torch.Tensor,
) -> torch.Tensor:
    for job, own in zip(jobs, scores.split(1), strict=True):
        try:
            for index, processor in () if job.error else processors_of(job):
                ask = partial(processor, _ids_of(job, scores.device), own.clone())
                own[:] = job.ask_once((name, index), ask)
        except Exception as error:
            if not job.options.rules.fails_alone or is_out_of_memory(error):
                raise
            job.error = f"a logits processor raised {error!r}"
    return scores


def met_criteria(shared: StoppingCriteriaList | None, jobs: list[Job]) -> list[Job]:
    """Ask these criteria, or else each job's own. All answers are read from the device at once."""
    verdicts = {}
    for job in jobs:
        try:
            criteria = shared or StoppingCriteriaList(job.options.callbacks[CRITERIA])
            ask = partial(criteria, _ids_of(job, job.options.rules.device), None)
            verdicts[job] = job.ask_once(CRITERIA, ask).reshape(1)
        except Exception as error:
            if not job.options.rules.fails_alone:
                raise
            job.fail(f"its stopping criterion raised {error!r}")
    return list(compress(verdicts, torch.cat([*verdicts.values()]).tolist())) if verdicts else []


def _ids_of(job: Job, device: torch.device | None) -> torch.Tensor:
    return upload(np.array(job.history_array(), np.int64)[None], device or torch.device("cpu"))
