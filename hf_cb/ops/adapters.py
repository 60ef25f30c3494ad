"""The ops that give each token of a pass its own adapter. The user's weights are only read.

A token's *choice* is its adapter's place in the list that `patches` was given.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..model import adapters
from ..model.adapters import Factors
from ..model.modes import autocast_dtype, under_autocast
from ..model.patches import Patch, owner, replace_forward, with_patches
from .base import Op
from .pack import Pack, current_pack

CHOICES = "adapter choices"  # in `Pack.inputs`: `[1, tokens]`


@dataclass(frozen=True)
class MixedLora(Op):
    """The term that each token's LoRA adapter adds to the result of a linear layer.

    Its arguments are `x`, the `[tokens, 1]` choices, and for each choice its two factors or Nones.
    """

    scales: tuple[float, ...]  # of each choice
    width: int  # of the result

    is_tokenwise = True
    axes = (0, 0)

    def run(self, pack: Pack, *tensors: Any) -> Tensor:
        x, choices, *factors = tensors
        result = self.blank(x)
        for choice in range(len(self.scales)) if pack.choices is None else pack.choices:
            down, up = factors[2 * choice : 2 * choice + 2]
            if down is not None:
                own = nn.functional.linear(nn.functional.linear(x, down), up) * self.scales[choice]
                result = torch.where(choices == choice, own.to(x.dtype), result)
        return result

    def blank(self, *tensors: Any) -> Tensor:
        return tensors[0].new_zeros((len(tensors[0]), self.width))

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        x, choices, *factors = super().dummy_arguments(tokens, *tensors)
        return x, torch.arange(tokens).to(choices)[:, None] % len(self.scales), *factors


@dataclass(frozen=True)
class ByAdapter(Op):
    """An adapter layer's own forward, run once for each choice, on that choice's tokens.

    It serves DoRA, embeddings and `modules_to_save`. Its arguments are `[1, tokens, ...]` and the
    `[1, tokens]` choices.
    """

    index: int  # among the model's modules
    names: tuple[str | None, ...]
    autocast: torch.dtype | None

    is_tokenwise = needs_host = True

    def run(self, pack: Pack, *tensors: Any) -> Tensor:
        x, choices = tensors
        result = None
        for choice in choices.unique().tolist() or [0]:
            own = choices[0] == choice
            part = self._forward(pack, self.names[choice], x[:, own])
            if result is None:
                result = part.new_empty((*choices.shape, *part.shape[2:]))
            result[:, own] = part.to(result.dtype)
        assert result is not None
        return result

    def blank(self, *tensors: Any) -> Tensor:
        plainly: list[Patch] = [(vars(owner), "active", False)]  # or its parts would be traced too
        forward = partial(self._forward, current_pack(), None, tensors[0])
        return super().blank(with_patches(plainly, forward))

    def _forward(self, pack: Pack, name: str | None, x: Tensor) -> Tensor:
        layer = pack.modules[self.index]
        patches = [] if name is None else adapters.activating([layer], name)
        forward = partial(with_patches, patches, partial(type(layer).forward, layer, x))
        return under_autocast(x.device, self.autocast, forward)


def patches(
    layers: Iterable[nn.Module], modules: Sequence[nn.Module], names: tuple[str | None, ...]
) -> list[Patch]:
    """Make adapter layers choose among these `names`, of which None stands for the active one."""
    indices = {module: index for index, module in enumerate(modules)}
    result = []
    for layer in layers:
        if factors := adapters.factors_of(layer, names):
            result.append(replace_forward(layer, partial(_with_factors, layer, factors)))
        else:
            result.append(replace_forward(layer, partial(_by_adapter, indices[layer], names)))
    return result


def _with_factors(layer: Any, factors: list[Factors | None], x: Tensor) -> Tensor:
    result, pack = layer.base_layer(x), current_pack()
    if not (some := next(filter(None, factors), None)):
        return result
    op = MixedLora(tuple(one.scale if one else 0.0 for one in factors), len(some.up))
    rows = x.reshape(-1, x.shape[-1]).to(some.down.dtype)
    choices = _choices(pack, len(rows)).to(x.device).reshape(-1, 1)
    if len(rows) > len(choices):  # the layer sees each head of a token apart
        choices = choices.repeat_interleave(len(rows) // len(choices), 0)
    matrices = (matrix for one in factors for matrix in (one[:2] if one else (None, None)))
    added = pack.apply(op, rows, choices, *matrices)
    return (result + added.view(result.shape)).to(result.dtype)


def _by_adapter(index: int, names: tuple[str | None, ...], x: Tensor) -> Tensor:
    pack, outer = current_pack(), x.shape[:-1] if x.is_floating_point() else x.shape
    choices = _choices(pack, outer.numel()).to(x.device)
    tokens = outer[:2] if outer[:2].numel() == choices.shape[1] else outer[:1]
    op = ByAdapter(index, names, autocast_dtype(x.device))
    result = pack.apply(op, x.reshape(1, -1, *x.shape[len(tokens) :]), choices)
    return result.view(*tokens, *result.shape[2:])


def _choices(pack: Pack, rows: int) -> Tensor:
    """Pick the choices for an input of so many rows. In the head, those are just the wanted tokens."""
    choices = pack.inputs[CHOICES]
    return choices if rows >= choices.shape[1] else choices[:, pack.keep]
