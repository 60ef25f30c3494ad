"""The images of one prompt, and where their tokens lie in it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Picture:
    """The smallest input of the vision tower: an image, or one tile of it."""

    inputs: dict[str, Tensor]  # as a processor lays them out, for this picture alone
    digest: bytes  # of their content
    geometry: Hashable  # pictures that agree in it have as many tokens for each patch
    patches: int = 1  # if they lie end to end
    is_nested: bool = False  # its tensors have an axis of rows, then one of pictures
    tokens: int = 0  # that stand for it in a prompt


@dataclass(eq=False)
class Media:
    """The pictures of a prompt. Without `places`, only stock's steps can run it."""

    pictures: list[Picture]
    by_token: dict[str, Tensor]  # other inputs, `[1, tokens, ...]`
    is_marked: bool = True  # its token types, if any, only say where the pictures are
    places: list[int] = field(default_factory=list)  # the positions of the pictures' tokens
    blocks: list[range] = field(default_factory=list)  # they may attend both ways, so stay whole
    axes: list[list[int]] = field(default_factory=list)  # of positions, if the model has several

    def block_at(self, position: int) -> range | None:
        """Return the block that a cut before this position would split, if any."""
        return next((block for block in self.blocks if block.start < position < block.stop), None)

    def shown(self, first: int, last: int) -> Iterator[tuple[Picture, slice]]:
        """Yield each picture that has tokens at these positions, with the slice of its tokens there."""
        start, stop = bisect_left(self.places, first), bisect_left(self.places, last)
        for picture in self.pictures if start < stop else ():
            if start < picture.tokens and stop > 0:
                yield picture, slice(max(start, 0), stop)
            start, stop = start - picture.tokens, stop - picture.tokens

    def positions(self, first: int, last: int, axis: int = -1) -> list[int]:
        """Return the model's positions on one axis. Those of the answer count on from the prompt's last."""
        if not self.axes:
            return list(range(first, last))
        known = self.axes[axis]
        shift = known[-1] + 1 - len(known)
        return [*known[first:last], *range(max(first, len(known)) + shift, last + shift)]
