"""This module keeps the books of both kinds of replay: what is recorded, and whether it still holds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

import torch

from ..model import compat
from ..model.host import Host
from ..model.identity import Identity
from ..model.kept import file_under, kept_for
from ..model.patches import undoing, without
from ..ops.errors import CannotReplay
from ..ops.pack import Pack
from .obstacles import obstacle_in

# The model's pass over a pack, from ids, positions, and the tokens whose logits are wanted.
Forward = Callable[[Pack, dict[str, torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor]
R = TypeVar("R")

MAX_KEPT = 8  # recordings of a model: with its adapter on and off, and under different patches


class Replayer(ABC, Generic[R]):
    """A replayer finds or makes the recording for each pass of one run, and replays it.

    A recording `R` must not refer to the model, which could then never be freed.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.live_reason: str | None = None  # why the latest pass was not replayed
        self._identity: Identity | None = None
        self._found: dict[Hashable, R | str] = {}  # a recording, or why there is none

    def __call__(
        self, forward: Forward, pack: Pack, ids: list[int], positions: list[int], keep: list[int]
    ) -> torch.Tensor | None:
        """Return the logits of the tokens to `keep`, or None if this pass has to run live."""
        found = self._recording_for(forward, pack)
        result: torch.Tensor | str
        self.live_reason = None
        if isinstance(found, str):
            result = found
        else:
            try:
                result = self.replay(found, forward, pack, ids, positions, keep)
            except CannotReplay as error:  # the live pass writes the same slots again
                result = str(error)
        if isinstance(result, str):
            self.live_reason = result
            return None
        return result

    @property
    def has_copies(self) -> bool:
        """Whether it reads copies of some weights, which a write to the weights does not reach."""
        return False

    def _recording_for(self, forward: Forward, pack: Pack) -> R | str:
        if compat.has_modes():
            return "a dispatch mode, such as a FLOP counter, is watching torch's operations"
        if (identity := self.host.identity) is not self._identity:
            self.detach()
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
        return obstacle_in(self.host.modules, self.is_opaque)

    def _look_up(
        self, forward: Forward, pack: Pack, identity: Identity, patches: Hashable
    ) -> R | str:
        known = kept_for(self.host.model).recordings
        key = type(self), identity.key, patches, self.depends_on(identity)
        found: R | str
        if key in known:
            found = known[key]
        else:
            try:
                with torch.inference_mode(False), torch.no_grad():  # a later call may be outside it
                    found = without_cached_casts(lambda: self.record(forward, pack, identity))
            except CannotReplay as error:
                found = str(error)
            if identity.attributes_have_changed():
                found = "a pass changes the model's attributes, which a replay would not"
        file_under(known, key, found, MAX_KEPT)
        return found

    def is_opaque(self, layer: torch.nn.Module) -> bool:
        """Whether a replay runs this layer's own code."""
        return False

    def depends_on(self, identity: Identity) -> Hashable:
        """What else a recording fixes."""
        return None

    def detach(self) -> None:
        """Drop what is held of the model's tensors, since the model has changed."""

    @abstractmethod
    def record(self, forward: Forward, pack: Pack, identity: Identity) -> R:
        """Make a recording of passes like this one, or raise `CannotReplay`."""

    @abstractmethod
    def replay(
        self,
        recording: R,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor | str:
        """Return the logits, or else say why this one pass has to run live."""


def without_cached_casts(action: Callable[[], R]) -> R:
    """A recording would outlive the weights that autocast keeps.

    A wrapper that enters autocast switches the cache on again, so it is also emptied.
    """
    torch.clear_autocast_cache()
    action = partial(undoing, action, torch.clear_autocast_cache)
    return without(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), action)
