"""The least time that a workload can take here: its matrix products, plus its cache reads."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hf_cb.backends.cpu.target import CpuTarget
from hf_cb.backends.switches import ON_BY_DEFAULT
from hf_cb.ops.linear import DTYPES, Linear, library_product

from .worker import synchronize


def best_seconds(action: Callable[[], Any], device: torch.device, repeats: int = 8) -> float:
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        started = time.perf_counter()
        action()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    size = 1024 if device.type == "cpu" else 8192
    x, weight = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    methods: list[Callable[..., torch.Tensor]] = [torch.nn.functional.linear]
    if device.type == "cpu" and dtype in DTYPES:
        target = CpuTarget(device)
        target.start(frozenset(ON_BY_DEFAULT))
        methods += [library_product, partial(target.apply, Linear(), None)]
    seconds = min(best_seconds(partial(method, x, weight, None), device, 30) for method in methods)
    return 2 * size**3 / seconds


def floor(
    model: Any, prompts: list[list[int]], completions: list[list[int]], apart: bool = False
) -> dict[str, float]:
    """Prompt tokens that several rows start with are counted once, and read once in each step."""
    config, head = model.config.get_text_config(), model.get_output_embeddings().weight.numel()
    tables = sum(
        m.weight.numel() for m in model.base_model.modules() if isinstance(m, torch.nn.Embedding)
    )
    body = model.base_model.num_parameters() - tables
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    column = (
        2
        * config.num_hidden_layers
        * getattr(config, "num_key_value_heads", heads)
        * dim
        * model.dtype.itemsize
    )

    nodes: dict[tuple[int, int], int] = {}  # a trie: (parent, token) -> node
    reads: dict[int, int] = {}  # node -> decode steps that read it
    for prompt, completion in zip(prompts, completions, strict=True):
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
            reads[node] = max(reads.get(node, 0), len(completion) - 1)
    new = sum(map(len, completions))
    flops = 2 * (body * (len(nodes) + new - len(prompts)) + head * new)
    cache_bytes = column * (
        sum(reads.values()) + sum(len(row) * (len(row) - 1) // 2 for row in completions)
    )

    rate, block = _matrix_rate(model.dtype, model.device), torch.ones(1 << 27, device=model.device)
    bandwidth = block.nbytes / best_seconds(block.sum, model.device)
    rates = {
        "flops": flops,
        "flops_per_second": rate,
        "cache_bytes": cache_bytes,
        "bytes_per_second": bandwidth,
    }
    steps = new if apart else max(map(len, completions))
    weight_bytes = (body + head) * model.dtype.itemsize * steps
    products = max(flops / rate, weight_bytes / bandwidth)
    return rates | {"weight_bytes": weight_bytes, "seconds": products + cache_bytes / bandwidth}
