"""Hands the store from one run of a model to the next, and lets nothing stale be reused."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from ..cache import Pools
from ..model.checksum import can_read
from ..model.compat import Model
from ..model.host import Host
from ..model.stamp import Stamp
from ..model.watch import Watch
from ..scheduling.plan import Traits
from ..scheduling.scheduler import Scheduler


class Shelved(NamedTuple):
    """It has no job and no runner, and so does not keep the model alive."""

    scheduler: Scheduler
    pools: Pools
    stamp: Stamp


# A run takes its model's entry while it has jobs, so no two ever write to one store.
_shelf: weakref.WeakKeyDictionary[Model, Shelved] = weakref.WeakKeyDictionary()


def discard(model: Model) -> None:
    if shelved := _shelf.pop(model, None):
        shelved.scheduler.drop_idle_pieces()  # they refer to one another, and hold tensors


class Keeper:
    """Of one engine. Call it while the model is borrowed."""

    def __init__(self, host: Host, is_asked: bool, traits: Traits) -> None:
        self.host = host
        self.obstacle = _obstacle(host, traits) if is_asked else None
        self.is_on = is_asked and not self.obstacle
        self._watch: Watch | None = None
        self._stamp: Stamp | None = None

    def shelved_bytes(self) -> int:
        """Memory that is not free, but that this run can have."""
        shelved = _shelf.get(self.host.model) if self.is_on else None
        return shelved.scheduler.layout.stored_bytes() if shelved else 0

    def has_changed(self, by_content: bool) -> bool:
        """Since it was last asked. Only a run that keeps looks `by_content`."""
        watch, stamp = self._watch, self._stamp
        has_changed = watch is not None and not watch.is_unchanged()
        if watch is None or has_changed:
            watch = Watch(list(self.host.model.modules()))
        if self.is_on and (by_content or has_changed):
            self._stamp = None  # a fault must not leave the old one
            self._stamp = Stamp.of(self.host, watch)
            has_changed |= self._watch is not None and not (stamp and stamp.equals(self._stamp))
        self._watch = watch
        return has_changed

    def take(self) -> Shelved | None:
        """What earlier runs have kept, if the model was then as `has_changed` has just found it."""
        if not self.is_on:
            return None
        shelved = _shelf.get(self.host.model)
        if shelved and self._stamp and shelved.stamp.equals(self._stamp):
            return _shelf.pop(self.host.model, None)
        discard(self.host.model)
        return None

    def put(self, scheduler: Scheduler, pools: Pools) -> None:
        if self._stamp:
            discard(self.host.model)
            _shelf[self.host.model] = Shelved(scheduler, pools, self._stamp)


def _obstacle(host: Host, traits: Traits) -> str | None:
    if host.rope:
        return "the model's RoPE depends on the length, so a longer prompt has other keys"
    if traits.sharing != "prefixes":
        return "the model cannot take a prompt in parts"
    if host.ranks or not can_read([*host.model.parameters(), *host.model.buffers()]):
        return "the weights are sharded or offloaded, so a change to them would go unseen"
    return None
