"""This module hands what a runner has computed of prompts to the pieces and the jobs that wait for it."""

from __future__ import annotations

import torch

from ..scheduling.plan import Plan
from .base import Results


def hand_out(plan: Plan, results: Results) -> torch.Tensor | None:
    """Fill the plan's pieces, and return the logits of `plan.jobs`, if it has any."""
    ends = {}
    for segment, (logits, _) in zip(plan.prompts, results.prompts, strict=True):
        job, scored = segment.job, segment.scored
        if logits is not None and scored and job.options.rules.scorer:
            job.options.rules.scorer(job, scored.start, logits[: len(scored)])
        if logits is not None and segment.ends_a_prompt:
            ends[segment.pieces[-1]] = logits[-1]
    if ends:  # a copy, or each piece would hold on to the logits of the whole pass
        for piece, row in zip(ends, torch.stack(list(ends.values())).unbind(), strict=True):
            piece.logits = row
    for segment, (_, state) in zip(plan.prompts, results.prompts, strict=True):
        segment.pieces[-1].state, segment.pieces[-1].filled = state, segment.last

    parts = [] if results.rows is None else [results.rows]
    if results.starting is not None:
        parts.append(results.starting)
    elif plan.starting:
        parts.append(
            torch.stack([p.logits for p in plan.starting.values() if p.logits is not None])
        )
    return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None)
