"""The books that both kinds of replay keep: what is recorded of each model, and whether it still holds."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from ..backends.traces import CannotReplay
from ..model import compat
from ..model.host import Host
from ..model.patches import without
from ..model.watch import Watch
from .pack import Pack

# The model's pass over a pack, from ids, positions, and the tokens whose logits are wanted.
Forward = Callable[[Pack, dict[str, torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor]
R = TypeVar("R")

MAX_KEPT = 2  # for a model: a trainer may take turns with its adapter on and off
kept: weakref.WeakKeyDictionary[compat.Model, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class Replayer(ABC, Generic[R]):
    """For one run. A recording `R` must not refer to the model, which could then never be freed."""

    is_undisturbed = False  # nothing can change the model during the run

    def __init__(self, host: Host) -> None:
        self.host = host
        self._current: tuple[Watch, object, R | None] | None = None

    def __call__(
        self, forward: Forward, pack: Pack, ids: list[int], positions: list[int], keep: list[int]
    ) -> torch.Tensor | None:
        """The logits of the tokens to `keep`, or None if this pass has to run live."""
        if compat.has_modes():
            return None
        kind = self.host.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        known = self._current
        if not (
            known and known[1] == autocast and (self.is_undisturbed or known[0].is_unchanged())
        ):
            watch = Watch(list(self.host.model.modules()))
            found = (
                None if watch.has_foreign_code else self._look_up(forward, pack, watch, autocast)
            )
            if found is not None:
                self.attach(found, watch)
            known = self._current = watch, autocast, found
        recording = known[2]
        return (
            None
            if recording is None
            else self.replay(recording, forward, pack, ids, positions, keep)
        )

    def _look_up(self, forward: Forward, pack: Pack, watch: Watch, autocast: object) -> R | None:
        known = kept.setdefault(self.host.model, {})
        key = type(self), watch.fingerprint, autocast, self.depends_on(watch)
        if key not in known:
            try:
                with torch.inference_mode(False), torch.no_grad():  # a later call may be outside it
                    recording = without_cached_casts(lambda: self.record(forward, pack, watch))
            except CannotReplay:
                recording = None
            if Watch(list(self.host.model.modules())).fingerprint != watch.fingerprint:
                recording = None  # a pass changes the model, which a replay would not
            for old in list(known)[: 1 - MAX_KEPT]:
                del known[old]
            known[key] = recording
        found: R | None = known[key]
        return found

    def depends_on(self, watch: Watch) -> Hashable:
        """What else a recording fixes."""
        return None

    def attach(self, recording: R, watch: Watch) -> None:
        """The run goes on with this recording, and perhaps with new weights."""

    @abstractmethod
    def record(self, forward: Forward, pack: Pack, watch: Watch) -> R | None:
        """It may raise `CannotReplay`."""

    @abstractmethod
    def replay(
        self,
        recording: R,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor | None: ...


def without_cached_casts(action: Callable[[], R]) -> R:
    """A recording would outlive the weights that autocast keeps."""
    return without(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), action)
