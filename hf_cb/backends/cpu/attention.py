"""Attention over each token's exact extents, which needs no mask, padding or copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...cache.pools import HeadForm, LayerForm
from ...ops.attention import Attention
from ...ops.base import CannotReplay
from ...ops.linear import DTYPES
from ...ops.plain.attention_call import AttentionCall, has_distances, is_regular
from .attention_decode import attend_parts
from .attention_prefill import attend_panels
from .attention_tables import AttentionForm, AttentionOperands, table, tables_of
from .compiler import processor
from .kernel import KERNELS, Binding, CpuKernel, StageContext
from .language import Pointer, Value, Variable, floats, fma, loop, maximum, when
from .maths import LOWEST, exp, stretches
from .program import Late, Stage, Team, float_bits, kernel


def _write(team: Team, header: Value, *, heads: AttentionForm) -> None:
    """Copy the new keys and values to their slots. Each is given by its address, and its steps by token and head."""
    writes, count = table(header, "writes")
    keys, values, slots, *new = map(team.argument, range(1, 10))
    for unit, _ in team.share(count * heads.shared, turns=4):
        head, place = unit // count, unit % count
        for buffer, dim, (address, token_step, head_step) in (
            (keys, heads.key_dim, new[:3]),
            (values, heads.value_dim, new[3:]),
        ):
            source = Pointer(address, heads.dtype) + place * token_step + head * head_step
            target = Pointer(buffer, heads.dtype) + (head * slots + writes[place]) * dim
            words = dim * heads.dtype.itemsize // 4
            Pointer(target.address).store(Pointer(source.address).load(words))


def _merge(team: Team, header: Value, sinks: Value, out: Value, *, heads: AttentionForm) -> None:
    """Merge the partial results of each token and head. `sinks` are float32, or at address 0 if there are none."""
    (merges, count), (partials, _) = table(header, "merges"), table(header, "partials")
    dim, queries = heads.value_dim, heads.shared * heads.group
    for unit, _ in team.share(count * queries, turns=1):
        own, head = merges + unit // queries * 2, unit % queries
        first, last, step = own[0] * queries + head, own[1] * queries, queries
        best, total = Variable(floats(LOWEST)), Variable(floats(0))
        for index in loop(first, last, step):
            best.set(maximum(best, partials[index * heads.partial + dim]))
        with when(sinks.differs(0)):
            best.set(maximum(best, Pointer(sinks)[head]))
            total.set(exp(Pointer(sinks)[head] - best))
        for index in loop(first, last, step):
            totals = partials + index * heads.partial + dim
            totals.store(share := exp(totals[0] - best))
            total.set(fma(totals[1], share, total))
        for at, lanes in stretches(dim, 4 * processor().lanes):
            mixed = Variable(floats(0, lanes))
            for index in loop(first, last, step):
                partial = partials + index * heads.partial
                mixed.set(fma((partial + at).load(lanes), partial[dim], mixed))
            (Pointer(out, heads.dtype) + unit * dim + at).store(mixed * (1.0 / total))


@KERNELS.add(Attention, "attention")
def kernel_for(op: Attention, *views: Any) -> CpuKernel | None:
    if any(view.axis != 2 for view in views[:3]) or any(
        v and v.axis is not None for v in views[3:]
    ):
        return None
    query, key, value, *others = (view and view.example() for view in views)
    call = AttentionCall(query, key, value, op.scale, op.softcap, *others)
    if not is_regular(call):
        return None
    (_, queries, _, key_dim), (_, count, _, value_dim) = query.shape, value.shape
    if value.dtype not in DTYPES or key_dim % 4 or value_dim % 4:
        return None
    dims = count, queries // count, key_dim, value_dim
    heads = AttentionForm(value.dtype, *dims, bool(op.softcap), call.bias is not None)
    return CpuAttention(op, heads, views)


class CpuAttention(CpuKernel):
    """The stages that write the keys and values of all tokens, and attend for those that need it."""

    skips_results = True

    def __init__(self, op: Attention, heads: AttentionForm, views: Sequence[Any]) -> None:
        self.op, self.heads = op, heads
        *self.states, self.sinks, self.bias = views
        self.free_axes = {self.bias: 1} if self.bias else {}
        cpu, dims = torch.device("cpu"), (heads.key_dim, heads.value_dim)
        self._form = LayerForm(*(HeadForm(heads.shared, dim, heads.dtype, cpu) for dim in dims))

    def stages(self, context: StageContext) -> list[Stage]:
        op, heads, address = self.op, self.heads, context.address
        header = Late((op.visibility, heads, context.tokens.name))
        cached = [Late((name, op.layer)) for name in ("keys", "values", "slots")]
        query, key, value = ((address(view), view.step, view.strides[1]) for view in self.states)
        distances = Late(("distances", self.bias.base)) if self.bias else 0
        scores = float_bits(op.scale), float_bits(op.softcap or 0), address(self.bias), distances
        operands = AttentionOperands._make([header, *cached, *query, *scores])
        results = address(self.sinks), address(context.result)
        return [
            Stage(kernel(_write, heads=heads), (header, *cached, *key, *value)),
            Stage(kernel(attend_panels, heads=heads), operands),
            Stage(kernel(attend_parts, heads=heads), operands, waits=False),
            Stage(kernel(_merge, heads=heads), (header, *results)),
        ]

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
