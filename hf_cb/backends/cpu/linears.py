"""Routes a model's plain linear layers to the fastest product. A layer that does anything more is left alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...model import compat
from ...model.patches import Patch, replace_forward
from .products import Method, Product

Linear: TypeAlias = nn.Linear | Conv1D
DTYPES = (torch.float32, torch.bfloat16)
_TRUSTED = {
    nn.Linear: "torch.nn.modules.linear",
    Conv1D: "transformers.pytorch_utils",
}  # where their forward lives


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's forward and nothing else."""
    return not (compat.global_hooks() or compat.hooks_of(module) or "forward" in vars(module))


def is_plain_tensor(tensor: Any) -> TypeGuard[torch.Tensor]:
    """Not quantised, sharded or offloaded."""
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.is_cpu and tensor.dtype in DTYPES


def is_plain_linear(module: Any) -> TypeGuard[Linear]:
    """A subclass, a hook or a replaced forward may read or change the weight, or expect the layer to be called."""
    kind = type(module)
    if (
        kind not in _TRUSTED
        or kind.forward.__code__.co_name != "forward"
        or hasattr(kind.forward, "__wrapped__")
    ):
        return False
    if kind.forward.__module__ != _TRUSTED[kind] or not is_untouched(module):
        return False
    weight, bias = map(compat.parameters_of(module).get, ("weight", "bias"))
    return (
        is_plain_tensor(weight) and weight.numel() > 0 and (bias is None or is_plain_tensor(bias))
    )


def weight_of(layer: Linear) -> torch.Tensor:
    """As `[outputs, inputs]`."""
    weight: torch.Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


class Linears:
    """Layers that multiply the same input. Packed at the first call, when autocast has shown the dtype."""

    def __init__(self, layers: list[Linear], method_for: Callable[[torch.dtype], Method]) -> None:
        self.layers, self.method_for = layers, method_for
        self.dtype, self.depth = layers[0].weight.dtype, weight_of(layers[0]).shape[1]
        self.products: dict[torch.dtype, Product] = {}
        self.state = [
            (parameters, name, tensor, None if tensor is None else compat.version_of(tensor))
            for parameters in map(compat.parameters_of, layers)
            for name, tensor in parameters.items()
        ]

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        product, x = self.product_for(x)
        return product(x)

    def _as_they_are(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        return [F.linear(x, weight_of(layer), layer.bias) for layer in self.layers]

    def product_for(self, x: torch.Tensor) -> tuple[Product, torch.Tensor]:
        """The product, and `x` as it takes it. A weight that has changed since is not read from its packed copy."""
        for parameters, name, tensor, version in self.state:
            if parameters.get(name) is not tensor or (
                tensor is not None and compat.version_of(tensor) != version
            ):
                return self._as_they_are, x
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        fits = dtype is self.dtype or (dtype in DTYPES and torch.is_autocast_enabled("cpu"))
        if not (fits and x.is_cpu and x.shape[-1] == self.depth and x.numel()):
            return self._as_they_are, x
        if dtype not in self.products:
            weights = [weight_of(layer).to(dtype) for layer in self.layers]
            biases = [
                None if layer.bias is None else layer.bias.detach().to(dtype)
                for layer in self.layers
            ]
            self.products[dtype] = self.method_for(dtype)(weights, biases)
        return self.products[dtype], (x if x.dtype is dtype else x.to(dtype)).contiguous()

    def patches(self) -> list[Patch]:
        """The first layer to be called computes for all; the others collect their result if given the same tensor."""
        if len(self.layers) == 1:
            return [replace_forward(self.layers[0], lambda input: self(input)[0].contiguous())]
        waiting: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

        def forward_of(index: int) -> Callable[[torch.Tensor], torch.Tensor]:
            def forward(input: torch.Tensor) -> torch.Tensor:
                version = compat.version_of(input)
                if (
                    index not in waiting
                    or waiting[index][0] is not input
                    or waiting[index][1] != version
                ):
                    waiting.update(
                        (i, (input, version, result)) for i, result in enumerate(self(input))
                    )
                return waiting.pop(index)[2]

            return forward

        return [
            replace_forward(layer, forward_of(index)) for index, layer in enumerate(self.layers)
        ]


def siblings(parent: nn.Module, names: str) -> list[Linear]:
    """The named children, if all are plain and can take the same input."""
    layers = [compat.children_of(parent).get(name) for name in names.split()]
    if (
        all(map(is_plain_linear, layers))
        and len({(w.shape[1], w.dtype) for w in map(weight_of, layers)}) == 1
    ):
        return layers
    return []
