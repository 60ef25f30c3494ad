"""These functions warn the user that a call does less than they asked."""

from __future__ import annotations

import warnings

from ...core.fallback import Fallback
from ...core.stats import Stats
from ..settings import Settings


def fall_back(stats: Stats, fallback: Fallback, settings: Settings) -> None:
    """Warn that rows do not refill, and name the cure. Python shows each distinct warning once."""
    words = fallback.reason + (f". To keep refill, {fallback.cure}" if fallback.cure else "")
    if not settings.allow_fallback:
        raise ValueError(f"allow_fallback=False, but this call cannot refill rows: {words}")
    stats.fallback_reason = fallback.reason
    if settings.warns_of_fallback:
        notice = f"strategy='continuous' falls back and cannot refill rows: {words}"
        warnings.warn(notice, stacklevel=2)


def cannot_keep(settings: Settings, reason: str) -> None:
    """Warn that `keep_cache` has no effect. The tokens are right all the same, so it is no error."""
    notice = f"`keep_cache` has no effect, since {reason}"
    if not settings.allow_fallback:
        raise ValueError(f"allow_fallback=False, but {notice}")
    warnings.warn(notice, stacklevel=2)


def also_unkept(reason: str, settings: Settings) -> str:
    """Add to a fallback's reason that it keeps no cache, if one was asked for."""
    return reason + "; `keep_cache` has no effect there" * settings.keep_cache


def warn_of_foreign_fields(settings: Settings) -> None:
    """Warn of unknown entries in the config. Stock ignores them, but one may be ours, misspelt."""
    for name in () if settings.has_own_generate else settings.foreign_fields:
        notice = f"`{name}` in the generation config is no option of generate, and has no effect"
        warnings.warn(notice, stacklevel=2)


def warn_of_undecided_cache(settings: Settings) -> None:
    """Stock makes a cache unless `use_cache` is `False`, but cuts its input only if it is true."""
    if not (value := settings.config.use_cache) and value is not False:
        notice = (
            f"`use_cache={value!r}` counts as True. The tokens may differ from stock's, which keeps "
            "a cache and yet feeds it the whole row again; pass True or False"
        )
        warnings.warn(notice, stacklevel=2)
