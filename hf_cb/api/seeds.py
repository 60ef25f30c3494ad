"""The noise keys, which decide each row's samples, from the `seed` option."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ..decoding import noise_key
from .options import is_list, per_prompt
from .settings import Settings

if TYPE_CHECKING:
    from transformers import Trainer

# Each trainer's step, and the number of calls in it.
_calls: weakref.WeakKeyDictionary[Trainer, tuple[int, int]] = weakref.WeakKeyDictionary()


def fresh_seed(settings: Settings) -> int:
    """Draw from torch's generator, so that `torch.manual_seed` repeats a call. Greedy calls do not."""
    return int(torch.randint(2**62, (), device="cpu")) if settings.config.do_sample else 0


def seed_of_call(settings: Settings) -> Any:
    """Return the call's seed. One from a trainer's config never changes, so we mix in the step and rank."""
    if settings.seed is None:
        return fresh_seed(settings)
    if "seed" in settings.arguments or not settings.config.do_sample:
        return settings.seed
    trainer = _calling_trainer()
    if trainer is not None:
        return seed_for_trainer(settings.seed, trainer)
    if settings.model.training:
        warnings.warn(
            "the `seed` in the generation config draws the same noise on every call; "
            "in a training loop, pass a new `seed=` each step, or none",
            stacklevel=2,
        )
    return settings.seed


def noise_keys(seed: Any, prompts: int, copies: int) -> list[int]:
    """Return a noise key for each row of the result."""
    if is_list(seed):
        seeds = [(one, 0) for one in per_prompt("seed", seed, prompts, minimum=0)]
    else:
        seeds = [(seed, row) for row in range(prompts)]
    return [noise_key(*pair, copy) for pair in seeds for copy in range(copies)]


def seed_for_trainer(seed: Any, trainer: Trainer) -> Any:
    step = trainer.state.global_step
    last_step, calls = _calls.get(trainer, (step, 0))
    calls = calls + 1 if step == last_step else 1
    _calls[trainer] = step, calls
    where = trainer.args.process_index, step, calls
    if is_list(seed):
        return [noise_key(one, *where) for one in per_prompt("seed", seed, len(seed), minimum=0)]
    return noise_key(seed, *where)


def _calling_trainer() -> Trainer | None:
    """Find the trainer up the stack, since it passes nothing that tells it from other callers."""
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe() if base else None
    while base and frame:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            caller := frame.f_locals.get("self"), base
        ):
            return caller
        frame = frame.f_back
    return None
