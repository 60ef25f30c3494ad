"""Notices that a model has changed between two steps, and counts the changes."""

from __future__ import annotations

from typing import NamedTuple

from .checksum import Checksum, Sample, Values
from .host import Host
from .identity import Identity, Key


class _Glance(NamedTuple):
    key: Key
    places: list[object]
    values: Values


class Monitor:
    """It lasts as long as its generator. Ask it while the model is borrowed."""

    def __init__(self, is_wide: bool = False) -> None:
        """With `is_wide`, a glance reads a value from every row and every column of each weight."""
        self.count = 0  # of the changes that it has seen
        self.epoch = 0  # it also moves on where a change cannot be ruled out
        self._is_wide = is_wide
        self._last: _Glance | None = None
        self._content: Checksum | None = None  # since the last change, if it has been taken
        self._sample: tuple[Identity, Sample] | None = None

    @property
    def has_checksum(self) -> bool:
        return self._content is not None

    def start(self, host: Host) -> None:
        """At the start of a run. Its later checks of all weights need one to compare with."""
        self.glance(host)
        if not self.has_checksum:
            self.check_content(host)

    def glance(self, host: Host) -> None:
        """Count a change if the attributes, the tensors' places or a few values of each differ."""
        last, now = self._last, self._read(host)
        has_changed = last is not None and not (
            host.identity.has_attributes_of(last.key)
            and now.places == last.places
            and now.values.equals(last.values)
        )
        if has_changed:
            host.identity.forget_content()
            self._content = None
            self.epoch += 1
        self._last, self.count = now, self.count + has_changed

    def check_content(self, host: Host) -> None:
        """Read all weights, and compare them with those of the last such check."""
        host.identity.forget_content()
        old, new = self._content, host.identity.content
        if not (old and new and old.equals(new)):
            self.epoch += 1
            self.count += old is not None
        self._content = new

    def accept(self, host: Host) -> None:
        """After passes of our own: what they have left on the model is no change of the user's."""
        identity, last = host.refreshed_identity(), self._last
        if last and not (identity.has_attributes_of(last.key) and identity.places == last.places):
            self._last, self._content = self._read(host), None

    def rest(self) -> None:
        """Let go of the weights' memory, which the user may want to free."""
        self._sample = None

    def _read(self, host: Host) -> _Glance:
        identity = host.refreshed_identity()
        if not (self._sample and self._sample[0] is identity):
            self._sample = identity, identity.sample(self._is_wide)
        return _Glance(identity.key, identity.places, self._sample[1].read())
