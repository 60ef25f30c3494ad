"""Temporary changes to a model, undone whatever happens."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[dict[str, Any], str, Any]  # an object's __dict__, a name, and the value to give it
_ABSENT = object()


class _Owner(threading.local):
    """What a thread knows while it runs one of our forward passes. A model's layers offer no other way in."""

    active = False
    pack: Any = None
    skips_softcap = False


owner = _Owner()


@contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    saved = [(attributes, name, attributes.get(name, _ABSENT)) for attributes, name, _ in patches]
    try:
        for attributes, name, value in patches:
            attributes[name] = value
        yield
    finally:
        try:
            _restore(saved)
        except BaseException:  # a Ctrl-C that lands in the clean-up itself
            _restore(saved)
            raise


def _restore(saved: list[Patch]) -> None:
    for attributes, name, value in saved:
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value


def replace_forward(module: Any, forward: Callable[..., Any], name: str = "forward") -> Patch:
    """A patch that runs `forward` for us, and the module's own for any other thread."""
    original = getattr(module, name)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (forward if owner.active else original)(*args, **kwargs)

    return vars(module), name, dispatch
