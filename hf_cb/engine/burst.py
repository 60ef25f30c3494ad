"""The steps of one plan, from their launch until the host has read their tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..core.job import Job
from ..decoding import Sampler

# The most steps of a burst. A row that ends rides along for one and a half bursts on average.
STEPS, STREAMED_STEPS = 8, 4


class Burst(NamedTuple):
    """Steps that the device has been given. One step is a burst too."""

    sampler: Sampler
    version: int  # of the weights: the changes of the model that had been seen at its launch
    collect_captures: Callable[[], None] = lambda: None
    # Each row's position and recurrent state after the last step, if later turns may want those.
    states: dict[Job, tuple[int, object]] | None = None
