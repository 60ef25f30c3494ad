"""Times the host's share of a step of many rows, with short histories and with long ones.

The time inside torch's operations is left out. What remains is the schedule, the tables of the
portable attention, and what the processors need of each row's history.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import time
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import hf_cb


class Kernels(TorchDispatchMode):
    """This adds up the time inside torch's operations, which a device would take over."""

    seconds = 0.0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs or {})
        self.seconds += time.perf_counter() - started
        return result


def host_seconds(model: LlamaForCausalLM, rows: int, history: int, steps: int) -> float:
    options = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "do_sample": True, "top_p": 0.9}
    generator = hf_cb.ContinuousBatchGenerator(
        model,
        max_batch_size=rows,
        max_new_tokens=1000,
        prefill_chunk_size=rows * history,
        **options,
    )
    for _ in range(rows):
        generator.submit(hf_cb.Request(random.choices(range(model.config.vocab_size), k=history)))
    while len(generator.step()) < rows:
        pass
    times = []
    for _ in range(steps):
        with Kernels() as kernels:
            started = time.perf_counter()
            generator.step()
            times.append(time.perf_counter() - started - kernels.seconds)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--histories", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()
    os.environ["HF_CB_ACCELERATORS"] = "off"  # as on a GPU
    random.seed(0)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=4096,
        num_hidden_layers=1,
        max_position_embeddings=1 << 16,
        eos_token_id=None,
        **sizes,
    )
    model = LlamaForCausalLM(config).eval()
    for history in arguments.histories:
        seconds = host_seconds(model, arguments.rows, history, arguments.steps)
        print(f"{history} tokens: {seconds * 1000:.1f} ms a step")


if __name__ == "__main__":
    main()
