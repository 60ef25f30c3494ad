"""A decode step whose shapes depend only on a rounded row count, so that torch.compile can capture CUDA graphs.

Which rows run, where their spans lie and how far the cache is trimmed all arrive as tensors. So a refill or a trim
compiles nothing; only a cache of another size does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import mark_static_address

from ..backends.checks import is_close, passes
from ..backends.portable import Call, attend_masked
from ..cache import RowCache
from .interface import PassThroughCache
from .pack import Pack


class StaticPack:
    """Stands in for a `Pack` of decode tokens. Spare rows repeat the last one, and write what it writes."""

    def __init__(self, pack: Pack, cache: RowCache, size: int, device: torch.device, attend_spans: Any) -> None:
        self.windows, self.attend_spans = pack.windows, attend_spans
        self.masks = self.calls = 0
        self.width = 0 if attend_spans else 1 << (cache.capacity - 1).bit_length()
        self.kinds = list(dict.fromkeys(pack.windows))
        layers = [cache.layers[index].stripes for index in range(len(cache.layers))]
        self.buffers = [(keys.buffer, values.buffer) for keys, values in layers]
        order = np.minimum(np.arange(size), pack.decoding - 1)
        reaches: list[Any] = [pack.reach(window).decode for window in self.kinds]
        ids = np.array([segment.job.tokens[-1] for segment in pack.segments])
        by_row = [ids, pack.positions, reaches[0].rows * cache.capacity, reaches[0].last, *(r.first for r in reaches)]
        numbers = np.concatenate(
            [*(column[order] for column in by_row), [cache.capacity], [k.offset for k, _ in layers]]
        )
        self.numbers = torch.from_numpy(numbers).to(device, non_blocking=True)  # one copy to the device
        self.size, self.tables = size, len(by_row)

    def table(self, index: int) -> torch.Tensor:
        return self.numbers[index * self.size : (index + 1) * self.size]

    def attend(self, query: Any, key: Any, value: Any, window: Any, scale: float, softcap: Any, sinks: Any) -> Any:
        index, self.calls = self.calls, self.calls + 1
        capacity, offset = self.numbers[self.tables * self.size], self.numbers[self.tables * self.size + 1 + index]
        last, first, heads = self.table(3), self.table(4 + self.kinds.index(window)), key.shape[1]
        stripes = offset + self.table(2)[:, None] * heads + torch.arange(heads, device=key.device) * capacity
        keys, values = self.buffers[index][0].view(-1, key.shape[3]), self.buffers[index][1].view(-1, value.shape[3])
        keys[stripes + last[:, None] - 1] = key[0].transpose(0, 1)
        values[stripes + last[:, None] - 1] = value[0].transpose(0, 1)
        query = query[0].transpose(0, 1)
        if self.attend_spans:
            output, log_sum = self.attend_spans(query, keys, values, stripes, first, last, scale, softcap)
        else:
            columns = first[:, None] + torch.arange(self.width, device=key.device)
            seen = stripes[:, :, None] + torch.minimum(columns, last[:, None] - 1)[:, None]
            call = Call(query, key, value, scale, softcap, query, sinks)  # only whether log_sum is None matters here
            mask = (columns < last[:, None])[:, None, None]
            output, log_sum = attend_masked(call, query.unflatten(1, (heads, -1)), keys[seen], values[seen], mask)
            output, log_sum = output.flatten(1, 2), None if log_sum is None else log_sum.flatten(1, 2)
        if sinks is not None:
            output = output * torch.sigmoid(log_sum - sinks.float())[..., None]
        return output.to(value.dtype)[None].contiguous()


def _decode(model: Any, cache_argument: str, empty: PassThroughCache, pack: StaticPack) -> torch.Tensor:
    inputs = {"input_ids": pack.table(0)[None], "position_ids": pack.table(1)[None], cache_argument: empty}
    return model(**inputs, use_cache=True, return_dict=True).logits[0]


@cache
def _compiled(device_type: str) -> Callable[..., torch.Tensor]:
    # Elsewhere there are no graphs to capture, and tracing alone shows whether the step would compile.
    how: dict[str, Any] = {"mode": "reduce-overhead"} if device_type == "cuda" else {"backend": "eager"}
    return torch.compile(_decode, fullgraph=True, dynamic=False, **how)


def _no_length() -> int:
    return 0


class StaticStep:
    def __init__(self, host: Any, attend_spans: Any) -> None:
        self.host, self.attend_spans = host, attend_spans
        self.empty = PassThroughCache(_no_length)
        self.verdicts: dict[tuple[int, int, int], bool] = {}

    def __call__(self, pack: Pack, run_with: Callable[..., Any], plain: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The logits of a pack of decode tokens. `run_with(pack, forward)` runs `forward` with the model set up."""
        cache, count = pack.segments[0].cache, pack.decoding
        if pack.users or not cache.layers or False in self.verdicts.values():
            return plain()
        size = 1 << (count - 1).bit_length()

        def static() -> torch.Tensor:
            host = self.host
            step = StaticPack(pack, cache, size, host.device, self.attend_spans)
            for buffer in (buffer for pair in step.buffers for buffer in pair) if shape not in self.verdicts else ():
                mark_static_address(buffer)
            with dynamo_config.patch(recompile_limit=64):
                logits = run_with(
                    step, lambda: _compiled(host.device.type)(host.model, host.cache_argument, self.empty, step)
                )
            return logits[:count].clone()  # the next replay overwrites its output

        shape = size, cache.capacity, id(cache.layers[0].stripes[0].buffer)
        if shape in self.verdicts:
            return static()
        expected, dtype = [], cache.layers[0].stripes[0].buffer.dtype

        def agrees() -> bool:  # the plain pass goes last, so its keys are the ones that stay
            logits = static()
            expected.append(plain())
            return is_close(logits, expected[0], dtype)

        self.verdicts[shape] = passes("graphs", agrees)
        return expected[0] if expected else plain()
