"""Reading the operations that a dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

import torch

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CannotReplay(Exception):
    """What a pass does depends on its data, or on something else that a recording would miss."""


def reads_data(operation: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether the numbers in its tensors decide a shape, or reach Python."""
    if operation is torch.ops.aten.index.Tensor:  # only with a mask
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
    return not _READS_DATA.isdisjoint(operation.tags)


def leaves(thing: object) -> Iterator[Any]:
    if isinstance(thing, list | tuple | dict):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from leaves(part)
    else:
        yield thing


def replaced(thing: Any, kind: type | UnionType, replace: Callable[[Any], object]) -> Any:
    """The same nest of containers, with something else for each leaf of that kind."""
    if isinstance(thing, kind):
        return replace(thing)
    if isinstance(thing, dict):
        return {name: replaced(part, kind, replace) for name, part in thing.items()}
    if isinstance(thing, list | tuple):
        return tuple(replaced(part, kind, replace) for part in thing)
    return thing
