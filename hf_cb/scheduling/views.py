"""This module splits a job's block table for an encoder-decoder model, into its source and the rest."""

from __future__ import annotations

import sys
from dataclasses import replace

import numpy as np

from ..core.source import SourceView, Visibility
from ..core.window import FULL
from .block_table import BlockTable
from .plan import Plan, Segment


def block_table_of(plan: Plan, segments: list[Segment], visibility: Visibility) -> BlockTable:
    """Each segment is a whole source, for `View.AMONG`, or else has none of it."""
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
