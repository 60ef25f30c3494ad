"""The values of a recording's constants in one run: the model's tensors, and what is made from them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..model import compat
from ..model.checksum import memory_of
from ..ops.base import CannotReplay
from ..ops.steps import Lowered
from ..ops.views import Constant, replaced

CHANGED = "its tensors no longer have the forms that were recorded"
MAX_SMALL = 1 << 16  # elements


class Constants:
    """A tensor for each constant, made on first use.

    One that has not the form of the recorded one raises `CannotReplay`, here or in any method.
    """

    def __init__(self, lowered: Lowered, held: list[torch.Tensor]) -> None:
        """Bind the recording to the model's tensors, which are `held` in the recorder's order."""
        if len(held) != len(lowered.recording.held):
            raise CannotReplay(CHANGED)
        self.lowered, self.held = lowered, list(held)
        self.tensors: dict[Constant, torch.Tensor] = {}
        self._storages = {one.untyped_storage().data_ptr() for one in filter(_is_plain, held)}
        self._is_copy: dict[Constant, bool] = {}
        self._views: set[Constant] = set()  # which follow the weights by themselves
        self._sources: dict[Constant, int] = {}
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
    def has_large_copies(self) -> bool:
        """Whether it has made anything from the model's tensors that `remake_small` would leave as it is."""
        return any(self._largest_source(one) > MAX_SMALL for one in self._copies())

    def remake_small(self) -> None:
        """Compute again, in place, what it has made from small tensors, such as `1 + weight` of a norm."""
        for constant in self._copies():
            if 0 < self._largest_source(constant) <= MAX_SMALL:
                self._compute_into(constant, self.tensors[constant])

    def remake(self, buffers: dict[Hashable, torch.Tensor], device: torch.device) -> None:
        """Compute all that passes read. What has memory of its own lies in `buffers`, and stays where it is."""
        with torch.inference_mode(False), torch.no_grad():  # a later call may be outside it
            for constant in self.lowered.constants - self._views:
                if constant in buffers:
                    if self._largest_source(constant) or constant not in self.tensors:
                        self._compute_into(constant, buffers[constant])
                elif isinstance(constant, Constant):
                    tensor = self[constant]
                    if self._is_view(tensor) and tensor.device == device:
                        self._views.add(constant)
                    else:
                        self.tensors[constant] = buffers[constant] = tensor.to(device)

    def _compute_into(self, constant: Any, buffer: torch.Tensor) -> None:
        fresh = self._compute(constant, {}, anew=True)
        memory_of(buffer).copy_(memory_of(fresh))
        self.tensors[constant] = buffer

    def _copies(self) -> list[Constant]:
        """List what it has made that is more than a view of one of the model's tensors."""
        for constant in list(self.tensors)[len(self._is_copy) :]:
            self._is_copy[constant] = not self._is_view(self.tensors[constant])
        return [constant for constant, is_copy in self._is_copy.items() if is_copy]

    def _is_view(self, tensor: torch.Tensor) -> bool:
        return not _is_plain(tensor) or tensor.untyped_storage().data_ptr() in self._storages

    def _largest_source(self, constant: Any) -> int:
        if constant not in self._sources:
            if isinstance(constant.source, int):
                self._sources[constant] = self.held[constant.source].numel()
            else:
                self._sources[constant] = max(map(self._largest_source, constant.parts), default=0)
        return self._sources[constant]

    def replace_first(self, tensors: list[torch.Tensor]) -> bool:
        """Hold these in the place of the first ones, from which nothing is made. False if they are the same."""
        new = [(index, one) for index, one in enumerate(tensors) if one is not self.held[index]]
        for index, tensor in new:
            self[self.lowered.recording.held[index]] = self.held[index] = tensor
            self._storages.add(tensor.untyped_storage().data_ptr())
        return bool(new)

    def _compute(
        self, constant: Constant, between: dict[Constant, torch.Tensor], anew: bool = False
    ) -> torch.Tensor:
        """Keep only what passes read. The results `between` may be as large as weights, as DoRA's are.

        With `anew`, start from the model's tensors, and keep nothing.
        """
        is_known = constant in self.tensors and (not anew or isinstance(constant.source, int))
        if is_known or constant in between:
            return self.tensors[constant] if is_known else between[constant]
        assert callable(constant.source)
        given = constant.arguments, constant.keywords
        arguments, keywords = replaced(
            given, Constant, lambda part: self._compute(part, between, anew)
        )
        made = constant.source(*arguments, **keywords)
        tensor = made[constant.part] if isinstance(made, list | tuple) else made
        if constant in self.lowered.constants and not anew:
            self[constant] = tensor
        else:
            _check(constant, tensor, None)
        return between.setdefault(constant, tensor)


def addresses_of(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """Say where all memory lies that a graph on these tensors may read."""
    parts = (part for one in tensors for part in compat.inner_tensors(one) or [one])
    return tuple(part.data_ptr() for part in filter(_is_plain, parts))


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not compat.inner_tensors(tensor)


def _check(constant: Constant, tensor: torch.Tensor, free_axis: int | None) -> None:
    if constant.form and not constant.form.fits(tensor, free_axis):
        raise CannotReplay(CHANGED)
