"""An encoder-decoder model whose own `generate` prepares the call of the common one.

That is where Whisper's and SeamlessM4T's language tokens come from.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import GenerationMixin

from ..model import compat, stock
from ..model.compat import Model

# Under which a caller passes on to `generate` an object whose `answer` is to take its place.
KEYWORD = "hf_cb_answerer"
Answer = Callable[..., Any]  # takes the model and the arguments, as `call.generate` does
entrances: list[Callable[..., Any]] = []  # models' own `generate` functions that read it too


class Inner(NamedTuple):
    """It answers the common `generate`, and not the model's own."""

    answer: Answer


class _Reached(Exception):
    pass


def prepares_calls(model: Model) -> bool:
    return model.config.is_encoder_decoder and type(model).generate is not GenerationMixin.generate


def own_options(model: Model) -> set[str]:
    """Those that only its own `generate` knows."""
    if not prepares_calls(model):
        return set()
    functions = type(model).generate, GenerationMixin.generate, type(model).forward
    own, *others = (set(inspect.signature(function).parameters) for function in functions)
    return own.difference(*others, compat.config_defaults())


def as_the_model_does(model: Model, arguments: dict[str, Any], answer: Answer) -> Any:
    """Through its own `generate`, if that prepares calls."""
    if not prepares_calls(model):
        return answer(model, arguments)
    if not stock.beneath:
        raise ValueError(
            f"{type(model).__name__} has a `generate` of its own; call hf_cb.register()"
        )
    given = {name: value for name, value in arguments.items() if value is not None}
    if "inputs" in given:
        given[compat.encoder_input(model)] = given.pop("inputs")
    return type(model).generate(
        model, **{"strategy": "continuous"} | given, **{KEYWORD: Inner(answer)}
    )


def prepared(model: Model, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which the common `generate` would first be called."""

    def stop(model: Model, inner: dict[str, Any]) -> None:
        raise _Reached(inner)

    try:
        as_the_model_does(model, arguments, stop)
    except _Reached as reached:
        return dict(reached.args[0])
    raise stock.NeedsStock(f"{type(model).__name__} has a decoding loop of its own; use generate()")
