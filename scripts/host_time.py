"""Times the host's share of a decode step, beside stock's, on models so narrow that only the host counts.

That is what a GPU waits for. The live step runs with the accelerators off. The CUDA target runs
with its launches left out: all its tables are made and sent, and its graphs do nothing.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hf_cb

VOCABULARY, WIDTH = 512, 16
ENDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
Prompts = list[list[int]]
Call = Callable[[Any, Prompts, int], object]


def narrow_decoder() -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=28, **sizes, **ENDS)
    return AutoModelForCausalLM.from_config(config).eval()


def narrow_t5() -> Any:
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "decoder_start_token_id": 0}
    config = AutoConfig.for_model("t5", num_layers=12, **sizes, **ENDS)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


def stock(model: Any, prompts: Prompts, budget: int, **options: Any) -> object:
    """The rows differ in width, as they do in real batches."""
    ids = torch.tensor([[0] * (WIDTH - len(prompt)) + prompt for prompt in prompts])
    return model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=budget, **options)


def generate(model: Any, prompts: Prompts, budget: int, **options: Any) -> object:
    ours = {"strategy": "continuous", "max_batch_size": len(prompts), "drafts": False}
    return stock(model, prompts, budget, **ours, **options)


def run(model: Any, prompts: Prompts, budget: int, **options: Any) -> object:
    options |= {"max_batch_size": len(prompts), "max_new_tokens": budget, "drafts": False}
    return list(hf_cb.ContinuousBatchGenerator(model, **options).run(map(hf_cb.Request, prompts)))


def complete(model: Any, prompts: Prompts, budget: int, **options: Any) -> object:
    async def main() -> object:
        async with hf_cb.AsyncBatchGenerator(model, **options) as generator:
            return await asyncio.gather(*map(generator.complete, map(hf_cb.Request, prompts)))

    options |= {"max_batch_size": len(prompts), "max_new_tokens": budget, "drafts": False}
    return asyncio.run(main())


class Step:
    """One way to take decode steps. Its time is what a long call takes more than a short one."""

    def __init__(self, call: Call, model: Any, rows: int, budgets: tuple[int, int]) -> None:
        draw = random.Random(0)
        prompts = [draw.choices(range(1, VOCABULARY), k=WIDTH - row % 4) for row in range(rows)]
        self.call, self.best = partial(call, model, prompts), dict.fromkeys(budgets, float("inf"))
        self.call(max(budgets))

    def measure(self) -> None:
        for budget, best in self.best.items():
            started = time.process_time()
            self.call(budget)
            self.best[budget] = min(best, time.process_time() - started)

    @property
    def seconds(self) -> float:
        (few, short), (many, long) = self.best.items()
        return (long - short) / (many - few)


def compare(steps: dict[str, Step], rounds: int) -> None:
    """The first is stock's. They take turns, so that a slow spell of the machine meets all."""
    for _ in range(rounds):
        for step in steps.values():
            step.measure()
    first = next(iter(steps.values())).seconds
    for name, step in steps.items():
        print(f"{name:<44}{step.seconds * 1000:8.3f} ms{step.seconds / first:8.3f} of stock's")


def leave_out_launches(stack: ExitStack) -> None:
    """Results are nonsense from now on, so every check is taken to pass, and every token is 1."""
    from triton.runtime.interpreter import InterpretedFunction

    from hf_cb.backends import self_check
    from hf_cb.backends.cuda import capture, sampling
    from hf_cb.replay import replayer

    def passes(_: str, check: Callable[[], bool]) -> bool:
        return check() or True

    capturer = SimpleNamespace(capture=lambda _: lambda: None)
    for owner, name, value in [
        (InterpretedFunction, "run", lambda *_, **__: None),
        (capture, "capturer_for", lambda _: capturer),
        *((module, "passes", passes) for module in (self_check, replayer)),
        *((self_check, name, lambda *_: True) for name in ("is_close", "logits_agree")),
        (sampling, "lasting", lambda like, *shape: like.new_ones(shape)),
        (sampling.CudaSampler, "_capture", lambda s, key, _: s.kept.replays.update({key: int})),
        (sampling.CudaSampler, "table", lambda sampler: sampler.results.fill_(1)),
    ]:
        stack.enter_context(patch.object(owner, name, value))


def live_steps(rounds: int) -> None:
    os.environ["HF_CB_ACCELERATORS"] = "off"
    for name, model in {"28 layers": narrow_decoder(), "T5 of 12 layers": narrow_t5()}.items():
        calls: dict[str, Call] = {"stock": stock, "live": generate}
        steps = {
            f"{name}, 8 rows, {how}": Step(one, model, 8, (4, 36)) for how, one in calls.items()
        }
        compare(steps, rounds)


def cuda_steps(rounds: int) -> None:
    os.environ["HF_CB_ACCELERATORS"] = "always,triton"
    steps, model = (
        {"28 layers, 1 row, stock": Step(stock, narrow_decoder(), 1, (4, 36))},
        narrow_decoder().half(),
    )
    with ExitStack() as stack:
        leave_out_launches(stack)
        for rows in 1, 256:
            for call in generate, run, complete:
                sampled = partial(call, do_sample=True, top_p=0.9)
                steps[f"CUDA target, {rows} rows, {call.__name__}"] = Step(
                    sampled, model, rows, (32, 416)
                )
        compare(steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["live", "cuda"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, part in {"live": live_steps, "cuda": cuda_steps}.items():
        if arguments.only in (None, name):
            part(arguments.rounds)


if __name__ == "__main__":
    main()
