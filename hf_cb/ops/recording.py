"""A recording: the operations of a pass, as what they do to a single token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..model import compat
from .base import Op
from .views import Constant, View, replaced


class Operation(NamedTuple):
    """A call of one of PyTorch's functions that acts on each token alone."""

    function: Any
    arguments: tuple[Any, ...]  # with views for tensors
    keywords: dict[str, Any]
    results: list[View]

    @property
    def inputs(self) -> list[View]:
        return compat.leaves_of(View, [self.arguments, self.keywords])

    def run(self, tensor_of: Callable[[View], Any]) -> Sequence[Any]:
        """Call the function on the tensors that stand for its views, and return its results."""
        arguments, keywords = replaced((self.arguments, self.keywords), View, tensor_of)
        made = self.function(*arguments, **keywords)
        return made if isinstance(made, list | tuple) else [made]


class Node(NamedTuple):
    """A call of one of our ops, into which the recording does not look."""

    op: Op
    arguments: tuple[View | None, ...]
    results: list[View]
    has_all_tokens: bool = True  # and not only those whose logits are wanted

    @property
    def inputs(self) -> list[View]:
        return [view for view in self.arguments if view]


class Recording(NamedTuple):
    """The way from a pass's per-token inputs to its logits and its further outputs."""

    ids: View
    positions: View
    inputs: dict[str, View]  # see `Pack.inputs`
    operations: list[Operation | Node]
    logits: View
    outputs: dict[str, View]  # see `Pack.outputs`
    held: list[Constant]  # for each of the model's tensors; one that came twice has one constant


class Gather(Op):
    """The choice of the tokens whose logits are wanted, which are the pack's `keep`."""

    needs_host = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def run(self, pack: Any, *tensors: Any) -> Any:
        return tensors[0].index_select(self.axis, pack.keep)
