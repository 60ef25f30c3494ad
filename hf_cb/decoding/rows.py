"""The jobs that are sampled as one batch, with what logits processors need to know of them in arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..cache.memory import upload
from ..core.job import Job
from ..core.lazy import cached_property

GAP = -1
T = TypeVar("T")


class RowBatch(list[Job]):
    """Jobs with the same rules, for the length of one burst.

    In a burst the host has not seen a row's newest tokens. A stage that reads only `counts`, `values`,
    `history` and `answers` needs none of them, and does no work for each row after the first step.
    """

    def __init__(self, jobs: Iterable[Job], unread: torch.Tensor | None = None) -> None:
        """Batch the jobs. `unread` are `[rows, steps]` tokens that follow their own, or `GAP`, on the device."""
        super().__init__(jobs)
        self.drawn = [] if unread is None else [unread]
        self._built: dict[Hashable, Any] = {}

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        kept: T = self._built[key]
        return kept

    def add(self, tokens: torch.Tensor) -> None:
        """Go on to the next step, after this column of tokens."""
        self.counts = self.counts + 1
        self.drawn.append(tokens)

    @cached_property
    def counts(self) -> np.ndarray:
        """The tokens that each row has drawn so far."""
        if not self.drawn:
            return np.array([len(job.tokens) for job in self])
        counts = [j.cached + 1 - j.prompt.width if j.cached else len(j.tokens) for j in self]
        return np.array(counts)

    @cached_property
    def widths(self) -> np.ndarray:
        """The widths of the prompts, without their sources."""
        return np.array([job.prompt.width - job.prompt.source_size for job in self])

    @cached_property
    def budgets(self) -> np.ndarray:
        return np.array([job.options.budget for job in self])

    @cached_property
    def noise_keys(self) -> np.ndarray:
        return np.array([job.options.noise_key for job in self], np.uint64)

    def values(self, name: str, default: Any) -> np.ndarray:
        """Return each job's value of a row option."""

        def build() -> np.ndarray:
            options = [job.options.row_options for job in self]
            return np.array([own[name] if name in own else default for own in options])  # noqa: SIM401

        return self.once((name, default), build)

    def column(self, name: str, default: float, device: torch.device) -> Any:
        """Return the jobs' value of a row option if they agree, and else a column of their values."""

        def build() -> Any:
            values = self.values(name, default)
            if (values == values[0]).all():
                return values[0].item()
            return upload(values.astype(np.float32)[:, None], device)

        return self.once((name, default, device), build)

    @cached_property
    def _history(self) -> np.ndarray:
        return padded([job.history_array() for job in self])

    @cached_property
    def highest_id(self) -> int:
        """The highest of the tokens that the host knows. A prompt may have some that the model cannot draw."""
        return int(self._history.max(initial=0))

    def history(self, device: torch.device) -> torch.Tensor:
        """Return each row's prompt and answer, with `GAP` as padding, also within a row."""
        return self._with_drawn("history", lambda: self._history, device)

    def answers(self, device: torch.device) -> torch.Tensor:
        """Do what `history` does, but without the prompts."""

        def known() -> np.ndarray:
            counts = np.array([len(job.tokens) for job in self])[:, None]
            last = self._history[:, self._history.shape[1] - counts.max() :]
            return np.where(np.arange(counts.max(), 0, -1) <= counts, last, GAP)

        return self._with_drawn("answers", known, device)

    def _with_drawn(
        self, name: str, known: Callable[[], np.ndarray], device: torch.device
    ) -> torch.Tensor:
        table = self.once(name, lambda: upload(known(), device).long())
        return torch.cat([table, *self.drawn], 1) if self.drawn else table


def padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Lay rows out as a table, each behind as many `GAP` as it needs. Arrays are much faster than lists."""
    sizes = list(map(len, rows))
    table = np.full((len(rows), width := max(sizes)), GAP, np.int32)
    for own, size, tokens in zip(table, sizes, rows, strict=True):
        own[width - size :] = tokens
    return table
