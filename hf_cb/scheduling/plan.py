"""What the scheduler is told, what it keeps of a job, and what it decides."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..core.job import Job
from ..core.lazy import cached_property
from ..core.source import SourceView, Visibility
from ..core.window import FULL, Window
from .block_table import BlockTable
from .slots import Extent, Move
from .tree import Piece, Sharing

if TYPE_CHECKING:
    from torch import Tensor


class Keeping(Enum):
    """What stays in the store when its job has ended."""

    NOTHING = auto()
    PROMPTS = auto()
    ANSWERS = auto()  # each with its prompt


class Prefill(Enum):
    """How a runner takes prompts."""

    PACKED = auto()  # they share a pass, and may be cut anywhere
    CHUNKS = auto()  # each takes passes of its own
    WHOLE = auto()  # each takes one pass


@dataclass(frozen=True)
class Traits:
    """What a runner can do, and what its cache costs."""

    token_bytes: Mapping[Window, int] = field(default_factory=dict)  # in each pool
    row_bytes: int = 0  # of what a running job needs besides keys and values
    state_bytes: int = 0  # of one snapshot of the recurrent state
    padding_bytes: int = 0  # of each token of rows x longest, which a layer may copy for a moment
    sharing: Sharing = Sharing.NOTHING
    prefill: Prefill = Prefill.PACKED
    # A recurrent layer has a formula for one token and one for several, which need not agree. So a
    # prompt never goes in one token at a time, and an answer always does.
    steps_differ: bool = False
    recurrent: bool = False  # a prompt can go on only from a snapshot of the state
    keeps: Keeping = Keeping.NOTHING
    dense: bool = False  # the strip is read as a rectangle: no empty rows, and zeros around spans
    min_tokens_in_place: int = 128  # a shorter shared start is copied into each row


@dataclass(frozen=True)
class StepBudget:
    """The most that one step may use."""

    rows: int
    tokens: int = sys.maxsize  # of prompts
    memory: int = sys.maxsize
    scored: int = sys.maxsize  # positions whose logits a segment holds; a step stops at as many
    steps: int = 1  # of a burst
    frugal: bool = False  # allocate nothing ahead
    one_prefill_pass: bool = False  # while a row is running
    lockstep: bool = False  # no job gets a token unless all do


@dataclass(eq=False, slots=True)
class Placement:
    """Where one job's tokens lie: in which pieces, and in which span of the strip."""

    job: Job
    shared: Piece  # its last piece in the tree, or the root
    span_start: int  # the first position of its span; earlier ones are read from the store
    pieces: list[Piece] = field(default_factory=list)  # that it reads, once it is admitted
    has_started: bool = False  # it is prefilled and has had a token
    # The rows wait for its prefill. A change of the model after every step would undo that for ever.
    is_urgent: bool = False
    row: int | None = None
    span: Extent | None = None  # as of the last plan, up to the front of its last step
    arrival: int = 0  # the `insert` that it came with
    snapshots: dict[int, object] = field(default_factory=dict)  # of recurrent state, in its answer

    @property
    def own(self) -> Piece | None:
        """The piece that it reads and that is not in the tree."""
        return self.pieces[-1] if self.pieces and not self.pieces[-1].tokens else None


class Segment(NamedTuple):
    """One job's part of a pass: positions `first` to `last`, exclusive, of a prompt or a row."""

    job: Job  # for a shared piece, any of its users
    first: int
    last: int
    pieces: list[Piece]  # that it reads; a prompt goes into the last
    span: Extent | None = None  # of a row

    @property
    def scored(self) -> range:
        """The positions of a prompt whose logits go to its job's scorer."""
        scored = self.job.options.scored
        return range(max(self.first, scored.start), min(self.last, scored.stop))

    @property
    def ends_a_prompt(self) -> bool:
        """Whether some job draws its first token from the logits of the last position."""
        return not self.span and self.pieces[-1].wants_logits and self.last == self.pieces[-1].end

    @property
    def wanted(self) -> int:
        """The number of a prompt's last positions here whose logits are wanted."""
        return self.last - self.scored.start if self.scored else int(self.ends_a_prompt)


class PoolUpdate(NamedTuple):
    """The resizing, moving and clearing that a pool needs before a step. All reads come before any write."""

    size: int
    is_new: bool  # the moves go to a new buffer of zeros
    moves: list[Move]
    cleared: list[Extent]


@dataclass
class Plan:
    """The scheduler's decision for one step: what goes through the model, and who gets a token."""

    decoding: list[Segment]  # by row
    prompts: list[Segment]  # a piece comes after its parent
    starting: dict[Job, Piece]  # jobs that get their first token, from this piece's logits
    joining: dict[Job, object]  # jobs that have a row from now on, and their recurrent state
    updates: dict[Window, PoolUpdate]
    block_table: Callable[[list[Segment], Window], BlockTable]  # of a pass, by the layers' window
    drafts: list[Segment] = field(default_factory=list)  # one token each, after the front
    steps: int = 1  # that the rows take, as a burst. With more than one, the plan has only rows
    keeps_logits: bool = True  # whether the logits of its rows may be read after the next pass
    fed: Tensor | None = None  # the rows' newest tokens, if those are still on the device

    @cached_property
    def jobs(self) -> list[Job]:
        """The jobs that get a token, in the order of the step's logits. The logits of `drafts` follow theirs."""
        return [segment.job for segment in self.decoding] + list(self.starting)


def positions_of(segments: list[Segment], axis: int = -1) -> list[int]:
    """List the positions of these segments' tokens, as the model counts them on one of its axes."""
    positions: list[int] = []
    for job, first, last, _, _ in segments:
        media = job.prompt.media
        positions += media.positions(first, last, axis) if media else range(first, last)
    return positions


def block_table_of(plan: Plan, segments: list[Segment], visibility: Visibility) -> BlockTable:
    """Make the block table for one kind of attention in an encoder-decoder model.

    For `SourceView.AMONG`, each segment is a whole source. Otherwise it has none of that.
    """
    if visibility is SourceView.AMONG:
        return replace(plan.block_table(segments, FULL), is_causal=False)
    sizes = np.array([segment.job.prompt.source_size for segment in segments])
    if visibility is SourceView.ACROSS:
        across = plan.block_table(segments, FULL).between(0 * sizes, sizes, origins=0 * sizes)
        return replace(across, rectangle=None, dense_strip=None, is_causal=False, stores=False)
    # A row that has only its source in the store can be read as part of a rectangle.
    own = [
        s._replace(pieces=[]) if s.span and s.span.position <= s.job.prompt.source_size else s
        for s in segments
    ]
    firsts = sizes + [visibility.first_seen(s.first - s.job.prompt.source_size) for s in segments]
    rest = plan.block_table(own, FULL).between(firsts, np.full_like(sizes, sys.maxsize), sizes)
    return replace(rest, window=visibility)
