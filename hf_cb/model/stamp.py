"""All that keys and values depend on besides their tokens, in a form that may outlive the model."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import compat
from .checksum import Checksum, can_read
from .fingerprint import fingerprint
from .hooks.foreign import package_of
from .host import Host
from .watch import Watch


class Stamp(NamedTuple):
    setup: tuple[object, ...]
    content: Checksum

    @classmethod
    def of(cls, host: Host, watch: Watch) -> Stamp:
        # A handle's number is never given twice. transformers' own hooks change no value, and a
        # trainer puts them on anew around every call.
        hooks = [compat.global_hooks(), *map(compat.hooks_of, host.model.modules())]
        handles = [n for some in hooks for n, h in some.items() if package_of(h) != "transformers"]
        setup = watch.fingerprint, fingerprint(host), torch.is_inference_mode_enabled(), *handles
        return cls(setup, Checksum(tensor for tensor in watch.tensors if can_read([tensor])))

    def equals(self, other: Stamp) -> bool:
        return self.setup == other.setup and self.content.equals(other.content)
