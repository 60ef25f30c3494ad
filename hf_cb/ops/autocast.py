"""Switches for autocast around recordings, which hold its casts as operations of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from ..model.patches import undoing, without

T = TypeVar("T")


def without_autocast(device: torch.device, action: Callable[[], T]) -> T:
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
