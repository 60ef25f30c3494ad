"""The values of a recording's constants in one run: the model's tensors, and what is made from them."""

from __future__ import annotations

import torch

from ..model import compat
from ..ops.errors import CannotReplay
from ..ops.steps import Lowered
from ..ops.views import Constant

CHANGED = "its tensors no longer have the forms that were recorded"


class Constants:
    """A tensor for each constant, made on first use.

    One that has not the form of the recorded one raises `CannotReplay`, here or in any method.
    """

    def __init__(self, lowered: Lowered, held: list[torch.Tensor]) -> None:
        """`held` are the model's tensors, as the recorder had them."""
        if len(held) != len(lowered.recording.held):
            raise CannotReplay(CHANGED)
        self.lowered, self.held = lowered, list(held)
        self.tensors: dict[Constant, torch.Tensor] = {}
        for constant, tensor in zip(lowered.recording.held, held, strict=True):
            assert isinstance(constant.source, int)
            if tensor is not held[constant.source]:  # the two were tied
                raise CannotReplay(CHANGED)
            self[constant] = tensor

    def __getitem__(self, constant: Constant) -> torch.Tensor:
        if constant not in self.tensors:
            self._compute(constant, {})
        return self.tensors[constant]

    def __setitem__(self, constant: Constant, tensor: torch.Tensor) -> None:
        """Keep a view of our own, whose form and memory outlast an assignment to `tensor.data`."""
        _check(constant, tensor, self.lowered.free_axes.get(constant))
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        self.tensors[constant] = tensor.detach() if is_plain else tensor

    @property
    def has_copies(self) -> bool:
        """Whether anything is made from the model's tensors that is more than a view of one."""
        plain = (tensor for tensor in self.held if not compat.inner_tensors(tensor))
        held = {tensor.untyped_storage().data_ptr() for tensor in plain}
        made = (t for constant, t in self.tensors.items() if _is_made_from_the_model(constant))
        return any(t.untyped_storage().data_ptr() not in held for t in made)

    def replace_first(self, tensors: list[torch.Tensor]) -> bool:
        """Hold these in the place of the first ones, from which nothing is made. False if they are the same."""
        new = [(index, one) for index, one in enumerate(tensors) if one is not self.held[index]]
        for index, tensor in new:
            self[self.lowered.recording.held[index]] = self.held[index] = tensor
        return bool(new)

    def _compute(self, constant: Constant, between: dict[Constant, torch.Tensor]) -> torch.Tensor:
        """Keep only what passes read. The results `between` may be as large as weights, as DoRA's are."""
        if (known := self.tensors.get(constant, between.get(constant))) is not None:
            return known
        assert callable(constant.source)
        given = constant.arguments, constant.keywords
        arguments, keywords = compat.tree_map_only(
            Constant, lambda part: self._compute(part, between), given
        )
        tensor = compat.tree_leaves(constant.source(*arguments, **keywords))[constant.part]
        if constant in self.lowered.constants:
            self[constant] = tensor
        else:
            _check(constant, tensor, None)
        return between.setdefault(constant, tensor)


def _check(constant: Constant, tensor: torch.Tensor, free_axis: int | None) -> None:
    if constant.form and not constant.form.fits(tensor, free_axis):
        raise CannotReplay(CHANGED)


def _is_made_from_the_model(constant: Constant) -> bool:
    parts = constant.parts
    return any(isinstance(one.source, int) or _is_made_from_the_model(one) for one in parts)
