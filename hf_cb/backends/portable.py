"""Attention over live spans in plain PyTorch, for any device: the twin against which fast kernels are checked.

Two operations cover a step. `decode` attends one new token per row to that row's span. `block` attends many tokens to
one stretch of keys: a prompt to itself, or the users of a shared prefix to it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

BAND_COST = 384  # one more call on a CPU costs about as much as reading this many columns
QUERY_TILE = 128  # bounds the score matrix where SDPA cannot serve

T = TypeVar("T")


@dataclass(slots=True)
class Call:
    """The attention of one layer in one forward pass. Kernels fill `output`, and `log_sum` if it is wanted."""

    query: torch.Tensor  # [1, heads, tokens, dim], as the model hands them over
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    softcap: float | None
    output: torch.Tensor  # [1, tokens, heads, value dim]
    log_sum: torch.Tensor | None  # [tokens, heads], float32: the softmax's log-denominator, to merge partial results


@dataclass(eq=False)
class Reach:
    """Token `tokens[i]` of the pack sees columns `first[i]` to `last[i]`, exclusive (of `rows[i]`, in a decode).

    Layers with the same window share one, and with it the masks that it has built.
    """

    tokens: np.ndarray
    first: np.ndarray
    last: np.ndarray
    rows: np.ndarray | None = None
    _built: dict[Hashable, Any] = field(default_factory=dict)

    def built(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        kept: T = self._built[key]
        return kept

    @cached_property
    def columns(self) -> slice:
        return slice(int(self.first.min()), int(self.last.max()))

    @cached_property
    def is_triangle(self) -> bool:
        """Whether this is the plain causal pattern, for which SDPA needs no mask."""
        start = self.columns.start
        return bool((self.first == start).all() and (self.last == start + 1 + np.arange(len(self.last))).all())

    def on(self, device: torch.device, name: str) -> torch.Tensor:
        """One of the arrays, or the "mask" of `columns`, as a tensor."""

        def build() -> torch.Tensor:
            if name != "mask":
                return torch.from_numpy(getattr(self, name)).to(device, non_blocking=True)
            columns = torch.arange(self.columns.start, self.columns.stop, device=device)
            return (columns >= self.on(device, "first")[:, None]) & (columns < self.on(device, "last")[:, None])

        return self.built((name, device), build)

    def bands(self, device: torch.device) -> list[tuple[slice, Reach]]:
        """Runs of neighbouring rows to attend in one call each, with a reach that has an entry for every row.

        A hole between rows sees one column, and its `tokens` entry is -1. Off the CPU, one call beats any split.
        """

        def build() -> list[tuple[slice, Reach]]:
            assert self.rows is not None
            rows, widths, cuts, widest = self.rows.tolist(), (self.last - self.first).tolist(), [0], 0
            for i, width in enumerate(widths if device.type == "cpu" else ()):
                before = rows[i - 1] - rows[cuts[-1]] + 1 if i else 0
                joined = (rows[i] - rows[cuts[-1]] + 1) * max(widest, width)
                if joined > before * widest + width + BAND_COST:
                    cuts.append(i)
                    widest = 0
                widest = max(widest, width)
            ends = [*cuts[1:], len(rows)]
            return [self._band(slice(*cut)) for cut in zip(cuts, ends, strict=True)]

        return self.built(("bands", device), build)

    def _band(self, members: slice) -> tuple[slice, Reach]:
        assert self.rows is not None
        rows, end = self.rows[members], int(self.last[0])
        count = int(rows[-1] - rows[0]) + 1
        tokens, first = np.full(count, -1), np.full(count, end - 1)
        tokens[rows - rows[0]], first[rows - rows[0]] = self.tokens[members], self.first[members]
        return slice(int(rows[0]), int(rows[0]) + count), Reach(tokens, first, np.full(count, end), rows - rows[0])


class Shared(NamedTuple):
    """One layer of a prefix that is stored once, and the tokens that see it."""

    keys: torch.Tensor  # [1, heads, columns, dim]
    values: torch.Tensor
    reach: Reach


class Attention:
    output_dtype: torch.dtype | None = None  # of `Call.output`, if not that of the values
    min_tokens_in_place = 128  # attending to a shorter prefix apart costs more than reading a copy in each row

    def for_call(self, call: Call) -> Attention:
        """The kernel that serves this layer."""
        return self

    def decode(
        self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, prefixes: Sequence[Shared] = ()
    ) -> None:
        """Write the first tokens of the pack at the front of their rows, and attend each to its span and prefixes."""
        write_front(call, keys, values, reach)
        device, queries, done = keys.device, call.query[0].transpose(0, 1), 0
        for band_rows, band in reach.bands(device):
            assert band.rows is not None
            members = slice(done, done + len(band.rows))
            done, has_holes = members.stop, len(band.rows) < len(band.tokens)
            query = queries[band.on(device, "tokens")] if has_holes else queries[members]
            # Heads that share their keys become the query length, so that the keys are read once.
            query = query.unflatten(1, (keys.shape[1], -1))
            seen = (band_rows, slice(None), band.columns)
            output, log_sum = attend_masked(
                call, query, keys[seen], values[seen], band.on(device, "mask")[:, None, None]
            )
            real = band.on(device, "rows") if has_holes else slice(None)
            call.output[0, members] = output.flatten(1, 2)[real]
            if call.log_sum is not None and log_sum is not None:
                call.log_sum[members] = log_sum.flatten(1, 2)[real]
        self.merge(call, prefixes)

    def merge(self, call: Call, prefixes: Sequence[Shared]) -> None:
        for keys, values, reach in prefixes:
            self.block(call, keys[0], values[0], reach, merge=True)

    def block(self, call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach, merge: bool) -> None:
        """Attend to `[heads, columns, dim]` keys and values. With `merge`, add to what the tokens have seen so far."""
        device = keys.device
        tokens = reach.on(device, "tokens")
        query, keys, values = call.query[:, :, tokens], keys[None, :, reach.columns], values[None, :, reach.columns]
        if call.log_sum is None and call.softcap is None:
            mask = None if reach.is_triangle else reach.on(device, "mask")
            grouped = keys.shape[1] != query.shape[1]
            output = F.scaled_dot_product_attention(
                query, keys, values, mask, is_causal=mask is None, scale=call.scale, enable_gqa=grouped
            )
            call.output[0, tokens] = output[0].transpose(0, 1).to(call.output.dtype)
            return
        groups = query.shape[1] // keys.shape[1]
        for start in range(0, len(tokens), QUERY_TILE):
            tile = slice(start, start + QUERY_TILE)
            folded = query[:, :, tile].reshape(1, keys.shape[1], -1, query.shape[-1])
            output, log_sum = attend_masked(
                call, folded, keys, values, reach.on(device, "mask")[tile].repeat(groups, 1)
            )
            assert log_sum is not None
            output = output.reshape(query.shape[1], -1, output.shape[-1]).transpose(0, 1)
            _store(call, tokens[tile], output, log_sum.reshape(query.shape[1], -1).T, merge)


def write_front(call: Call, keys: torch.Tensor, values: torch.Tensor, reach: Reach) -> None:
    rows, count, front = reach.on(keys.device, "rows"), len(reach.tokens), reach.columns.stop - 1
    keys[rows, :, front] = call.key[0, :, :count].transpose(0, 1)
    values[rows, :, front] = call.value[0, :, :count].transpose(0, 1)


def attend_masked(
    call: Call, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if call.log_sum is None and call.softcap is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=call.scale), None
    scores = (query @ keys.transpose(2, 3)).float() * call.scale
    if call.softcap is not None:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    scores.masked_fill_(~mask, -torch.inf)
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def _store(call: Call, tokens: torch.Tensor, output: torch.Tensor, log_sum: torch.Tensor, merge: bool) -> None:
    if call.log_sum is not None:
        if merge:
            before = call.log_sum[tokens]
            share = torch.sigmoid(log_sum - before)[..., None]
            output = torch.lerp(call.output[0, tokens].float(), output.float(), share)
            log_sum = torch.logaddexp(before, log_sum)
        call.log_sum[tokens] = log_sum
    call.output[0, tokens] = output.to(call.output.dtype)
