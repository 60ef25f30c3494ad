"""How the model differs for one job: its adapter, its steering and its captures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

BASE = "__base__"  # PEFT's name for no adapter
Edit = Callable[["Tensor", "Tensor"], "Tensor"]  # from hidden states and their positions


class Site(NamedTuple):
    """A module that runs once in a pass, and whose output has a part for each token."""

    name: str  # in the model, without its wrappers
    axis: int  # of the output, along which the tokens lie
    width: int  # the numbers of one token
    is_in_head: bool  # it gets only the tokens whose logits are wanted


@dataclass(frozen=True, eq=False)
class Variant:
    """One job's options for the model's passes, already checked against the model."""

    adapter: str | None = None  # None for whatever is active on the model
    vectors: Mapping[Site, Tensor] = field(default_factory=dict)  # added to those outputs
    edits: Mapping[Site, Edit] = field(default_factory=dict)
    captures: Mapping[str, Site] = field(default_factory=dict)  # by the names that the user gave
    captured: range = range(0)  # the job's positions, of which the captures are kept
    keeps_hidden_states: bool = False  # as `output_hidden_states` has them, of all positions
