"""This module reads HF_CB_ACCELERATORS, whose comma-separated words docs/performance.md lists."""

from __future__ import annotations

import os

VARIABLE = "HF_CB_ACCELERATORS"
ON_BY_DEFAULT = ("products", "attention", "fusion", "numba")
OPT_IN = ("triton", "graphs")  # not yet run on a GPU


def read_switches() -> set[str]:
    """The names that are on, and "always" if even a small call is to use them."""
    words = {word.strip() for word in os.environ.get(VARIABLE, "").split(",")} - {""}
    known = ["off", "always", *(f"no-{name}" for name in ON_BY_DEFAULT), *OPT_IN]
    if unknown := words.difference(known):
        raise ValueError(
            f"{VARIABLE} has the unknown word {min(unknown)!r}; choose from {', '.join(known)}"
        )
    if "off" in words:
        return set()
    if "graphs" in words:  # they launch its kernels
        words.add("triton")
    return {name for name in ON_BY_DEFAULT if f"no-{name}" not in words} | words.intersection(
        ("always", *OPT_IN)
    )
