"""`hf-cb warm-up`, which probes a model and compiles its kernels ahead of use."""

from __future__ import annotations

import argparse
import os
import time
import warnings
from typing import TYPE_CHECKING

from ..core import disk
from ..core.stats import Stats
from ..data.arguments import DTYPES
from ..data.processes import JobProcesses
from . import add_model_arguments, model_of

if TYPE_CHECKING:
    from ..model import compat

HELP = "Probe a model and compile its kernels now, so that no later process has to."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hub id or a folder")
    add("--dtype", default="auto", choices=("auto", *DTYPES), help="auto is the checkpoint's own")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..backends.switches import VARIABLE, read_switches
    from ..model.patches import undoing

    read_switches()  # a misspelt word should not wait for the model
    source = model_of(arguments)
    source.device = JobProcesses().device(source.device)
    _check_folder()
    model = source.weights()
    started, words = time.perf_counter(), os.environ.get(VARIABLE)

    def reset() -> None:
        os.environ.pop(VARIABLE) if words is None else os.environ.update({VARIABLE: words})

    os.environ[VARIABLE] = f"{words or ''},always"
    stats = undoing(lambda: _generate(model), reset)
    dtype = str(model.dtype).removeprefix("torch.")
    print(
        f"{arguments.model}, {dtype} on {model.device}: ready in {time.perf_counter() - started:.1f} s"
    )
    print(f"runner: {stats.runner}" + f" ({stats.fallback_reason})" * bool(stats.fallback_reason))
    print(f"accelerators: {', '.join(stats.accelerators) or 'none'}")
    print(f"kept in: {disk.folder()}")


def _check_folder() -> None:
    """Raise if the cache folder cannot be written, since warming up would then keep nothing."""
    disk.save("warm-up", b"")
    if disk.load("warm-up") is None:
        raise OSError(
            f"cannot write to {disk.folder()}; set {disk.VARIABLE} to a folder that you can"
        )


def _generate(model: compat.Model) -> Stats:
    """Generate a little, so that every kernel that later calls need is compiled.

    The prompts share a prefix, outnumber the batch's rows and have uneven budgets, and they run
    both greedy and sampled. On a GPU, tiles depend on the rows, so these halve from 256 to 1.
    """
    import torch

    from ..api.generator import ContinuousBatchGenerator

    budgets, rows, width = [2, 3, 20, 2, 2], 3, 24
    if model.device.type == "cuda":
        budgets, rows, width = [2 + 8 * (9 - row.bit_length()) for row in range(258)], 256, 80
    middle, count = model.config.get_text_config(decoder=True).vocab_size // 2, len(budgets)
    ids = middle + torch.arange(width, device=model.device).repeat(count, 1) % 24
    ids[:, -2] += torch.arange(count, device=model.device) % 24
    generator = ContinuousBatchGenerator(model, max_batch_size=rows, return_dict_in_generate=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "strategy=")  # the report says it
        for do_sample in (False, True):
            output = generator.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=budgets,
                do_sample=do_sample,
                num_beams=1,
                pad_token_id=0,
            )
    stats: Stats = output.stats
    return stats
