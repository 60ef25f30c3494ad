"""Replays the packed runner's passes on a CPU, from one recording that is kept from call to call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch

from ..backends.base import Call
from ..backends.checks import passes
from ..backends.cpu.compiler import processor
from ..backends.cpu.product import FEW_ROWS
from ..backends.payoff import WorkEstimate
from ..backends.traces import CannotReplay, leaves
from ..core.source import Visibility
from ..core.window import Window
from ..model.host import Host
from ..model.identity import Identity
from ..model.patches import without
from ..ops.pack import SAMPLE_POSITIONS, Pack, sample_pack
from .lowering import Lowered
from .playback import Playback
from .recorder import Constant, Recorder
from .replayer import Forward, Replayer

# So many narrow passes earn back the pass over all weights that half-size copies need in each run.
PASSES_BEFORE_HALVES = 16
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the logits, relative to their spread


@dataclass
class Recorded:
    lowered: Lowered
    halves: dict[Constant, torch.Tensor] = field(default_factory=dict)


class CpuReplayer(Replayer[Recorded]):
    def __init__(self, host: Host, has_products: bool, work: WorkEstimate, name: str = "") -> None:
        """`name` tells a model's kinds of pass apart."""
        super().__init__(host)
        self.has_products, self.name = has_products, name
        self.tables: list[torch.Tensor] = []  # which the pass reads, and which may be replaced
        self.playback: Playback | None = None
        self._narrow = work.passes if work.rows <= FEW_ROWS else 0  # passes, done or foreseen
        self._has_halves = False

    def replay(
        self,
        recorded: Recorded,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor:
        def run() -> torch.Tensor:
            assert self.playback
            self.playback.hold_first(self.tables)
            self._narrow += len(ids) <= FEW_ROWS
            # An encoder's passes keep nothing, and are seldom narrow.
            if keep and self._narrow > PASSES_BEFORE_HALVES and not self._has_halves:
                self.playback.use_halves(recorded.halves)
                self._has_halves = True
            return self.playback.run(pack.block_table, pack.pools, ids, positions, keep)

        return _without_autocast(run)

    @property
    def has_copies(self) -> bool:
        if not (playback := self.playback):
            return False
        held = {tensor.untyped_storage().data_ptr() for tensor in playback.held}
        made = (t for constant, t in playback.constants.items() if _reads_the_model(constant))
        return bool(playback.halved) or any(
            t.untyped_storage().data_ptr() not in held for t in made
        )

    def depends_on(self, identity: Identity) -> Hashable:
        return self.name, self.has_products, processor()

    def attach(self, recorded: Recorded, identity: Identity) -> None:
        self.playback = Playback(recorded.lowered, self.tables + identity.tensors)
        self._has_halves = False

    def record(self, forward: Forward, pack: Pack, identity: Identity) -> Recorded | None:
        """The check has made-up tokens, so that its verdict does not depend on the first call."""
        host, size = self.host, self.host.text_config.vocab_size
        ids = [size // 4 + 7919 * i % max(size // 2, 1) for i in range(5)]
        positions, keep = SAMPLE_POSITIONS, [2, 4]
        live, replayed = (sample_pack(pack.backend, pack.windows) for _ in "12")
        inputs = {"input_ids": host.tensor([ids])}
        expected = forward(live, inputs, host.tensor([positions]), host.tensor(keep))
        if getattr(pack.backend, "has_declined", False):
            raise CannotReplay

        recorder = Recorder(held := self.tables + identity.tensors)
        recording = _RecordingPack(recorder, pack.windows)
        lowered = Lowered(
            recorder.record(
                lambda: forward(
                    recording, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
                )
            ),
            self.has_products,
        )

        def agrees() -> bool:
            playback = Playback(lowered, held)
            logits = _without_autocast(
                lambda: playback.run(replayed.block_table, replayed.pools, ids, positions, keep)
            )
            ours, theirs = (one.pools.layers[live.calls - 1].values for one in (replayed, live))
            distance = max(_distance(logits, expected), _distance(ours, theirs))
            return distance <= TOLERANCE[theirs.dtype]

        return Recorded(lowered) if passes("fusion", agrees) else None


class _RecordingPack(Pack):
    is_live = False

    def __init__(self, recorder: Recorder, windows: list[Window]) -> None:
        self.recorder, self.windows = recorder, windows
        self.masks = self.calls = 0

    def attend_in(self, index: int, call: Call, visibility: Visibility) -> torch.Tensor:
        return self.recorder.attend(index, call, visibility)

    def store(self, index: int, call: Call, visibility: Visibility) -> None:
        self.attend_in(index, call, visibility)  # only tokens whose result is needed attend


def _reads_the_model(constant: Constant) -> bool:
    parts = leaves([constant.arguments, constant.keywords])
    inner = (part for part in parts if isinstance(part, Constant))
    return isinstance(constant.source, int) or any(map(_reads_the_model, inner))


def _without_autocast(action: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The recording has its casts."""
    switch = partial(torch.set_autocast_enabled, "cpu")
    return without(switch, torch.is_autocast_enabled("cpu"), action)


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Where the live pass is not finite, or bans a token by a huge number, ours need only do the same."""
    logits, expected = (t.float().nan_to_num().clamp(-1e4, 1e4) for t in (logits, expected))
    spread = expected[expected.abs() < 1e4].std().clamp(min=1e-12)
    return float((logits - expected).square().mean().sqrt() / spread)
