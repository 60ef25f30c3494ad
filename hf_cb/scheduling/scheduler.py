"""Who runs in which row, where each span lies, and when to trim. Plain integers, no tensors.

Every row writes its newest token in the same cache column, the front. The front is always as far left as the longest
span allows, so a span's start follows from its length and is never stored.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ..core.job import Job
from .prefixes import PrefixTree, Sharing


class Span(NamedTuple):
    row: int
    start: int
    end: int  # exclusive


@dataclass
class Plan:
    """One step. Runners clear `freed`, do `moves`, trim by `shift`, then run `decoding` and `admitted`."""

    freed: list[Span]
    moves: list[tuple[Span, int]]  # a span, and the row that it goes to
    shift: int  # columns to trim; negative to make room for a prompt that is longer than the front
    front: int
    decoding: list[Job]  # by row; their newest token goes in at the front
    admitted: list[Job]  # by row; their prompt ends at the front
    rows_wanted: int  # the most rows and columns that the jobs known so far can need
    columns_wanted: int

    @property
    def jobs(self) -> list[Job]:
        """In the order of the step's logits."""
        return self.decoding + self.admitted

    def span(self, job: Job) -> Span:
        assert job.row is not None
        return Span(job.row, self.front + 1 - job.span_length, self.front + 1)


class Scheduler:
    def __init__(self, sharing: Sharing, dense: bool = False) -> None:
        """With `dense`, decoding rows are moved to fill the holes, and admitted ones come after them."""
        self.tree = PrefixTree(sharing)
        self.dense = dense
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}
        self.columns_wanted = 0
        self._spans: dict[Job, Span] = {}  # as of the last plan
        self._freed: list[Span] = []
        self._front = -1

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, jobs: list[Job]) -> None:
        """Jobs are sorted among themselves but queue behind earlier ones, so none can starve."""
        self.waiting += self.tree.arrange(jobs)
        self.columns_wanted = max([self.columns_wanted, *(job.width + job.budget - job.span_floor for job in jobs)])

    def retire(self, job: Job) -> None:
        if job.row is None:
            self.waiting.remove(job)
        else:
            del self.running[job.row]
            self._freed.append(self._spans.pop(job))
        job.row = job.prefix = job.own_processors = None

    def evict(self, job: Job) -> None:
        """Put a running job first in the queue. It keeps its tokens, and is prefilled again."""
        processors = job.own_processors
        self.retire(job)
        job.own_processors = processors
        self.waiting.appendleft(job)
        self.columns_wanted = max(self.columns_wanted, job.width + job.budget)  # it no longer shares a prefix

    def restart(self) -> None:
        """Carry on after the cache was dropped."""
        for job in sorted(self.running.values(), key=lambda job: job.length):
            self.evict(job)
        for prefix in self.tree.live.values():
            prefix.cache = prefix.logits = None
        self._freed, self._front = [], -1

    def plan(self, max_rows: int) -> Plan:
        moves = self._fill_holes() if self.dense else []
        decoding = [self.running[row] for row in sorted(self.running)]
        admitted = self._admit(max_rows)
        front = max(1, *(job.span_length for job in self.running.values())) - 1
        shift = self._front + 1 - front if self._front >= 0 else 0
        plan = Plan(self._freed, moves, shift, front, decoding, admitted, min(max_rows, len(self)), self.columns_wanted)
        self._freed, self._front = [], front
        self._spans = {job: plan.span(job) for job in plan.jobs}
        return plan

    def _fill_holes(self) -> list[tuple[Span, int]]:
        moves = []
        for hole in range(len(self.running)):
            if hole not in self.running:
                job = self.running[hole] = self.running.pop(max(self.running))
                job.row = hole
                moves.append((self._spans[job], hole))
        return moves

    def _admit(self, max_rows: int) -> list[Job]:
        admitted, row = [], 0
        while self.waiting and len(self.running) < max_rows:
            while row in self.running:
                row += 1
            job = self.running[row] = self.waiting.popleft()
            job.row = row
            admitted.append(job)
        return admitted
