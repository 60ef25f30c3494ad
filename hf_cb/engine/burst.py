"""The steps of one plan, from their launch until the host has read their tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..core.job import Job
from ..decoding import Sampler

# The most steps of a burst. A row that ends rides along for one and a half bursts on average.
STEPS, STREAMED_STEPS = 8, 4


class Version(NamedTuple):
    """The number of changes of the model before a burst. The two differ if one was noticed only after the launch."""

    expected: int
    found: Callable[[], int]  # to be asked when the burst has ended

    @classmethod
    def known(cls, count: int) -> Version:
        return cls(count, lambda: count)


class Burst(NamedTuple):
    """Steps that the device has been given. One step is a burst too."""

    sampler: Sampler
    version: Version
    collect_captures: Callable[[], None] = lambda: None
    # Each row's position and recurrent state after the last step, if later turns may want those.
    states: dict[Job, tuple[int, object]] | None = None
