"""What the passes of an encoder-decoder model see of a job's positions: the source, or the rest."""

from __future__ import annotations

import sys
from dataclasses import replace

import numpy as np

from ..core.source import Sight, View
from ..core.window import FULL
from .plan import Plan, Segment
from .reach import Reach


def reach_of(plan: Plan, segments: list[Segment], sight: Sight) -> Reach:
    """Each segment is a whole source, for `View.AMONG`, or else has none of it."""
    if sight is View.AMONG:
        return replace(plan.reach(segments, FULL), is_causal=False)
    sizes = np.array([segment.job.source_size for segment in segments])
    if sight is View.ACROSS:
        across = _between(plan.reach(segments, FULL), 0 * sizes, sizes, origins=0 * sizes)
        return replace(across, rectangle=None, is_causal=False, stores=False)
    # A row that has only its source in the store can be read as part of a rectangle.
    own = [
        s._replace(pieces=[]) if s.span and s.span.position <= s.job.source_size else s
        for s in segments
    ]
    firsts = sizes + [sight.first_seen(s.first - s.job.source_size) for s in segments]
    rest = _between(plan.reach(own, FULL), firsts, np.full_like(sizes, sys.maxsize), sizes)
    return replace(rest, window=sight)


def _between(whole: Reach, firsts: np.ndarray, lasts: np.ndarray, origins: np.ndarray) -> Reach:
    """Only these positions of each segment, counted from its origin."""
    counts = np.diff(whole.extent_bounds)
    slots, positions, sizes = whole.extents.T
    starts = np.maximum(positions, firsts.repeat(counts))
    sizes = np.minimum(positions + sizes, lasts.repeat(counts)) - starts
    extents = np.column_stack([slots + starts - positions, starts - origins.repeat(counts), sizes])
    bounds = np.concatenate([[0], (sizes > 0).cumsum()])[whole.extent_bounds]
    return replace(whole, extent_bounds=bounds, extents=extents[sizes > 0])
