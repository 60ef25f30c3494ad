"""The ops that stand for quantised layers, so that no expanded copy of a weight gets into a recording.

Our product reads torchao's weight-only integers where they lie, and rounds no activation. Any other
quantised layer is one opaque node, which runs the layer's own code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..model import compat
from ..model.code import is_users, linear_is_patched, package_of
from ..model.modes import autocast_dtype, under_autocast
from ..model.patches import Patch, replace_forward
from .base import Apply, CannotReplay, Op
from .linear import DTYPES, Linear, Scaling
from .pack import Pack, current_pack

_LIBRARIES = ("torchao", "bitsandbytes")


@dataclass(frozen=True)
class QuantisedLinear(Linear):
    """The product `x @ weight.T + bias`, from `x`, the integers, the bias and their `Scaling`."""

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        x, integers, bias, *scaling = tensors
        return nn.functional.linear(x, Scaling(*scaling).expand(integers).to(x.dtype), bias)


@dataclass(frozen=True)
class OpaqueLayer(Op):
    """A layer's own forward on one tensor.

    It gets all tokens, as in a live pass, since some layers scale their input by all of them.
    """

    index: int  # among the model's modules
    autocast: torch.dtype | None

    needs_host = False  # if it waits for the device, the capture finds that out

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        layer = pack.modules[self.index]
        forward = partial(type(layer).forward, layer, *tensors)
        return under_autocast(tensors[0].device, self.autocast, forward)

    def blank(self, *tensors: Any) -> torch.Tensor:
        return super().blank(self.run(current_pack(), *tensors))


def is_quantised_layer(module: nn.Module) -> bool:
    """Tell whether it is a library's own layer, with no layers inside, that holds a quantised weight."""
    if compat.children_of(module) or "forward" in vars(module):
        return False
    parts = (type(module), *map(type, module.parameters(recurse=False)))
    is_quantised = any(package_of(part) in _LIBRARIES for part in parts)
    return is_quantised and not is_users(type(module).forward)


def live_patches(modules: list[nn.Module], apply: Apply) -> list[Patch]:
    """Give our product to the layers whose weights it can read."""
    layers = (one for one in modules if _weight_only(one) and is_quantised_layer(one))
    return [
        replace_forward(layer, partial(_forward, layer, apply, partial(type(layer).forward, layer)))
        for layer in layers
    ]


def recording_patches(modules: list[nn.Module], has_products: bool) -> list[Patch]:
    """Make each quantised layer one node of a recording."""
    patches = []
    for index, layer in enumerate(modules):
        if is_quantised_layer(layer):
            forward = partial(_as_opaque_node, layer, index)
            if has_products:
                forward = partial(_forward, layer, through_pack, forward)
            patches.append(replace_forward(layer, forward))
    return patches


class _Weight(NamedTuple):
    integers: torch.Tensor
    scaling: Scaling
    keeps_dtype: bool  # under autocast too, its result has the dtype of its input


def _weight_only(layer: nn.Module) -> _Weight | None:
    """Read the weight of a plain linear layer, if torchao has quantised that and not the input."""
    if type(layer) is not nn.Linear:
        return None
    weight: Any = layer.weight
    if package_of(type(weight)) != "torchao" or linear_is_patched():
        return None
    name, parts = type(weight).__name__, vars(weight)
    if _quantises_input(weight) or parts.get("act_pre_scale") is not None:
        return None
    if name not in ("Int8Tensor", "IntxUnpackedToInt8Tensor") or "qdata" not in parts:
        return None
    integers, scales, zeros = parts["qdata"], parts["scale"], parts.get("zero_point")
    (width, depth), (rows, size) = integers.shape, parts["block_size"]
    if name == "Int8Tensor" and size == depth:
        zeros = None  # torchao leaves them out there
    if rows != 1 or not integers.is_cpu or scales.shape != (width, depth // size):
        return None
    return _Weight(integers, Scaling(scales, zeros), name == "Int8Tensor")


def _forward(
    layer: Any, apply: Apply, otherwise: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    weight = _weight_only(layer)
    if not weight or kwargs or len(args) != 1 or type(x := args[0]) is not torch.Tensor:
        return otherwise(*args, **kwargs)
    cast, (width, depth) = autocast_dtype(x.device), weight.integers.shape
    dtype, bias = cast or x.dtype, layer.bias
    fits = x.is_cpu and x.dtype in DTYPES and dtype in DTYPES and x.shape[-1:] == (depth,)
    if not (fits and (cast or layer.weight.dtype is dtype)):
        return otherwise(x)
    rows, bias = x.to(dtype).reshape(-1, depth), None if bias is None else bias.to(dtype)
    result = apply(
        QuantisedLinear(), None, rows.contiguous(), weight.integers, bias, *weight.scaling
    )
    return result.view(*x.shape[:-1], width).to(x.dtype if weight.keeps_dtype else dtype)


def through_pack(op: Op, _: None, *tensors: torch.Tensor | None) -> torch.Tensor:
    """Give an op to the current pack, so that a trace has it as one event."""
    return current_pack().apply(op, *tensors)


def _as_opaque_node(layer: Any, index: int, *args: Any, **kwargs: Any) -> torch.Tensor:
    if kwargs or len(args) != 1 or not torch.is_tensor(x := args[0]):
        raise CannotReplay("one of its quantised layers takes more than a tensor")
    weight = getattr(layer, "weight", None)
    if type(weight).__name__ == "Int8Params" or _quantises_input(weight):
        raise CannotReplay("it rounds activations to 8 bits, which would hide a fault in a replay")
    # bitsandbytes rounds its input first. Doing so here too changes no number, and shows whoever
    # checks the recording how much error to expect.
    is_repacked = getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)
    dtype = torch.bfloat16 if is_repacked else getattr(layer, "compute_dtype", None)
    if dtype and dtype.itemsize < x.dtype.itemsize:
        x = x.to(dtype).to(x.dtype)
    return current_pack().apply(OpaqueLayer(index, autocast_dtype(x.device)), x)


def _quantises_input(weight: object) -> bool:
    settings = ("act_quant_kwargs", "activation_quantization")
    return any(getattr(weight, setting, None) is not None for setting in settings)
