"""These ops keep the rows of a pass apart in recurrent layers. `mixers.py` patches them in.

Their state lies in the pack's pool of states. `plain/recurrent.py` defines what they compute.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .base import Op
from .plain import recurrent

if TYPE_CHECKING:
    from .pack import Pack


@dataclass(frozen=True)
class Convolution(Op):
    """This op convolves each channel with its own last inputs. It takes `x`, the taps and the bias."""

    layer: int  # among the recurrent ops of a pass

    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        x, taps, bias = tensors
        states = pack.pools.states.layer(
            self.layer, (len(taps) - 1, x.shape[1]), taps.dtype, x.device
        )
        return recurrent.convolve(x, taps, bias, states, pack.state_table)

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        x, taps, bias = tensors
        return x if x.stride(1) == 1 else x.contiguous(), taps.contiguous(), bias


@dataclass(frozen=True)
class Scan(Op):
    """This op runs a linear recurrence: one of Mamba's scans, or a delta rule. It takes `ScanInputs`."""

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

    def sample(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        """Keep the state bounded: keys are short, it decays, and strengths lie between 0 and 1."""
        query, key, value, decay, strength, rates = super().sample(tokens, *tensors)
        decay = decay.abs() * (-0.1 if rates is None else 0.1)  # rates are negative
        strength = None if strength is None else strength.sigmoid()
        return query, torch.nn.functional.normalize(key, dim=-1), value, decay, strength, rates
