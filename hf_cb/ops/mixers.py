"""The way from a model's recurrent layers to our ops.

transformers has no registry for them, but its files all call the same few functions. A layer gets a
copy of its forward that calls these in their place. Each does in PyTorch what acts on one token
alone, so that it is recorded, and gives the rest to an op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..model.code import innermost, is_users, names_in, reach_users_code, rebound
from ..model.patches import Patch, replace_forward
from .base import Unsupported
from .pack import current_pack
from .plain.recurrent import DeltaRule
from .recurrent import Convolution, Scan

IS_PROMPT = "is of a prompt"  # in `Pack.inputs`: `[1, tokens, 1]`, which is 0 in an answer


class InPool:
    """The result of our functions where the model's would return a state."""

    def to(self, *args: Any) -> InPool:
        return self


def patches(modules: Sequence[nn.Module], device: torch.device) -> list[Patch]:
    """Take over all recurrent layers that we know the functions of. The cache refuses any other."""
    forwards = {kind: _forward_for(kind, device) for kind in set(map(type, modules))}
    layers = [(module, forward) for module in modules if (forward := forwards[type(module)])]
    if any("forward" in vars(layer) for layer, _ in layers):
        raise Unsupported("the forward of a recurrent layer has been replaced")
    return [replace_forward(layer, MethodType(forward, layer)) for layer, forward in layers]


def limits_steps(module: nn.Module) -> bool:
    """Tell whether it limits its step size in a prompt and not in decoding, as Mamba-2 may.

    The state after an answer then differs from the one after a prompt with the same tokens.
    """
    return tuple(vars(module).get("time_step_limit") or (0, torch.inf)) != (0, torch.inf)


def _forward_for(kind: type[nn.Module], device: torch.device) -> Callable[..., Any] | None:
    own = innermost(kind.forward)
    if not own or not (called := _STAND_INS.keys() & names_in(own.__code__)):
        return None
    scope = own.__globals__
    if is_users(kind.forward) or reach_users_code(scope, called):
        raise Unsupported("a function of its recurrent layers is the user's own")
    if "mamba_scan_forward" in called and device.type not in ("cpu", "cuda"):
        raise Unsupported("we have no fast form of its scan for this device")
    ours = {name: partial(_STAND_INS[name], scope[name]) for name in called}
    if not (forward := rebound(kind.forward, ours)):
        raise Unsupported("the forward of its recurrent layers has a wrapper that we cannot copy")
    return forward


def _wide(tensor: Tensor) -> Tensor:
    """Cast to float32, unless it is wider. States have that, whatever the model computes in."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _convolve(
    own: object,
    conv: nn.Conv1d,
    hidden: Tensor,
    cache: object,
    layer_idx: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    is_depthwise = conv.dilation == (1,) and conv.weight.shape[1] == 1
    if not is_depthwise or conv.kernel_size[0] < 2 or len(hidden) != 1:
        raise Unsupported("its convolution is not a plain one over each channel")
    pack, bias = current_pack(), None if conv.bias is None else _wide(conv.bias)
    op, taps = Convolution(pack.next_state()), _wide(conv.weight[:, 0].T)
    result = pack.apply(op, hidden[0].T, taps, bias)
    return (ACT2FN[activation](result) if activation else result).T[None]


def _delta_rule(
    own: DeltaRule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, object]:
    dtype, pack = query.dtype, current_pack()
    query, key, value, g, beta = (_wide(tensor[0]) for tensor in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    decay = g.reshape(*value.shape[:2], 1, -1)
    op = Scan(pack.next_state(), own)
    result = pack.apply(op, query * query.shape[-1] ** -0.5, key, value, decay, beta, None)
    return result[None].to(dtype), InPool()


def _mamba2_scan(
    own: object,
    layer: Any,
    hidden: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: object,
    **_: Any,
) -> Tensor:
    pack = current_pack()
    x = _wide(hidden[0]).unflatten(1, (layer.num_heads, layer.head_dim))
    query, key = (_wide(one[0]).unflatten(1, (layer.n_groups, -1)) for one in (C, B))
    step = _wide(nn.functional.softplus(dt[0] + layer.dt_bias.to(dt.dtype)))
    if limits_steps(layer):
        limited = step.clamp(*layer.time_step_limit)
        is_prompt = pack.inputs[IS_PROMPT][0].to(step) if IS_PROMPT in pack.inputs else 1.0
        step = limited * is_prompt + step * (1.0 - is_prompt)
    decay = (step * -_wide(layer.A_log).exp())[..., None, None]
    result = pack.apply(Scan(pack.next_state()), query, key, x * step[..., None], decay, None, None)
    return (result + x * _wide(layer.D)[:, None]).flatten(1)[None]


def _mamba_scan(
    own: object,
    layer: Any,
    hidden: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: object,
    **_: Any,
) -> Tensor:
    """Run it as one head, whose values are the channels. Its tensors have the tokens last."""
    pack, bias = current_pack(), layer.dt_proj.bias
    x, step, gate = (_wide(one[0].T) for one in (hidden, time_step, gate))
    step = nn.functional.softplus(step if bias is None else step + _wide(bias))
    query, key = (_wide(one[0])[:, None] for one in (C, B))
    given = (x * step)[:, None], step[:, None, :, None], None, -_wide(layer.A_log).exp()[None]
    result = pack.apply(Scan(pack.next_state()), query, key, *given)[:, 0] + x * _wide(layer.D)
    return (result * nn.functional.silu(gate)).to(hidden.dtype).T[None]


# Each gets the model's own function first. A layer calls its other delta rule only with a state.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba_scan_forward": _mamba_scan,
}
