"""All that we keep of a model from one call to the next. `hf_cb.release` drops it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch import nn

from ..core.stats import Stats


@dataclass
class ModelRecord:
    """The things that are kept of one model.

    Nothing in it may refer to the model, which could then never be freed.

    The layers above define the entries, and file each under the `Identity` for which it holds.
    """

    verdicts: dict[Hashable, Any] = field(default_factory=dict)  # of the probes
    recordings: dict[Hashable, Any] = field(default_factory=dict)  # of passes, to replay
    site_maps: dict[Hashable, Any] = field(default_factory=dict)  # of what can be steered
    copies: dict[Hashable, Any] = field(default_factory=dict)  # of weights, in bfloat16
    store: Any = None  # the keys and values that `keep_cache` has kept
    # Tokens for each patch of an image, by its geometry. A wrong one is noticed, and measured anew.
    image_rates: dict[Hashable, Fraction] = field(default_factory=dict)
    last_stats: Stats | None = None  # of its latest call, for `hf_cb.last_stats`

    def drop_recordings(self) -> None:
        """Free them, with the copies of weights that they read."""
        self.recordings.clear()
        self.copies.clear()


by_model: weakref.WeakKeyDictionary[nn.Module, ModelRecord] = weakref.WeakKeyDictionary()


def record_of(model: nn.Module) -> ModelRecord:
    """Return the model's record, which lasts as long as the model."""
    return by_model.setdefault(model, ModelRecord())


def lru_put(entries: dict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    """Add an entry, and drop the oldest ones beyond the `most` that may be kept."""
    entries.pop(key, None)
    entries[key] = value
    for old in list(entries)[:-most]:
        del entries[old]
