"""The sampler of a burst: two launches for each step, which become a graph."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...cache.memory import upload
from ...model.record import lru_put
from ...ops.sampling import BLOCK, Sampling, top_of
from .. import self_check
from . import capture
from . import sampling_kernels as kernels
from .graphs import USES_BEFORE_CAPTURE, lasting, on_device, take_turn
from .launches import launch, parts, power_of_two
from .sampling_kernels import Column

MAX_GRAPHS = 64


def variety_of(sampling: Sampling) -> Hashable:
    """Name the branches of the kernels that these rows take."""
    used = [sampling.samples, ~sampling.samples, sampling.top_k, sampling.top_p < 1, sampling.min_p]
    used += sampling.steps_without_eos, sampling.logprob_temperature
    tensors = sampling.history, sampling.answers
    return (
        *(bool(one.any()) for one in used),
        bool(len(sampling.biases)),
        *(t is None for t in tensors),
    )


class SamplerGraphs:
    """What a model's samplers keep from call to call: tensors that stay where they are, and graphs."""

    def __init__(self, device: torch.device) -> None:
        self.capturer = capture.capturer_for(device)
        self.buffers: dict[Hashable, tuple[Tensor, Tensor]] = {}  # the table, and the drawn ids
        self.replays: dict[Hashable, Callable[[], None]] = {}
        self.uses: Counter[Hashable] = Counter()


class CudaSampler:
    """The sampler of one burst. Each row has a line in a table, with its options and its tensors' addresses."""

    def __init__(
        self, sampling: Sampling, steps: int, logits: Tensor, kept: SamplerGraphs, captures: bool
    ) -> None:
        self.sampling, self.kept, self.captures = sampling, kept, captures
        self.rows, self.size = len(sampling.samples), logits.shape[1]
        self.blocks = parts(self.size, BLOCK)
        self.tops: list[Tensor] = []
        self.results = logits.new_empty((steps, self.rows, 2), dtype=torch.float32)
        self.held = self._tensors_for_rows(logits)
        lines = self._lines()
        if lines.shape not in kept.buffers:
            like = logits.new_empty(0, dtype=torch.long)
            kept.buffers[lines.shape] = lasting(like, *lines.shape), lasting(like, len(lines))
        self.lines, ids = kept.buffers[lines.shape]
        self.all_ids, self.ids = ids, ids[: self.rows]
        take_turn(logits.device)
        upload(lines, self.lines)

    def _tensors_for_rows(self, logits: Tensor) -> dict[Column, Tensor]:
        """Allocate those with a number for each token that some row needs. The last block takes what is no token."""
        sampling, shape, held = self.sampling, (self.rows, (self.blocks + 1) * BLOCK), {}

        def known(tokens: Tensor) -> Tensor:
            return tokens.where((tokens >= 0) & (tokens < self.size), shape[1] - 1)

        if sampling.history is not None or sampling.answers is not None:
            held[Column.COUNTS] = counts = logits.new_zeros(shape, dtype=torch.int32)
            if sampling.history is not None:
                counts.scatter_(1, known(sampling.history), 1)
            if (answers := sampling.answers) is not None:
                counts.scatter_add_(1, known(answers), counts.new_full((), 2).expand(answers.shape))
        if len(sampling.biases):
            held[Column.BIASES] = biases = logits.new_zeros(shape, dtype=torch.float32)
            rows, tokens, values = upload(sampling.biases.T.copy(), logits.device)
            biases[rows.long(), known(tokens.long())] = values.float()
        if (sampling.top_k.any() or sampling.min_p.any()) or (sampling.top_p < 1).any():
            held[Column.SCRATCH] = logits.new_empty(shape, dtype=torch.float32)
        return held

    def _lines(self) -> np.ndarray:
        """A line of the padding is zeros, so its programs end at once."""
        sampling, every = self.sampling, np.arange(self.rows)
        eos = power_of_two(sampling.eos.shape[1], 4)
        table = np.zeros((power_of_two(self.rows), len(Column) + eos), np.int64)
        lines = table[: self.rows]
        lines[:, len(Column) :] = -1
        lines[:, len(Column) : len(Column) + sampling.eos.shape[1]] = sampling.eos
        for column in kernels.INTEGERS:
            lines[:, column] = getattr(sampling, column.name.lower())
        for column in kernels.FLOATS:
            lines.view(np.float64)[:, column] = getattr(sampling, column.name.lower())
        for column, tensor in self.held.items():
            lines[:, column] = tensor.data_ptr() + every * tensor.stride(0) * tensor.itemsize
        lines[:, Column.RESULTS] = self.results.data_ptr() + 8 * every
        lines[:, Column.RESULT_STEP], lines[:, Column.ADVANCES] = 2 * self.rows, 1
        return table

    def draw(self, logits: Tensor) -> Tensor:
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        kept, memory = self.kept, weakref.ref(logits.untyped_storage())
        key = memory, logits.data_ptr(), logits.stride(0), self.size, self.lines.shape
        with on_device(logits.device):
            if key not in kept.replays and self.captures and kept.capturer:
                self._count_use(key, logits)
            (kept.replays.get(key) or partial(self._launch, logits))()
        if count := self.sampling.top_count:
            scale = (
                self.lines[: self.rows, Column.LOGPROB_TEMPERATURE, None]
                .view(torch.float64)
                .float()
            )
            self.tops.append(top_of((logits / scale.where(scale > 0, 1.0)).log_softmax(-1), count))
        return self.ids

    def table(self) -> Tensor:
        return torch.cat([self.results, torch.stack(self.tops)], 2) if self.tops else self.results

    def _launch(self, logits: Tensor) -> None:
        rows, width = self.lines.shape
        sums = logits.new_empty((rows, 4, self.blocks), dtype=torch.float32)
        eos, room = width - len(Column), power_of_two(self.blocks)
        given = logits, logits.stride(0), self.size, self.lines, sums, self.blocks, eos
        launch(kernels.reduce_blocks, (rows, parts(self.blocks, kernels.AT_ONCE.value)), *given)
        launch(kernels.choose, (rows,), *given, self.all_ids, room, num_warps=8)

    def _count_use(self, key: Hashable, logits: Tensor) -> None:
        """Capture the launches for logits that keep coming in one tensor, as a graph's do."""
        kept = self.kept
        if len(kept.uses) > 16 * MAX_GRAPHS:
            kept.uses.clear()
        kept.uses[key] += 1
        if kept.uses[key] > 4 * USES_BEFORE_CAPTURE:
            self.lines[: self.rows, Column.ADVANCES].zero_()
            if not self_check.passes("graphs", partial(self._capture, key, logits)):
                kept.capturer = None
            self.lines[: self.rows, Column.ADVANCES].fill_(1)

    def _capture(self, key: Hashable, logits: Tensor) -> bool:
        assert self.kept.capturer
        replay = self.kept.capturer.capture(partial(self._launch, logits))
        launched = self.ids.clone()
        self.ids.fill_(-1)
        replay()
        if is_right := self.ids.equal(launched):
            lru_put(self.kept.replays, key, replay, MAX_GRAPHS)
        return is_right
