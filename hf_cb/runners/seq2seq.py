"""The packed runners of encoder-decoder models. A step encodes its new sources, and then decodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch

from ..backends.base import Forward
from ..core.fallback import Fallback
from ..core.job import Job
from ..core.source import Source
from ..core.stats import Stats
from ..core.window import FULL
from ..model import compat
from ..model.encoder import Encoder, as_output
from ..model.host import Host
from ..model.patches import Patch, owner
from ..ops import encoder_decoder
from ..ops.base import Unsupported
from ..ops.pack import DUMMY_POSITIONS, Pack, dummy_pack
from ..ops.positions import Positions
from ..scheduling.plan import Plan, Segment, Traits, block_table_of
from .accelerators import Accelerators
from .base import Prefilled, Results, RunnerKind
from .packed import PackedRunner

MIN_POSITIONS, SPARE_POSITIONS = 16, 256  # in a table


class DecoderRunner(PackedRunner):
    """A runner that packs the decoder's rows and prompts, and runs the encoder on one source at a time."""

    attention_name = encoder_decoder.NAME

    def __init__(
        self, kind: RunnerKind, host: Host, stats: Stats, accelerators: Accelerators
    ) -> None:
        super().__init__(kind, host, stats, accelerators)
        if self.is_recurrent:
            raise Unsupported("it has both an encoder and recurrent layers")
        if host.rope:
            raise Unsupported("its RoPE depends on the length")
        encoder_decoder.register()
        self._look_at_stacks()

    def _look_at_stacks(self) -> None:
        host = self.host
        self.encoder = Encoder(host)
        self.decoder_positions = Positions(host, host.model.get_decoder(), self._start_decoder)

    def forget_weights(self) -> None:
        super().forget_weights()
        self._look_at_stacks()

    def refresh(self) -> None:
        super().refresh()
        self.decoder_positions.size = 0  # its tables come from the weights

    def traits(self, costs: Traits) -> Traits:
        """Count all layers as one pool: a source lies beside a sliding layer's keys, so that can drop none."""
        return replace(super().traits(costs), token_bytes={FULL: sum(costs.token_bytes.values())})

    @property
    def takes_bursts(self) -> bool:
        return self.decoder_positions.pad is None  # or else a position depends on its token

    def check_assumptions(self, text: list[int]) -> None:
        self._try(self.decoder_positions, self._decode, text)

    def _try(self, positions: Positions, forward: Forward, text: list[int]) -> None:
        positions.tabulate(MIN_POSITIONS)
        pack = dummy_pack(self.accelerators.target.apply, self.windows)
        pack.is_trial, tensor = True, self.host.tensor
        inputs = {"input_ids": tensor([text[: len(DUMMY_POSITIONS)]])}
        forward(pack, inputs, tensor([DUMMY_POSITIONS]), tensor([0]))

    def run(self, plan: Plan) -> Results:
        sources = [s._replace(last=s.job.prompt.source_size) for s in plan.prompts if not s.first]
        rest = [s._replace(first=max(s.first, s.job.prompt.source_size)) for s in plan.prompts]
        if sources:
            self._encode(plan, sources)
        prompts = [segment for segment in rest if segment.first < segment.last]
        rows, done, _ = self._run_pass(plan, plan.decoding + plan.drafts, prompts)
        self.stats.prefill_tokens += sum(segment.last for segment in sources)
        decoded = iter(done)
        return Results(rows, [next(decoded) if s.first < s.last else Prefilled() for s in rest])

    def _pack(self, plan: Plan, segments: list[Segment]) -> Pack:
        block_table = partial(block_table_of, plan, segments)
        return Pack(block_table, self.pools, self.accelerators.target.apply, self.windows)

    # Sources

    def _encode(self, plan: Plan, segments: list[Segment]) -> None:
        states = [self._states(_source_of(segment.job)) for segment in segments]
        self._project(self._pack(plan, segments), torch.cat(states, dim=1))

    def _states(self, source: Source) -> torch.Tensor:
        encoded = source.encoded or self.encoder.run(source.inputs, self.accelerators.patches)
        source.encoded = None
        states: torch.Tensor = encoded[0]
        mask = getattr(encoded, "attention_mask", None)
        if states.shape[:-1] != (1, source.size) or not (mask is None or mask.all()):
            raise Fallback("the length of its encoder's output cannot be foreseen")
        return states

    def _project(self, pack: Pack, states: torch.Tensor) -> None:
        """Put each layer's keys and values of the sources in the store."""
        dummy = torch.zeros((1, 1), dtype=torch.long, device=self.host.device)
        self._decoder_pass(pack, dummy, dummy, self.decoder_positions.blank_patches(), states)

    # The decoder

    def _positions_of(self, segments: list[Segment]) -> list[int]:
        return [at - s.job.prompt.source_size for s in segments for at in range(s.first, s.last)]

    def _pass_of(
        self, pack: Pack, patches: list[Patch], segments: list[Segment]
    ) -> Callable[[], torch.Tensor]:
        positions = self.decoder_positions
        most = max([len(s.job.prompt.ids) + s.job.options.budget - 1 for s in segments])
        self._tabulate(positions, int(pack.positions.max()) + 1, most, self.host.max_positions)
        pad = positions.pad
        if pad is not None and any(pad in segment.job.prompt.ids[:-1] for segment in segments):
            raise Fallback("a decoder prompt holds the pad token, which shifts its positions")
        return self._pass("decoder", positions, partial(self._decode, patches=patches), pack)

    def _decode(
        self,
        pack: Pack,
        inputs: dict[str, torch.Tensor],
        index: torch.Tensor,
        keep: torch.Tensor,
        patches: Sequence[Patch] = (),
    ) -> torch.Tensor:
        patches = [*self.decoder_positions.patches(index), *patches]
        logits = self._decoder_pass(pack, inputs["input_ids"], index, patches)
        self._check_pass(pack)
        return logits[keep.to(logits.device)]

    def _start_decoder(self, ids: torch.Tensor, patches: list[Patch]) -> None:
        pack = dummy_pack(self.accelerators.target.apply, self.windows)
        truthful = [*patches, (vars(self.length_watch), "lie", 0)]
        self._decoder_pass(pack, ids, torch.arange(ids.shape[1]).to(ids)[None], truthful)

    def _decoder_pass(
        self,
        pack: Pack,
        ids: torch.Tensor,
        index: torch.Tensor,
        patches: list[Patch],
        new_states: torch.Tensor | None = None,
    ) -> torch.Tensor:
        host, states, projected = self.host, new_states, 0
        if states is None:
            shape = 1, 1, self.encoder.width
            states = torch.zeros(shape, dtype=host.model.dtype, device=ids.device)
            projected = len(host.modules)  # there are no more layers than that
        cache = encoder_decoder.stand_in_cache(partial(self.length_watch.answer, 0), projected)
        inputs: dict[str, Any] = {"decoder_input_ids": ids, host.cache_argument: cache}
        inputs["encoder_outputs"] = as_output(states)
        if "decoder_position_ids" in host.arguments:
            inputs["decoder_position_ids"] = index
        patches = [*patches, *self._patches(pack, "decoder" if projected else "keys")]
        forward = partial(host.model, **inputs, use_cache=True, return_dict=True)
        logits: torch.Tensor = host.call(forward, patches).logits[0]
        return logits

    # Either stack

    def _patches(self, pack: Pack, stage: encoder_decoder.Stage) -> list[Patch]:
        return [*self._patches_for(pack), (vars(owner), "stage", stage)]

    def _tabulate(self, positions: Positions, needed: int, most: int, limit: int | None) -> None:
        if needed > positions.size:
            ahead = min(most, 2 * needed + SPARE_POSITIONS) if self.host.is_undisturbed else 0
            # A power of two, since each size has graphs of its own.
            size = 1 << (max(needed, ahead, MIN_POSITIONS) - 1).bit_length()
            positions.tabulate(min(size, limit or size))

    def _pass(
        self, stack: str, positions: Positions, forward: Forward, pack: Pack
    ) -> Callable[[], torch.Tensor]:
        if positions.pad is not None:
            pack.positions[0] = positions.index(pack.ids, pack.positions[0].tolist())
        if not (reason := self._why_no_replay()):
            self._replayer(stack).tables = positions.tables
        return partial(self._step, stack, forward, pack, reason, {})


class Seq2SeqRunner(DecoderRunner):
    """A runner that also puts a step's texts through the encoder as one unpadded sequence."""

    def _look_at_stacks(self) -> None:
        super()._look_at_stacks()
        self.encoder_positions = Positions(self.host, self.encoder.module, self._start_encoder)
        self._takes_positions = "position_ids" in signature(self.encoder.module.forward).parameters

    def refresh(self) -> None:
        super().refresh()
        self.encoder_positions.size = 0

    def check_assumptions(self, text: list[int]) -> None:
        if compat.encoder_input(self.host.model) != "input_ids":
            raise Unsupported("its encoder does not read text")
        positions = self.encoder_positions
        if not (self._takes_positions or positions.embedding or positions.bias_layers):
            raise Unsupported("its encoder counts positions from the start of a pass")
        super().check_assumptions(text)
        self.encoder.as_found(partial(self._try, positions, self._read, text))
        if self.encoder.has_rebuilt_itself:
            raise Unsupported("its encoder has other layers for short inputs")

    def _encode(self, plan: Plan, segments: list[Segment]) -> None:
        positions, longest = self.encoder_positions, max(s.last for s in segments)
        if any(_source_of(segment.job).ids for segment in segments):
            self._tabulate(positions, longest, longest, self.encoder.max_positions)
        texts: list[Segment] = []
        others: list[Segment] = []
        for segment in segments:
            own = _source_of(segment.job).ids
            (texts if own and positions.pad not in own else others).append(segment)
        if others:
            super()._encode(plan, others)
        if texts:
            ids = [token for segment in texts for token in _source_of(segment.job).ids]
            places = [at for segment in texts for at in range(segment.last)]
            pack = self._pack(plan, texts).load(ids, places, [])
            self._pass("encoder", positions, self._read, pack)()

    def _read(
        self, pack: Pack, inputs: dict[str, torch.Tensor], index: torch.Tensor, keep: torch.Tensor
    ) -> torch.Tensor:
        """Encode the sources and store their keys. Return the encoder's states, where other passes return logits."""
        inputs = inputs | ({"position_ids": index} if self._takes_positions else {})
        states = self._encoder_pass(pack, inputs, self.encoder_positions.patches(index))
        if not pack.calls:
            raise Unsupported("its encoder does not use transformers' attention interface")
        pack.calls = 0
        self._project(pack, states)
        return states[0][keep.to(states.device)]

    def _start_encoder(self, ids: torch.Tensor, patches: list[Patch]) -> None:
        pack = dummy_pack(self.accelerators.target.apply, self.windows)
        self._encoder_pass(pack, {"input_ids": ids}, patches)

    def _encoder_pass(
        self, pack: Pack, inputs: dict[str, torch.Tensor], patches: list[Patch]
    ) -> torch.Tensor:
        forward = partial(self.encoder.module, **inputs, return_dict=True)
        states: torch.Tensor = self.host.call(forward, patches + self._patches(pack, "encoder"))[0]
        return states


def _source_of(job: Job) -> Source:
    assert job.prompt.source
    return job.prompt.source
