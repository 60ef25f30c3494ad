"""Checks that the commands make before they import torch."""

from __future__ import annotations

from importlib.util import find_spec


def require(package: str, extra: str, purpose: str) -> None:
    """Raise an `ImportError` that names the extra to install, if the package is missing.

    A `ValueError` would be taken for the fault of one row, and the job would go on.
    """
    if find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}: pip install 'hf-cb[{extra}]'")


def utf8_size(text: str, name: str) -> int:
    """Return the size in bytes. Raises for half of a surrogate pair, which no tokenizer can read."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has half of a surrogate pair, {text[error.start]!a}, as when an emoji is "
            "cut in two; remove it"
        ) from None
