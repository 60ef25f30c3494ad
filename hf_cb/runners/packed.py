"""The tuned path: decode tokens and new prompts go through the model's own `forward` as one unpadded sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, LinearAttentionCacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..cache import RowCache
from ..core.job import Job
from ..core.stats import Stats
from ..model import compat
from ..model.host import Host
from ..model.patches import owner
from ..scheduling.prefixes import Prefix, Sharing
from ..scheduling.scheduler import Plan
from . import interface
from .base import Runner, Unsupported, WindowOnlyInCache
from .pack import Pack, Segment, Window


class PackedRunner(Runner):
    name = "packed"
    has_static_step = True

    def __init__(self, host: Host, stats: Stats) -> None:
        super().__init__(host, stats)
        if not host.cache_argument:
            raise Unsupported("its forward takes no cache")
        if not compat.has_attention_interface(host.model):
            raise Unsupported("it does not use transformers' attention interface")
        own = ALL_ATTENTION_FUNCTIONS.get(compat.attention_name(host.text_config))
        if own is not None and not getattr(own, "__module__", "").startswith("transformers."):
            raise Unsupported("it has an attention function of the user's, which ours must not replace")
        layers = DynamicCache(config=host.text_config).layers
        if any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers):
            raise Unsupported("its recurrent state would leak from one row of a pack into the next")
        self.cache_windows = {getattr(layer, "sliding_window", None) for layer in layers} - {None}
        interface.register()
        self.config_patches = interface.config_patches(host)
        self.windows: list[Window] = []

    def sharing(self) -> Sharing:
        if self.host.rope:  # a prefix's keys would depend on the length of the prompt that it is part of
            return Sharing(prompts=True)
        # Off the CPU each prefix in place costs kernel launches, which few users do not earn back.
        users, tokens = 2 if self.host.device.type == "cpu" else 32, self.accelerators.attention.min_tokens_in_place
        return Sharing(prompts=True, prefixes=True, in_place_from=users, in_place_tokens=tokens)

    def drop_cache(self) -> None:
        self.cache = RowCache(self.stats)

    def run(self, plan: Plan) -> torch.Tensor:
        self.cache.follow(plan)
        self._prefill_prefixes(plan.admitted)
        segments = [self._segment(plan, job, job.length - 1) for job in plan.decoding]
        ready: dict[Job, torch.Tensor] = {}
        for job in plan.admitted:
            if job.prefix:
                self._copy_prefix(plan, job, job.prefix)
            if job.prefix and job.prefix.end == job.length:
                ready[job] = job.prefix.logits
            else:
                segments.append(self._segment(plan, job, job.prefix.end if job.prefix else 0))
        logits = self._forward_all(segments, len(plan.decoding))
        self._measure(plan)
        if not ready:
            return logits[0] if len(logits) == 1 else torch.cat(logits)
        computed = (row for part in logits for row in part)
        return torch.stack([ready[job] if job in ready else next(computed) for job in plan.jobs])

    def _measure(self, plan: Plan) -> None:
        prefixes = {prefix for longest in {job.prefix for job in plan.jobs} if longest for prefix in longest.chain()}
        total = self.cache.nbytes + sum(prefix.cache.nbytes for prefix in prefixes)
        self.stats.cache_memory_bytes = max(self.stats.cache_memory_bytes, total)

    def _segment(self, plan: Plan, job: Job, first: int) -> Segment:
        assert job.row is not None
        floor, length = job.span_floor, job.length
        in_place = [prefix for prefix in job.prefix.chain() if prefix.end <= floor] if job.prefix and floor else []
        return Segment(job, first, length, self.cache, job.row, plan.front + 1 - length, floor, in_place)

    def _prefill_prefixes(self, admitted: list[Job]) -> None:
        """Each gets a cache of its own. A parent comes before its children, so one pass can hold both."""
        new: dict[Prefix, Segment] = {}
        for job in admitted:
            chain = job.prefix.chain() if job.prefix else []
            for depth, prefix in enumerate(chain):
                if prefix.cache is None:
                    start, end = prefix.start, prefix.end
                    prefix.cache = RowCache(self.stats, rows=1, capacity=end - start)
                    new[prefix] = Segment(job, start, end, prefix.cache, 0, -start, start, chain[:depth])
        logits = (row for part in self._forward_all(list(new.values()), 0) for row in part)
        for prefix, row in zip(new, logits, strict=True):
            prefix.logits = row.clone()

    def _copy_prefix(self, plan: Plan, job: Job, longest: Prefix) -> None:
        origin = plan.front + 1 - job.length
        for prefix in longest.chain():
            if prefix.end > job.span_floor:
                for index, layer in prefix.cache.layers.items():
                    keys, values = (stripes.view for stripes in layer.stripes)
                    for target, source in zip(
                        self.cache.layer(index, keys, values).stripes, (keys, values), strict=True
                    ):
                        target.view[job.row, :, origin + prefix.start : origin + prefix.end] = source[0]

    def _forward_all(self, segments: list[Segment], decoding: int) -> list[torch.Tensor]:
        self.stats.prefill_tokens += sum(segment.last - segment.first for segment in segments[decoding:])
        passes = _chunks(segments, decoding, self.chunk_size)
        return [self._forward(chunk, 0 if number else decoding) for number, chunk in enumerate(passes)]

    def _forward(self, segments: list[Segment], decoding: int) -> torch.Tensor:
        pack = Pack(segments, decoding, self.accelerators.attention, self.windows)
        static_step = self.accelerators.static_step
        if static_step and self.has_static_step and decoding == len(segments) and not self.host.rope:
            return static_step(pack, self._run_with, lambda: self._run_pack(pack))
        return self._run_pack(pack)

    def _run_with(self, pack: Any, forward: Callable[[], Any]) -> Any:
        return self.host.call(forward, [*self.config_patches, (vars(owner), "pack", pack)])

    def _run_pack(self, pack: Pack) -> torch.Tensor:
        host, segments = self.host, pack.segments
        wanted = [int(end) - 1 for segment, end in zip(segments, pack.offsets[1:], strict=True) if segment.wants_logits]
        if _is_embedded(segments[0]):
            inputs = self.inputs_of(segments[0].job, segments[0].first, segments[0].last)
        else:
            inputs = {"input_ids": host.tensor([[t for s in segments for t in s.job.ids(s.first, s.last)]])}
        horizons = [h for s in segments for h in host.rope.horizons(s.job, s.first, s.last)] if host.rope else None
        positions = host.tensor(pack.positions)
        keep = host.tensor(wanted or [0])  # some heads cannot take an empty input
        logits = host.forward(
            [*self.config_patches, *self.accelerators.patches, (vars(owner), "pack", pack)],
            horizons,
            **inputs,
            position_ids=positions[None],
            cache=interface.PassThroughCache(lambda: self._past_length(positions)),
            logits_to_keep=keep,
        ).logits[0]
        if not pack.calls:
            raise Unsupported("it does not use transformers' attention interface")
        if not self.cache_windows <= {window.size for window in self.windows}:
            raise WindowOnlyInCache("its sliding window is in its cache alone")
        return (logits if "logits_to_keep" in host.arguments else logits[keep])[: len(wanted)]

    def _past_length(self, positions: torch.Tensor) -> Any:
        return self.length_watch.answer(0)


class CountingPackedRunner(PackedRunner):
    """For a model that counts positions on from the length of its cache, as Llama 4 does."""

    has_static_step = False

    def _past_length(self, positions: torch.Tensor) -> Any:
        return interface.PastLength(positions)


def _is_embedded(segment: Segment) -> bool:
    return segment.job.embeds is not None and segment.first < segment.job.width


def _chunks(segments: list[Segment], decoding: int, size: int) -> Iterator[list[Segment]]:
    """Passes of at most `size` prompt tokens. Decode tokens ride with the first; embeddings travel alone."""
    chunk, room = segments[:decoding], size
    for rest in segments[decoding:]:
        while rest.first < rest.last:
            embedded = _is_embedded(rest)
            if chunk and (not room or embedded or _is_embedded(chunk[0])):
                yield chunk
                chunk, room = [], size
            cut = min(rest.job.width if embedded else rest.last, rest.first + room)
            chunk.append(replace(rest, last=cut, wants_logits=cut == rest.last))
            room -= cut - rest.first
            rest = replace(rest, first=cut)
    if chunk:
        yield chunk
