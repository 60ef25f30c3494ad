"""This module puts attention into a program, and points it to the cache before each pass."""

from __future__ import annotations

from typing import Any

import torch

from ...backends.cpu.attention import Cached, NewStates, attention_stages, heads_of
from ...backends.cpu.program import Late, Stage, float_bits
from ...backends.cpu.tables import Heads, tables_of
from ...cache.pools import HeadForm, LayerForm
from ..attention import Attention
from ..errors import CannotReplay
from ..plain.call import Call, has_distances, is_regular
from ..views import View
from .base import Binding, Kernel, Site


def kernel_for(op: Attention, *views: Any) -> Kernel | None:
    states, (sinks, bias) = views[:3], views[3:]
    if any(view.axis != 2 for view in states) or any(v and v.axis is not None for v in views[3:]):
        return None
    query, key, value, *others = (view and view.example() for view in views)
    call = Call(query, key, value, op.scale, op.softcap, *others)
    heads = heads_of(call) if is_regular(call) else None
    return heads and AttentionKernel(op, heads, states, sinks, bias)


class AttentionKernel(Kernel):
    """This kernel writes the keys and values of all tokens, and attends for those that need it."""

    skips_results = True

    def __init__(
        self,
        op: Attention,
        heads: Heads,
        states: tuple[View, ...],
        sinks: View | None,
        bias: View | None,
    ) -> None:
        self.op, self.heads, self.states, self.sinks, self.bias = op, heads, states, sinks, bias
        self.free_axes = {bias: 1} if bias else {}
        cpu, dims = torch.device("cpu"), (heads.key_dim, heads.value_dim)
        self._form = LayerForm(*(HeadForm(heads.shared, dim, heads.dtype, cpu) for dim in dims))

    def stages(self, site: Site) -> list[Stage]:
        op, address = self.op, site.address
        header = Late((op.visibility, self.heads, site.tokens.name))
        cached = Cached(*(Late((name, op.layer)) for name in ("keys", "values", "slots")))
        new = [NewStates(address(view), view.step, view.strides[1]) for view in self.states]
        bias = address(self.bias), Late(("distances", self.bias.base)) if self.bias else 0
        scale, softcap = float_bits(op.scale), float_bits(op.softcap or 0)
        sinks, out = address(self.sinks), address(site.result)
        return attention_stages(self.heads, header, cached, new, scale, sinks, out, bias, softcap)

    def bind(self, binding: Binding, tokens: Late) -> None:
        pack, order, values, tensor, built = binding
        index, visibility = self.op.layer, self.op.visibility
        block_table = pack.block_table(visibility)
        if self.bias:
            if not has_distances(tensor(self.bias), block_table):
                raise CannotReplay("its table of position biases is too short")
            values["distances", self.bias.base] = tensor(self.bias).shape[1]
        if (name := (visibility, self.heads, tokens.name)) not in built:
            asking = values[tokens.name]
            if (same := (visibility, self.heads, asking)) not in built:
                tables = tables_of(block_table, self.heads, order, asking)
                built[same] = tables, tables.header()
            built[name] = built[same]
            values[name] = built[name][1].ctypes.data
        layer = pack.pools.layer_of(index, block_table, self._form)
        slots = layer.keys.shape[1]
        if block_table.tokens != len(order) or block_table.end > slots:
            raise CannotReplay("the pass does not fit its cache")
        values["keys", index] = layer.keys.data_ptr()
        values["values", index] = layer.values.data_ptr()
        values["slots", index] = slots
