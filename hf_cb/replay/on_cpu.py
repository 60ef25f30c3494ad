"""This module replays the packed runner's passes on a CPU, from a recording that outlasts the call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch

from ..backends.cpu.compiler import processor
from ..backends.cpu.product import FEW_ROWS
from ..model import compat
from ..model.host import Host
from ..model.identity import Identity
from ..model.kept import file_under
from ..model.patches import without
from ..ops.checks import passes
from ..ops.errors import CannotReplay
from ..ops.pack import SAMPLE_POSITIONS, Pack, sample_pack
from ..ops.views import Constant
from .lowering import Lowered
from .playback import Playback
from .recorder import Recorder
from .replayer import MAX_KEPT, Forward, Replayer

# So many narrow passes earn back the pass over all weights that half-size copies need in each run.
PASSES_BEFORE_HALVES = 16
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the logits, relative to their spread


@dataclass(eq=False)
class Recorded:
    """This is all that a CPU replay keeps from call to call."""

    lowered: Lowered
    halves: dict[Constant, torch.Tensor] = field(default_factory=dict)


class CpuReplayer(Replayer[Recorded]):
    """This replayer runs a recording as programs of the CPU kernels."""

    def __init__(
        self, host: Host, has_products: bool, rows: int, foreseen: float, name: str = ""
    ) -> None:
        """So many passes of so many `rows` are `foreseen`. `name` tells a model's stacks apart."""
        super().__init__(host)
        self.has_products, self.name = has_products, name
        self.tables: list[torch.Tensor] = []  # which the pass reads, and which may be replaced
        self._playbacks: dict[Hashable, Playback] = {}  # of each recording
        self._narrow = foreseen if rows <= FEW_ROWS else 0  # passes, done or foreseen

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
            if not (playback := self._playbacks.get(recorded)):
                playback = Playback(recorded.lowered, self.tables + self.host.identity.tensors)
                file_under(self._playbacks, recorded, playback, MAX_KEPT)
            playback.hold_first(self.tables)
            self._narrow += len(ids) <= FEW_ROWS
            # An encoder's passes keep nothing, and are seldom narrow.
            if keep and self._narrow > PASSES_BEFORE_HALVES and not playback.has_tried_halves:
                playback.use_halves(recorded.halves)
            return playback.run(pack, ids, positions, keep)

        return _without_autocast(run)

    @property
    def has_copies(self) -> bool:
        return any(map(_has_copies, self._playbacks.values()))

    def depends_on(self, identity: Identity) -> Hashable:
        return self.name, self.has_products, processor()

    def detach(self) -> None:
        self._playbacks = {}

    def record(self, forward: Forward, pack: Pack, identity: Identity) -> Recorded:
        """The check has made-up tokens, so that its verdict does not depend on the first call."""
        host, size = self.host, self.host.text_config.vocab_size
        ids = [size // 4 + 7919 * i % max(size // 2, 1) for i in range(5)]
        positions, keep = SAMPLE_POSITIONS, [2, 4]
        live, replayed = (sample_pack(pack.backend, pack.windows, pack) for _ in "12")
        inputs = {"input_ids": host.tensor([ids])}
        expected = forward(live, inputs, host.tensor([positions]), host.tensor(keep))
        if getattr(pack.backend, "has_declined", False):
            raise CannotReplay("our attention kernels do not serve all of its layers")

        recorder = Recorder(held := self.tables + identity.tensors, pack)
        given = recorder.pack, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
        lowered = Lowered(recorder.record(partial(forward, *given)), self.has_products)

        def agrees() -> bool:
            playback = Playback(lowered, held)
            logits = _without_autocast(lambda: playback.run(replayed, ids, positions, keep))
            ours, theirs = (one.pools.layers[live.calls - 1].values for one in (replayed, live))
            distance = max(_distance(logits, expected), _distance(ours, theirs))
            return distance <= TOLERANCE[theirs.dtype]

        if not passes("fusion", agrees):
            raise CannotReplay("its recording failed the check against a live pass")
        return Recorded(lowered)


def _has_copies(playback: Playback) -> bool:
    held = {tensor.untyped_storage().data_ptr() for tensor in playback.held}
    made = (t for constant, t in playback.constants.items() if _reads_the_model(constant))
    return bool(playback.halved) or any(t.untyped_storage().data_ptr() not in held for t in made)


def _reads_the_model(constant: Constant) -> bool:
    inner = compat.leaves_of(Constant, [constant.arguments, constant.keywords])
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
