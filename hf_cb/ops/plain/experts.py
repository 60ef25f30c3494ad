"""The product of each token with the weights of its experts, in plain PyTorch.

None reads a value back to the host, and all shapes follow from those of the arguments. So a CUDA
graph can hold them. They take:

- `x`, `[tokens, choices, inputs]`, or `[tokens, 1, inputs]` if all choices have the same input;
- `index`, `[tokens, choices]`, the expert of each choice;
- `weight`, `[experts, outputs, inputs]`, with any strides.
"""

from __future__ import annotations

import torch
from torch import Tensor

FEW_TOKENS = 128  # up to so many, an accelerator reads a weight more slowly than it multiplies
MAX_COPY_BYTES = 1 << 28  # of weights that are gathered at once
_GROUPED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def multiply(x: Tensor, index: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `[tokens, choices, outputs]`. A choice of an expert that does not exist gives zeros."""
    experts = len(weight)
    known = index.clamp(0, experts - 1).long()
    if _has_grouped_product(weight):
        product = by_groups
    elif len(x) <= FEW_TOKENS and 3 * index.numel() >= experts and not x.is_cpu:
        product = by_all_experts
    else:
        product = by_tiles
    with torch.autocast(x.device.type, enabled=False):
        result = product(x, known, weight)
    if bias is not None:
        result += bias[known]
    return result.masked_fill_((known != index)[..., None], 0)


def _has_grouped_product(weight: Tensor) -> bool:
    """Tell whether torch has a grouped product for this weight that does not wait for the device."""
    sizes = *weight.shape[1:], weight.stride(0), max(weight.stride()[1:])
    is_aligned = 1 in weight.stride()[1:] and all(n * weight.itemsize % 16 == 0 for n in sizes)
    if not (is_aligned and hasattr(torch.nn.functional, "grouped_mm")):
        return False
    if weight.data_ptr() % 16 and not (weight.is_cpu and torch.__version__ >= "2.11"):
        return False
    if weight.is_cuda and torch.version.cuda and weight.dtype is torch.bfloat16:
        return len(weight) < 1024 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    return weight.is_cpu and weight.dtype in _GROUPED_DTYPES


def by_groups(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Sort the choices by expert, and leave the rest to torch's grouped product."""
    _, order, ends = _sorted(index, len(weight))
    rows = _inputs_of(x, index, order)
    results = torch.nn.functional.grouped_mm(rows, weight.transpose(1, 2), offs=ends.int())
    return torch.empty_like(results).index_copy_(0, order, results).unflatten(0, index.shape)


def by_all_experts(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Give every expert a row for every token, so that the weights are read once, where they lie.

    If a token chooses an expert twice, both choices must have the same input.
    """
    tokens = torch.arange(len(x), device=x.device)[:, None]
    rows = x.new_zeros((len(weight), len(x), x.shape[2]))
    rows[index, tokens] = x
    return torch.bmm(rows, weight.transpose(1, 2))[index, tokens]


def by_tiles(x: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Pad each expert's choices to whole tiles, and multiply each tile by a copy of its weight.

    There are always as many tiles as the worst routing needs, which pads by at most a half.
    """
    choices, (experts, width, depth) = index.numel(), weight.shape
    size = max(choices // (2 * experts), 1)
    tiles = (choices + experts * (size - 1)) // size
    chosen, order, ends = _sorted(index, experts)
    counts = ends.diff(prepend=ends.new_zeros(1))
    padded = (counts + size - 1) // size * size
    shifts = padded.cumsum(0) - padded - (ends - counts)
    places = torch.arange(choices, device=x.device) + shifts[chosen]

    rows = x.new_zeros((tiles * size, depth)).index_copy_(0, places, _inputs_of(x, index, order))
    owners = chosen.new_zeros(tiles).scatter_(0, places // size, chosen)
    results = x.new_empty((tiles, size, width))
    step = max(MAX_COPY_BYTES // weight[0].nbytes, 1)
    parts = (whole.split(step) for whole in (rows.view(tiles, size, depth), owners, results))
    for some_rows, some_owners, out in zip(*parts, strict=True):
        torch.bmm(some_rows, weight[some_owners].transpose(1, 2), out=out)
    sources = torch.empty_like(places).scatter_(0, order, places)
    return results.flatten(0, 1)[sources].unflatten(0, index.shape)


def _sorted(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the choices' experts in order, the choice at each place, and where each expert's end."""
    chosen, order = index.flatten().sort()
    every = torch.arange(experts, device=index.device)
    return chosen, order, torch.searchsorted(chosen, every, right=True)


def _inputs_of(x: Tensor, index: Tensor, choices: Tensor) -> Tensor:
    return x.flatten(0, 1)[choices // (index.shape[1] // x.shape[1])]
