"""A layer of routed experts, read as the functions in transformers' registry read it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from . import compat
from .code import is_users, layers_of, package_of
from .modes import autocast_dtype

REGISTRY = moe.ALL_EXPERTS_FUNCTIONS
# These compute the same in plain PyTorch. Any other is a kernel that the user has chosen.
PLAIN = (None, "eager", "auto", "grouped_mm", "batched_mm")
_IGNORE_AUTOCAST = ("auto", "grouped_mm")  # they multiply in the weights' dtype
_PRODUCTS = ("linear", "grouped_mm", compat.GROUPED_PRODUCT, "mm", "bmm", "matmul", "__matmul__")


class Projection(NamedTuple):
    """One linear layer of all experts, as views of the model's tensors."""

    weight: Tensor  # [experts, outputs, inputs], with any strides
    bias: Tensor | None  # [experts, outputs]


class Experts(NamedTuple):
    """The parts of a layer of experts. Its functions take a row for each choice."""

    up: Projection
    activation: Callable[[Tensor], Tensor]
    down: Projection
    norm: Callable[[Tensor, Tensor], Tensor] | None  # of the results, and of their experts


def read(layer: Any, implementation: str | None) -> Experts | None:
    """Return None if its weights are quantised or sharded, or if autocast would copy them all."""
    has_gate = getattr(layer, "has_gate", True)
    names = "gate_up_proj" if has_gate else "up_proj", "down_proj"
    weights = [getattr(layer, name) for name in names]
    biases = [getattr(layer, f"{name}_bias") if layer.has_bias else None for name in names]
    tensors = [tensor for tensor in weights + biases if tensor is not None]
    if compat.is_expert_parallel(layer) or not all(map(_is_plain, tensors)):
        return None
    if implementation not in _IGNORE_AUTOCAST and any(map(_would_be_cast, weights)):
        return None
    up, down = (
        Projection(weight.transpose(1, 2) if layer.is_transposed else weight, bias)
        for weight, bias in zip(weights, biases, strict=True)
    )
    gate, norm = compat.functions_of_experts(layer)
    return Experts(up, gate if has_gate else layer.act_fn, down, norm)


def _is_plain(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype.itemsize > 1
    return type(tensor) in (nn.Parameter, compat.tensor_class(tensor.device)) and is_float


def _would_be_cast(weight: Tensor) -> bool:
    return autocast_dtype(weight.device) not in (None, weight.dtype)


def layers_in(modules: list[nn.Module]) -> list[Any]:
    """Find those whose forward asks a registry of experts for its function."""
    kinds = {kind for kind in set(map(type, modules)) if dispatcher_of(kind)}
    return [module for module in modules if type(module) in kinds]


def dispatcher_of(kind: type) -> Any:
    """Find the forward that `use_experts_implementation` gave this class or a base, if it did."""
    forwards = (one for base in kind.__mro__ for one in layers_of(vars(base).get("forward")))
    return next((f for f in forwards if getattr(f, "__globals__", None) is vars(moe)), None)


def registry_of(layer: nn.Module) -> Any:
    """Find the registry that a layer asks. Quantised experts have their own."""
    closure = inspect.getclosurevars(dispatcher_of(type(layer))).nonlocals
    return closure.get("experts_interface", REGISTRY)


def implementation_of(layer: Any) -> Any:
    return getattr(layer.config, compat.EXPERTS_FIELD, None)


def stock_function(layer: nn.Module, implementation: str | None) -> Callable[..., Tensor]:
    """Return the function that runs the layer under this name."""
    return registry_of(layer).get(implementation, dispatcher_of(type(layer)).__wrapped__)


def can_take_over(layers: list[Any]) -> bool:
    """Tell whether all run one of transformers' plain functions, into which nothing has been patched."""
    holders = torch, Tensor, nn.functional
    called = [getattr(holder, name, None) for holder in holders for name in _PRODUCTS]
    called += (value for value in vars(moe).values() if inspect.isfunction(value))
    if any(is_users(one) and package_of(one) != "functools" for one in filter(None, called)):
        return False
    for (_, name), layer in {(type(one), implementation_of(one)): one for one in layers}.items():
        if name not in PLAIN or registry_of(layer) is not REGISTRY:
            return False
        if {*map(package_of, layers_of(stock_function(layer, name)))} != {"transformers"}:
            return False
    return True
