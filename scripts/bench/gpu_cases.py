"""The workloads of the GPU benchmark, in random tokens, and the models and set-ups that they run on."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

from .workloads import Workload


class Case(NamedTuple):
    """One line of the GPU figures."""

    work: str
    model: str = "qwen2.5-1.5b"
    has_stock: bool = False  # one padded batch of stock's runs it too
    setup: str = ""
    dtype: str = "bfloat16"


CASES = {
    **{work: Case(work, has_stock=True) for work in ("single", "chat", "rollout", "few", "beams")},
    **{work: Case(work) for work in ("wide", "agents", "documents", "filtered", "scores")},
    **{f"lora-{work}": Case(work, setup="lora") for work in ("single", "chat", "rollout")},
    **{f"0.6b-{work}": Case(work, "qwen3-0.6b") for work in ("single", "long")},
    **{f"8b-{work}": Case(work, "llama-3.1-8b") for work in ("single", "deep", "wide", "rollout")},
    **{f"experts-{work}": Case(work, "qwen3-30b-a3b-12") for work in ("single", "chat")},
    "hybrid": Case("short", "qwen3.5-0.8b", has_stock=True),
    "t5": Case("short", "t5-base", has_stock=True),
    "float32": Case("short", has_stock=True, dtype="float32"),
}
_SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 0}
_OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["rollout", "agents", "long"], _SAMPLED),
    "filtered": _SAMPLED | {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
    "beams": {"num_beams": 4},
}


def workload(name: str, vocabulary: int, seed: int, scale: float = 1) -> Workload:
    """The shapes are the same for every seed. Budgets stand in for answers of different lengths."""
    shapes, tokens = random.Random(0), random.Random(seed)

    def scaled(count: float) -> int:
        return max(int(count * scale), 1)

    def about(median: int, most: float = float("inf")) -> Any:
        return lambda: min(median * shapes.lognormvariate(0, 0.7), most)

    def between() -> int:
        return shapes.randint(100, 1024)

    def size(given: Any) -> int:
        return scaled(given() if callable(given) else given)

    def text(width: Any) -> list[int]:
        return [tokens.randrange(vocabulary) for _ in range(size(width))]

    # Prompts, their common start, their own tokens, the copies of each, and the budget.
    count, common, width, copies, budget = {
        "single": (1, 0, 128, 1, 128),
        "few": (4, 0, about(100), 1, 32),
        "short": (64, 0, about(100), 1, about(32, 64)),
        "chat": (256, 0, about(100), 1, about(128, 320)),
        "filtered": (256, 0, about(100), 1, about(128, 320)),
        "rollout": (32, 256, about(60), 8, about(200, 512)),
        "agents": (32, 2048, about(1000), 8, about(200, 512)),
        "wide": (1024, 0, 128, 1, 128),
        "deep": (32, 0, 256, 1, 1024),
        "documents": (8, 0, 8192, 1, 16),
        "long": (256, 0, between, 1, between),
        "beams": (32, 0, about(100), 1, 48),
        "scores": (256, 0, about(100), 4, 16),
    }[name]
    start = text(common) if common else []
    own = [start + text(width) for _ in range(scaled(count))]
    prompts = [prompt for prompt in own for _ in range(copies)]
    budgets, options = (
        [size(budget) for _ in prompts],
        {"do_sample": False} | _OPTIONS.get(name, {}),
    )
    continuations = [text(budget) for _ in prompts] if name == "scores" else []
    return Workload(prompts, budgets, options, continuations=continuations)
