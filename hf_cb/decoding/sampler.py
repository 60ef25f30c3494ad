"""One step's tokens, with one read back from the device."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..cache.memory import is_out_of_memory
from ..core.job import Job
from .noise import draw

if TYPE_CHECKING:
    from ..api.settings import Settings

NOT_FINITE = "its scores are NaN or infinite, so no token can be sampled"


class Draw(NamedTuple):
    token: int
    logprob: float | None
    scores: torch.Tensor | None
    logits: torch.Tensor | None

    def append_to(self, job: Job) -> None:
        job.tokens.append(self.token)
        if self.logprob is not None:
            job.logprobs.append(self.logprob)
        if self.scores is not None:
            job.scores.append(self.scores)
        if self.logits is not None:
            job.logits.append(self.logits)


class _Group(NamedTuple):
    jobs: list[Job]
    tokens: torch.Tensor
    logprobs: torch.Tensor
    scores: torch.Tensor | None
    logits: torch.Tensor | None


def sample(jobs: list[Job], logits: torch.Tensor) -> dict[Job, Draw]:
    """A job that is missing from the result has failed."""
    rows_of = defaultdict(list)
    for row, job in enumerate(jobs):
        rows_of[job.settings].append(row)
    groups = []
    for settings, rows in rows_of.items():
        members = [jobs[row] for row in rows]
        try:
            groups.append(_choose(settings, members, logits if len(rows) == len(jobs) else logits[rows]))
        except Exception as error:
            if not settings.fails_alone or is_out_of_memory(error):
                raise
            for job in members:
                job.fail(f"a logits processor raised {error!r}")
    if not groups:
        return {}
    # float32 holds token ids exactly up to 16 million.
    results = iter(torch.cat([torch.stack([g.tokens.float(), g.logprobs], dim=1) for g in groups]).tolist())
    draws = {}
    for group in groups:
        for row, (job, (token, logprob)) in enumerate(zip(group.jobs, results, strict=False)):
            if token < 0:
                job.fail(NOT_FINITE)
                continue
            kept = [None if table is None else table[row] for table in (group.scores, group.logits)]
            draws[job] = Draw(int(token), logprob if job.settings.output_logprobs else None, *kept)
    return draws


def _choose(settings: Settings, jobs: list[Job], logits: torch.Tensor) -> _Group:
    config, pipeline = settings.config, settings.pipeline
    keep_scores = config.return_dict_in_generate and config.output_scores
    keep_logits = config.return_dict_in_generate and config.output_logits
    logits = logits.to(pipeline.device, torch.float32)
    needs_logits = keep_logits or settings.output_logprobs
    scores = pipeline(jobs, logits.clone() if needs_logits and pipeline.stages else logits)
    if config.do_sample:
        tokens = draw(scores, [job.noise_key for job in jobs], [len(job.tokens) for job in jobs])
    else:
        # NumPy's is several times faster on a CPU, and treats ties and NaN alike.
        tokens = torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    logprobs = logits.new_zeros(len(jobs))
    if settings.output_logprobs:
        scaled = logits if config.temperature in (None, 0, 1) else logits / config.temperature
        logprobs = scaled.log_softmax(-1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    return _Group(jobs, tokens, logprobs, scores if keep_scores else None, logits if keep_logits else None)
