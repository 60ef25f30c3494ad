"""The choice of a playback for each pass: the recording if there is one, or else a graph of the live pass."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..backends.base import Forward, Playback, Target
from ..backends.checks import passes
from ..backends.switches import VARIABLE
from ..model import compat
from ..model.host import Host
from ..model.identity import Identity
from ..model.kept import file_under, kept_for
from ..model.patches import with_patches
from ..ops import quantised
from ..ops.autocast import without_cached_casts
from ..ops.errors import CannotReplay
from ..ops.pack import SAMPLE_POSITIONS, Pack, sample_pack
from ..ops.steps import Lowered
from .lowering import lower
from .obstacles import obstacle_in
from .recorder import Recorder

MAX_KEPT = 8  # recordings of a model: with its adapter on and off, and under different patches
# Of the logits, relative to their spread, by the size of the smallest dtype in a pass.
TOLERANCE = {4: 1e-3, 2: 0.1}
CHANGES = "a pass changes the model's attributes, which a replay would not"


@dataclass
class Recorded:
    """What a model's record keeps of one kind of pass."""

    lowered: Lowered | str  # or why it has no recording
    graphs: dict[Hashable, Any] = field(default_factory=dict)  # of its live pass, for the target


class Replayer:
    """The playbacks of one stack of the model, in one run."""

    def __init__(self, host: Host, target: Target, name: str = "") -> None:
        """`name` tells a model's stacks apart."""
        self.host, self.target, self.name = host, target, name
        self.tables: list[torch.Tensor] = []  # which the pass reads, and which may be replaced
        self.live_reason: str | None = None  # why the latest pass was not replayed
        self._identity: Identity | None = None
        self._found: dict[Hashable, Playback | str] = {}  # a playback, or why there is none

    def __call__(self, forward: Forward, pack: Pack) -> torch.Tensor | None:
        """Return the logits of the pack's wanted tokens, or None if this pass has to run live."""
        pack.modules = self.host.modules
        if isinstance(playback := self._playback_for(forward, pack), str):
            self.live_reason = playback
            return None
        try:
            playback.replace_tables(self.tables)
            logits = self.replay(playback, pack, forward)
        except CannotReplay as error:  # the live pass writes the same slots again
            self.live_reason = str(error)
            return None
        self.live_reason = playback.live_reason
        return logits

    def replay(self, playback: Playback, pack: Pack, forward: Forward) -> torch.Tensor:
        return playback.run(pack, forward)

    @property
    def has_copies(self) -> bool:
        """Whether it reads copies of some weights, which a write to the weights does not reach."""
        return any(isinstance(one, Playback) and one.has_copies for one in self._found.values())

    def _playback_for(self, forward: Forward, pack: Pack) -> Playback | str:
        if compat.has_modes():
            return "a dispatch mode, such as a FLOP counter, is watching torch's operations"
        if (identity := self.host.identity) is not self._identity:
            self._identity, self._found = identity, {}
        forms = ((name, t.dtype, t.shape[2:]) for name, t in pack.inputs.items())
        if (patches := (pack.patch_key, *forms)) not in self._found:
            found = self._obstacle(identity) or self._look_up(forward, pack, identity, patches)
            file_under(self._found, patches, found, MAX_KEPT)
        return self._found[patches]

    def _obstacle(self, identity: Identity) -> str | None:
        """Say why no recording could be trusted, if that is so."""
        if not (identity.is_complete or self.host.is_undisturbed):
            return (
                "it has modules or patched functions of your own, whose settings your code could "
                "change between two steps (a `generate` call without callbacks is replayed)"
            )
        return obstacle_in(self.host.modules, quantised.is_quantised_layer)

    def _look_up(
        self, forward: Forward, pack: Pack, identity: Identity, patches: Hashable
    ) -> Playback | str:
        """Go down from the fastest playback. What is kept for later calls must not refer to the model."""
        record, target = kept_for(self.host.model), self.target
        key = target.key, identity.key, patches, self.name
        kept = record.recordings.get(key) or Recorded(self._lowered(forward, pack, identity))
        file_under(record.recordings, key, kept, MAX_KEPT)
        try:
            if isinstance(kept.lowered, Lowered):
                return self._link(kept.lowered)
            held = self.tables + identity.tensors
            live = kept.lowered != CHANGES and target.link_live(forward, pack, held, kept.graphs)
            return live or kept.lowered
        except CannotReplay as error:
            return str(error)

    def _lowered(self, forward: Forward, pack: Pack, identity: Identity) -> Lowered | str:
        found: Lowered | str = f"{VARIABLE} has no-fusion"
        try:
            if "fusion" in self.target.names:
                with torch.inference_mode(False), torch.no_grad():  # a later call may be outside it
                    found = without_cached_casts(partial(self._record, forward, pack, identity))
        except CannotReplay as error:
            found = str(error)
        return CHANGES if identity.attributes_have_changed() else found

    def _link(self, lowered: Lowered) -> Playback:
        held = self.tables + self.host.identity.tensors
        return self.target.link(lowered, held, kept_for(self.host.model).copies)

    def _record(self, forward: Forward, pack: Pack, identity: Identity) -> Lowered:
        """Record, lower and check a pass. Its tokens are made up, so that no call decides the verdict."""
        host, target, size = self.host, self.target, self.host.text_config.vocab_size
        ids = [size // 4 + 7919 * i % max(size // 2, 1) for i in range(5)]
        live, replayed = (
            sample_pack(target.apply, pack.windows, pack).load(ids, SAMPLE_POSITIONS, [2, 4])
            for _ in "12"
        )
        expected = forward(live, *live.tensors(host.device))

        recorder = Recorder(self.tables + identity.tensors, pack)
        given = recorder.pack, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
        patches = quantised.recording_patches(
            host.modules, target.serves(quantised.QuantisedLinear)
        )
        recording = recorder.record(partial(with_patches, patches, partial(forward, *given)))
        lowered = lower(recording, target)

        def agrees() -> bool:
            replayed.is_trial = True
            logits = self._link(lowered).run(replayed)
            pairs = [
                (logits, expected),
                *zip(_last_cached(replayed), _last_cached(live), strict=True),
            ]
            dtypes = {view.dtype for step in lowered.steps for view in step.results}
            least = min(dtype.itemsize for dtype in dtypes if dtype.is_floating_point)
            return max(_distance(*pair) for pair in pairs) <= TOLERANCE[4 if least >= 4 else 2]

        if not passes("fusion", agrees):
            raise CannotReplay("its recording failed the check against a live pass")
        return lowered


def _last_cached(pack: Pack) -> list[torch.Tensor]:
    """Return the values of the last layer with attention, and the states of the last recurrent one."""
    layers, states = pack.pools.layers, pack.pools.states.layers
    found = [layers[max(layers)].values] if layers else []
    return [*found, states[max(states)][1:3]] if states else found


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Where the live pass is not finite, or bans a token by a huge number, ours need only do the same."""
    logits, expected = (t.float().nan_to_num().clamp(-1e4, 1e4) for t in (logits, expected))
    spread = expected[expected.abs() < 1e4].std().clamp(min=1e-12)
    return float((logits - expected).square().mean().sqrt() / spread)
