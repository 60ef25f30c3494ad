"""Checksums and samples of tensors, which show even a write through `.data`.

A tensor's bytes are read as a table of integers, which is summed along both axes. That is exact,
whatever the order of summing. To go unseen, a change must cancel in every row and every column, so
one that touches fewer than four words never does.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

COLUMNS = 1021  # a prime, so that no regular pattern in a weight lines up with the table
CPU_ROWS = 128  # at a time: the second sum then finds them in the processor's cache
SAMPLED = 16  # values of each tensor
PART_SIZE = 1 << 14  # values of a wide sample that are read at a time, in about half a millisecond

Kernel = Callable[[list[torch.Tensor]], torch.Tensor | None]
# By the type of device, once its target has started. They give the same sums in one read, or else None.
kernels: dict[str, Kernel] = {}


class Values:
    """A few tensors, one for each device and dtype, that stand for the content of many."""

    def __init__(self, parts: Iterable[torch.Tensor]) -> None:
        alike = defaultdict(list)
        for part in parts:
            alike[part.device, part.dtype].append(part)
        self.joined = [torch.cat(some).view(torch.uint8) for some in alike.values()]

    def equals(self, other: Values) -> bool:
        """Compare bit for bit, with one read back for each device and dtype."""
        return len(self.joined) == len(other.joined) and all(
            ours.device == theirs.device and ours.equal(theirs)
            for ours, theirs in zip(self.joined, other.joined, strict=True)
        )

    def digest(self) -> str:
        content = (part.cpu().numpy().tobytes() for part in self.joined)
        return hashlib.sha256(b"".join(content)).hexdigest()


class Checksum(Values):
    """A checksum of every bit of some tensors.

    It takes a three-hundredth of their memory, on their devices.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        filled = [tensor for tensor in tensors if tensor.numel()]
        devices = {tensor.device for tensor in filled}
        kernel = kernels.get(filled[0].device.type) if len(devices) == 1 else None
        sums = kernel(filled) if kernel else None
        super().__init__(plain_sums(filled) if sums is None else [sums])


class SumTasks(NamedTuple):
    """A kernel's work: the sums of each tensor's rows and columns, and its last words, end to end in `out`."""

    # For each tensor: its address, its rows and its last words; its part's address and size.
    lines: np.ndarray
    out: torch.Tensor  # zeros
    held: list[torch.Tensor]  # what the addresses point to

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> SumTasks:
        held = [one if _is_whole_words(one) else _words_of(one) for one in tensors]
        rows, rests = np.divmod(np.array([one.nbytes // 8 for one in held], np.int64), COLUMNS)
        sizes = rows + COLUMNS * (rows > 0) + rests
        out = torch.zeros(int(sizes.sum()), dtype=torch.int64, device=held[0].device)
        targets = out.data_ptr() + 8 * (sizes.cumsum() - sizes)
        sources = [one.data_ptr() for one in held]
        return cls(np.stack([sources, rows, rests, targets, sizes], axis=1), out, held)


def agrees(kernel: Callable[[list[torch.Tensor]], torch.Tensor], device: torch.device) -> bool:
    """Tell whether a kernel gives PyTorch's sums."""
    sizes = 7, 2 * COLUMNS, 7500
    tensors = [torch.arange(size, dtype=torch.float32, device=device).sin() for size in sizes]
    return kernel(tensors).equal(torch.cat(list(plain_sums(tensors))))


class WeightSample:
    """Some values of each tensor, which are quick to read again. It comes in parts.

    The first part has a few values of every tensor, in which any step of training shows. With
    `is_wide`, the other parts together have one from every row and every column.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], is_wide: bool) -> None:
        filled = [tensor.detach() for tensor in tensors if tensor.numel()]
        self._parts = [[flat[:: len(flat) // SAMPLED + 1 | 1] for flat in map(memory_of, filled)]]
        room = 0
        for view in (view for tensor in filled if is_wide for view in _diagonals(tensor)):
            if room <= 0:
                room = PART_SIZE
                self._parts.append([])
            self._parts[-1].append(view)
            room -= len(view)

    def __len__(self) -> int:
        return len(self._parts)

    def parts_at(self, turn: int) -> list[int]:
        """Pick the first part, and one of the others in turn."""
        return [0, 1 + turn % (len(self) - 1)] if len(self) > 1 else [0]

    def read(self, part: int) -> Values:
        return Values(self._parts[part])


def can_read(tensor: torch.Tensor) -> bool:
    """Tell whether its bytes are at hand, and are all that there is to it."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_plain and bool(tensor.data_ptr() or not tensor.numel())


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """View all that a tensor spans, which can be written even if its strides repeat elements."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span * bool(tensor.numel()),), (1,))


def _diagonals(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    memory = memory_of(tensor)
    is_matrix = tensor.ndim == 2 and 1 in tensor.stride()
    length = max(tensor.stride()) if is_matrix else tensor.shape[-1] if tensor.ndim else 1
    rows = len(memory) // length
    if min(rows, length) <= SAMPLED:
        yield memory
    else:  # diagonals, each of which passes through all rows, and through as many columns
        yield from (memory[first :: length - 1] for first in range(length - 1, -1, -rows))


def _is_whole_words(tensor: torch.Tensor) -> bool:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return tensor.is_contiguous() and not (start % 8 or tensor.nbytes % 8)


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return its bytes as int64, with zeros to fill the last word."""
    flat = tensor.data.contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # one element may have any stride
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64)


def plain_sums(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (part for tensor in tensors for part in _sums(_words_of(tensor)))


def _sums(words: torch.Tensor) -> Iterator[torch.Tensor]:
    rows = len(words) // COLUMNS
    if rows:
        table = words[: rows * COLUMNS].view(rows, COLUMNS)
        blocks = table.split(CPU_ROWS if table.is_cpu else rows)
        columns = blocks[0].sum(0)
        yield blocks[0].sum(1)
        for block in blocks[1:]:
            columns += block.sum(0)
            yield block.sum(1)
        yield columns
    rest = words[rows * COLUMNS :]
    yield rest.clone() if rows else rest  # a view would hold on to a copy of the whole


def digest(tensors: dict[str, torch.Tensor]) -> bytes:
    """Hash named tensors, such as a picture or a source, so that equal ones can share their keys."""
    content = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        content.update(repr((name, tensor.dtype, tensor.shape)).encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        flat = flat.as_strided(flat.shape, (1,))  # one element may have any stride
        content.update(flat.view(torch.uint8).numpy().data)
    return content.digest()
