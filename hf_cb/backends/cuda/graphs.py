"""This module replays the packed runner's passes from CUDA graphs, which outlast the call.

A pass is padded to a *bucket*. All else about it, from the ids to the addresses of the cache, is
one array of numbers. So a refill, a trim or a new cache needs no new graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cache.memory import upload
from ...cache.pools import LayerForm
from ...core.window import Window
from ...model import compat
from ...ops.autocast import without_cached_casts
from ...ops.base import Op
from ...ops.errors import CannotReplay
from ...ops.pack import Pack
from ...ops.plain.call import Call, is_regular
from ..base import Forward, Playback
from ..checks import is_close, passes
from .attention import launch, place_of
from .capture import Capturer, check_replayable
from .tables import EXTRA_PARTS, WIDTH, Room, packed, tables_of

MAX_TOKENS = 2048  # a larger pass keeps the device busier than its launches keep the host
USES_BEFORE_CAPTURE = 2  # a capture costs about as much as that many live passes, and one more
WARMING_UP = "the first few passes of each size run live, before their graph is captured"


class Bucket(NamedTuple):
    """A bucket is a size to which passes are padded, so that they can share one graph."""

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
    """This is a bucket's pack. It knows a pass only through tensors that stay where they are."""

    def __init__(self, bucket: Bucket, like: Pack, device: torch.device) -> None:
        self.begin(like.windows.copy(), like)
        self.bucket, self.inputs = bucket, like.inputs_for(bucket.tokens)
        self.results: dict[str, torch.Tensor] = {}  # copies of the `outputs`
        self.kinds = list(dict.fromkeys(layer.window for layer in like.pools.layers.values()))
        tables = [sum(bucket.room) * WIDTH] * len(self.kinds)
        sizes = [*tables, 4 * len(like.pools.layers), bucket.tokens, bucket.tokens, bucket.logits]
        self.numbers = torch.zeros(sum(sizes), dtype=torch.long, device=device)
        *parts, places, self.id_tensor, self.position_tensor, self.keep = self.numbers.split(sizes)
        self.tables = dict(zip(self.kinds, map(bucket.room.split, parts), strict=True))
        self.places = places.split(4)
        self._upload([packed([], bucket.room)] * len(self.kinds))
        self.forms: dict[int, LayerForm] = {}  # of each layer's keys and values, when it last ran
        self.replay: Callable[[], None] | None = None

    def fill(self, pack: Pack, ids: list[int], positions: list[int], keep: list[int]) -> bool:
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
        for name, tensor in pack.inputs.items():
            self.inputs[name][:, : len(ids)] = tensor
        return True

    def apply(self, op: Op, *tensors: torch.Tensor | None) -> torch.Tensor:
        if not op.is_tokenwise:
            raise CannotReplay("Python code has to run within each pass, which a graph cannot do")
        return op.run(self, *tensors)

    def attend(self, call: Call, window: Window) -> torch.Tensor:
        if not is_regular(call):
            raise CannotReplay("our attention kernels do not serve all of its layers")
        index, self.calls = self.calls, self.calls + 1
        self.forms[index] = LayerForm.of(call.key, call.value)
        return launch(call, self.places[index], self.tables[window], self.bucket.logits)

    def _upload(self, arrays: list[np.ndarray]) -> None:
        numbers = np.concatenate(arrays)
        upload(numbers, self.numbers[: len(numbers)])


class Graphs:
    """This holds the graphs of one model, a graph for each bucket."""

    def __init__(self, device: torch.device, forms: dict[int, LayerForm]) -> None:
        self.forms = forms  # of each layer's keys and values
        self.capturer = Capturer(device) if device.type == "cuda" else None
        self.packs: dict[Bucket, StaticPack] = {}
        self.uses: Counter[Bucket] = Counter()
        self.outputs: dict[int, torch.Tensor] = {}  # by their rows; buckets share them
        self.failure: str | None = None


class LiveGraphs(Playback):
    """Graphs of the live pass. Without CUDA it keeps the same books, and runs the padded pass."""

    def __init__(
        self,
        device: torch.device,
        forward: Forward,
        held: list[torch.Tensor],
        kept: dict[Hashable, Any],
    ) -> None:
        if any(map(compat.inner_tensors, held)):
            raise CannotReplay("a model with quantised weights is replayed only on a CPU")
        self.device, self.forward, self.kept = device, forward, kept
        self.addresses = tuple(tensor.data_ptr() for tensor in held)

    def run(self, pack: Pack, forward: Forward | None = None) -> torch.Tensor:
        ids, positions, keep = (
            pack.tensors(self.device)[0]["input_ids"][0].tolist(),
            pack.positions[pack.step].tolist(),
            pack.wanted,
        )
        if hasattr(pack, "state_table") or (not pack.pools.layers):
            raise CannotReplay(WARMING_UP)
        if self.addresses not in self.kept:
            idle = StaticPack(Bucket(2, 2, False), pack, self.device)
            check_replayable(partial(self._run, self.forward, idle, None), self.device)
            self.kept.clear()
            self.kept[self.addresses] = Graphs(self.device, idle.forms)
        self.live_reason = None
        if isinstance(
            result := self.replay(
                self.kept[self.addresses], self.forward, pack, ids, positions, keep
            ),
            str,
        ):
            raise CannotReplay(result)
        return result

    def replay(
        self,
        graphs: Graphs,
        forward: Forward,
        pack: Pack,
        ids: list[int],
        positions: list[int],
        keep: list[int],
    ) -> torch.Tensor | str:
        layers = pack.pools.layers
        if len(ids) > MAX_TOKENS:
            return f"a pass of more than {MAX_TOKENS} tokens gains nothing from a graph"
        if {index: layer.form for index, layer in layers.items()} != graphs.forms:
            return "the cached keys no longer fit its layers"  # the live pass will raise an error
        has_prompts = pack.block_table(layers[0].window).decoding < len(ids)
        bucket = Bucket.around(len(ids), len(keep), has_prompts)
        graphs.uses[bucket] += 1
        if graphs.failure:
            return graphs.failure
        if bucket not in graphs.packs:
            with torch.inference_mode(False):  # a later call may come from outside it
                graphs.packs[bucket] = StaticPack(bucket, pack, self.device)
        static = graphs.packs[bucket]
        if not static.fill(pack, ids, positions, keep):
            return "a pass has more prompts or shared pieces than its graph has room for"
        run = partial(self._run, forward, static, graphs.outputs)
        if static.replay:
            static.replay()
        elif graphs.uses[bucket] <= USES_BEFORE_CAPTURE:
            # It is padded all the same, or its rounding would depend on the calls before it.
            run()
            self.live_reason = WARMING_UP
        elif graphs.capturer is None:
            run()
        elif not passes("graphs", partial(_capture, graphs, static, run, len(keep))):
            graphs.failure = "its graph failed the check against a live pass"
        if graphs.failure:
            return graphs.failure
        pack.outputs |= {name: t[:, : len(ids)].clone() for name, t in static.results.items()}
        return graphs.outputs[bucket.logits][: len(keep)].clone()

    def _run(
        self, forward: Forward, pack: StaticPack, outputs: dict[int, torch.Tensor] | None
    ) -> None:
        def run() -> torch.Tensor:
            pack.masks = pack.calls = 0
            return forward(
                pack, {"input_ids": pack.id_tensor[None]}, pack.position_tensor[None], pack.keep
            )

        logits = without_cached_casts(run)
        if outputs is not None:
            _copy_into(outputs, len(logits), logits)
            for name in list(pack.outputs):
                _copy_into(pack.results, name, pack.outputs.pop(name))


def _copy_into(buffers: dict[Any, torch.Tensor], key: Hashable, tensor: torch.Tensor) -> None:
    if key not in buffers:
        with torch.inference_mode(False):
            buffers[key] = torch.empty_like(tensor)
    buffers[key].copy_(tensor)


def _capture(graphs: Graphs, pack: StaticPack, run: Callable[[], None], count: int) -> bool:
    """Whether all is well. A pass may be repeated: it writes the same keys to the same slots."""
    assert graphs.capturer
    try:
        replay = graphs.capturer.capture(run)
    except CannotReplay as error:
        graphs.failure = str(error)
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
