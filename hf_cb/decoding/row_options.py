"""Row options: the numbers, such as the temperature, in which the rows of one batch may differ."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class RowOption(NamedTuple):
    """The values of an option that a job can carry. Others switch it off, or are for stock to refuse."""

    kind: type
    takes: Callable[[Any], bool]
    stand_in: float  # switches its processor on, in the rules that such jobs share


_SHARE = RowOption(float, lambda value: 0 < value < 1, 0.5)
_LENGTH = RowOption(int, lambda value: value >= 0, 1)
_FACTOR = RowOption(float, lambda value: 0 < value < math.inf and value != 1, 0.5)
_OPTIONS = {
    "temperature": _FACTOR,
    "repetition_penalty": RowOption(float, lambda value: 0 < value < math.inf, 0.5),
    "top_k": RowOption(int, lambda value: 0 <= value < 1 << 31, 50),
    "top_p": _SHARE,
    "min_p": _SHARE,
    "typical_p": _SHARE,
    "epsilon_cutoff": _SHARE,
    "eta_cutoff": _SHARE,
    "top_h": _SHARE,
    "encoder_repetition_penalty": _FACTOR,
    "no_repeat_ngram_size": RowOption(int, lambda value: value > 0, 1),
    "encoder_no_repeat_ngram_size": RowOption(int, lambda value: value > 0, 1),
    "min_new_tokens": _LENGTH,
    "min_length": _LENGTH,
}


def take_row_options(options: dict[str, Any]) -> dict[str, float]:
    """Return those of a request's options that its job can carry, and leave stand-ins in their place."""
    own: dict[str, Any] = {
        name: value
        for name, (kind, takes, _) in _OPTIONS.items()
        if isinstance(value := options.get(name), kind) and type(value) is not bool and takes(value)
    }
    options |= {name: _OPTIONS[name].stand_in for name in own}
    return own
