"""The modes that a pass runs in: autocast on or off, and eval mode for a model that trains."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from . import compat
from .code import layers_of, names_in, package_of
from .patches import Patch, undoing, within, without

T = TypeVar("T")

# All that their layers do in training alone is to be off in generation.
_REGULARISING = ("transformers", "transformers_modules", "timm")
# Names in code that draws, keeps statistics or recomputes.
_OF_TRAINING = re.compile("(?i)drop|^rand|noise|bernoulli|gumbel|rrelu|running_|checkpoint")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype in which autocast multiplies on this device, if it is on there."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def under_autocast(device: torch.device, dtype: torch.dtype | None, action: Callable[[], T]) -> T:
    """Run an action as if `autocast_dtype` were this one."""
    if autocast_dtype(device) is dtype:
        return action()
    return within(torch.autocast(device.type, dtype, enabled=dtype is not None), action)


def in_eval_mode(training: list[nn.Module]) -> list[Patch]:
    """Make the patches that turn dropout and checkpointing off in these modules.

    A layer that reads its mode for another reason keeps it. In eval mode, bitsandbytes repacks a
    weight for good, into a form with no backward pass, and DoRA fills a cache that training outdates.
    """
    examples = {type(module): module for module in training}
    kept = {kind for kind, module in examples.items() if _keeps_mode(module)}
    patches: list[Patch] = []
    for module in (module for module in training if type(module) not in kept):
        state = MethodType(_state_in_training, module)
        patches += (vars(module), "training", False), (vars(module), "__getstate__", state)
    return patches


def _keeps_mode(module: nn.Module) -> bool:
    """Tell whether its code reads its mode, and has no dropout but in its children."""
    bases = [base for base in type(module).__mro__ if base not in nn.Module.__mro__]
    packages = set(map(package_of, bases))
    if not packages.isdisjoint(_REGULARISING):
        return False
    if "peft" in packages:  # those with a cache count on `train()` to empty it
        return type(module).train is not nn.Module.train
    functions = (one for base in bases for value in vars(base).values() for one in layers_of(value))
    names = {
        n for one in functions if isinstance(one, FunctionType) for n in names_in(one.__code__)
    }
    others = names - compat.children_of(module).keys() - {"Dropout"}
    return "training" in names and not any(map(_OF_TRAINING.search, others))


def _state_in_training(module: nn.Module) -> dict[str, Any]:
    """Give another thread's copy or pickle of a module the mode that it really has."""
    state: dict[str, Any] = type(module).__getstate__(module)
    own = {name: value for name, value in state.items() if name != "__getstate__"}
    return own | {"training": True}


def without_autocast(device: torch.device, action: Callable[[], T]) -> T:
    """Run an action with autocast off, as a recording needs: it holds the casts as operations of their own."""
    if not torch.is_autocast_enabled(device.type):
        return action()
    return without(partial(torch.set_autocast_enabled, device.type), True, action)


def without_cached_casts(action: Callable[[], T]) -> T:
    """Run an action that would otherwise record the casts which autocast keeps, and outlive them.

    A wrapper that enters autocast switches the cache on again, so it is also emptied.
    """
    torch.clear_autocast_cache()
    action = partial(undoing, action, torch.clear_autocast_cache)
    return without(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled(), action)
