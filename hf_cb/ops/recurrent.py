"""The ops that keep the rows of a pass apart in recurrent layers. `mixers.py` patches them in.

Their state lies in the pack's pool of states. `plain/recurrent.py` defines what they compute.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .base import Op
from .plain import recurrent
from .views import View

if TYPE_CHECKING:
    from .pack import Pack


@dataclass(frozen=True)
class Convolution(Op):
    """The convolution of each channel with its own last inputs. It takes `x`, the taps and the bias."""

    layer: int  # among the recurrent ops of a pass

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        x, taps, bias = tensors
        shape = len(taps) - 1, x.shape[1]
        states = pack.pools.states.layer(self.layer, shape, taps.dtype, x.device)
        return recurrent.convolve(x, taps, bias, states, pack.state_table)

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        x, taps, bias = tensors
        return x if x.stride(1) == 1 else x.contiguous(), taps.contiguous(), bias

    @staticmethod
    def is_regular(x: View, taps: View, bias: View | None) -> bool:
        """Tell whether the arguments have the forms that kernels take for granted."""
        channels = taps.shape[1:]
        has_constants = _is_constant(taps, taps.shape) and _is_constant(bias, channels)
        return x.has_dense_rows and x.shape[1:] == channels and has_constants


@dataclass(frozen=True)
class Scan(Op):
    """A linear recurrence: one of Mamba's scans, or a delta rule. It takes `ScanInputs`."""

    layer: int
    own: recurrent.DeltaRule | None = None

    axes = (0, 0, 0, 0, 0)

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        _, key, value, *_ = inputs = recurrent.ScanInputs(*tensors)
        shape = *value.shape[1:], key.shape[2]
        states = pack.pools.states.layer(self.layer, shape, value.dtype, value.device)
        with torch.autocast(value.device.type, enabled=False):
            return recurrent.scan(inputs, states, pack.state_table, self.own)

    def blank(self, *tensors: Any) -> torch.Tensor:
        return super().blank(tensors[2])

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        """Make up arguments that keep the state bounded: short keys, a decay, and strengths from 0 to 1."""
        query, key, value, decay, strength, rates = super().dummy_arguments(tokens, *tensors)
        decay = decay.abs() * (-0.1 if rates is None else 0.1)  # rates are negative
        strength = None if strength is None else strength.sigmoid()
        return query, torch.nn.functional.normalize(key, dim=-1), value, decay, strength, rates

    @staticmethod
    def is_regular(*views: Any) -> bool:
        """Tell whether the arguments have the forms that kernels take for granted: dense, and in float32."""
        _, key, value, decay, _, rates = views
        (_, heads, values), (_, shared, keys), decays = value.shape, key.shape, decay.shape[2:]
        shapes = key.shape, key.shape, value.shape, (1, heads, *decays), (1, heads)
        are_whole = (
            not view or (view.axis == 0 and view.dtype is torch.float32 and view.is_whole(shape))
            for view, shape in zip(views, shapes, strict=False)
        )
        fits = heads % shared == 0 and decays in ((1, 1), (values, 1), (1, keys))
        return fits and all(are_whole) and _is_constant(rates, (heads, values, keys))


def _is_constant(view: View | None, shape: tuple[int, ...]) -> bool:
    return not view or (view.axis is None and view.dtype is torch.float32 and view.is_dense(shape))
