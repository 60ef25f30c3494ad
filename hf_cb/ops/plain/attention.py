"""Attention in plain PyTorch, which is alike on every device, and is the kernels' reference.

A layer takes a few operations, however many rows, prompts and pieces the pass has. Queries and
results are laid out as `[key heads, tokens, group, dim]` throughout.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...cache.memory import upload
from ...scheduling.block_table import BlockTable
from .attention_call import AttentionCall
from .lean import lean_rows
from .tiles import MAX_SCORES, Shape, Tiling, key_sets_of, mask_of, some_rows, split_common, tiling

# Reading a shared start once for all its rows takes more operations than a copy for each, and
# pays only from about this many keys saved.
MIN_KEYS_SAVED = 1 << 15
MIN_COMMON = 128  # tokens of such a start
FEW_ROWS = 4  # at most one in so many


class Partial(NamedTuple):
    """The result of attending to some of the keys, which can be merged with others."""

    output: torch.Tensor
    log_sum: torch.Tensor | None  # the log of the softmax's denominator, if scores were written


def attend(
    call: AttentionCall, keys: torch.Tensor, values: torch.Tensor, block_table: BlockTable
) -> torch.Tensor:
    """Write the call's keys and values into a layer's `[heads, slots, dim]`, and attend.

    Returns a contiguous `[1, tokens, heads, value dim]`.
    """
    if call.softcap is None and call.sinks is None:
        form = "lean", call.query.shape, keys.shape, keys.dtype, keys.device, id(call.bias)
        if lean := block_table.built(form, lambda: lean_rows(call, keys, block_table)):
            return lean.attend(call, keys, values)
    if block_table.stores:
        write(call, keys, values, block_table)
    layer = _Layer(call, keys, values, block_table)
    parts = [layer.rows()] if block_table.decoding else []
    if block_table.decoding < len(block_table.counts):
        parts.append(layer.prompts())
    output, log_sum = _joined(parts, with_log_sum=call.sinks is not None)
    if call.sinks is not None and log_sum is not None:
        sinks = call.sinks.float().view(len(keys), 1, -1, 1)
        output = output * torch.sigmoid(log_sum - sinks)
    output = output.transpose(0, 1).reshape(1, output.shape[1], -1, output.shape[3])
    return output.to(values.dtype).contiguous()


def write(
    call: AttentionCall, keys: torch.Tensor, values: torch.Tensor, block_table: BlockTable
) -> None:
    """Store the call's keys and values in their slots."""
    device = keys.device
    slots = block_table.built(("writes", device), lambda: upload(block_table.writes, device))
    keys.index_copy_(1, slots, call.key[0])
    values.index_copy_(1, slots, call.value[0])


def attend_by_mask(
    call: AttentionCall,
    keys: torch.Tensor,
    values: torch.Tensor,
    block_table: BlockTable,
    segment: int,
    among: torch.Tensor,
) -> torch.Tensor:
    """Attend for one segment, whose keys are written, and return `[tokens, heads, dim]`.

    `among` is the mask of its own tokens among each other.
    """
    layer = _Layer(call, keys, values, block_table)
    count, size = len(among), block_table.sizes[segment]
    tokens, device = slice(*block_table.token_bounds[segment : segment + 2]), keys.device

    def tables() -> tuple[torch.Tensor, torch.Tensor]:
        start, end = block_table.sizes[:segment].sum(), block_table.positions[tokens][0]
        before = np.arange(end + count - size, end) >= block_table.first[tokens, None]
        sees = torch.cat([upload(before, device), among.to(device)], dim=1)
        sees = sees.repeat_interleave(layer.shape.group, 0)
        mask = torch.zeros_like(sees, dtype=keys.dtype).masked_fill_(~sees, -torch.inf)
        return upload(block_table.slots[start : start + size], device), mask

    slots, mask = block_table.built(("by mask", id(among), layer.shape), tables)
    query = layer.query[:, tokens].flatten(1, 2)[None]
    seen = (buffer.index_select(1, slots)[None] for buffer in (keys, values))
    output, _ = layer.masked(query, next(seen), next(seen), mask, call.softcap is not None)
    return output[0].unflatten(1, (count, -1)).transpose(0, 1).flatten(1, 2)


def strip_columns(buffer: torch.Tensor, block_table: BlockTable) -> torch.Tensor:
    """View all spans of a dense strip as `[heads, rows, columns, dim]`, up to the front."""
    strip = block_table.rectangle or block_table.dense_strip
    assert strip
    heads, slots, dim = buffer.shape
    columns = int(block_table.spans.max())
    strides = slots * dim, strip.capacity * dim, dim, 1
    first = (int(block_table.writes[0]) + 1 - columns) * dim
    return buffer.as_strided((heads, block_table.decoding, columns, dim), strides, first)


class _Layer:
    """One layer's attention in one pass."""

    def __init__(
        self, call: AttentionCall, keys: torch.Tensor, values: torch.Tensor, block_table: BlockTable
    ) -> None:
        self.call, self.keys, self.values, self.block_table = call, keys, values, block_table
        heads, _, dim = keys.shape
        self.query = call.query.view(heads, -1, *call.query.shape[2:]).transpose(1, 2)
        is_special = any(extra is not None for extra in (call.softcap, call.sinks, call.bias))
        self.shape = Shape(heads, self.query.shape[2], dim, keys.dtype, keys.device, is_special)

    def rows(self) -> Partial:
        """Attend for the decoding rows: in place if the strip allows that, and else in gathered tiles."""
        if self.block_table.rectangle:
            return self._rows_in_place()
        if long := self.block_table.built(("long rows", self.shape), self._tile_long_rows):
            (tokens, tiles), (output, log_sum) = long, self._rows_in_place()
            theirs = self._over(tiles, self.shape.writes_scores)
            if log_sum is not None and theirs.log_sum is not None:
                log_sum.index_copy_(1, tokens, theirs.log_sum)
            return Partial(output.index_copy_(1, tokens, theirs.output), log_sum)
        own, common = self.block_table.built(("rows", self.shape), self._tile_rows)
        if common is None:
            return self._over(own, self.shape.writes_scores)
        tokens, together = common
        (output, log_sum), (other, other_sum) = self._over(own, True), self._over(together, True)
        assert log_sum is not None and other_sum is not None
        before = log_sum.index_select(1, tokens)
        share = torch.sigmoid(other_sum - before)
        merged = torch.lerp(output.index_select(1, tokens).float(), other.float(), share)
        log_sum.index_copy_(1, tokens, torch.logaddexp(before, other_sum))
        return Partial(output.index_copy_(1, tokens, merged.to(output.dtype)), log_sum)

    def prompts(self) -> Partial:
        table, shape = self.block_table, self.shape

        def tile() -> Tiling:
            return tiling(
                key_sets_of(table, table.decoding, len(table.counts), shape.device), shape
            )

        return self._over(table.built(("prompts", shape), tile), shape.writes_scores)

    def _rows_in_place(self) -> Partial:
        block_table = self.block_table
        keys, values = (strip_columns(buffer, block_table) for buffer in (self.keys, self.values))
        sizes, width = block_table.spans[:, None], keys.shape[2]
        mask = block_table.built(
            ("mask", self.shape),
            lambda: mask_of(width - sizes, sizes * 0 + width - 1, width, self.shape),
        )
        query = self.query[:, : block_table.decoding]
        mask = self._biased(mask, np.array([[width - 1]]))
        return self.masked(query, keys, values, mask, self.shape.writes_scores)

    def _tile_long_rows(self) -> tuple[torch.Tensor, Tiling] | None:
        """Tile just the rows that read pieces, if those are few. The others can then attend in place."""
        table, device = self.block_table, self.shape.device
        long = np.flatnonzero(table.sizes[: table.decoding] > table.spans)
        if not (table.dense_strip and 0 < len(long) <= table.decoding // FEW_ROWS):
            return None
        rows = some_rows(key_sets_of(table, 0, table.decoding, device), long)
        return upload(long, device), tiling(rows, self.shape)

    def _tile_rows(self) -> tuple[Tiling, tuple[torch.Tensor, Tiling] | None]:
        rows = key_sets_of(self.block_table, 0, self.block_table.decoding, self.shape.device)
        if groups := self.block_table.common_starts(min_users=4, min_size=MIN_COMMON):
            own, common = split_common(self.block_table, rows, groups)
            saved = ((common.counts - 1) * common.sizes).sum()
            if saved >= max(MIN_KEYS_SAVED, own.sizes.sum()):
                shape = self.shape._replace(writes_scores=True)
                tokens = upload(common.tokens, shape.device)
                return tiling(own, shape), (tokens, tiling(common, shape))
        return tiling(rows, self.shape), None

    def _over(self, tiling: Tiling, writes_scores: bool) -> Partial:
        parts, (heads, group, dim, *_) = [], self.shape
        for tiles, tokens, slots, mask, own in tiling.batches:
            query = self.query.index_select(1, tokens)
            keys, values = (
                buffer.index_select(1, slots).view(heads, tiles, -1, buffer.shape[2])
                for buffer in (self.keys, self.values)
            )
            if mask is None:
                output, log_sum = self._causal(query, keys, values), None
            else:
                query, mask = query.view(heads, tiles, -1, dim), self._biased(mask, own)
                output, log_sum = self.masked(query, keys, values, mask, writes_scores)
            log_sum = None if log_sum is None else log_sum.view(heads, -1, group, 1)
            parts.append(Partial(output.reshape(heads, -1, group, values.shape[3]), log_sum))
        output, log_sum = _joined(parts, with_log_sum=writes_scores)
        log_sum = None if log_sum is None else log_sum.index_select(1, tiling.order)
        return Partial(output.index_select(1, tiling.order), log_sum)

    def _biased(self, mask: torch.Tensor, own: np.ndarray) -> torch.Tensor:
        """Add the call's bias to a mask. `own` is the key at each query's position, `[tiles, queries]`."""
        if (bias := self.call.bias) is None:
            return mask
        (heads, group, *_), distances = self.shape, bias.shape[1]
        first = upload(distances // 2 - own, bias.device)[..., None]
        index = (first + torch.arange(mask.shape[3], device=bias.device)).clamp_(0, distances - 1)
        chosen = bias.view(heads, group, distances)[:, :, index]
        return mask + chosen.permute(0, 2, 3, 1, 4).flatten(2, 3)

    def _causal(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Attend with no mask of ours. The queries are those of the last keys."""
        group, tiles = self.shape.group, len(keys) * keys.shape[1]
        query = query.view(tiles, -1, group, self.shape.dim).transpose(1, 2)
        keys, values = (t.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for t in (keys, values))
        attend, size = partial(F.scaled_dot_product_attention, scale=self.call.scale), keys.shape[2]
        if query.shape[2] == size:
            return attend(query, keys, values, is_causal=True).transpose(1, 2)
        from torch.nn.attention.bias import causal_lower_right  # it is slow to import

        # CUDA's kernels need no mask for this. Elsewhere PyTorch makes one, so keep that small.
        most, parts = size if keys.is_cuda else max(MAX_SCORES // 4 // size, 1), []
        end = size - query.shape[2]
        for some in query.split(most, 2):
            end += some.shape[2]
            mask = causal_lower_right(some.shape[2], end)
            parts.append(attend(some, keys[:, :, :end], values[:, :, :end], mask))
        return torch.cat(parts, 2).transpose(1, 2)

    def masked(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor,
        writes_scores: bool,
    ) -> Partial:
        """Attend under a mask. Scores are summed in float32, here as in SDPA: in float16 they can overflow."""
        scale, softcap = self.call.scale, self.call.softcap
        if not writes_scores:
            output = F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
            return Partial(output, None)
        with torch.autocast(keys.device.type, enabled=False):
            scores = query.float() @ keys.float().mT
        if softcap is not None:
            scores, scale = scores.mul_(scale / softcap).tanh_(), softcap
        scores = torch.add(mask, scores, alpha=scale)
        return Partial(scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1, True))


def _joined(parts: list[Partial], with_log_sum: bool) -> Partial:
    if len(parts) == 1:
        return parts[0]
    log_sums = [log_sum for _, log_sum in parts if log_sum is not None]
    log_sum = torch.cat(log_sums, 1) if with_log_sum else None
    return Partial(torch.cat([output for output, _ in parts], 1), log_sum)
