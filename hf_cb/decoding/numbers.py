"""The options of rows as a `Sampling`, where they are all numbers that a target's kernel knows."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from ..core.options import Rules
from ..ops.sampling import NUMBERS, Sampling
from .noise import noise_starts
from .processors import Stages
from .rows import GAP, RowBatch, padded


def are_numbers(rules: Rules) -> bool:
    has_numbers = isinstance(rules.stages, Stages) and rules.stages.numbers is not None
    return has_numbers and not (rules.beams or rules.keeps_scores or rules.keeps_logits)


def sampling_of(groups: dict[Rules, RowBatch], device: torch.device) -> Sampling:
    """Lay out the rows of all groups, end to end."""
    parts = [_columns(rules, rows) for rules, rows in groups.items()]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    jobs = [job for rows in groups.values() for job in rows]
    eos = padded([getattr(rules.stages, "eos", ()) for rules in groups])
    biases = [
        (row, *entry)
        for row, job in enumerate(jobs)
        if job.options.penalties
        for entry in job.options.penalties.bias.items()
    ]
    repetition, presence, frequency = columns[6:9]

    def joined(name: str) -> torch.Tensor:
        tables = [getattr(rows, name)(device) for rows in groups.values()]
        width = max(table.shape[1] for table in tables)
        return torch.cat([F.pad(table, (0, width - table.shape[1]), value=GAP) for table in tables])

    return Sampling._make(
        [
            *columns,
            eos.repeat(list(map(len, groups.values())), axis=0),
            np.array(biases, np.float64).reshape(-1, 3),
            joined("history") if (repetition != 1).any() else None,
            joined("answers") if presence.any() or frequency.any() else None,
            max(rules.top_count for rules in groups),
        ]
    )


def _columns(rules: Rules, rows: RowBatch) -> tuple[np.ndarray, ...]:
    """Make the first fields of a `Sampling`. A row option counts only if the rules have its stage."""
    given: dict[str, float] = getattr(rules.stages, "numbers", {})
    own = {
        name: rows.values(name, given[name]) if name in given else np.full(len(rows), off)
        for name, off in NUMBERS.items()
    }
    rates = [job.options.penalties[:2] if job.options.penalties else (0, 0) for job in rows]
    least = np.maximum(own["min_new_tokens"], own["min_length"] - rows.widths)
    keeps = bool(rules.keeps_logprobs or rules.top_count)
    return (
        np.full(len(rows), rules.do_sample),
        noise_starts(rows.noise_keys, rows.counts),
        *(own[name] for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")),
        *np.array(rates).T,
        (least - rows.counts).clip(0),
        rows.values("temperature", rules.temperature) * keeps,
    )
