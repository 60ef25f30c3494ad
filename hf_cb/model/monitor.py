"""The detection of changes to a model between two steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..cache.memory import Download
from .checksum import Checksum, WeightSample
from .host import Host
from .identity import Identity, Key


class _Reading(NamedTuple):
    key: Key
    places: list[object]
    values: dict[int, Download]  # of the sample's parts that have been read since the last change

    def has_layout_of(self, identity: Identity) -> bool:
        return identity.has_attributes_of(self.key) and identity.places == self.places


@dataclass(eq=False)
class Check:
    """Some parts of the sample, on their way to the host."""

    values: dict[int, Download]
    version: int | None = None  # the changes up to it, once it has been compared


class Monitor:
    """The watch over one model for as long as a generator lasts. Ask it while the model is borrowed."""

    def __init__(self, is_wide: bool = False) -> None:
        """Start with no change seen. With `is_wide`, checks take turns to read every row and every column."""
        self.count = 0  # of the changes that it has seen
        self.epoch = 0  # it also moves on where a change cannot be ruled out
        self._is_wide, self._turn = is_wide, 0
        self._last: _Reading | None = None
        self._content: Checksum | None = None  # since the last change, if it has been taken
        self._sample: tuple[Identity, WeightSample] | None = None
        self._pending: deque[Check] = deque()

    @property
    def has_checksum(self) -> bool:
        return self._content is not None

    def start(self, host: Host) -> None:
        """Begin a run. Its later checks of all weights need a first one to compare with."""
        self.version_at(self.check_sample(host), host)
        if not self.has_checksum:
            self.check_content(host)

    def check_sample(self, host: Host) -> Check:
        """Compare the attributes and the tensors' places now, and send for a few values of each tensor."""
        identity, last = host.refreshed_identity(), self._last
        self._turn += 1
        if last and last.has_layout_of(identity):
            sample = self._sample_of(identity)
            self._last = _Reading(identity.key, identity.places, last.values)  # quicker to compare
            self._pending.append(Check(_send(sample, sample.parts_at(self._turn))))
            return self._pending[-1]
        self._compare_pending(host)
        if last:
            self._count_change(identity)
        self._read(identity)
        return Check({}, self.count)

    def version_at(self, check: Check, host: Host) -> int:
        """Return the number of changes up to a check. This waits for the device, if that has not come so far."""
        while check.version is None:
            oldest, last = self._pending[0], self._last
            assert last
            known = oldest.values.keys() & last.values.keys()
            if not all(_are_equal(oldest.values[part], last.values[part]) for part in known):
                self._count_change(host.identity)
                last.values.clear()
            last.values.update(oldest.values)
            oldest.version = self.count
            self._pending.popleft()
        return check.version

    def check_content(self, host: Host) -> None:
        """Read all weights, and compare them with those of the last such check."""
        self._compare_pending(host)
        old, new = self._content, host.identity.read_content_again()
        if not (old and new and old.equals(new)):
            self.epoch += 1
            self.count += old is not None
            self._read(host.identity)  # or a later sample could count this change again
        self._content = new

    def accept(self, host: Host) -> None:
        """Take what our own passes have left on the model for no change of the user's."""
        self._compare_pending(host)
        identity, last = host.refreshed_identity(), self._last
        if last and not last.has_layout_of(identity):
            self._content = None
            self._read(identity)
        elif last:  # a change has outdated the parts that it was not seen in
            sample = self._sample_of(identity)
            last.values.update(_send(sample, set(range(len(sample))) - last.values.keys()))

    def rest(self) -> None:
        """Let go of the weights' memory, which the user may want to free."""
        self._sample = None

    def _compare_pending(self, host: Host) -> None:
        if self._pending:
            self.version_at(self._pending[-1], host)

    def _count_change(self, identity: Identity) -> None:
        identity.forget_content()
        self._content, self.epoch, self.count = None, self.epoch + 1, self.count + 1

    def _read(self, identity: Identity) -> None:
        sample = self._sample_of(identity)
        self._last = _Reading(identity.key, identity.places, _send(sample, range(len(sample))))

    def _sample_of(self, identity: Identity) -> WeightSample:
        if not (self._sample and self._sample[0] is identity):
            self._sample = identity, identity.sample(self._is_wide)
        return self._sample[1]


def _send(sample: WeightSample, parts: Iterable[int]) -> dict[int, Download]:
    return {part: Download(sample.read(part).joined) for part in parts}


def _are_equal(one: Download, other: Download) -> bool:
    return all(map(np.array_equal, one.arrays(), other.arrays()))
