"""Each row's adapter, steering and captures, from a call's options; and the layout of captures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..core.job import Job
from ..ops.steering import HIDDEN_STATE
from .options import is_list
from .variant_maker import VariantOptions

OF_A_PROMPT = ("adapter_name", "steer", "capture", "capture_positions")


def options_by_row(
    given: Mapping[str, Any], prompts: int, copies: int = 1, hidden_states: bool = False
) -> list[VariantOptions]:
    """Spread `OF_A_PROMPT` and `adapter_names` over the rows of a result, `copies` for each prompt."""
    own = {name: given.get(name) for name in OF_A_PROMPT}
    names, steer = given.get("adapter_names"), own["steer"]
    if names is not None and own["adapter_name"] is not None:
        raise ValueError("pass either `adapter_name`, for all rows, or `adapter_names`")
    lists = {"steer": _by_row("steer", steer, prompts, copies)} if is_list(steer) else {}
    if names is not None:
        lists["adapter_name"] = _by_row("adapter_names", names, prompts, copies)
    if not lists:
        return [VariantOptions(**own, output_hidden_states=hidden_states)] * (prompts * copies)
    rows = (
        own | {name: one[row] for name, one in lists.items()} for row in range(prompts * copies)
    )
    return [VariantOptions(**row, output_hidden_states=hidden_states) for row in rows]


def _by_row(name: str, entries: Any, prompts: int, copies: int) -> list[Any]:
    """As under PEFT, a list may also have an entry for each row of the result."""
    if not isinstance(entries, list | tuple):
        kind = "map the names of modules to vectors, or be" if name == "steer" else "be"
        raise ValueError(f"`{name}` must {kind} a list, not a {type(entries).__name__}")
    if len(entries) == prompts:
        return [entry for entry in entries for _ in range(copies)]
    if len(entries) != prompts * copies:
        raise ValueError(f"`{name}` has {len(entries)} entries for {prompts} prompts")
    return list(entries)


def activations_of(job: Job) -> dict[str, torch.Tensor] | None:
    """Return a `[positions, width]` tensor for each module that the job captures."""
    if not (job.options.variant and job.options.variant.captures):
        return None
    return {
        name: _stacked(job, site.name, site.width)
        for name, site in job.options.variant.captures.items()
    }


def activations_by_name(jobs: Sequence[Job]) -> dict[str, list[torch.Tensor]] | None:
    rows = list(filter(None, map(activations_of, jobs)))
    return {name: [row[name] for row in rows] for name in rows[0]} if rows else None


def _stacked(job: Job, name: str, width: int) -> torch.Tensor:
    """Leave out the newest token. A step that was planned ahead may have put it through the model."""
    end = max(job.length - 1, job.prompt.width)
    rows = [row for at, row in sorted(job.details.activations.get(name, {}).items()) if at < end]
    return torch.stack(rows) if rows else torch.empty((0, width), device="cpu")


def hidden_states(
    jobs: Sequence[Job], columns: Sequence[slice], width: int, device: torch.device
) -> tuple[tuple[torch.Tensor, ...], ...]:
    """Lay them out as stock does: by step, then by layer, with zeros for padding and ended rows.

    `columns` are those of each job's prompt, among the `width` of the padded batch.
    """
    steps = max((len(job.tokens) for job in jobs), default=0)
    found = {name: rows for job in jobs for name, rows in job.details.activations.items()}
    by_layer = []
    for name in (name for name in found if name.startswith(HIDDEN_STATE)):
        like = next(iter(found[name].values()))
        table = like.new_zeros((len(jobs), width + max(steps - 1, 0), len(like)))
        for row, job, own in zip(table, jobs, columns, strict=True):
            states = _stacked(job, name, len(like))
            prompt, answer = states[: job.prompt.width], states[job.prompt.width :]
            row[own][: len(prompt)], row[width : width + len(answer)] = prompt, answer
        by_layer.append(table.to(device).split([width, *[1] * (steps - 1)], dim=1))
    return tuple(zip(*by_layer, strict=True))
