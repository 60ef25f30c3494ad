"""A `Prompt` is one row of input, in the one form that every kind of input is read into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .media import Media
from .source import Source

if TYPE_CHECKING:
    from torch import Tensor


class ImageInputs(NamedTuple):
    """This holds a row's images as a processor has given them, perhaps with those of other rows."""

    tensors: dict[str, Tensor]  # all rows of a batch have the same object
    columns: (
        slice  # where the row lies between its padding, in tensors with an entry for each token
    )


@dataclass(eq=False, slots=True)
class Prompt:
    """A prompt is token ids without padding, the keys by which they are shared, and attachments.

    It says nothing of how it is to be answered, so one prompt can make several jobs.
    """

    name: str  # what errors call it, such as "row 3"
    ids: tuple[int, ...]
    # What the prefix cache knows it by, if the ids do not tell all: equal ids may stand for
    # different images. Positions past the last key are never shared.
    keys: tuple[int, ...] | None = None

    embeds: Tensor | None = None  # fed in place of `ids`, which may then be empty
    negative_ids: tuple[int, ...] | None = None  # for `guidance_scale`
    source: Source | None = None  # what an encoder reads. The `ids` are then the decoder's
    images: ImageInputs | None = None  # until `inputs.images.place_images` makes `media` of them
    media: Media | None = None
