"""Where hf-cb's time goes on a CPU. Takes the model and workload options of benchmark.py.

Each kernel of a replayed pass is launched and timed by itself. The time that this adds is left out.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from bench import report, workloads
from bench.arguments import parse
from bench.contenders import caller
from bench.models import eos_tokens, load_model, load_tokenizer
from bench.timing import in_calls

from hf_cb.backends.cpu import linking, openmp, program
from hf_cb.cache import Pools
from hf_cb.engine import loop, tracker
from hf_cb.model.host import Host
from hf_cb.replay.replayer import Replayer

KERNELS = {
    "product": "matrix products",
    "shallow": "products with few inputs, as LoRA's second",
    "lora": "mixed adapters",
    "experts": "products of experts",
    "recurrent": "convolutions and recurrences",
    "attention_decode": "attention of rows",
    "attention_prefill": "attention of prompts and shared starts",
    "attention": "writing the cache, merging attention",
    "pointwise": "norms, RoPE, gates and residuals",
}
PARTS: dict[str, list[tuple[Any, str]]] = {
    "the rest of a replay": [(Replayer, "__call__")],
    "the model's own forward": [(Host, "forward")],
    "sampling and stopping": [
        (loop.Sampler, "draw"),
        (loop.Sampler, "read"),
        (tracker, "mark_finished"),
    ],
    "moves in the cache": [(Pools, "follow")],
}
REST, ADDED = "scheduling and set-up", "added"


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.open_parts = [REST]

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.open_parts.append(name)
            started = time.perf_counter()
            result = function(*args, **kwargs)
            spent = time.perf_counter() - started
            self.seconds[self.open_parts.pop()] += spent
            self.seconds[self.open_parts[-1]] -= spent  # a part leaves out those that it calls
            return result

        return run


def instrument(clock: Clock, stack: ExitStack) -> None:
    names: dict[int, str] = {}
    compile_kernel, launch = program._kernel, openmp.in_parallel

    def named(body: Callable[..., None], *rest: Any) -> int:
        address = compile_kernel(body, *rest)
        names[address] = KERNELS.get(body.__module__.rpartition(".")[2], body.__name__)
        return address

    class OneByOne(program.Program):
        def __init__(self, stages: list[program.Stage]) -> None:
            super().__init__(stages)
            self.parts = [(names[stage.kernel], program.Program([stage])) for stage in stages]

        def run(self, values: Any) -> None:
            clock.timed(ADDED, self.run_each)(values)

        def run_each(self, values: Any) -> None:
            for name, part in self.parts:
                openmp.in_parallel = clock.timed(name, launch)
                part.run(values)
            openmp.in_parallel = launch

    stack.enter_context(patch.object(program, "_kernel", named))
    stack.enter_context(patch.object(linking, "Program", OneByOne))
    for name, places in PARTS.items():
        for owner, attribute in places:
            timed = clock.timed(name, getattr(owner, attribute))
            stack.enter_context(patch.object(owner, attribute, timed))


def main() -> None:
    arguments, clock = parse(), Clock()
    model = load_model(arguments.model, arguments.dtype, arguments.device)
    tokenizer, vocabulary = (
        load_tokenizer(arguments.model),
        model.config.get_text_config().vocab_size,
    )
    work = workloads.load(arguments, tokenizer, vocabulary)
    eos = eos_tokens(arguments.model)
    call = caller("hf-cb", model, tokenizer, arguments.batch_size, *arguments.setups[:1])
    with ExitStack() as stack:
        instrument(clock, stack)
        call(vars(work.for_warming_up(vocabulary)) | {"replies": []})
        clock.seconds.clear()
        stats = in_calls(call, vars(work), eos)[1]["stats"]
    clock.seconds[REST] += stats["seconds"]
    clock.seconds.pop(ADDED, None)
    total = sum(clock.seconds.values())
    rows = [
        [
            name,
            f"{spent:.2f}",
            f"{1000 * spent / max(stats['decode_steps'], 1):.1f}",
            f"{spent / total:.0%}",
        ]
        for name, spent in sorted(clock.seconds.items(), key=lambda part: -part[1])
    ]
    print(report.markdown([["part", "seconds", "ms per step", "share"], *rows]))


if __name__ == "__main__":
    main()
