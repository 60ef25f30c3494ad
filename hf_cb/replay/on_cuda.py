"""Replays the packed runner's passes from CUDA graphs, which are kept from call to call.

A pass is padded to a *bucket*. All else about it, from the ids to the addresses of the cache, is
one array of numbers. So a refill, a trim or a new cache needs no new graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..backends.base import Call
from ..backends.checks import is_close, passes
from ..backends.cuda.attention import launch, place_of
from ..backends.cuda.tables import EXTRA_PARTS, WIDTH, Room, packed, tables_of
from ..backends.traces import CannotReplay
from ..cache.memory import upload
from ..cache.pools import LayerForm
from ..core.window import Window
from ..model.identity import Identity
from ..ops.pack import Pack
from .capture import Capturer, check_replayable
from .replayer import Forward, Replayer, without_cached_casts

MAX_TOKENS = 2048  # a larger pass keeps the device busier than its launches keep the host
USES_BEFORE_CAPTURE = 2  # a capture costs about as much as that many live passes, and one more


class Bucket(NamedTuple):
    tokens: int
    logits: int
    has_prompts: bool

    @classmethod
    def around(cls, tokens: int, logits: int, has_prompts: bool) -> Bucket:
        if not has_prompts:
            return cls(_rounded(tokens), _rounded(tokens), False)
        logits = 1 << max(logits - 1, 15).bit_length()
        return cls(_rounded(max(tokens, logits, 64)), logits, True)

    @property
    def room(self) -> Room:
        tiles = self.tokens // 16 if self.has_prompts else 0
        return Room(self.tokens, self.logits + EXTRA_PARTS, tiles, 4 * self.logits + 512)


class StaticPack(Pack):
    """A bucket's pack, which knows the pass only through `numbers`."""

    def __init__(self, bucket: Bucket, like: Pack, device: torch.device) -> None:
        self.bucket, self.windows = bucket, like.windows.copy()
        self.kinds = list(dict.fromkeys(layer.window for layer in like.pools.layers.values()))
        tables = [sum(bucket.room) * WIDTH] * len(self.kinds)
        sizes = [*tables, 4 * len(like.pools.layers), bucket.tokens, bucket.tokens, bucket.logits]
        self.numbers = torch.zeros(sum(sizes), dtype=torch.long, device=device)
        *parts, places, self.ids, self.positions, self.keep = self.numbers.split(sizes)
        self.tables = dict(zip(self.kinds, map(bucket.room.split, parts), strict=True))
        self.places = places.split(4)
        self._upload([packed([], bucket.room)] * len(self.kinds))
        self.forms: dict[int, LayerForm] = {}  # of each layer's keys and values, when it last ran
        self.replay: Callable[[], None] | None = None

    def load(self, pack: Pack, ids: list[int], positions: list[int], keep: list[int]) -> bool:
        """False if the pass has more extents or prompts than the bucket has room for."""
        bucket, room = self.bucket, self.bucket.room
        tables = [tables_of(pack.block_table(window)) for window in self.kinds]
        if any(
            len(table) > most for some in tables for table, most in zip(some, room, strict=True)
        ):
            return False
        places = [place_of(layer.keys, layer.values) for layer in pack.pools.layers.values()]
        filler = bucket.tokens - len(ids)
        lists = (
            ids + ids[:1] * filler,
            positions + [0] * filler,
            keep + [0] * (bucket.logits - len(keep)),
        )
        self._upload(
            [*(packed(some, room) for some in tables), np.ravel(places), *map(np.array, lists)]
        )
        return True

    def attend(self, call: Call, window: Window) -> torch.Tensor:
        index, self.calls = self.calls, self.calls + 1
        self.forms[index] = LayerForm.of(call.key, call.value)
        return launch(call, self.places[index], self.tables[window], self.bucket.logits)

    def _upload(self, arrays: list[np.ndarray]) -> None:
        numbers = np.concatenate(arrays)
        upload(numbers, self.numbers[: len(numbers)])


class Graphs:
    """Of one model."""

    def __init__(self, device: torch.device, forms: dict[int, LayerForm]) -> None:
        self.forms = forms  # of each layer's keys and values
        self.capturer = Capturer(device) if device.type == "cuda" else None
        self.packs: dict[Bucket, StaticPack] = {}
        self.uses: Counter[Bucket] = Counter()
        self.outputs: dict[int, torch.Tensor] = {}  # by their rows; buckets share them
        self.has_failed = False


class GraphReplayer(Replayer[Graphs]):
    """Without CUDA it keeps the same books, and a replay runs the padded pass live."""

    def depends_on(self, identity: Identity) -> Hashable:
        """A graph reads the weights where they lie, so their values may change."""
        return identity.addresses

    def record(self, forward: Forward, pack: Pack, identity: Identity) -> Graphs:
        device = self.host.device
        idle = StaticPack(Bucket(2, 2, False), pack, device)
        check_replayable(partial(self._run, forward, idle, None), device)
        return Graphs(device, idle.forms)

    def replay(
        self,
        graphs: Graphs,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor | None:
        layers = pack.pools.layers
        forms = {index: layer.form for index, layer in layers.items()}
        if len(ids) > MAX_TOKENS or forms != graphs.forms:
            return None  # if the cached keys do not fit, the live pass will say so
        has_prompts = pack.block_table(layers[0].window).decoding < len(ids)
        bucket = Bucket.around(len(ids), len(keep), has_prompts)
        graphs.uses[bucket] += 1
        if graphs.has_failed or graphs.uses[bucket] <= USES_BEFORE_CAPTURE:
            return None
        if bucket not in graphs.packs:
            with torch.inference_mode(False):  # a later call may come from outside it
                graphs.packs[bucket] = StaticPack(bucket, pack, self.host.device)
        static = graphs.packs[bucket]
        if not static.load(pack, ids, positions, keep):
            return None
        run = partial(self._run, forward, static, graphs.outputs)
        if static.replay:
            static.replay()
        elif graphs.capturer is None:
            run()
        elif not passes("graphs", partial(_capture, graphs, static, run, len(keep))):
            graphs.has_failed = True
        if graphs.has_failed:
            return None
        return graphs.outputs[bucket.logits][: len(keep)].clone()

    def _run(
        self, forward: Forward, pack: StaticPack, outputs: dict[int, torch.Tensor] | None
    ) -> None:
        def run() -> torch.Tensor:
            pack.masks = pack.calls = 0
            return forward(pack, {"input_ids": pack.ids[None]}, pack.positions[None], pack.keep)

        logits = without_cached_casts(run)
        if outputs is not None:
            if len(logits) not in outputs:
                with torch.inference_mode(False):
                    outputs[len(logits)] = torch.empty_like(logits)
            outputs[len(logits)].copy_(logits)


def _capture(graphs: Graphs, pack: StaticPack, run: Callable[[], None], count: int) -> bool:
    """Whether all is well. A pass may be repeated: it writes the same keys to the same slots."""
    assert graphs.capturer
    try:
        replay = graphs.capturer.capture(run)
    except CannotReplay:
        graphs.has_failed = True
        return True
    output = graphs.outputs[pack.bucket.logits][:count]
    live = output.nan_to_num()
    output.zero_()
    replay()
    pack.replay = replay
    return is_close(output.nan_to_num(), live, output.dtype)


def _rounded(count: int) -> int:
    """Up to a power of two or, past 64, to halfway between two."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 64 and count <= power * 3 // 4 else power
