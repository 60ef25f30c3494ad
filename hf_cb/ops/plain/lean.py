"""Plain attention for a pass of rows alone, in as few operations as stock's: all else is done once in a step."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from ...cache.memory import upload
from ...scheduling.block_table import BlockTable
from .attention_call import AttentionCall, is_regular

MAX_GATHERED = 1 << 20  # elements of keys; for more, it pays to sort the rows by their lengths


def lean_rows(call: AttentionCall, keys: torch.Tensor, table: BlockTable) -> LeanRows | None:
    """Prepare a step's attention for all layers of one form. Return None if the pass needs the general way."""
    if not (table.decoding == table.tokens == call.key.shape[2] and is_regular(call)):
        return None
    if table.rectangle or table.decoding * table.sizes.max() * keys[:, 0].numel() <= MAX_GATHERED:
        return LeanRows(call, keys, table)
    return None


class LeanRows:
    """The views and the mask of one step, for all layers of one form. Each row's keys end in the last column."""

    def __init__(self, call: AttentionCall, keys: torch.Tensor, table: BlockTable) -> None:
        sizes, device = table.sizes[:, None], keys.device
        self.rows, self.heads, self.width = table.decoding, len(keys), int(sizes.max())
        back = np.arange(1 - self.width, 1)
        hidden = np.where(back > -sizes, np.float32(0), np.float32(-np.inf))[:, None, None]
        self.mask = upload(hidden, device).to(keys.dtype)
        if (bias := call.bias) is not None:
            near = bias.narrow(1, bias.shape[1] // 2 + 1 - self.width, self.width)
            self.mask = self.mask + near.unflatten(0, (self.heads, -1)).to(keys.dtype)
        self.bias, self.strip = bias, table.rectangle  # its form holds the bias by its `id`
        self.writes = upload(table.writes, device) if table.stores else None
        if self.strip:
            self.first = int(table.writes[0]) + 1 - self.width
        else:  # a row's padding repeats its own keys, since a masked NaN is still a NaN
            places = sizes.cumsum(0) - 1 + np.maximum(back, 1 - sizes)
            self.slots = upload(table.slots[places.ravel()], device)
        _, count, _, dim = call.query.shape
        self.group, self.result = count // self.heads, (1, self.rows, count, -1)
        self.queries = self.rows, self.heads, self.group, dim

    def attend(self, call: AttentionCall, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Do what `attention.attend` does."""
        if self.writes is not None:
            keys.index_copy_(1, self.writes, call.key[0])
            values.index_copy_(1, self.writes, call.value[0])
        _, head, token, lane = call.query.stride()
        query = call.query.as_strided(self.queries, (token, self.group * head, head, lane))
        seen = self._seen(keys), self._seen(values)
        output = F.scaled_dot_product_attention(query, *seen, self.mask, scale=call.scale)
        output = output.contiguous().view(self.result)
        return output if output.dtype is values.dtype else output.to(values.dtype)

    def _seen(self, buffer: torch.Tensor) -> torch.Tensor:
        if self.strip:
            step, first = self.strip.capacity, self.first
        else:
            buffer, step, first = buffer.index_select(1, self.slots), self.width, 0
        _, slots, dim = buffer.shape
        shape = self.rows, self.heads, self.width, dim
        return buffer.as_strided(shape, (step * dim, slots * dim, dim, 1), first * dim)
