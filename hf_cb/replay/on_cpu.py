"""This module replays the packed runner's passes on a CPU, from a recording that outlasts the call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import torch

from ..backends.checks import passes
from ..backends.cpu.compiler import processor
from ..backends.cpu.playback import Playback
from ..backends.cpu.product import FEW_ROWS
from ..model.host import Host
from ..model.identity import Identity
from ..model.kept import file_under, kept_for
from ..model.patches import with_patches, without
from ..ops import quantised
from ..ops.errors import CannotReplay
from ..ops.pack import SAMPLE_POSITIONS, Pack, sample_pack
from .lowering import Lowered
from .recorder import Recorder
from .replayer import MAX_KEPT, Forward, Replayer

# So many narrow passes earn back the pass over all weights that half-size copies need in each run.
PASSES_BEFORE_HALVES = 16
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the logits, relative to their spread


class CpuReplayer(Replayer[Lowered]):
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
        lowered: Lowered,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor:
        def run() -> torch.Tensor:
            if not (playback := self._playbacks.get(lowered)):
                playback = self._playback(lowered)
                file_under(self._playbacks, lowered, playback, MAX_KEPT)
            playback.hold_first(self.tables)
            self._narrow += len(ids) <= FEW_ROWS
            # An encoder's passes keep nothing, and are seldom narrow.
            if keep and self._narrow > PASSES_BEFORE_HALVES and not playback.has_tried_halves:
                playback.use_halves()
            pack.modules = self.host.modules
            return playback.run(pack, ids, positions, keep)

        return _without_autocast(run)

    @property
    def has_copies(self) -> bool:
        return any(playback.has_copies for playback in self._playbacks.values())

    def depends_on(self, identity: Identity) -> Hashable:
        return self.name, self.has_products, processor()

    def is_opaque(self, layer: torch.nn.Module) -> bool:
        return quantised.is_quantised_layer(layer)

    def _playback(self, lowered: Lowered) -> Playback:
        host = self.host
        return Playback(lowered, self.tables + host.identity.tensors, kept_for(host.model).copies)

    def detach(self) -> None:
        self._playbacks = {}

    def record(self, forward: Forward, pack: Pack, identity: Identity) -> Lowered:
        """The check has made-up tokens, so that its verdict does not depend on the first call."""
        host, size = self.host, self.host.text_config.vocab_size
        ids = [size // 4 + 7919 * i % max(size // 2, 1) for i in range(5)]
        positions, keep = SAMPLE_POSITIONS, [2, 4]
        pack.modules = host.modules
        live, replayed = (sample_pack(pack.backend, pack.windows, pack) for _ in "12")
        inputs = {"input_ids": host.tensor([ids])}
        expected = forward(live, inputs, host.tensor([positions]), host.tensor(keep))
        if getattr(pack.backend, "has_declined", False):
            raise CannotReplay("our attention kernels do not serve all of its layers")

        recorder = Recorder(self.tables + identity.tensors, pack)
        given = recorder.pack, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
        patches = quantised.recording_patches(host.modules, self.has_products)
        recording = recorder.record(partial(with_patches, patches, partial(forward, *given)))
        lowered = Lowered(recording, self.has_products)

        def agrees() -> bool:
            playback = self._playback(lowered)
            logits = _without_autocast(lambda: playback.run(replayed, ids, positions, keep))
            pairs = [
                (logits, expected),
                *zip(_last_cached(replayed), _last_cached(live), strict=True),
            ]
            dtypes = {buffer.dtype for buffer in lowered.slots} & TOLERANCE.keys()
            tolerance = max(map(TOLERANCE.__getitem__, dtypes))
            return max(_distance(*pair) for pair in pairs) <= tolerance

        if not passes("fusion", agrees):
            raise CannotReplay("its recording failed the check against a live pass")
        return lowered


def _last_cached(pack: Pack) -> list[torch.Tensor]:
    """Return the values of the last layer with attention, and the states of the last recurrent one."""
    layers, states = pack.pools.layers, pack.pools.states.layers
    found = [layers[max(layers)].values] if layers else []
    return [*found, states[max(states)][1:3]] if states else found


def _without_autocast(action: Callable[[], torch.Tensor]) -> torch.Tensor:
    """The recording has its casts."""
    switch = partial(torch.set_autocast_enabled, "cpu")
    return without(switch, torch.is_autocast_enabled("cpu"), action)


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Where the live pass is not finite, or bans a token by a huge number, ours need only do the same."""
    logits, expected = (t.float().nan_to_num().clamp(-1e4, 1e4) for t in (logits, expected))
    spread = expected[expected.abs() < 1e4].std().clamp(min=1e-12)
    return float((logits - expected).square().mean().sqrt() / spread)
