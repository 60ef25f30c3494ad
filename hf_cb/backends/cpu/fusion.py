"""Finds the modules of a model that one of our fused kernels provably replaces.

Names only suggest where to look. What decides is `does_the_same`, run once for each kind of module.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...model import compat
from ...model.patches import Patch, replace_forward
from ..checks import does_the_same, noise
from .elementwise import can_rotate, rms_norm, rotate, silu_gate
from .linears import (
    Linear,
    Linears,
    is_plain_linear,
    is_plain_tensor,
    is_untouched,
    siblings,
    weight_of,
)
from .product import PanelProduct
from .products import plain
from .simd import LANES

ROPE = "apply_rotary_pos_emb"
# One renames an argument that transformers itself no longer passes; the other picks a Hub kernel for RoPE.
_IDLE_WRAPPERS = ("transformers.utils.deprecation", "kernels.")
_verdicts: dict[tuple[object, ...], bool] = {}


def _once(key: tuple[object, ...], check: Callable[[], bool]) -> bool:
    if key not in _verdicts:
        with torch.autocast("cpu", enabled=False):
            _verdicts[key] = check()
    return _verdicts[key]


def _kind(module: nn.Module) -> tuple[object, ...]:
    """Modules of one kind differ only in their weights and their place."""
    settings = [
        (k, v)
        for k, v in vars(module).items()
        if isinstance(v, int | float | str) and k != "layer_idx"
    ]
    return (
        type(module).forward,
        id(vars(module).get("config")),
        *settings,
        *map(_kind, module.children()),
    )


def _rows_of_many_sizes(width: int) -> torch.Tensor:
    return noise(1, 4, width) * torch.tensor([1e-4, 1e-2, 1, 30], device="cpu")[:, None]


def _is_float32(x: Any, width: int) -> bool:
    return (
        type(x) is torch.Tensor and x.dtype is torch.float32 and x.is_cpu and x.shape[-1] == width
    )


def fuse_norm(module: nn.Module) -> list[Patch]:
    parameters = compat.parameters_of(module)
    weight, epsilon = (
        parameters.get("weight"),
        vars(module).get("variance_epsilon", vars(module).get("eps")),
    )
    if not (
        isinstance(epsilon, float)
        and is_plain_tensor(weight)
        and weight.ndim == 1
        and is_untouched(module)
    ):
        return []
    width = len(weight)
    holds_more = compat.children_of(module) or compat.buffers_of(module) or len(parameters) > 1
    if holds_more or not _is_float32(weight.data, width):
        return []

    def scales_by_weight_plus(offset: int) -> bool:
        sample = noise(width, seed=1)
        twin = compat.twin_of(module, weight=sample)
        ours = partial(rms_norm, scale=sample + offset, epsilon=epsilon)
        return does_the_same(
            twin.forward, ours, [_rows_of_many_sizes(width)], "pow mean add rsqrt mul"
        )

    for offset in (0, 1) if width % LANES == 0 else ():  # Gemma stores its scale minus one
        if _once((offset, width, *_kind(module)), partial(scales_by_weight_plus, offset)):
            return [
                replace_forward(module, partial(_norm, module, module.forward, offset, epsilon))
            ]
    return []


def _norm(
    module: nn.Module,
    original: Callable[..., Any],
    offset: int,
    epsilon: float,
    *args: Any,
    **kwargs: Any,
) -> Any:
    weight = compat.parameters_of(module)["weight"]
    if (
        kwargs
        or len(args) != 1
        or not _is_float32(args[0], weight.shape[0])
        or weight.dtype is not torch.float32
    ):
        return original(*args, **kwargs)
    return rms_norm(args[0], weight + offset if offset else weight.contiguous(), epsilon)


def gated_mlp_layers(module: nn.Module) -> list[Linear]:
    """Its gate, up and down layers, if it is `down(silu(gate(x)) * up(x))` in float32."""
    pair, down = siblings(module, "gate_proj up_proj"), compat.children_of(module).get("down_proj")
    if not (pair and is_plain_linear(down) and all(map(is_untouched, module.modules()))):
        return []
    (inner, width), dtype = weight_of(pair[0]).shape, down.weight.dtype
    if inner % LANES or dtype is not torch.float32 or len(weight_of(pair[1])) != inner:
        return []
    if sum(1 for _ in module.parameters()) != sum(
        1 for layer in (*pair, down) for _ in layer.parameters()
    ):
        return []

    def check() -> bool:
        ours = partial(
            _mlp, module.forward, Linears(pair, lambda _: plain), Linears([down], lambda _: plain)
        )
        return does_the_same(
            module.forward, ours, [_rows_of_many_sizes(width)], "mm addmm silu mul"
        )

    return [*pair, down] if _once(_kind(module), check) else []


def fuse_mlp(module: nn.Module, gate_up: Linears, down: Linears) -> list[Patch]:
    return [replace_forward(module, partial(_mlp, module.forward, gate_up, down))]


def _mlp(
    original: Callable[..., Any], gate_up: Linears, down: Linears, *args: Any, **kwargs: Any
) -> Any:
    if kwargs or len(args) != 1:
        return original(*args, **kwargs)
    product, x = gate_up.product_for(args[0])
    if isinstance(product, PanelProduct) and product.can_gate and x.dtype is torch.float32:
        gated = product.gated(x)
    else:
        gate, up = product(x)
        gated = (
            silu_gate(gate, up) if gate.dtype is torch.float32 else nn.functional.silu(gate) * up
        )  # under autocast
    return down(gated)[0].contiguous()


def fuse_rope(module: nn.Module, rebound: dict[Any, Any]) -> list[Patch]:
    """RoPE is a global function of the model's file, so run a copy of `forward` in which that name means ours.

    `rebound` holds the copies made so far.
    """
    forward = type(module).forward
    if "forward" in vars(module) or not isinstance(forward, types.FunctionType):
        return []
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(
        _IDLE_WRAPPERS
    ):
        forward = forward.__wrapped__
    if ROPE not in forward.__code__.co_names or not callable(
        original := forward.__globals__.get(ROPE)
    ):
        return []
    if forward not in rebound:
        inputs = (
            noise(1, 3, 5, 64),
            noise(1, 2, 5, 64, seed=1),
            noise(1, 5, 64, seed=2),
            noise(1, 5, 64, seed=3),
        )
        rebound[forward] = None
        if _once((original,), lambda: does_the_same(original, rotate, inputs, "mul add neg cat")):
            names = forward.__globals__ | {ROPE: partial(_rope, original)}
            rebound[forward] = types.FunctionType(
                forward.__code__, names, None, forward.__defaults__, forward.__closure__
            )
            rebound[forward].__kwdefaults__ = forward.__kwdefaults__
    return (
        [replace_forward(module, types.MethodType(rebound[forward], module))]
        if rebound[forward]
        else []
    )


def _rope(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (
        rotate(*args)
        if len(args) == 4 and not kwargs and can_rotate(*args)
        else original(*args, **kwargs)
    )
