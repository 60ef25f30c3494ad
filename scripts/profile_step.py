"""Where hf-cb's time goes on a CPU. Takes the model and workload options of benchmark.py."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from bench import report, workloads
from bench.contenders import ours
from bench.models import load_model, load_tokenizer
from benchmark import parse

from hf_cb import engine
from hf_cb.backends.cpu import fusion
from hf_cb.backends.cpu.linears import Linears
from hf_cb.backends.cpu.product import PanelProduct
from hf_cb.cache import Pools
from hf_cb.model.host import Host
from hf_cb.runners.pack import Pack

PARTS: dict[str, list[tuple[Any, str]]] = {
    "matrix products": [(Linears, "__call__"), (fusion, "_mlp")],
    "attention": [(Pack, "attend")],
    "fused norms and RoPE": [(fusion, "rms_norm"), (fusion, "rotate")],
    "the rest of the model's forward": [(Host, "forward")],
    "sampling and stopping": [(engine, "sample"), (engine, "mark_finished")],
    "packing the weights": [(PanelProduct, "__init__")],
    "trimming": [(Pools, "follow")],
}


def main() -> None:
    arguments = parse()
    model, tokenizer = (
        load_model(arguments.model, arguments.dtype, arguments.device),
        load_tokenizer(arguments.model),
    )
    vocabulary = model.config.get_text_config().vocab_size
    work = workloads.load(arguments, tokenizer, vocabulary)
    ours(model, tokenizer, work.for_warming_up(vocabulary), arguments.batch_size)
    seconds: Any = Counter()
    open_parts = ["scheduling and set-up"]

    def timed(name: str, function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            open_parts.append(name)
            started = time.perf_counter()
            result = function(*args, **kwargs)
            spent = time.perf_counter() - started
            seconds[open_parts.pop()] += spent
            seconds[open_parts[-1]] -= spent  # a part does not include those that it calls
            return result

        return run

    with ExitStack() as stack:
        for name, places in PARTS.items():
            for owner, attribute in places:
                stack.enter_context(
                    patch.object(owner, attribute, timed(name, getattr(owner, attribute)))
                )
        stats = ours(model, tokenizer, work, arguments.batch_size)[1]["stats"]
    seconds[open_parts[0]] += stats["seconds"]
    rows = [
        [
            name,
            f"{spent:.2f}",
            f"{1000 * spent / stats['decode_steps']:.1f}",
            f"{spent / stats['seconds']:.0%}",
        ]
        for name, spent in seconds.most_common()
    ]
    print(report.markdown([["part", "seconds", "ms per step", "share"], *rows]))


if __name__ == "__main__":
    main()
