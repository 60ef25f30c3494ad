"""Patches that lead the plain linear layers of a live pass to our product."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeGuard

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...model import compat
from ...model.code import is_users
from ...model.patches import Patch, replace_forward
from ...ops.base import Apply
from ...ops.linear import DTYPES, Linear

LinearLayer: TypeAlias = nn.Linear | Conv1D
_TRUSTED = {nn.Linear: "torch.nn.modules.linear", Conv1D: "transformers.pytorch_utils"}
_LINEAR = Linear()


class FastLinears:
    """The patches that give a model's plain linear layers our product, and leave other layers alone."""

    def __init__(self, modules: list[nn.Module], apply: Apply) -> None:
        is_patched = any(map(is_users, (nn.functional.linear, torch.addmm)))
        layers = () if is_patched else filter(_is_plain_linear, modules)
        self._forwards = [_Forward(layer, apply) for layer in layers]
        self.patches: list[Patch] = [replace_forward(one.layer, one) for one in self._forwards]

    @property
    def has_copies(self) -> bool:
        return any(forward.copy is not None for forward in self._forwards)


def _is_plain_linear(module: Any) -> TypeGuard[LinearLayer]:
    """Tell whether it is a linear layer of no subclass and with its own forward. Hooks run as ever."""
    kind = type(module)
    return (
        kind in _TRUSTED
        and kind.forward.__globals__["__name__"] == _TRUSTED[kind]
        and "forward" not in vars(module)
        and not compat.inner_tensors(module.weight)
    )


def _is_plain(tensor: Any) -> bool:
    """Tell whether it is in a dtype of ours, and not quantised, sharded or offloaded."""
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.is_cpu and tensor.dtype in DTYPES


class _Forward:
    def __init__(self, layer: LinearLayer, apply: Apply) -> None:
        self.layer, self.apply = layer, apply
        self.copy: torch.Tensor | None = None  # of the weight, in the form that the product needs

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        layer = self.layer
        weight, bias = layer.weight, layer.bias
        is_cast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
        tensors = (x, weight) if bias is None else (x, weight, bias)
        fits = all(_is_plain(t) and (is_cast or t.dtype is dtype) for t in tensors)
        by_output = weight.T if fits and isinstance(layer, Conv1D) else weight
        if not (fits and dtype in DTYPES and x.shape[-1:] == by_output.shape[1:] and x.numel()):
            return type(layer).forward(layer, x, *args, **kwargs)
        if weight.dtype is not dtype or not by_output.is_contiguous():
            if self.copy is None or self.copy.dtype is not dtype:
                self.copy = by_output.to(dtype).contiguous()
            by_output = self.copy
        bias = None if bias is None else bias.to(dtype).contiguous()
        rows = x.to(dtype).reshape(-1, x.shape[-1]).contiguous()
        return self.apply(_LINEAR, None, rows, by_output, bias).view(*x.shape[:-1], -1)
