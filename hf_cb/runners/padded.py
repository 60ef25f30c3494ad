"""The general path: the model's own attention, with a mask and per-row positions. It also carries recurrent state.

A prompt is prefilled alone, on a stock cache, whose contents are then laid into a row. So no padding token goes through
the model, and a row inherits nothing from the one before it.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from ..cache import RowCache, TrimmableLayer, TrimmableStaticCache
from ..core.job import Job
from ..core.stats import Stats
from ..model import compat
from ..model.host import Host
from ..scheduling.prefixes import Sharing
from ..scheduling.scheduler import Plan
from .base import LengthWatch, Runner, Unsupported

_STATES = ("conv_states", "recurrent_states")
_STATE_FLAGS = "is_conv_states_initialized is_recurrent_states_initialized has_previous_state conv_kernel_size".split()


class _BatchCache(TrimmableStaticCache):
    """Tells masks the truth about its length, and the model whatever the watch says."""

    def __init__(self, config: Any, watch: LengthWatch) -> None:
        super().__init__(config, max_cache_len=1)
        self.watch = watch
        self.front = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.watch.answer(self.front)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.front


class PaddedRunner(Runner):
    name = "padded"
    dense = True
    resumes = True  # whether the model can take several tokens on top of a cache that is not empty

    def __init__(self, host: Host, stats: Stats) -> None:
        if not host.cache_argument or not compat.takes_default_cache(host.model):
            raise Unsupported("it has a cache of its own")
        super().__init__(host, stats)

    def sharing(self) -> Sharing:
        return Sharing(prompts=True, prefixes=self.resumes and not self.host.rope)

    def drop_cache(self) -> None:
        self.cache = RowCache(self.stats)
        try:
            self.batch = _BatchCache(self.host.text_config, self.length_watch)
        except ValueError as error:
            raise Unsupported("its cache holds more than keys, values and recurrent state") from error
        self.attends = any(isinstance(layer, TrimmableLayer) for layer in self.batch.layers)
        self.holders: list[Job] = []  # whose recurrent state each row holds

    def check_assumptions(self, text: list[int]) -> None:
        """Some layers start from zero whenever they get several tokens. A NaN in their state then goes unnoticed."""
        if not (self.resumes and any(isinstance(layer, LinearAttentionLayer) for layer in self.batch.layers)):
            return
        job = Job(0, tuple(text), 1)
        for name in _STATES:
            cache, _ = self._extend(job, None, 0, 2)
            states = [
                state for layer in cache.layers for state in getattr(layer, name, {}).values() if state is not None
            ]
            for state in states:
                state.fill_(torch.nan)
            if states and not self._extend(job, cache, 2, 4)[1].isnan().any():
                raise Unsupported("it forgets its recurrent state when a prompt comes in pieces")

    def run(self, plan: Plan) -> torch.Tensor:
        self.cache.follow(plan)
        logits, states = [], []
        if plan.decoding:
            self._keep_states(plan.decoding)
            logits.append(self._decode(plan))
        for job in plan.admitted:
            cache, last = self._prefill(job)
            self._lay_into_row(plan, job, cache)
            logits.append(last)
            states.append({i: layer for i, layer in enumerate(cache.layers) if isinstance(layer, LinearAttentionLayer)})
        if states:
            self._add_states(states, keep_old=bool(plan.decoding))
        self.holders = plan.jobs
        held = self.cache.nbytes + sum(slots[key].nbytes for slots, key in self._state_slots())
        self.stats.cache_memory_bytes = max(self.stats.cache_memory_bytes, held)
        return torch.cat(logits)

    def _decode(self, plan: Plan) -> torch.Tensor:
        host, jobs = self.host, plan.decoding
        self.batch.front = plan.front
        for layer in self.batch.layers:
            if isinstance(layer, TrimmableLayer):
                layer.length = plan.front
        starts = host.tensor([plan.span(job).start for job in jobs])
        mask = (torch.arange(plan.front + 1, device=host.device) >= starts[:, None]).long()
        return host.forward(
            self.accelerators.patches,
            [job.length for job in jobs],
            input_ids=host.tensor([job.tokens[-1:] for job in jobs]),
            attention_mask=mask if self.attends else None,
            position_ids=host.tensor([[job.length - 1] for job in jobs]),
            cache=self.batch,
        ).logits[:, -1]

    def _prefill(self, job: Job) -> tuple[DynamicCache, torch.Tensor]:
        """Start from the longest shared prefix, computing those that nobody has yet."""
        parent = None
        for prefix in job.prefix.chain() if job.prefix else ():
            if prefix.cache is None:
                prefix.cache, prefix.logits = self._extend(job, parent and parent.cache, prefix.start, prefix.end)
            parent = prefix
        if parent and parent.end == job.length:
            return parent.cache, parent.logits
        return self._extend(job, parent and parent.cache, parent.end if parent else 0, job.length)

    def _extend(self, job: Job, base: Any, first: int, last: int) -> tuple[DynamicCache, torch.Tensor]:
        host = self.host
        cache = DynamicCache(config=host.text_config) if base is None else copy.deepcopy(base)
        self.stats.prefill_tokens += last - first
        while first < last:
            cut = min(last, first + (self.chunk_size if self.resumes else 1 if first else job.width))
            if job.embeds is not None and first < job.width:
                cut = min(cut, job.width)
            logits = host.forward(
                self.accelerators.patches,
                host.rope.horizons(job, first, cut) if host.rope else None,
                **self.inputs_of(job, first, cut),
                attention_mask=torch.ones((1, cut), dtype=torch.long, device=host.device) if self.attends else None,
                position_ids=torch.arange(first, cut, device=host.device)[None],
                cache=cache,
                logits_to_keep=1,
            ).logits
            first = cut
        return cache, logits[:, -1].clone()

    def _lay_into_row(self, plan: Plan, job: Job, cache: DynamicCache) -> None:
        """A sliding layer has kept only its window. That is all the row will ever see of it."""
        for index, (source, layer) in enumerate(zip(cache.layers, self.batch.layers, strict=True)):
            if isinstance(layer, TrimmableLayer) and source.keys is not None and source.keys.ndim == 4:
                self.cache.layer(index, source.keys, source.values, layer)
                for stripes, states in zip(layer.stripes, (source.keys, source.values), strict=True):
                    stripes.view[job.row, :, plan.front + 1 - states.shape[2] : plan.front + 1] = states[0]

    def _state_slots(self) -> list[tuple[dict[int, Any], int]]:
        """Where the batch's recurrent tensors are held."""
        layers = [layer for layer in self.batch.layers if isinstance(layer, LinearAttentionLayer)]
        held = [getattr(layer, name) for layer in layers for name in _STATES]
        return [(slots, key) for slots in held for key, state in slots.items() if state is not None]

    def _keep_states(self, jobs: list[Job]) -> None:
        if jobs != self.holders:
            rows = {job: row for row, job in enumerate(self.holders)}
            kept = self.host.tensor([rows[job] for job in jobs])
            for slots, key in self._state_slots():
                slots[key] = slots[key][kept.to(slots[key].device)]

    def _add_states(self, admitted: list[dict[int, Any]], keep_old: bool) -> None:
        for index, first in admitted[0].items():
            layer = self.batch.layers[index]
            for name in _STATE_FLAGS:
                setattr(layer, name, dict(getattr(first, name)))
            for name in _STATES:
                slots = getattr(layer, name)
                for key, state in getattr(first, name).items():
                    if state is not None:
                        new = [getattr(layers[index], name)[key] for layers in admitted]
                        slots[key] = torch.cat([slots[key], *new] if keep_old else new)


class WholePromptRunner(PaddedRunner):
    """For a model that takes a prompt only in one piece, as some state-space layers do."""

    resumes = False
