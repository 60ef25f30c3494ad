"""This module puts convolutions and recurrences into a program, and points them to their state."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from ...backends.cpu import recurrent
from ...backends.cpu.program import Argument, Late, Stage
from ..errors import CannotReplay
from ..plain.products import DTYPES
from ..views import View
from .base import Binding, Kernel, Site

TABLE = "state table"


def convolution_kernel_for(layer: int, x: View, taps: View, bias: View | None) -> Kernel | None:
    width, channels = taps.shape
    if not (x.has_dense_rows and x.dtype in DTYPES and x.shape[1] == channels):
        return None
    if not (_is_constant(taps, taps.shape) and _is_constant(bias, (channels,))):
        return None
    form = recurrent.Convolution(x.dtype, channels, width, bias is not None)
    stage = partial(recurrent.convolution_stage, form)
    return RecurrentKernel(layer, (width - 1, channels), stage, (x, x.step, taps, bias))


def scan_kernel_for(
    layer: int,
    query: View,
    key: View,
    value: View,
    decay: View,
    strength: View | None,
    rates: View | None,
) -> Kernel | None:
    (_, heads, values), (_, shared, keys), (_, _, *decays) = value.shape, key.shape, decay.shape
    form = recurrent.Scan(
        heads, shared, values, keys, (decays[0], decays[1]), bool(strength), bool(rates)
    )
    shapes = key.shape, key.shape, value.shape, (1, heads, *decays), (1, heads)
    if not all(map(_is_whole_buffer, (query, key, value, decay, strength), shapes)):
        return None
    if decays not in ([1, 1], [values, 1], [1, keys]) or not form.is_served:
        return None
    if not _is_constant(rates, (heads, values, keys)):
        return None
    stage = partial(recurrent.scan_stage, form)
    return RecurrentKernel(
        layer, (heads, values, keys), stage, (query, key, value, decay, strength, rates)
    )


def _is_constant(view: View | None, shape: tuple[int, ...]) -> bool:
    return not view or (view.axis is None and _is_dense(view, shape))


def _is_whole_buffer(view: View | None, shape: tuple[int, ...]) -> bool:
    return not view or (view.axis == 0 and view.step == math.prod(shape) and _is_dense(view, shape))


def _is_dense(view: View, shape: tuple[int, ...]) -> bool:
    return (view.shape, view.dtype) == (shape, torch.float32) and view.example().is_contiguous()


class RecurrentKernel(Kernel):
    """This kernel takes each segment of a pass from one slot of the pool to another."""

    def __init__(
        self,
        layer: int,
        shape: tuple[int, ...],
        stage: Callable[..., Stage],
        arguments: tuple[View | int | None, ...],
    ) -> None:
        """`stage` takes the table, the states, these `arguments` and the result."""
        self.layer, self.shape, self.stage, self.arguments = layer, shape, stage, arguments

    def stages(self, site: Site) -> list[Stage]:
        own: list[Argument] = [
            one if isinstance(one, int) else site.address(one) for one in self.arguments
        ]
        return [
            self.stage(Late(TABLE), Late(("states", self.layer)), *own, site.address(site.result))
        ]

    def bind(self, binding: Binding, tokens: Late) -> None:
        pack, order, values, _, built = binding
        table = pack.state_table
        states = pack.pools.states.layer(self.layer, self.shape, torch.float32, torch.device("cpu"))
        if TABLE not in built:
            built[TABLE] = recurrent.table_for(table, order), table.numbers.max(0)
            values[TABLE] = built[TABLE][0].ctypes.data
        _, end, *slots = built[TABLE][1]
        if end != len(order) or max(slots) >= len(states):
            raise CannotReplay("the pass does not fit its pool of states")
        values["states", self.layer] = states.data_ptr()
