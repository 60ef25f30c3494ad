"""The hand-over of the store from one run of a model to the next, which lets nothing stale be reused."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..cache import Pools
from ..model.checksum import Checksum
from ..model.compat import Model
from ..model.host import Host
from ..model.identity import Key
from ..model.record import record_of
from ..probe.verdicts import Choice
from ..scheduling.plan import Traits
from ..scheduling.scheduler import Scheduler
from ..scheduling.tree import Sharing


class Origin(NamedTuple):
    """All that keys and values depend on besides their tokens."""

    key: Key
    is_of_inference_mode: bool  # only the mode that made a tensor may write to it
    content: Checksum

    def equals(self, other: Origin) -> bool:
        return self[:2] == other[:2] and self.content.equals(other.content)


class KeptStore(NamedTuple):
    """What a run has left for the next.

    It has no job and no runner, and so does not keep the model alive.
    """

    scheduler: Scheduler
    pools: Pools
    origin: Origin


def discard(model: Model) -> None:
    """Free what earlier runs have kept for this model."""
    kept = record_of(model)
    store, kept.store = kept.store, None
    if store:
        store.scheduler.drop_idle_pieces()  # they refer to one another, and hold tensors


class PrefixCache:
    """One engine's access to what `keep_cache` keeps. Call it while the model is borrowed.

    A run takes its model's store while it has jobs, so no two ever write to one.
    """

    def __init__(self, host: Host, is_asked: bool, choice: Choice, traits: Traits) -> None:
        self.host = host
        self.why_off = _why_off(host, choice, traits) if is_asked else None
        self.is_on = is_asked and not self.why_off
        self._origin: Origin | None = None

    def kept_bytes(self) -> int:
        """Count the memory that is not free, but that this run can have."""
        store = record_of(self.host.model).store if self.is_on else None
        return store.scheduler.layout.stored_bytes() if store else 0

    def note_origin(self) -> None:
        """Note that what is computed from now on comes from the model as its identity has it."""
        identity, self._origin = self.host.identity, None
        if self.is_on and identity.content:
            self._origin = Origin(identity.key, torch.is_inference_mode_enabled(), identity.content)

    def forget_origin(self) -> None:
        self._origin = None

    def take(self) -> KeptStore | None:
        """Take what earlier runs have kept, if it has the same origin, and else discard it."""
        if not self.is_on:
            return None
        kept = record_of(self.host.model)
        store: KeptStore | None = kept.store
        if store and self._origin and store.origin.equals(self._origin):
            kept.store = None
            return store
        discard(self.host.model)
        return None

    def put(self, scheduler: Scheduler, pools: Pools) -> None:
        """Leave a store for the next run, unless the model has changed since its origin was noted."""
        if self._origin:
            discard(self.host.model)
            record_of(self.host.model).store = KeptStore(scheduler, pools, self._origin)


def _why_off(host: Host, choice: Choice, traits: Traits) -> str | None:
    if choice.fallback:
        return choice.fallback.reason
    if host.rope:
        return "the model's RoPE depends on the length, so a longer prompt has other keys"
    if traits.sharing is not Sharing.PREFIXES:
        return "the model cannot take a prompt in parts"
    if host.ranks or not host.identity.can_read_content:
        return "the weights are sharded or offloaded, so a change to them would go unseen"
    if host.has_unchecked_code:
        return "the model has code of the user's, which cannot be checked on images or audio"
    return None
