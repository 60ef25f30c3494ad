"""Routed experts, taken over through transformers' registry of their functions.

Seen from outside, experts act on each token alone: only their products sort the tokens. So those are
an op, and the router and the activation stay the model's own code, which is recorded like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model import compat, experts
from ..model.patches import Patch, ReplacedName, owner
from .base import Op, noise
from .pack import Pack
from .plain import experts as plain

NAME = "hf_cb_experts"


@dataclass(frozen=True)
class ExpertProduct(Op):
    """The product of each token with the weights of the experts that it has chosen.

    `plain/experts.py` describes its arguments: `x`, `index`, `weight` and `bias`.
    """

    is_tokenwise = True
    axes = (0, 0)

    def run(self, pack: Pack, *tensors: Any) -> Tensor:
        return plain.multiply(*tensors)

    def blank(self, *tensors: Any) -> Tensor:
        x, index, weight, _ = tensors
        return x.new_zeros((*index.shape, weight.shape[1]))

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        x, index, *others = tensors
        return x.contiguous(), index.long().contiguous(), *others

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        x, index, weight, bias = super().dummy_arguments(tokens, *tensors)
        few = min(len(weight), index.shape[1] + 1)
        index = noise(tokens, few).topk(index.shape[1]).indices.to(index)
        return x, index, weight[:few], None if bias is None else bias[:few]


def config_patches(modules: list[nn.Module]) -> list[Patch]:
    """Lead the model's experts to our ops, unless they run a function that ours must not replace."""
    layers = experts.layers_in(modules)
    if not (layers and experts.can_take_over(layers)):
        return []
    experts.REGISTRY.register(NAME, _in_pack)
    names = {id(one.config): (one.config, experts.implementation_of(one)) for one in layers}
    return [
        (vars(config), compat.EXPERTS_FIELD, ReplacedName(name, NAME))
        for config, name in names.values()
    ]


def _in_pack(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    name, pack = _stock_name(layer), owner.pack
    parts = experts.read(layer, name) if _is_plain_call(args, kwargs) else None
    if parts and isinstance(pack, Pack):
        return _forward(parts, pack, *args)
    return experts.stock_function(layer, name)(layer, *args, **kwargs)


def _stock_name(layer: nn.Module) -> str | None:
    name = experts.implementation_of(layer)
    return name.original if isinstance(name, ReplacedName) else name


def _is_plain_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether it has just the states, the choices and their weights, each with a row for a token."""
    if kwargs or len(args) != 3 or not all(map(_is_plain_matrix, args)):
        return False
    hidden, index, weights = args
    return index.shape == weights.shape and len(index) == len(hidden) and index.numel() > 0


def _is_plain_matrix(thing: Any) -> bool:
    is_matrix = isinstance(thing, Tensor) and thing.ndim == 2
    return is_matrix and type(thing) is compat.tensor_class(thing.device)


def _forward(
    parts: experts.Experts, pack: Pack, hidden: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    def project(x: Tensor, projection: experts.Projection) -> Tensor:
        return pack.apply(ExpertProduct(), x.to(projection.weight.dtype), index, *projection)

    states = _on_all_choices(parts.activation, project(hidden[:, None], parts.up))
    states = project(states, parts.down)
    if parts.norm:
        states = _on_all_choices(parts.norm, states, index)
    weights = weights if weights.dtype is torch.float64 else weights.float()
    return (states * weights[..., None]).sum(1).to(hidden.dtype)


def _on_all_choices(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call one of the model's functions, which want a matrix, on `[tokens, choices, ...]` tensors."""
    result = function(*(tensor.flatten(0, 1) for tensor in tensors))
    return result.unflatten(0, tensors[0].shape[:2])
