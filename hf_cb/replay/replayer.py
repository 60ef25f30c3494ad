"""The choice of a playback for each pass: the recording if there is one, or else a graph of the live pass."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..backends.base import Forward, Playback, PlaybackFailed, Target
from ..backends.self_check import logits_agree, passes
from ..backends.switches import VARIABLE
from ..model import compat
from ..model.host import Host
from ..model.identity import Identity
from ..model.modes import without_cached_casts
from ..model.patches import with_patches
from ..model.record import lru_put, record_of
from ..ops import quantised
from ..ops.base import CannotReplay
from ..ops.pack import Pack, dummy_pack
from ..ops.steps import Lowered
from . import trial
from .foreign_code import why_not_recordable
from .lowering import lower
from .recorder import Recorder

MAX_KEPT = 8  # recordings of a model: with its adapter on and off, and under different patches
TRIAL_STEPS = 2  # where rows have other kernels and tables than prompts
CHANGES = "a pass changes the model's attributes, which a replay would not"


@dataclass
class Recorded:
    """What a model's record keeps of one kind of pass."""

    lowered: Lowered | str  # or why it has no recording
    # The graphs of its live pass, if it may have any.
    graphs: dict[Hashable, Any] | None = field(default_factory=dict)


class Replayer:
    """The playbacks of one stack of the model, in one run."""

    def __init__(self, host: Host, target: Target, name: str = "") -> None:
        """Serve the stack of this `name`, which tells an encoder from a decoder."""
        self.host, self.target, self.name = host, target, name
        self.tables: list[torch.Tensor] = []  # which the pass reads, and which may be replaced
        self.live_reason: str | None = None  # why the latest pass was not replayed
        self._identity: Identity | None = None
        self._found: dict[Hashable, Playback | str] = {}  # a playback, or why there is none
        self._origins: WeakKeyDictionary[Playback, Recorded] = WeakKeyDictionary()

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
            if isinstance(error, PlaybackFailed):
                self._give_up(playback, str(error))
            self.live_reason, pack.burst, pack.outputs = str(error), None, {}
            pack.masks = pack.calls = pack.states = 0
            return None
        self.live_reason = playback.live_reason
        return logits

    def replay(self, playback: Playback, pack: Pack, forward: Forward) -> torch.Tensor:
        return playback.run(pack, forward)

    @property
    def has_copies(self) -> bool:
        """Whether it reads copies of some weights, which a write to the weights does not reach."""
        return any(isinstance(one, Playback) and one.has_copies for one in self._found.values())

    def refresh(self) -> None:
        for playback in self._found.values():
            if isinstance(playback, Playback):
                playback.refresh()

    def _give_up(self, playback: Playback, reason: str) -> None:
        """Leave this kind of pass to the next slower playback, in later calls too."""
        kept = self._origins[playback]
        if isinstance(kept.lowered, Lowered):
            kept.lowered = reason
        else:
            kept.lowered, kept.graphs = reason, None
        self._found = {key: one for key, one in self._found.items() if one is not playback}

    def _playback_for(self, forward: Forward, pack: Pack) -> Playback | str:
        if compat.has_modes():
            return "a dispatch mode, such as a FLOP counter, is watching torch's operations"
        if (identity := self.host.identity) is not self._identity:
            self._identity, self._found = identity, {}
        forms = ((name, t.dtype, t.shape[2:]) for name, t in pack.inputs.items())
        if (patches := (pack.patch_key, *forms)) not in self._found:
            found = self._why_untrusted(identity) or self._look_up(forward, pack, identity, patches)
            lru_put(self._found, patches, found, MAX_KEPT)
        return self._found[patches]

    def _why_untrusted(self, identity: Identity) -> str | None:
        """Say why no recording could be trusted, if that is so."""
        if not (identity.is_complete or self.host.is_undisturbed):
            return (
                "it has modules or patched functions of your own, whose settings your code could "
                "change between two steps (a `generate` call without callbacks is replayed)"
            )
        return why_not_recordable(self.host.modules, quantised.is_quantised_layer)

    def _look_up(
        self, forward: Forward, pack: Pack, identity: Identity, patches: Hashable
    ) -> Playback | str:
        """Go down from the fastest playback. What is kept for later calls must not refer to the model."""
        record, target = record_of(self.host.model), self.target
        key = target.key, identity.key, patches, self.name
        kept = record.recordings.get(key) or Recorded(self._lowered(forward, pack, identity))
        lru_put(record.recordings, key, kept, MAX_KEPT)
        try:
            if isinstance(kept.lowered, Lowered):
                playback: Playback | None = self._link(kept.lowered)
            elif kept.graphs is None or kept.lowered == CHANGES or self.tables:
                playback = None
            else:
                playback = target.link_live(identity.tensors, kept.graphs)
        except CannotReplay as error:
            return str(error)
        if playback:
            self._origins[playback] = kept
        return playback or str(kept.lowered)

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
        return self.target.link(lowered, held, len(self.tables))

    def _record(self, forward: Forward, pack: Pack, identity: Identity) -> Lowered:
        """Record, lower and check a pass."""
        host, target = self.host, self.target
        live, replayed = (dummy_pack(target.apply, pack.windows, pack) for _ in "12")
        replayed.is_trial = True
        steps = TRIAL_STEPS if target.has_bursts and self.name != "encoder" else 0

        def run_live(one: Pack) -> torch.Tensor:
            return forward(one, *one.tensors(host.device))

        expected = trial.results_of(run_live, live, host, steps)
        recorder = Recorder(self.tables + identity.tensors, pack, host.device)
        given = recorder.pack, {"input_ids": recorder.ids}, recorder.positions, recorder.keep
        has_products = target.serves(quantised.QuantisedLinear)
        patches = quantised.recording_patches(host.modules, has_products)
        recording = recorder.record(partial(with_patches, patches, partial(forward, *given)))
        lowered = lower(recording, target)

        checked: list[torch.Tensor] = []

        def agrees() -> bool:
            playback = self._link(lowered)
            playback.replace_tables(self.tables)

            def run(one: Pack) -> torch.Tensor:
                try:
                    checked.append(playback.run(one))
                except CannotReplay:  # such passes will all run live
                    return run_live(one)
                return checked[-1]

            found = trial.results_of(run, replayed, host, steps)
            pairs = zip(found, expected, strict=True)
            return all(logits_agree(*pair, lowered.rounding) for pair in pairs)

        if not passes("fusion", agrees):
            raise CannotReplay("its recording failed the check against a live pass")
        if not checked:
            raise CannotReplay("it has only passes that take PyTorch's attention")
        return lowered
