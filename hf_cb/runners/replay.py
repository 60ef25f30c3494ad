"""Replays the packed runner's passes from CUDA graphs, which are kept from call to call.

A pass is padded to a *bucket*. All else about it, from the ids to the addresses of the cache, is
one array of numbers. So a refill, a trim or a new cache needs no new graph.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..backends.base import Call
from ..backends.checks import is_close, passes
from ..backends.cuda.attention import launch, place_of
from ..backends.cuda.graphs import CannotReplay, Capturer, signature
from ..backends.cuda.tables import EXTRA_PARTS, WIDTH, Room, packed, tables_of
from ..core.window import Window
from ..model import compat
from ..model.host import Host
from ..model.patches import undoing
from .pack import Pack

MAX_TOKENS = 2048  # a larger pass keeps the device busier than its launches keep the host
USES_BEFORE_CAPTURE = 2  # a capture costs about as much as that many live passes, and one more

# The model's pass over a pack, from ids, positions, and the tokens whose logits are wanted.
Forward = Callable[[Pack, dict[str, torch.Tensor], torch.Tensor, torch.Tensor], torch.Tensor]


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
        self.layout = self.windows, self.kinds, len(self.places), device
        self.dtypes: dict[int, torch.dtype] = {}  # in which each layer computed when it last ran
        self.replay: Callable[[], None] | None = None

    def load(self, pack: Pack, ids: list[int], positions: list[int], keep: list[int]) -> bool:
        """False if the pass has more extents or prompts than the bucket has room for."""
        bucket, room = self.bucket, self.bucket.room
        tables = [tables_of(pack.reach(window)) for window in self.kinds]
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
        self.dtypes[index] = call.value.dtype
        return launch(call, self.places[index], self.tables[window], self.bucket.logits)

    def _upload(self, arrays: list[np.ndarray]) -> None:
        numbers = torch.from_numpy(np.concatenate(arrays))
        self.numbers[: len(numbers)].copy_(numbers, non_blocking=True)


class Recordings:
    """Of one model, as long as its pass keeps one signature."""

    def __init__(self, device: torch.device, idle: StaticPack, signature: int) -> None:
        self.idle, self.signature = idle, signature
        self.capturer = Capturer(device) if device.type == "cuda" else None
        self.packs: dict[Bucket, StaticPack] = {}
        self.uses: Counter[Bucket] = Counter()
        self.outputs: dict[int, torch.Tensor] = {}  # by their rows; buckets share them
        self.has_failed = False


_recordings: weakref.WeakKeyDictionary[compat.Model, Recordings] = weakref.WeakKeyDictionary()


class Replayer:
    """For one run. Without CUDA it keeps the same books, and a replay runs the padded pass live."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.recordings: Recordings | None = None
        self.weights = [*host.model.parameters(), *host.model.buffers()]
        self.state: object = None  # when the signature was last taken

    def __call__(
        self, forward: Forward, pack: Pack, ids: list[int], positions: list[int], keep: list[int]
    ) -> torch.Tensor | None:
        """The logits of the tokens to `keep`, or None if this pass has to run live."""
        if len(ids) > MAX_TOKENS or not (recordings := self._current(forward, pack)):
            return None
        has_prompts = pack.reach(recordings.idle.kinds[0]).decoding < len(ids)
        bucket = Bucket.around(len(ids), len(keep), has_prompts)
        recordings.uses[bucket] += 1
        if recordings.has_failed or recordings.uses[bucket] <= USES_BEFORE_CAPTURE:
            return None
        if bucket not in recordings.packs:
            with torch.inference_mode(False):  # a later call may come from outside it
                recordings.packs[bucket] = StaticPack(bucket, pack, self.host.device)
        static = recordings.packs[bucket]
        if not static.load(pack, ids, positions, keep):
            return None
        run = partial(self._run, forward, static, recordings.outputs)
        if static.replay:
            static.replay()
        elif recordings.capturer is None:
            run()
        elif not passes("graphs", partial(_capture, recordings, static, run, len(keep))):
            recordings.has_failed = True
        if recordings.has_failed:
            return None
        return recordings.outputs[bucket.logits][: len(keep)].clone()

    def _current(self, forward: Forward, pack: Pack) -> Recordings | None:
        """A graph reads the weights where they lie. So it goes stale only if the launches change."""
        host, kind = self.host, self.host.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        state = autocast, [weight.data_ptr() for weight in self.weights]
        if state != self.state:
            self.recordings = (
                None if _has_foreign_code(host) else self._look_up(forward, pack, state)
            )
            self.state = state
        return self.recordings

    def _look_up(self, forward: Forward, pack: Pack, state: object) -> Recordings | None:
        host = self.host
        known = _recordings.get(host.model)
        with torch.inference_mode(False):
            idle = StaticPack(Bucket(2, 2, False), pack, host.device)
        if known and known.idle.layout == idle.layout:
            idle = known.idle  # its addresses are part of the signature
        try:
            traced = signature(partial(self._run, forward, idle, None), host.device)
        except CannotReplay:
            return None
        if idle.dtypes != {index: layer.values.dtype for index, layer in pack.pools.layers.items()}:
            return None  # autocast has changed, and the live pass will say so
        traced = hash((traced, str(state), torch.backends.cuda.matmul.fp32_precision))
        if not known or known.signature != traced:
            known = _recordings[host.model] = Recordings(host.device, idle, traced)
        return known

    def _run(
        self, forward: Forward, pack: StaticPack, outputs: dict[int, torch.Tensor] | None
    ) -> None:
        caches_casts = torch.is_autocast_cache_enabled()

        def run() -> torch.Tensor:
            torch.set_autocast_cache_enabled(False)  # a graph would outlive the cached weights
            pack.masks = pack.calls = 0
            return forward(pack, {"input_ids": pack.ids[None]}, pack.positions[None], pack.keep)

        logits = undoing(run, lambda: torch.set_autocast_cache_enabled(caches_casts))
        if outputs is not None:
            if len(logits) not in outputs:
                with torch.inference_mode(False):
                    outputs[len(logits)] = torch.empty_like(logits)
            outputs[len(logits)].copy_(logits)


def _capture(recordings: Recordings, pack: StaticPack, run: Callable[[], None], count: int) -> bool:
    """Whether all is well. A pass may be repeated: it writes the same keys to the same slots."""
    assert recordings.capturer
    try:
        replay = recordings.capturer.capture(run)
    except CannotReplay:
        recordings.has_failed = True
        return True
    output = recordings.outputs[pack.bucket.logits][:count]
    live = output.nan_to_num()
    output.zero_()
    replay()
    pack.replay = replay
    return is_close(output.nan_to_num(), live, output.dtype)


def _has_foreign_code(host: Host) -> bool:
    """A graph would skip whatever Python a hook or a replaced `forward` runs."""
    hooks = [hook for module in host.modules for hook in compat.hooks_of(module).values()]
    is_foreign = (not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    return (
        any(is_foreign)
        or bool(compat.global_hooks())
        or any("forward" in vars(m) for m in host.modules)
    )


def _rounded(count: int) -> int:
    """Up to a power of two or, past 64, to halfway between two."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power > 64 and count <= power * 3 // 4 else power
