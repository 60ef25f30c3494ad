"""The packs for a pass with pictures in it, whose tokens may attend both ways."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch

from ..core.window import Window
from ..scheduling.plan import Segment
from .base import Op, Unsupported
from .pack import Pack, Pattern
from .plain.attention import attend_by_mask
from .plain.attention_call import AttentionCall


class PicturePack(Pack):
    """A pack that attends as for text, and then again for each segment whose mask differs from that."""

    def __init__(self, pack: Pack, segments: list[Segment], layers: list[Window]) -> None:
        """Take over a pack. `layers` has the window of each layer, which a mask for pictures does not tell."""
        vars(self).update(vars(pack))
        self.layers = layers
        ends = accumulate(segment.last - segment.first for segment in segments)
        self._tokens = {
            index: range(end - (segment.last - segment.first), end)
            for index, (segment, end) in enumerate(zip(segments, ends, strict=True))
            if segment.job.prompt.media and segment.first < segment.job.prompt.width
        }
        self._odd: dict[tuple[Pattern, Window], dict[int, torch.Tensor]] = {}

    def mask(self, pattern: Pattern, read: Callable[[], Window]) -> Pattern:
        return pattern

    def attend(self, call: AttentionCall, window: Window | Pattern) -> torch.Tensor:
        assert isinstance(window, Pattern)
        pattern, index, window = window, self.calls, self.layers[self.calls]
        output = super().attend(call, window)
        if (pattern, window) not in self._odd:
            self._odd[pattern, window] = self._odd_masks(pattern, window)
        layer, block_table = self.pools.layers[index], self.block_table(window)
        for segment, mask in self._odd[pattern, window].items():
            if call.sinks is not None:
                raise Unsupported("it attends both ways, with sinks")
            tokens = slice(self._tokens[segment].start, self._tokens[segment].stop)
            output[0, tokens] = attend_by_mask(
                call, layer.keys, layer.values, block_table, segment, mask
            )
        return output

    def _odd_masks(self, pattern: Pattern, window: Window) -> dict[int, torch.Tensor]:
        """Find the masks among a segment's own tokens that are not causal. The model sees one sequence."""
        masks = {}
        for segment, tokens in self._tokens.items():
            places = torch.arange(tokens.start, tokens.stop, device=pattern.device)
            queries, keys = places[:, None], places[None]
            first = torch.tensor(list(map(window.first_seen, tokens)), device=pattern.device)
            mask = pattern.sees(queries, keys).expand(len(tokens), -1)
            if not mask.equal((keys <= queries) & (keys >= first[:, None])):
                if window.chunked:
                    raise Unsupported("it attends both ways, within chunks")
                masks[segment] = mask
        return masks


class ListeningPack(Pack):
    """A pack that notes each layer's window, and stores nothing."""

    def __init__(self, windows: list[Window]) -> None:
        self.begin(windows)
        self.layers: list[Window] = []

    def apply(self, op: Op, *tensors: torch.Tensor | None) -> torch.Tensor:
        return op.blank(*tensors)

    def attend(self, call: AttentionCall, window: Window | Pattern) -> torch.Tensor:
        assert isinstance(window, Window)
        self.layers.append(window)
        return super().attend(call, window)
