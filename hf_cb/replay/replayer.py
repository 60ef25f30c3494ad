"""The books that both kinds of replay keep: what is recorded of each model, and whether it still holds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from ..backends.traces import CannotReplay
from ..model import compat
from ..model.code import is_users, package_of
from ..model.host import Host
from ..model.identity import Identity
from ..model.kept import file_under, kept_for
from ..model.patches import without
from ..ops.pack import Pack

# The model's pass over a pack, from ids, positions, and the tokens whose logits are wanted.
Forward = Callable[[Pack, dict[str, torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor]
R = TypeVar("R")

MAX_KEPT = 2  # for a model: a trainer may take turns with its adapter on and off
# Their layers do nothing but torch's operations. Those of other libraries may launch kernels of
# their own, or move weights, which a recording would miss.
_RECORDABLE = ("torch", "transformers", "transformers_modules", "kernels", "peft")


class Replayer(ABC, Generic[R]):
    """For one run. A recording `R` must not refer to the model, which could then never be freed."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._current: tuple[Identity, R | None] | None = None

    def __call__(
        self, forward: Forward, pack: Pack, ids: list[int], positions: list[int], keep: list[int]
    ) -> torch.Tensor | None:
        """The logits of the tokens to `keep`, or None if this pass has to run live."""
        if compat.has_modes():
            return None
        identity = self.host.identity
        if not (self._current and self._current[0] is identity):
            found = self._look_up(forward, pack, identity) if self._may_record(identity) else None
            try:
                if found is not None:
                    self.attach(found, identity)
            except CannotReplay:
                found = None
            self._current = identity, found
        if (recording := self._current[1]) is None:
            return None
        try:
            return self.replay(recording, forward, pack, ids, positions, keep)
        except CannotReplay:  # a tensor does not fit. The live pass writes the same slots again
            return None

    @property
    def has_copies(self) -> bool:
        """Whether it reads copies of some weights, which a write to the weights does not reach."""
        return False

    def _may_record(self, identity: Identity) -> bool:
        """The user's code may read anything, so its recording holds only while none of it runs."""
        if any(map(compat.inner_tensors, identity.tensors)):
            return False  # it would keep quantised weights in full size, as constants
        return (identity.is_complete or self.host.is_undisturbed) and not _has_other_libraries(
            self.host
        )

    def _look_up(self, forward: Forward, pack: Pack, identity: Identity) -> R | None:
        known = kept_for(self.host.model).recordings
        key = type(self), identity.key, self.depends_on(identity)
        if key not in known:
            try:
                with torch.inference_mode(False), torch.no_grad():  # a later call may be outside it
                    recording = without_cached_casts(lambda: self.record(forward, pack, identity))
            except CannotReplay:
                recording = None
            if identity.attributes_have_changed():
                recording = None  # a pass changes the model, which a replay would not
            file_under(known, key, recording, MAX_KEPT)
        found: R | None = known[key]
        return found

    def depends_on(self, identity: Identity) -> Hashable:
        """What else a recording fixes."""
        return None

    def attach(self, recording: R, identity: Identity) -> None:
        """The run goes on with this recording, and perhaps with new weights."""

    @abstractmethod
    def record(self, forward: Forward, pack: Pack, identity: Identity) -> R | None:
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


def _has_other_libraries(host: Host) -> bool:
    """Whether a library's hook or wrapper runs in a pass, as accelerate's do, or a layer of its own."""
    hooks = [hook for module in (None, *host.modules) for hook in compat.hooks_of(module)]
    wrappers = [vars(module)["forward"] for module in host.modules if "forward" in vars(module)]
    forwards = {type(module).forward for module in host.modules}
    return (
        any(not is_users(hook) and package_of(hook) != "transformers" for hook in hooks)
        or not all(map(is_users, wrappers))
        or any(not is_users(one) and package_of(one) not in _RECORDABLE for one in forwards)
    )


def without_cached_casts(action: Callable[[], R]) -> R:
    """A recording would outlive the weights that autocast keeps."""
    return without(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), action)
