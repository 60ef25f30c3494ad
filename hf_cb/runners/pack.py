"""One forward pass of the packed runner: which tokens are in it, and what each of them attends to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backends.portable import Attention, Call, Reach, Shared
from ..cache import RowCache
from ..core.job import Job
from ..scheduling.prefixes import Prefix


class Window(NamedTuple):
    """How far back a layer looks. The model passes it from its mask function to its attention, in place of a mask."""

    size: int | None = None
    chunked: bool = False

    def first_seen(self, positions: Any) -> Any:
        if self.size is None:
            return positions * 0
        return positions - positions % self.size if self.chunked else (positions - self.size + 1).clip(0)


@dataclass(slots=True)
class Segment:
    """Positions `first` to `last`, exclusive, of one job or one shared prefix."""

    job: Job  # for a prefix, any of its users
    first: int
    last: int
    cache: RowCache
    row: int
    origin: int  # the column that position 0 would have
    floor: int  # the first position in that row; earlier ones are in `prefixes`
    prefixes: list[Prefix]
    wants_logits: bool = True


class Reaches(NamedTuple):
    """What the tokens of a pack see, in the layers that have one window."""

    decode: Reach | None
    decode_prefixes: dict[Prefix, Reach]
    prompts: list[Reach]
    prompt_prefixes: dict[Prefix, Reach]


class Pack:
    """The first `decoding` segments are one token each, at the front. The rest are prompts, or pieces of them."""

    def __init__(self, segments: list[Segment], decoding: int, kernel: Attention, windows: list[Window]) -> None:
        self.segments = segments
        self.decoding = decoding
        self.kernel = kernel
        counts = [segment.last - segment.first for segment in segments]
        self.offsets = np.cumsum([0, *counts])
        self.positions = np.arange(self.offsets[-1]) + np.repeat(
            [s.first for s in segments] - self.offsets[:-1], counts
        )
        self.users: dict[Prefix, list[int]] = {}
        for segment, offset, count in zip(segments, self.offsets, counts, strict=False):
            for prefix in segment.prefixes:
                self.users.setdefault(prefix, []).extend(range(offset, offset + count))
        self.windows = windows  # of the masks that the model asks for, in order; filled in the first pass
        self.masks = self.calls = 0  # asked for so far
        self._reaches: dict[Window, Reaches] = {}

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: Window,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Store the new keys and values, and attend. Layers are told apart by the order of their calls.

        We store what attention receives, not what the model would cache. So MLA, shared keys and looped layers need no
        code of their own.
        """
        index, self.calls = self.calls, self.calls + 1
        if window not in self._reaches:
            self._reaches[window] = self.reach(window)
        decode, decode_prefixes, prompts, prompt_prefixes = self._reaches[window]
        _, heads, count, _ = query.shape
        merges = bool(decode_prefixes or prompt_prefixes) or sinks is not None
        log_sum = query.new_empty((count, heads), dtype=torch.float32) if merges else None
        dtype = torch.float32 if merges else self.kernel.output_dtype
        output = value.new_empty((1, count, heads, value.shape[3]), dtype=dtype)
        call = Call(query, key, value, scale, softcap, output, log_sum)
        kernel = self.kernel.for_call(call)

        if decode is not None:
            keys, values = self.segments[0].cache.layer(index, key, value).stripes
            kernel.decode(call, keys.view, values.view, decode, _layer_of(decode_prefixes, index))
        for segment, reach in zip(self.segments[self.decoding :], prompts, strict=True):
            stored = [stripes.view[segment.row] for stripes in segment.cache.layer(index, key, value).stripes]
            tokens = slice(reach.tokens[0], reach.tokens[-1] + 1)
            columns = slice(segment.origin + segment.first, segment.origin + segment.last)
            stored[0][:, columns], stored[1][:, columns] = key[0, :, tokens], value[0, :, tokens]
            kernel.block(call, stored[0], stored[1], reach, merge=False)
        if prompt_prefixes:
            kernel.merge(call, _layer_of(prompt_prefixes, index))
        if sinks is not None and log_sum is not None:  # a sink is one more score, with no value
            call.output.mul_(torch.sigmoid(log_sum - sinks.float())[..., None])
        return output if output.dtype is value.dtype else output.to(value.dtype)

    def reach(self, window: Window) -> Reaches:
        counts = np.diff(self.offsets)
        origin, floor = (np.repeat([getattr(s, name) for s in self.segments], counts) for name in ("origin", "floor"))
        seen = window.first_seen(self.positions)
        tokens, first, last = np.arange(len(seen)), origin + np.maximum(seen, floor), origin + self.positions + 1

        n = self.decoding
        decode = Reach(tokens[:n], first[:n], last[:n], np.array([s.row for s in self.segments[:n]])) if n else None
        prompts = [Reach(tokens[a:b], first[a:b], last[a:b]) for a, b in zip(self.offsets[n:], self.offsets[n + 1 :])]  # noqa: B905
        reaches = Reaches(decode, {}, prompts, {})
        for prefix, users in self.users.items():
            near = tokens[users][seen[users] < prefix.end]  # the others' windows have left it behind
            for some, found in (near[near < n], reaches.decode_prefixes), (near[near >= n], reaches.prompt_prefixes):
                if len(some):
                    length = prefix.end - prefix.start
                    found[prefix] = Reach(some, (seen[some] - prefix.start).clip(0), np.full(len(some), length))
        return reaches


def _layer_of(prefixes: dict[Prefix, Reach], index: int) -> list[Shared]:
    shared = []
    for prefix, reach in prefixes.items():
        keys, values = prefix.cache.layers[index].stripes
        shared.append(Shared(keys.view, values.view, reach))
    return shared
