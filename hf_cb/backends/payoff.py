"""Whether a call is large enough to earn back the time that accelerators take to set up."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from ..core.job import Job

# Rough rates of plain PyTorch on a small CPU. Only their order of magnitude matters.
SECONDS_PER_WEIGHT_READ = 4e-10
SECONDS_PER_WEIGHT_USED = 2e-11

MIN_PASSES = 8  # packing the weights costs a few passes over them, in every call
MIN_SECONDS = 0.3  # less is not worth checking and patching the model for
MIN_SECONDS_TO_LOAD = 1.5  # importing Numba and reading compiled kernels, once in a process
MIN_SECONDS_TO_COMPILE = 10.0  # once on a machine


@dataclass
class Work:
    """The plain seconds that the jobs of one run could take."""

    weights: int
    seconds: float = 0.0
    in_process = 0.0  # of all runs, so that many small calls also come to be compiled for

    def add(self, jobs: list[Job], rows: int) -> None:
        new_tokens = sum(job.budget for job in jobs)
        passes = max(new_tokens / rows, *(job.budget for job in jobs))
        tokens = new_tokens + sum(job.width for job in jobs)
        seconds = self.weights * (
            passes * SECONDS_PER_WEIGHT_READ + tokens * SECONDS_PER_WEIGHT_USED
        )
        self.seconds += seconds
        Work.in_process += seconds

    @property
    def repays_packing(self) -> bool:
        return self.seconds >= max(MIN_SECONDS, MIN_PASSES * self.weights * SECONDS_PER_WEIGHT_READ)

    def repays_numba(self, variant: str) -> bool:
        return Work.in_process >= (
            MIN_SECONDS_TO_LOAD if _marker(variant).exists() else MIN_SECONDS_TO_COMPILE
        )


def note_compiled(variant: str) -> None:
    """Numba's own cache cannot be asked without importing it, so leave an empty file that says it is warm."""
    with contextlib.suppress(OSError):
        _marker(variant).parent.mkdir(parents=True, exist_ok=True)
        _marker(variant).touch()


def _marker(variant: str) -> Path:
    home = (
        os.environ.get("NUMBA_CACHE_DIR")
        or os.environ.get("XDG_CACHE_HOME")
        or os.path.expanduser("~/.cache")
    )
    return Path(
        home, "hf_cb", hashlib.sha256(f"{variant} {_installation()}".encode()).hexdigest()[:16]
    )


@cache
def _installation() -> str:
    sources = [
        (str(path), path.stat().st_mtime) for path in sorted(Path(__file__).parent.glob("cpu/*.py"))
    ]
    with contextlib.suppress(metadata.PackageNotFoundError):
        return f"{sys.version} {metadata.version('numba')} {sources}"
    return ""
