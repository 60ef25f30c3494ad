"""What the encoder of an encoder-decoder model reads."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from .window import Window

if TYPE_CHECKING:
    from torch import Tensor
    from transformers.utils import ModelOutput


@dataclass(eq=False, slots=True)
class Source:
    """The encoder's input for one prompt, without padding.

    To the scheduler it is the start of a prompt. So its cross-attention keys are a piece like any
    other: shared, counted, kept and evicted alike. They lie in the slots of those positions.
    """

    inputs: dict[str, Tensor]
    size: int  # positions that the encoder puts out
    key: int  # a hash of the inputs; negative, unlike a token
    ids: tuple[int, ...] = ()  # if it is text
    encoded: ModelOutput | None = None  # until it is used, if the size could not be told without


class SourceView(Enum):
    """The ways in which a layer attends to a source. A `Window` says that for earlier tokens."""

    AMONG = 1  # its positions see one another
    ACROSS = 2  # the decoder's tokens see it


Visibility = Window | SourceView
