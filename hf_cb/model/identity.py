"""The one answer to "has the model changed?".

It comes at three depths: the model's code and attributes (`key`), where its tensors lie (`places`),
and what they hold (`content`). Whatever we keep of a model is filed under these, in `record.py`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch
import transformers

from ..core.lazy import cached_property
from . import compat
from .attributes import Attributes
from .checksum import Checksum, WeightSample, can_read
from .compat import Model
from .modes import autocast_dtype
from .purity import first_that_writes


class Key(NamedTuple):
    """A model's code and attributes, by value. It does not keep the model alive."""

    layout: tuple[object, ...]  # all but the floats
    numbers: tuple[str, ...]
    recording: Hashable  # of what the user's code did in a pass, if the model has any

    @property
    def modes(self) -> object:
        """torch's settings, such as autocast."""
        return self.layout[0]


class Identity:
    """A model as it is at one moment.

    Make it, and ask it, while the model is borrowed.
    """

    def __init__(self, model: Model, device: torch.device, is_watched: bool = False) -> None:
        """Read the model. Unless it `is_watched`, `is_current` may be false though nothing has changed."""
        self._model, self._device, self._modes = model, device, _modes(device)
        attention = compat.attention_name(model.config.get_text_config(decoder=True))
        self._attributes = attributes = Attributes(model, attention, is_watched)
        self.hooks, self.impure_hook = attributes.hooks, attributes.impure_hook
        self.tensors = attributes.tensors  # in the same order whenever the key is equal
        self.is_complete = attributes.is_complete  # a pass depends on nothing that we did not read
        self.has_iterator = attributes.has_iterator
        self.writing_function = first_that_writes(attributes.functions)  # of the user's, by name
        # What cannot be read counts as changed: until a pass is recorded, no other key is equal.
        unknown = object() if self.has_users_code else None
        self.key = Key((self._modes, *attributes.facts), tuple(attributes.numbers), unknown)
        self._dense = [tensor for tensor in self.tensors if not compat.inner_tensors(tensor)]
        self._readable = [tensor for tensor in self._dense if can_read(tensor)]
        self.places = self._places_now()

    @property
    def has_users_code(self) -> bool:
        return bool(self.hooks) or not self.is_complete

    def note_recording(self, recording: Hashable) -> None:
        """Complete the key with what the user's code has just done in a pass."""
        self.key = self.key._replace(recording=recording)

    def has_attributes_of(self, key: Key) -> bool:
        return self.key[:2] == key[:2]

    def is_current(self) -> bool:
        """Tell whether the model is still as it was read. A write through `.data` does not show."""
        return (
            self._modes == _modes(self._device)
            and self._attributes.is_unchanged()
            and self.places == self._places_now()
        )

    def attributes_have_changed(self) -> bool:
        """Compare by value, so that an attribute which was set anew is no change."""
        if self._attributes.is_unchanged():
            return False
        return not Identity(self._model, self._device).has_attributes_of(self.key)

    def restore_attributes(self) -> None:
        self._attributes.restore()

    @cached_property
    def can_read_content(self) -> bool:
        """False if some weights are offloaded, or lie in other processes."""
        is_sharded = any(hasattr(tensor, "device_mesh") for tensor in self.tensors)
        return len(self._readable) == len(self._dense) and not is_sharded

    @cached_property
    def content(self) -> Checksum | None:
        """A checksum of all tensors, or None if some cannot be read. It is taken on first use."""
        return Checksum(self._readable) if self.can_read_content else None

    def read_content_again(self) -> Checksum | None:
        self.forget_content()
        return self.content

    def forget_content(self) -> None:
        vars(self).pop("content", None)

    def sample(self, is_wide: bool) -> WeightSample:
        return WeightSample(self._readable, is_wide)

    def description(self) -> str | None:
        """Write the key as another process would have it. Return None if the model runs the user's code."""
        if self.has_users_code:
            return None
        facts = self.key.layout
        files = dict.fromkeys(fact.co_filename for fact in facts if type(fact) is CodeType)
        named = [(f.co_name, f.co_firstlineno) if type(f) is CodeType else f for f in facts]
        return repr([_installation(), *map(_stamp, files), named, self.key.numbers])

    def _places_now(self) -> list[object]:
        """Read where the tensors lie, and how often each was written, as far as torch counts that."""
        measures = torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("dtype")
        tensors = self._readable
        shapes = list(map(tuple, map(attrgetter("shape"), tensors)))
        return [shapes, compat.versions_of(tensors), *(list(map(one, tensors)) for one in measures)]


def _modes(device: torch.device) -> tuple[object, ...]:
    """Read torch's settings that change what a pass computes."""
    precision = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision
    return device, autocast_dtype(device), precision


@cache
def _installation() -> list[object]:
    """Stamp our own source, and the files of transformers that every model uses."""
    ours = Path(__file__).parents[1].rglob("*.py")
    theirs = map(Path(transformers.__file__).with_name, ("cache_utils.py", "masking_utils.py"))
    versions = [sys.version, torch.__version__, transformers.__version__]
    return [*versions, *map(_stamp, sorted([*ours, *theirs]))]


def _stamp(path: str | Path) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:  # generated or frozen code
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns
