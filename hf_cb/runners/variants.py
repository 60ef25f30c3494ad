"""This module gives each token of a pass its job's variant, and hands the captures to the jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..core.job import Job
from ..core.variant import BASE, Site
from ..model import adapters
from ..model.host import Host
from ..model.patches import Patch, owner, with_patches
from ..ops import adapters as mixing
from ..ops.pack import Pack
from ..ops.taps import HIDDEN_STATE, Taps
from ..scheduling.plan import Segment

T = TypeVar("T")


class Needs(NamedTuple):
    """Needs say how a pass must be patched. There is a recording for each value."""

    taps: Taps = Taps()
    adapters: tuple[str | None, ...] = ()  # among which a token chooses; None is the active one


class Variants:
    """This patches the passes of one runner.

    Every pass is patched for all open jobs, and not only for its own. So one recording serves a
    whole call, in which rows come and go.
    """

    def __init__(self, host: Host, mixes_adapters: bool) -> None:
        """Unless it `mixes_adapters`, a pass must have one job, whose adapter is switched on."""
        self.host, self._mixes_adapters = host, mixes_adapters
        self.spies: list[Patch] = []  # the survey's, which see just the passes that taps would
        self._jobs: set[Job] = set()
        self._needs = Needs()
        self._patches: list[Patch] | None = None

    def expect(self, jobs: Iterable[Job]) -> None:
        """Get ready for these jobs too, and no longer for those that have ended."""
        self._jobs = {
            job for job in (*self._jobs, *jobs) if job.options.variant and not job.finish_reason
        }
        variants = [job.options.variant for job in self._jobs if job.options.variant]
        mixes = self._mixes_adapters and any(variant.adapter for variant in variants)
        names = (None, BASE, *adapters.names_of(self.host.model)) if mixes else ()
        if (needs := Needs(Taps.of(variants), names)) != self._needs:
            self._needs, self._patches = needs, None

    def forget_weights(self) -> None:
        self._patches = None
        self.expect([])

    def load(self, pack: Pack, segments: Sequence[Segment]) -> list[Patch]:
        """Put the variants of these segments into their pack, and return the patches for its pass."""
        jobs = [job for job, *_ in segments if job.options.variant and not job.finish_reason]
        if not self._jobs.issuperset(jobs):
            self.expect(jobs)
        needs, host = self._needs, self.host
        if needs == Needs():
            return self.spies
        pack.patch_key, pack.segments, pack.modules = needs, segments, host.modules
        for site in needs.taps.steered:
            pack.inputs[site.name] = _vectors(site, segments, host.device)
        if needs.adapters:
            choices = [self._choice_of(segment.job) for segment in segments]
            pack.choices = set(choices)
            pack.inputs[mixing.CHOICES] = host.tensor(np.repeat(choices, _sizes(segments))[None])
        if self._patches is None:
            self._patches = needs.taps.patches(host.model)
            if needs.adapters:
                self._patches += mixing.patches(host.model, host.modules, needs.adapters)
        return self._patches

    def collect(self, pack: Pack) -> None:
        """After a pass: move to the CPU what its jobs capture. A position that comes again is skipped."""
        for segment, start in _with_starts(pack.segments if pack.outputs else ()):
            job = segment.job
            if not (variant := job.options.variant) or job.finish_reason:
                continue
            wanted = {site.name: variant.captured for site in variant.captures.values()}
            if variant.keeps_hidden_states:
                names = (name for name in pack.outputs if name.startswith(HIDDEN_STATE))
                wanted |= dict.fromkeys(names, range(segment.last))
            for name, positions in wanted.items():
                first, last = max(positions.start, segment.first), min(positions.stop, segment.last)
                if first < last:
                    at = start + first - segment.first
                    rows = pack.outputs[name][0, at : at + last - first].to("cpu", copy=True)
                    kept = job.details.activations.setdefault(name, {})
                    for position, row in enumerate(rows, first):
                        # A guess may have been there.
                        if position >= job.length - 1 or position not in kept:
                            kept[position] = row

    def around(self, segments: Sequence[Segment], forward: Callable[[], T], wanted: int = 1) -> T:
        """Run a pass that has a row for each segment, and logits for the last `wanted` of each row."""
        if not (self.spies or any(segment.job.options.variant for segment in segments)):
            return forward()
        pack = _RowsPack()
        patches = [*self.load(pack, segments), (vars(owner), "pack", pack)]
        if pack.choices is not None:
            ends = accumulate(_sizes(segments))
            pack.keep = self.host.tensor([at for end in ends for at in range(end - wanted, end)])
        elif not self._mixes_adapters and (name := _adapter_of(segments[0].job)):
            adapters.check_name(self.host.model, name)  # it may have been deleted
            patches += adapters.activating([self.host.model], name)
        result = with_patches(patches, forward)
        self.collect(pack)
        return result

    def _choice_of(self, job: Job) -> int:
        name = None if job.finish_reason or job.error else _adapter_of(job)
        if name not in self._needs.adapters:
            job.error, name = f"its adapter {name!r} has been deleted", None
        return self._needs.adapters.index(name)


class _RowsPack(Pack):
    """This pack only carries tensors in and out, for a runner that uses the model's own attention."""

    def __init__(self) -> None:
        self.begin([])


def _adapter_of(job: Job) -> str | None:
    return job.options.variant.adapter if job.options.variant else None


def _sizes(segments: Sequence[Segment]) -> list[int]:
    return [segment.last - segment.first for segment in segments]


def _with_starts(segments: Sequence[Segment]) -> Iterator[tuple[Segment, int]]:
    return zip(segments, accumulate(_sizes(segments), initial=0), strict=False)


def _vectors(site: Site, segments: Sequence[Segment], device: torch.device) -> torch.Tensor:
    """Lay out `[1, tokens, width]`, with zeros for the jobs that do not steer this site."""
    zeros = torch.zeros(site.width, device=device, dtype=torch.float32)
    own = (
        job.options.variant.vectors.get(site, zeros) if job.options.variant else zeros
        for job, *_ in segments
    )
    rows = [vector.expand(size, -1) for vector, size in zip(own, _sizes(segments), strict=True)]
    return torch.cat(rows)[None]
