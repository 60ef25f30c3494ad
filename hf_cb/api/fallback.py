"""What becomes of a `Fallback`: a call goes to stock with a warning, and a request is refused."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..core.fallback import Fallback
from ..core.stats import Stats
from .settings import Settings


class Attempt:
    """A block that may end in a `Fallback`, after which the caller has stock answer.

    Stock then finds torch's generator as it was before the block.
    """

    fallback: Fallback

    def __enter__(self) -> Attempt:
        self._random_state = torch.get_rng_state()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Fallback):
            self.fallback = error.with_traceback(None)  # its frames hold the cache
            torch.set_rng_state(self._random_state)
        return isinstance(error, Fallback)


@contextmanager
def without_stock() -> Iterator[None]:
    """Run a part of the request interface, where a `Fallback` is the cause of a `ValueError`."""
    try:
        yield
    except Fallback as fallback:
        cure = f"{fallback.cure}, or " if fallback.cure else ""
        message = f"requests cannot run here, since {fallback.reason}; {cure}use generate()"
        raise ValueError(message) from fallback


def warn_of_no_refill(
    settings: Settings, stats: Stats, reason: str, cure: str | None = None
) -> None:
    """Warn, or raise under `allow_fallback=False`. Python shows each distinct warning once."""
    words = reason + (f". To keep refill, {cure}" if cure else "")
    if not settings.allow_fallback:
        raise ValueError(f"allow_fallback=False, but this call cannot refill rows: {words}")
    stats.fallback_reason = reason
    if settings.warns_of_fallback:
        notice = f"strategy='continuous' falls back and cannot refill rows: {words}"
        warnings.warn(notice, stacklevel=2)


def warn_of_unkept_cache(settings: Settings, reason: str) -> None:
    """Warn that `keep_cache` has no effect, or raise under `allow_fallback=False`."""
    notice = f"`keep_cache` has no effect, since {reason}"
    if not settings.allow_fallback:
        raise ValueError(f"allow_fallback=False, but {notice}")
    warnings.warn(notice, stacklevel=2)


def also_unkept(reason: str, settings: Settings) -> str:
    """Add to a fallback's reason that it keeps no cache, if one was asked for."""
    return reason + "; `keep_cache` has no effect there" * settings.keep_cache
