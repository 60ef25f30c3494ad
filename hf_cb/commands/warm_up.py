"""This module is `hf-cb warm-up`, which probes a model and compiles its kernels ahead of use."""

from __future__ import annotations

import argparse
import os
import time
import warnings
from typing import TYPE_CHECKING

from ..core import disk
from ..core.stats import Stats
from ..data.arguments import DTYPES
from ..data.model import JobModel, first_line
from ..data.processes import default_device

if TYPE_CHECKING:
    import torch

    from ..model import compat

HELP = "Probe a model and compile its kernels now, so that no later process has to."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hub id or a folder")
    add("--dtype", default="auto", choices=("auto", *DTYPES), help="auto is the checkpoint's own")
    add("--device", help="by default, the accelerator if there is one")


def run(arguments: argparse.Namespace) -> None:
    from ..backends.switches import VARIABLE, read_switches
    from ..model.patches import undoing

    read_switches()  # a misspelt word should not wait for the model
    source = JobModel(arguments.model, arguments.dtype, None, trust_remote_code=False)
    source.device = _device(arguments.device)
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


def _device(name: str | None) -> torch.device:
    import torch

    if name is None:
        return default_device()
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # its type depends on the device and on the build of torch
        raise ValueError(f"cannot use the device {name!r}: {first_line(error)}") from error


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
    both greedy and sampled.
    """
    import torch

    from ..api.generator import ContinuousBatchGenerator

    middle = model.config.get_text_config(decoder=True).vocab_size // 2
    ids = middle + torch.arange(24, device=model.device).repeat(5, 1)
    ids[:, -2] += torch.arange(5, device=model.device)
    generator = ContinuousBatchGenerator(model, max_batch_size=3, return_dict_in_generate=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "strategy=")  # the report says it
        for do_sample in (False, True):
            output = generator.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=[2, 3, 20, 2, 2],
                do_sample=do_sample,
                num_beams=1,
                pad_token_id=0,
            )
    stats: Stats = output.stats
    return stats
