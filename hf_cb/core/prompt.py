"""One row of input, in the form that text, chats, images and audio are all read into."""

from __future__ import annotations

import copy
import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .media import Media
from .source import Source

if TYPE_CHECKING:
    from torch import Tensor


class ImageInputs(NamedTuple):
    """A row's images as a processor has given them, perhaps with those of other rows."""

    tensors: dict[str, Tensor]  # all rows of a batch have the same object
    columns: slice  # of the row without its padding, in tensors with an entry for each token


@dataclass(eq=False, slots=True)
class Prompt:
    """Token ids without padding, the keys by which they are shared, and attachments.

    It says nothing of how it is to be answered, so one prompt can make several jobs.
    """

    name: str  # what errors call it, such as "row 3"
    ids: tuple[int, ...]
    embeds: Tensor | None = None  # fed in place of `ids`, which may then be empty
    negative_ids: tuple[int, ...] | None = None  # for `guidance_scale`
    source: Source | None = None  # what an encoder reads. The `ids` are then the decoder's
    images: ImageInputs | None = None  # until `place_images` makes `media` of them
    media: Media | None = None

    width: int = field(init=False)  # positions that it takes, with the source
    source_size: int = field(init=False)
    # What the radix tree knows it by: two jobs may share as many positions as these agree in. They
    # are the ids, unless those do not tell all. Positions past the last key are never shared.
    keys: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.count_positions()

    def count_positions(self) -> None:
        """Set the widths and the keys. Call it again once the size of the source is known."""
        source = self.source
        self.source_size = source.size if source else 0
        self.width = self.source_size + len(self.ids if self.embeds is None else self.embeds)
        own = self.ids if self.embeds is None else ()
        self.keys = (source.key,) * source.size + own if source else own

    @property
    def decoder_width(self) -> int:
        return self.width - self.source_size

    @property
    def is_keyed(self) -> bool:
        """Whether all of it can be shared, and so its answer too."""
        return len(self.keys) == self.width

    def with_keys(self, keys: tuple[int, ...]) -> Prompt:
        """Make a copy that is shared by other keys."""
        other = copy.copy(self)
        other.keys = keys
        return other

    def in_branch(self, name: bytes) -> Prompt:
        """Make a copy that shares only with prompts in the same branch of the radix tree."""
        if not self.keys:
            return self
        first = hashlib.sha256(repr(self.keys[0]).encode() + b" " + name).digest()
        return self.with_keys((~int.from_bytes(first, "big"), *self.keys[1:]))

    def next_cut(self, position: int) -> int:
        """Return the first position from this one on at which it may be cut."""
        block = self.media and self.media.block_at(position)
        # An encoder takes a source whole, and the decoder's first token need not wait.
        return block.stop if block else max(position, self.source_size + 1)
