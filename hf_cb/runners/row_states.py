"""The recurrent state from which each row and each prompt of a packed pass goes on."""

from __future__ import annotations

from typing import cast

from ..cache.states import State, StatePool, StateTable, Transition
from ..core.job import Job
from ..scheduling.plan import Plan, Segment
from ..scheduling.tree import Piece


class RowStates:
    """Each row's state before and after its latest token, so that a step can be repeated."""

    def __init__(self) -> None:
        self._joining: dict[Job, State] = {}  # rows that have yet to go through a pass
        self._rows: dict[Job, dict[int, State]] = {}  # by position
        self._reached: dict[Piece, State] = {}  # by the prompts of this step

    def follow(self, plan: Plan) -> None:
        """Take in a step's new rows, and let go of all states that it does not start from."""
        self._reached = {}
        joining = self._joining | cast(dict[Job, State], plan.joining)
        self._rows = {
            job: {first: joining.get(job) or self._rows[job][first]}
            for job, first, *_ in plan.decoding
        } or {job: states for job, states in self._rows.items() if not job.finish_reason}
        self._joining = {} if plan.decoding else joining  # in lockstep, rows may have to wait

    def end_step(self) -> None:
        self._reached = {}

    def after(self, segment: Segment) -> State | None:
        """Return the state that a segment of a prompt has led to, right after its pass."""
        return self._reached.get(segment.pieces[-1])

    def of(self, job: Job) -> State:
        return self._joining.get(job) or self._rows[job][job.cached]

    def fork(self, parents: dict[Job, Job]) -> None:
        """Let each of these beams read its parent's slot."""
        self._rows |= {job: self._rows[one] for job, one in parents.items() if one in self._rows}

    def table(self, pool: StatePool, segments: list[Segment], plan: Plan) -> StateTable:
        """Give each segment a new slot, so that there is a state to go back to wherever a draft goes wrong."""
        transitions, start = [], 0
        prompts = sum(segment.span is None for segment in segments)
        for segment, target in zip(segments, pool.take(len(segments)), strict=True):
            source, end = self._before(segment), start + segment.last - segment.first
            transitions.append(Transition(start, end, source.slot if source else 0, target.slot))
            if segment.span:
                self._rows[segment.job][segment.last + plan.steps - 1] = target
            else:
                self._reached[segment.pieces[-1]] = target
            start = end
        return StateTable(transitions, 0 if plan.drafts else len(segments) - prompts)

    def _before(self, segment: Segment) -> State | None:
        job, first, _, pieces, span = segment
        if span or not first:
            return self._rows[job][first] if span else None
        piece = pieces[-1] if first > pieces[-1].start else pieces[-2]
        return self._reached.get(piece) or cast(State, piece.state)
