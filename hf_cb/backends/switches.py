"""The words of HF_CB_ACCELERATORS, which docs/performance.md lists."""

from __future__ import annotations

import os
from typing import NamedTuple

VARIABLE = "HF_CB_ACCELERATORS"
ON_BY_DEFAULT = ("products", "attention", "fusion", "numba", "triton", "graphs", "bursts")
FOR_ANY_DEVICE = ("triton", "graphs", "bursts")  # if they are named


class Switches(NamedTuple):
    """What the variable asks for."""

    on: frozenset[str]  # with "always", if even a small call is to use them
    named: frozenset[str]


def read_switches() -> Switches:
    words = frozenset(word.strip() for word in os.environ.get(VARIABLE, "").split(",")) - {""}
    known = ["off", "always", *(f"no-{name}" for name in ON_BY_DEFAULT), *FOR_ANY_DEVICE]
    if unknown := words.difference(known):
        raise ValueError(
            f"{VARIABLE} has the unknown word {min(unknown)!r}; choose from {', '.join(known)}"
        )
    if "off" in words:
        return Switches(frozenset(), frozenset())
    on = frozenset(name for name in ON_BY_DEFAULT if f"no-{name}" not in words)
    return Switches(on | (words & {"always"}), on & words)
