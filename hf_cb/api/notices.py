"""Telling the user that a call does less than they asked."""

from __future__ import annotations

import warnings

from ..core.stats import Stats


def fall_back(stats: Stats, reason: str, allowed: bool) -> None:
    """Python's default warning filter shows each distinct reason once."""
    if not allowed:
        raise ValueError(f"allow_fallback=False, but this call cannot refill rows: {reason}")
    stats.fallback_reason = (
        f"{stats.fallback_reason}; {reason}" if stats.fallback_reason else reason
    )
    warnings.warn(
        f"strategy='continuous' falls back and cannot refill rows: {reason}", stacklevel=2
    )
