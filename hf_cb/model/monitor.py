"""The detection of changes to a model between two steps."""

from __future__ import annotations

from typing import NamedTuple

from .checksum import Checksum, Kernel, Sample, Values
from .host import Host
from .identity import Identity, Key


class _Reading(NamedTuple):
    key: Key
    places: list[object]
    values: list[Values]  # of each part of the sample

    def has_layout_of(self, identity: Identity) -> bool:
        return identity.has_attributes_of(self.key) and identity.places == self.places


class Monitor:
    """The count of one model's changes while a generator lasts. Ask it while the model is borrowed."""

    def __init__(self, is_wide: bool = False) -> None:
        """With `is_wide`, glances take turns to read a value from every row and every column."""
        self.count = 0  # of the changes that it has seen
        self.epoch = 0  # it also moves on where a change cannot be ruled out
        self._is_wide, self._turn = is_wide, 0
        self._last: _Reading | None = None
        self._content: Checksum | None = None  # since the last change, if it has been taken
        self._sample: tuple[Identity, Sample] | None = None

    @property
    def has_checksum(self) -> bool:
        return self._content is not None

    def start(self, host: Host) -> None:
        """Begin a run. Its later checks of all weights need a first one to compare with."""
        self.glance(host)
        if not self.has_checksum:
            self.check_content(host)

    def glance(self, host: Host) -> None:
        """Count a change if the attributes, the tensors' places or a few values of each differ."""
        identity, last = host.refreshed_identity(), self._last
        sample = self._sample_of(identity)
        self._turn += 1
        if last and last.has_layout_of(identity):
            parts = sample.parts_at(self._turn)
            if all(sample.read(part).equals(last.values[part]) for part in parts):
                # The same objects compare more quickly next time.
                self._last = _Reading(identity.key, identity.places, last.values)
                return
        if last:
            identity.forget_content()
            self._content, self.epoch, self.count = None, self.epoch + 1, self.count + 1
        self._read(identity)

    def check_content(self, host: Host, kernel: Kernel | None = None) -> None:
        """Read all weights, and compare them with those of the last such check."""
        old, new = self._content, host.identity.read_content_again(kernel)
        if not (old and new and old.equals(new)):
            self.epoch += 1
            self.count += old is not None
            self._read(host.identity)  # or a later glance could count this change again
        self._content = new

    def accept(self, host: Host) -> None:
        """Take what our own passes have left on the model for no change of the user's."""
        identity = host.refreshed_identity()
        if self._last and not self._last.has_layout_of(identity):
            self._content = None
            self._read(identity)

    def rest(self) -> None:
        """Let go of the weights' memory, which the user may want to free."""
        self._sample = None

    def _read(self, identity: Identity) -> None:
        sample = self._sample_of(identity)
        values = list(map(sample.read, range(len(sample))))
        self._last = _Reading(identity.key, identity.places, values)

    def _sample_of(self, identity: Identity) -> Sample:
        if not (self._sample and self._sample[0] is identity):
            self._sample = identity, identity.sample(self._is_wide)
        return self._sample[1]
