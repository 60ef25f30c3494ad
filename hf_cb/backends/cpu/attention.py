"""These kernels attend over each token's exact extents, so they need no mask, padding or copy."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ...ops.plain.attention import Portable
from ...ops.plain.call import Call, fits
from ...ops.plain.products import DTYPES
from ...scheduling.block_table import BlockTable
from .block import attend_panels
from .compiler import Processor, processor
from .decode import attend_parts
from .language import Pointer, Value, Variable, floats, fma, loop, maximum, when
from .maths import LOWEST, exp, stretches
from .program import Argument, Late, Program, Stage, Team, float_bits, kernel
from .tables import Heads, table, tables_of


class NewStates(NamedTuple):
    """This locates new queries, keys or values. The steps are in elements."""

    address: Argument
    token_step: Argument
    head_step: Argument


class Cached(NamedTuple):
    """This locates a layer's cache."""

    keys: Argument
    values: Argument
    slots: Argument


def heads_of(call: Call) -> Heads | None:
    """None if the kernels cannot serve it."""
    (_, queries, _, key_dim), (_, count, _, value_dim) = call.query.shape, call.value.shape
    if not call.value.is_cpu or call.value.dtype not in DTYPES or key_dim % 4 or value_dim % 4:
        return None
    dims = count, queries // count, key_dim, value_dim
    return Heads(call.value.dtype, *dims, bool(call.softcap), call.bias is not None)


def attention_stages(
    heads: Heads,
    header: Argument,
    cached: Cached,
    new: list[NewStates],
    scale: Argument,
    sinks: Argument,
    out: Argument,
    bias: tuple[Argument, Argument] = (0, 0),
    softcap: Argument = 0,
) -> list[Stage]:
    """`sinks` are float32, or at address 0 if there are none. `out` is contiguous.

    `bias` is an address and the count of distances. `scale` and `softcap` are `float_bits`.
    """
    query, key, value = new
    attending = header, *cached, *query, scale, *bias, softcap
    return [
        Stage(kernel(_write, heads=heads), (header, *cached, *key, *value)),
        Stage(kernel(attend_panels, heads=heads), attending),
        Stage(kernel(attend_parts, heads=heads), attending, waits=False),
        Stage(kernel(_merge, heads=heads), (header, sinks, out)),
    ]


def _write(team: Team, header: Value, *, heads: Heads) -> None:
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


def _merge(team: Team, header: Value, sinks: Value, out: Value, *, heads: Heads) -> None:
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


@cache
def _program(heads: Heads, _: Processor) -> Program:
    header, keys, values, slots, scale, cap, sinks, bias, length, out, *new = map(Late, range(19))
    sources = [NewStates(*new[i : i + 3]) for i in (0, 3, 6)]
    cached, terms = Cached(keys, values, slots), (bias, length)
    return Program(attention_stages(heads, header, cached, sources, scale, sinks, out, terms, cap))


class CpuBackend:
    """This back end runs the attention kernels in a live pass. PyTorch gets what does not fit them."""

    dense = False
    min_tokens_in_place = 16
    tokens_per_step = 512  # more would only push the activations out of the processor's cache
    serves_encoders = True

    def attend(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, block_table: BlockTable
    ) -> torch.Tensor:
        if not (fits(call, keys, values, block_table) and (heads := heads_of(call))):
            return Portable().attend(call, keys, values, block_table)
        new = [t if t.stride(3) == 1 else t.contiguous() for t in call[:3]]
        _, queries, count, _ = call.query.shape
        tables = block_table.built(
            ("cpu", heads), lambda: tables_of(block_table, heads, np.arange(count), count)
        )
        header = block_table.built(("header", heads), tables.header)
        sinks = None if call.sinks is None else call.sinks.float().contiguous()
        output = values.new_empty((1, count, queries, heads.value_dim))
        arguments = [header.ctypes.data, keys.data_ptr(), values.data_ptr(), keys.shape[1]]
        arguments += float_bits(call.scale), float_bits(call.softcap or 0)
        arguments.append(0 if sinks is None else sinks.data_ptr())
        arguments += (0, 0) if call.bias is None else (call.bias.data_ptr(), call.bias.shape[1])
        arguments += (
            output.data_ptr(),
            *(n for t in new for n in (t.data_ptr(), *t.stride()[2:0:-1])),
        )
        _program(heads, processor()).run(dict(enumerate(arguments)))
        return output
