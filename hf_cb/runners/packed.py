"""The packed runner, which puts rows and prompts through the model's `forward` as one unpadded sequence."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, LinearAttentionCacheLayerMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..backends.base import Forward
from ..cache.memory import Download
from ..core.job import Job
from ..core.lazy import cached_property
from ..core.stats import Stats
from ..core.window import Window
from ..model import compat
from ..model.host import Host
from ..model.patches import Patch, owner
from ..model.record import record_of
from ..ops import interface, mixers
from ..ops.base import Unsupported, WindowOnlyInCache
from ..ops.pack import Pack
from ..ops.picture_pack import ListeningPack, PicturePack
from ..replay.replayer import Replayer
from ..scheduling.plan import Keeping, Plan, PoolUpdate, Segment, Traits, positions_of
from ..scheduling.tree import Sharing
from .accelerators import Accelerators
from .base import Prefilled, Results, Runner, RunnerKind
from .image_cache import shown_in
from .row_states import RowStates


class PackedRunner(Runner):
    """A runner of a step's rows and prompts as one sequence, in which our ops keep them apart."""

    attention_name = interface.NAME
    _burst: tuple[Pack, Callable[[], torch.Tensor]] | None  # its pack, and what runs a step

    def __init__(
        self, kind: RunnerKind, host: Host, stats: Stats, accelerators: Accelerators
    ) -> None:
        super().__init__(kind, host, stats, accelerators)
        if not host.cache_argument:
            raise Unsupported("its forward takes no cache")
        layers = DynamicCache(config=host.text_config).layers
        self.is_recurrent = any(isinstance(one, LinearAttentionCacheLayerMixin) for one in layers)
        has_keys = any(isinstance(one, CacheLayerMixin) for one in layers)
        self._attends = has_keys or not self.is_recurrent
        if self._attends and not compat.has_attention_interface(host.model):
            raise Unsupported("it does not use transformers' attention interface")
        own = ALL_ATTENTION_FUNCTIONS.get(compat.attention_name(host.text_config))
        if own is not None and not getattr(own, "__module__", "").startswith("transformers."):
            raise Unsupported(
                "it has an attention function of the user's, which ours must not replace"
            )
        self.cache_windows = {getattr(layer, "sliding_window", None) for layer in layers} - {None}
        interface.register()
        self._look_at_layers()
        self.windows: list[Window] = []
        self._replayers: dict[str, Replayer] = {}
        self.live_reason = None

    def _look_at_layers(self) -> None:
        host = self.host
        self.model_patches = interface.config_patches(host, self.attention_name)
        if self.is_recurrent:
            self.model_patches += mixers.patches(host.modules, host.device)
            if any(map(mixers.limits_steps, host.modules)):
                self.keeps = Keeping.PROMPTS

    def forget_rows(self) -> None:
        self._row_states = RowStates()
        self._burst = None
        self._captures: list[tuple[Pack, Download]] = []  # of the burst's steps

    def follow(self, plan: Plan) -> None:
        super().follow(plan)
        if self.is_recurrent:
            self._row_states.follow(plan)

    def state_of(self, job: Job) -> object:
        return self._row_states.of(job)

    def forget_weights(self) -> None:
        super().forget_weights()
        self._look_at_layers()
        self._replayers = {}
        if not self.pools.layers:
            self.windows = []

    @property
    def has_copies(self) -> bool:
        return super().has_copies or any(one.has_copies for one in self._replayers.values())

    def refresh(self) -> None:
        for replayer in self._replayers.values():
            replayer.refresh()

    def traits(self, costs: Traits) -> Traits:
        target = self.accelerators.target
        return replace(
            costs,
            # With such a RoPE, a prefix's keys depend on the length of the whole prompt.
            sharing=Sharing.PROMPTS if self.host.rope else Sharing.PREFIXES,
            recurrent=self.is_recurrent,
            dense=target.dense,
            min_tokens_in_place=target.min_tokens_in_place,
        )

    @property
    def takes_bursts(self) -> bool:
        return not self.host.rope

    @property
    def verifies_drafts(self) -> bool:
        return not self.host.rope

    def fork(self, parents: dict[Job, Job], updates: dict[Window, PoolUpdate]) -> None:
        super().fork(parents, updates)
        self._row_states.fork(parents)

    def _pack(self, plan: Plan, segments: list[Segment]) -> Pack:
        block_table = partial(plan.block_table, segments)
        return Pack(block_table, self.pools, self.accelerators.target.apply, self.windows)

    def run(self, plan: Plan) -> Results:
        self._captures = []
        # A pass takes ids or embeddings, not both.
        passes = [[segment for segment in plan.prompts if _is_embedded(segment)]]
        prompts = [segment for segment in plan.prompts if not _is_embedded(segment)]
        if shown_in(prompts):
            self.image_cache.encode(prompts)
            # An answer may hold the image token, which would then be taken for a picture's.
            passes += (list(some) for _, some in groupby(prompts, self._has_stray_token))
            prompts = []
        prefilled: dict[int, Prefilled] = {}  # by the segments' ids
        for some in filter(None, passes):
            done = self._run_pass(plan, [], some).prompts
            prefilled.update(zip(map(id, some), done, strict=True))
        rows, last, _ = self._run_pass(plan, plan.decoding + plan.drafts, prompts)
        prefilled.update(zip(map(id, prompts), last, strict=True))
        self._row_states.end_step()
        return Results(rows, [prefilled[id(segment)] for segment in plan.prompts])

    def run_next_step(self, ids: torch.Tensor) -> torch.Tensor:
        assert self._burst
        pack, run = self._burst
        pack.next_step(ids)
        logits = run()
        self._send_captures(pack)
        return logits

    def _send_captures(self, pack: Pack) -> None:
        if pack.outputs:
            step, at = copy.copy(pack), pack.step
            step.segments = [
                s._replace(first=s.first + at, last=s.last + at) for s in pack.segments
            ]
            self._captures.append((step, Download(list(pack.outputs.values()))))

    def end_burst(self) -> Callable[[], None]:
        captures, self._captures, self._burst = self._captures, [], None

        def collect() -> None:
            for pack, download in captures:
                pack.outputs = dict(zip(pack.outputs, download.tensors(), strict=True))
                self.variants.collect(pack)

        return collect

    def _has_stray_token(self, segment: Segment) -> bool:
        ids = segment.job.ids(segment.first, segment.last)
        return self.host.model.config.image_token_id in ids and not shown_in([segment])

    def _run_pass(self, plan: Plan, rows: list[Segment], prompts: list[Segment]) -> Results:
        if not (rows or prompts):
            return Results(None, [])
        wanted, end = list(range(len(rows))), len(rows)
        if not prompts:
            return Results(self._forward(plan, rows, prompts, wanted), [])
        counts = [segment.wanted for segment in prompts]
        for segment, count in zip(prompts, counts, strict=True):
            end += segment.last - segment.first
            wanted += range(end - count, end)
        joined = self._forward(plan, rows, prompts, wanted)
        of_rows, *of_prompts = joined.split([len(rows), *counts])
        self.stats.prefill_tokens += end - len(rows)
        prefilled = [
            Prefilled(logits if len(logits) else None, self._row_states.after(segment))
            for segment, logits in zip(prompts, of_prompts, strict=True)
        ]
        return Results(of_rows if rows else None, prefilled)

    def _forward(
        self, plan: Plan, rows: list[Segment], prompts: list[Segment], wanted: list[int]
    ) -> torch.Tensor:
        """Run the first step of a pass, and return the logits of its `wanted` tokens."""
        segments = rows + prompts
        pack = self._pack(plan, segments)
        pack.fed = plan.fed if rows else None
        ids = [0] * len(rows) if pack.fed is not None else _ids_of(rows)
        pack.load(ids + _ids_of(prompts), self._positions_of(segments), wanted, plan.steps)
        if plan.steps > 1 and (limit := self.host.max_positions):  # for rows that ride along
            pack.positions = pack.positions.clip(max=limit - 1)
        pack.has_prompts = bool(prompts)
        pack.logits_are_brief = not (prompts or plan.drafts or plan.keeps_logits)
        if self.is_recurrent:
            pack.state_table = self._row_states.table(self.pools.states, segments, plan)
        if self.keeps is Keeping.PROMPTS:
            flags = [
                [int(at < s.job.prompt.width)] for s in segments for at in range(s.first, s.last)
            ]
            pack.inputs[mixers.IS_PROMPT] = self.host.tensor(flags)[None].float()
        run = self._pass_of(pack, self.variants.load(pack, segments), segments)
        logits = run()
        if prompts:
            self.variants.collect(pack)
        else:
            self._burst = (pack, run) if plan.steps > 1 else None
            self._send_captures(pack)
        return logits

    def _positions_of(self, segments: list[Segment]) -> list[int]:
        return positions_of(segments)

    def _pass_of(
        self, pack: Pack, patches: list[Patch], segments: list[Segment]
    ) -> Callable[[], torch.Tensor]:
        """Return what runs the pack's current step: a replay if there is one, and else the model."""
        host, horizons, reason = self.host, None, self._why_no_replay()
        others: dict[str, torch.Tensor] = {}
        if host.rope:
            horizons = [h for s in segments for h in host.rope.horizons(s.job, s.first, s.last)]
        if _is_embedded(segments[0]):
            parts = [self.inputs_of(s.job, s.first, s.last)["inputs_embeds"] for s in segments]
            others = {"inputs_embeds": torch.cat(parts, dim=1)}
            reason = "a pass over `inputs_embeds` is not replayed"
        elif not segments[-1].span and shown_in(segments):
            others, for_images = self.image_cache.lend(segments)
            patches = [*patches, *for_images]
            pack = PicturePack(pack, segments, self._layer_windows)
            reason = "a pass with images is not replayed"
        forward = partial(self.run_model, horizons=horizons, patches=patches)
        return partial(self._step, "", forward, pack, reason, others)

    def _step(
        self,
        stack: str,
        forward: Forward,
        pack: Pack,
        reason: str | None,
        others: dict[str, torch.Tensor],
    ) -> torch.Tensor:
        """Replay a pass of this `stack`, unless there is a `reason` not to. `others` are further inputs."""
        self.live_reason = reason
        if not reason:
            replayer = self._replayer(stack)
            logits, self.live_reason = replayer(forward, pack), replayer.live_reason
            if logits is not None:
                return logits
        ids, positions, keep = pack.tensors(self.host.device)
        inputs = others if "inputs_embeds" in others else ids | others
        return forward(pack, inputs, positions, keep)[: len(pack.wanted)]

    def _replayer(self, stack: str) -> Replayer:
        if stack not in self._replayers:
            self._replayers[stack] = Replayer(self.host, self.accelerators.target, stack)
        return self._replayers[stack]

    @cached_property
    def _layer_windows(self) -> list[Window]:
        pack, zero = ListeningPack(self.windows), self.host.tensor([[0]])
        listen = partial(self.run_model, pack, {"input_ids": zero}, zero, zero[0])
        self.host.trial(listen)
        return pack.layers

    def _why_no_replay(self) -> str | None:
        if reason := self.accelerators.why_no_replay:
            if self._replayers:  # memory has run out
                self._replayers = {}
                record_of(self.host.model).drop_recordings()
            return reason
        if self.host.rope:
            return "its RoPE depends on the length of each row"
        if self.kind.counts_from_cache:
            return "it counts positions from the length of its cache"
        return None

    def run_model(
        self,
        pack: Pack,
        inputs: dict[str, torch.Tensor],
        positions: torch.Tensor,
        keep: torch.Tensor,
        horizons: list[int] | None = None,
        patches: Sequence[Patch] = (),
    ) -> torch.Tensor:
        """Run the model's own `forward` over a pack, and return the logits of the tokens to `keep`."""
        pack.keep = keep
        logits = self.host.forward(
            [*self._patches_for(pack), *patches],
            horizons,
            **{"position_ids": positions} | inputs,
            cache=interface.PassThroughCache(lambda: self._past_length(positions)),
            logits_to_keep=keep,
        ).logits[0]
        self._check_pass(pack)
        return logits if "logits_to_keep" in self.host.arguments else logits[keep]

    def _patches_for(self, pack: Pack) -> list[Patch]:
        faster = self.accelerators.patches if pack.is_live else []
        return [*self.model_patches, *faster, (vars(owner), "pack", pack)]

    def _check_pass(self, pack: Pack) -> None:
        """Raise `Unsupported` unless the pass has gone through our ops, with all of the model's windows."""
        if not (pack.calls if self._attends else pack.states):
            raise Unsupported("it does not use transformers' attention interface")
        if not self.cache_windows <= {window.size for window in self.windows}:
            raise WindowOnlyInCache("its sliding window is in its cache alone")

    def _past_length(self, positions: torch.Tensor) -> int | interface.PastLength:
        if self.kind.counts_from_cache:
            return interface.PastLength(positions[0])
        return self.length_watch.answer(0)


def _ids_of(segments: list[Segment]) -> list[int]:
    ids: list[int] = []
    for segment in segments:
        job, first, last, _, _ = segment
        ids += [0] * (last - first) if _is_embedded(segment) else job.ids(first, last)
    return ids


def _is_embedded(segment: Segment) -> bool:
    return segment.job.prompt.embeds is not None and segment.first < segment.job.prompt.width
