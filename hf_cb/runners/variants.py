"""Each token's adapter and steering in a pass, and the way of its captures to its job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from ..core.job import Job
from ..core.variant import BASE, Site, Variant
from ..model import adapters
from ..model.host import Host
from ..model.patches import Patch, owner, with_patches
from ..ops import adapters as mixing
from ..ops.pack import Pack
from ..ops.steering import HIDDEN_STATE, Taps
from ..scheduling.plan import Segment

T = TypeVar("T")


class Needs(NamedTuple):
    """How a pass must be patched. There is a recording for each value."""

    taps: Taps = Taps()
    adapters: tuple[str | None, ...] = ()  # among which a token chooses; None is the active one


class _Built(NamedTuple):
    needs: Needs
    patches: list[Patch]
    modules: list[nn.Module]  # among which the patches know their layers by index


class Variants:
    """The patches for adapters, steering and captures in the passes of one runner.

    Every pass is patched for all open jobs, and not only for its own. So one recording serves a
    whole call, in which rows come and go.
    """

    def __init__(self, host: Host, mixes_adapters: bool) -> None:
        """Start with no job. Unless it `mixes_adapters`, a pass must have one job, whose adapter is switched on."""
        self.host, self._mixes_adapters = host, mixes_adapters
        # `probe/sites.py`'s, which see just the passes that taps would.
        self.observers: list[Patch] = []
        self._jobs: set[Job] = set()
        self._built: _Built | None = None  # set in one piece, so Ctrl-C leaves no half of it

    def expect(self, jobs: Iterable[Job]) -> None:
        """Get ready for these jobs too, and no longer for those that have ended."""
        expected = set(filter(_open_variant, (*self._jobs, *jobs)))
        if self._built and self._built.needs != self._needs_of(expected):
            self._built = None
        self._jobs = expected

    def forget_weights(self) -> None:
        self._built = None

    def load(self, pack: Pack, segments: Sequence[Segment]) -> list[Patch]:
        """Put the variants of these segments into their pack, and return the patches for its pass."""
        jobs = [segment.job for segment in segments if _open_variant(segment.job)]
        if not self._jobs.issuperset(jobs):
            self.expect(jobs)
        needs, patches, modules = self._built or self._build()
        if not patches:
            return self.observers
        pack.patch_key, pack.segments, pack.modules = needs, segments, modules
        for site in sorted(needs.taps.steered):  # their order is part of a recording's key
            pack.inputs[str(site)] = _vectors(site, segments, self.host.device)
        if needs.adapters:
            choices = [needs.adapters.index(_adapter_of(segment.job)) for segment in segments]
            pack.choices, by_token = set(choices), np.repeat(choices, _sizes(segments))
            pack.inputs[mixing.CHOICES] = self.host.tensor(by_token[None])
        return patches

    def _build(self) -> _Built:
        model, modules = self.host.model, self.host.modules
        variants = {job: variant for job in self._jobs if (variant := _open_variant(job))}
        layers = adapters.outermost_layers(model) if any(map(_adapter_of, variants)) else {}
        why_not = cache(partial(_why_not_runnable, model, list(layers.values())))
        for job, variant in variants.items():  # the model may have changed since they came
            job.error = why_not(variant.adapter, Taps.of([variant]).sites)
        needs = self._needs_of(self._jobs)
        patches = needs.taps.patches(model)
        if needs.adapters:
            patches += mixing.patches(layers.values(), modules, needs.adapters)
        self._built = _Built(needs, patches, modules)
        return self._built

    def _needs_of(self, jobs: set[Job]) -> Needs:
        variants = list(filter(None, map(_open_variant, jobs)))
        mixes = self._mixes_adapters and any(variant.adapter for variant in variants)
        names = (None, BASE, *adapters.names_of(self.host.model)) if mixes else ()
        return Needs(Taps.of(variants), names)

    def collect(self, pack: Pack) -> None:
        """Move to the CPU what the jobs capture of a pass. A position that comes again is skipped."""
        for segment, start in _with_starts(pack.segments):
            job = segment.job
            if not (variant := _open_variant(job)):
                continue
            wanted = {site.name: variant.captured for site in variant.captures.values()}
            if variant.keeps_hidden_states:
                names = (name for name in pack.outputs if name.startswith(HIDDEN_STATE))
                wanted |= dict.fromkeys(names, range(segment.last))
            for name, positions in wanted.items():
                first, last = max(positions.start, segment.first), min(positions.stop, segment.last)
                if name not in pack.outputs:
                    job.error = f"the module `{name}` no longer runs"
                elif first < last:
                    at = start + first - segment.first
                    rows = pack.outputs[name][0, at : at + last - first].to("cpu", copy=True)
                    kept = job.details.activations.setdefault(name, {})
                    for position, row in enumerate(rows, first):
                        # A draft may have been there, or a prefill under older weights.
                        if position >= job.length - 1 or position not in kept or not job.tokens:
                            kept[position] = row

    def around(self, segments: Sequence[Segment], forward: Callable[[], T], wanted: int = 1) -> T:
        """Run a pass that has a row for each segment, and logits for the last `wanted` of each row."""
        if not (self.observers or any(segment.job.options.variant for segment in segments)):
            return forward()
        pack = _RowsPack()
        patches = [*self.load(pack, segments), (vars(owner), "pack", pack)]
        if pack.choices is not None:
            ends = accumulate(_sizes(segments))
            pack.keep = self.host.tensor([at for end in ends for at in range(end - wanted, end)])
        elif not self._mixes_adapters and (name := _adapter_of(segments[0].job)):
            patches += adapters.activating([self.host.model], name)
        result = with_patches(patches, forward)
        self.collect(pack)
        return result


class _RowsPack(Pack):
    """A pack that only carries tensors in and out, for a runner that uses the model's own attention."""

    def __init__(self) -> None:
        self.begin([])


def _open_variant(job: Job) -> Variant | None:
    return None if job.finish_reason or job.error else job.options.variant


def _adapter_of(job: Job) -> str | None:
    return variant.adapter if (variant := _open_variant(job)) else None


def _why_not_runnable(
    model: nn.Module, layers: list[Any], adapter: str | None, sites: frozenset[Site]
) -> str | None:
    """Say why the model can no longer run a job with this adapter and these taps, if it cannot."""
    if adapter not in (None, BASE, *adapters.names_of(model)):
        return f"its adapter {adapter!r} has been deleted"
    try:
        adapters.check_switchable(model, layers, [adapter] if adapter else [])
        for site in sites:
            model.get_submodule(site.name)
    except ValueError as error:
        return str(error)
    except AttributeError:
        return f"the module `{site.name}` has been deleted"
    return None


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
