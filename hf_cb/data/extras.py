"""Packages that only some jobs need."""

from __future__ import annotations

from importlib.util import find_spec


def require(package: str, extra: str, purpose: str) -> None:
    """Not a `ValueError`, which would be taken for the fault of one row."""
    if find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}: pip install 'hf-cb[{extra}]'")
