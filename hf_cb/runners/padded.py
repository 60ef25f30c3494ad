"""The padded runner, which uses the model's own attention, with a mask and per-row positions.

It also carries recurrent state. A prompt is prefilled alone, from the snapshot at the end of the
piece before it. So no padding token goes through the model, and a row inherits nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from transformers import DynamicCache

from ..core.job import Job
from ..core.options import JobOptions
from ..core.prompt import Prompt
from ..core.stats import Stats
from ..core.window import Window
from ..model import compat
from ..model.host import Host
from ..model.patches import with_patches
from ..ops.base import Unsupported, WindowOnlyInCache
from ..ops.mixers import limits_steps
from ..scheduling.plan import Keeping, Plan, PoolUpdate, Prefill, Segment, Traits, positions_of
from ..scheduling.tree import Piece, Sharing
from .accelerators import Accelerators
from .base import Prefilled, Results, Runner, RunnerKind, bytes_in
from .image_cache import shown_in
from .padded_cache import TENSORS, PaddedCache, State

WINDOWS = ("sliding_window", "attention_chunk_size")  # fields of a config


class PaddedRunner(Runner):
    """A runner that prefills each prompt alone, and decodes all rows as one batch, padded on the left."""

    def __init__(
        self, kind: RunnerKind, host: Host, stats: Stats, accelerators: Accelerators
    ) -> None:
        if not host.cache_argument or not compat.takes_default_cache(host.model):
            raise Unsupported("it has a cache of its own")
        super().__init__(kind, host, stats, accelerators)
        self.can_repeat = not self.batch.recurrent  # that state advances in place
        if any(map(limits_steps, host.modules)):
            self.keeps = Keeping.PROMPTS

    def traits(self, costs: Traits) -> Traits:
        takes_chunks = self.kind.takes_chunks
        return replace(
            costs,
            sharing=Sharing.PREFIXES if takes_chunks and not self.host.rope else Sharing.PROMPTS,
            prefill=Prefill.CHUNKS if takes_chunks else Prefill.WHOLE,
            dense=True,
            recurrent=bool(self.batch.recurrent),
        )

    def forget_rows(self) -> None:
        try:
            self.batch = PaddedCache(self.host.text_config, self.pools, self.length_watch)
        except ValueError as error:
            raise Unsupported("its cache has layers of a kind that we do not know") from error
        self.holders: list[Job] = []  # whose recurrent state each row of the batch holds
        self.joining: dict[Job, State] = {}

    def state_of(self, job: Job) -> State:
        return self.batch.state(self.holders.index(job))

    def fork(self, parents: dict[Job, Job], updates: dict[Window, PoolUpdate]) -> None:
        super().fork(parents, updates)
        rows = {job: row for row, job in enumerate(self.holders)}
        if self.batch.recurrent and not rows.keys().isdisjoint(parents):
            sources = [rows.get(parents.get(job, job), row) for job, row in rows.items()]
            self.batch.load([self.batch.state()], self.host.tensor(sources))

    def held_bytes(self, pieces: Iterable[Piece] | None) -> int:
        return super().held_bytes(pieces) + bytes_in(self.batch.state())

    def check_assumptions(self, text: list[int]) -> None:
        if self.kind.takes_chunks:
            job = Job(0, Prompt("", tuple(text)), JobOptions(1))
            self._check_state_is_kept(job)
            self._check_window_is_in_mask(job)

    def _check_window_is_in_mask(self, job: Job) -> None:
        """Narrow the window, which short prompts never reach, and see if a whole prompt notices."""
        config = self.host.text_config
        if not any(getattr(layer, "sliding_window", None) for layer in self.batch.layers):
            return

        def logits(window: int) -> torch.Tensor:
            cache = DynamicCache(config=config)
            names = (config.attribute_map.get(name, name) for name in WINDOWS)
            sizes = [(vars(config), name, window) for name in names if vars(config).get(name)]
            return with_patches(sizes, partial(self._extend, job, cache, 0, job.prompt.width))

        if logits(2).equal(logits(job.prompt.width)):
            raise WindowOnlyInCache("its sliding window is in its cache alone")

    def _check_state_is_kept(self, job: Job) -> None:
        """Put a NaN into the state. A layer that starts from zero on several tokens does not notice."""
        for name in TENSORS if self.batch.recurrent else ():
            cache = DynamicCache(config=self.host.text_config)
            self._extend(job, cache, 0, 2)
            held = [getattr(layer, name, {}) for layer in cache.layers]
            states = [state for some in held for state in some.values() if state is not None]
            for state in states:
                state.fill_(torch.nan)
            if states and not self._extend(job, cache, 2, 4).isnan().any():
                raise Unsupported("it forgets its recurrent state when a prompt comes in pieces")

    def run(self, plan: Plan) -> Results:
        if self.batch.recurrent:
            self.joining |= cast(dict[Job, State], plan.joining)
        self.image_cache.encode(plan.prompts)
        states: dict[Piece, object] = {}  # of the pieces that this step has reached
        prompts = []
        for segment in plan.prompts:
            prompts.append(self._prefill(plan, segment, states))
            states[segment.pieces[-1]] = prompts[-1].state
        return Results(self._decode(plan) if plan.decoding else None, prompts)

    def _prefill(self, plan: Plan, segment: Segment, states: dict[Piece, object]) -> Prefilled:
        job, first, last, pieces, _ = segment
        cache = PaddedCache(self.host.text_config, self.pools, watch=None)
        cache.prepare(first, partial(plan.block_table, [segment]))
        if first and cache.recurrent:
            before = pieces[-1] if first > pieces[-1].start else pieces[-2]
            cache.load([cast(State, states.get(before, before.state))])
        extend = partial(self._extend, job, cache, first, last, segment.wanted or 1)
        logits = self.variants.around([segment], extend, segment.wanted or 1)
        self.stats.prefill_tokens += last - first
        # A copy, since a model that takes no `logits_to_keep` returns those of all positions.
        return Prefilled(logits.clone() if segment.wanted else None, cache.state() or None)

    def _extend(
        self, job: Job, cache: object, first: int, last: int, count: int = 1
    ) -> torch.Tensor:
        """Return the logits of the last `count` positions."""
        host = self.host
        mask = torch.ones((1, last), dtype=torch.long, device=host.device)
        segments = [Segment(job, first, last, [])]
        inputs = {"position_ids": host.tensor([positions_of(segments)])}
        more, patches = self.image_cache.lend(segments) if shown_in(segments) else ({}, [])
        return host.forward(
            [*self.accelerators.patches, *host.hub_kernels, *patches],
            host.rope.horizons(job, first, last) if host.rope else None,
            **inputs | more | self.inputs_of(job, first, last),
            attention_mask=mask if self.batch.attends else None,
            cache=cache,
            logits_to_keep=count,
        ).logits[0, -count:]

    def _decode(self, plan: Plan) -> torch.Tensor:
        host, jobs = self.host, [segment.job for segment in plan.decoding]
        if self.batch.recurrent and (self.joining or jobs != self.holders):
            self._order_states(jobs)
        lengths = [job.length for job in jobs]
        self.batch.prepare(max(lengths) - 1, partial(plan.block_table, plan.decoding))
        newest = positions = host.tensor([[job.cached] for job in jobs])
        if any(job.prompt.media for job in jobs):
            positions = host.tensor(positions_of(plan.decoding))[:, None]
        behind = torch.arange(max(lengths) - 1, -1, -1, device=host.device)
        forward = partial(
            host.forward,
            [*self.accelerators.patches, *host.hub_kernels],
            lengths,
            input_ids=host.tensor([job.tokens[-1:] for job in jobs]),
            attention_mask=(behind <= newest).long() if self.batch.attends else None,
            position_ids=positions,
            cache=self.batch,
        )
        logits = self.variants.around(plan.decoding, forward).logits[:, -1]
        self.batch.block_table.cache_clear()
        return logits

    def _order_states(self, jobs: list[Job]) -> None:
        """Bring the batch's recurrent state into the order of the rows."""
        states = [self.batch.state()] * bool(self.holders) + list(self.joining.values())
        rows = {job: row for row, job in enumerate([*self.holders, *self.joining])}
        self.batch.load(states, self.host.tensor([rows[job] for job in jobs]))
        self.holders, self.joining = jobs, {}
