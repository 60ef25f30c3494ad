"""This module checks for the optional packages that only some jobs need."""

from __future__ import annotations

from importlib.util import find_spec


def require(package: str, extra: str, purpose: str) -> None:
    """Raise an `ImportError` that names the extra to install, if the package is missing.

    A `ValueError` would be taken for the fault of one row, and the job would go on.
    """
    if find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}: pip install 'hf-cb[{extra}]'")
