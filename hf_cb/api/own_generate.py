"""The preparation of a call by a model's own `generate`, or by PEFT's, before we answer it.

Whisper's and SeamlessM4T's add language tokens, and PEFT's sets its adapters up. Each then calls
the common `generate`. A generator is called directly, so it has to send its calls that way itself.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin
from transformers.generation import WhisperTimeStampLogitsProcessor

from ..inputs.model_inputs import source_inputs
from ..model import compat, stock
from ..model.compat import Model
from ..model.host import lock_of
from ..model.patches import with_patches
from .options import OURS, is_list

# Under which a caller passes on to `generate` an object whose `answer` is to take its place.
KEYWORD = "hf_cb_answerer"
Answer = Callable[..., Any]  # takes the model and the arguments, as `call.generate` does
_ONE_PASS = "a request is one pass over one window of audio; use generate()"


class Inner(NamedTuple):
    """The function that answers the common `generate`, once the model's own has called it."""

    answer: Answer


class _Reached(Exception):
    pass


def prepares_calls(model: Model) -> bool:
    return model.config.is_encoder_decoder and type(model).generate is not GenerationMixin.generate


def own_options(model: Model) -> set[str]:
    """Return the names of the options that only the model's own `generate` knows."""
    if not prepares_calls(model):
        return set()
    functions = type(model).generate, GenerationMixin.generate, type(model).forward
    own, *others = (set(inspect.signature(function).parameters) for function in functions)
    return own.difference(*others, compat.config_defaults())


def as_the_model_does(model: Model, arguments: dict[str, Any], answer: Answer) -> Any:
    """Have `answer` answer a call, after the model's own `generate` has prepared it, if it has one."""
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


def split_call(
    model: Model, row: dict[str, torch.Tensor], options: dict[str, Any], name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a request's inputs and its options, as the model's own `generate` would hand them on."""
    asked = [own for own in own_options(model) if options.get(own) not in (None, False)]
    unfit = [own for own in asked if own.startswith("return_") or own.endswith("threshold")]
    if unfit := unfit + ["temperature"] * is_list(options.get("temperature")):
        raise ValueError(f"{name} has `{unfit[0]}`, but {_ONE_PASS}")
    ours = {own: options[own] for own in OURS if own in options}
    with lock_of(model) if prepares_calls(model) else nullcontext():  # it may detect the language
        call = _prepared(model, options | dict.fromkeys(ours) | row) | ours
    inputs = {own: call.pop(own) for own in ("inputs", *source_inputs(model)) if own in call}
    if WhisperTimeStampLogitsProcessor in map(type, call.get("logits_processor") or ()):
        raise ValueError(f"{name} is longer than one window or needs timestamps, but {_ONE_PASS}")
    return inputs, call


def _prepared(model: Model, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which the common `generate` would first be called."""

    def stop(model: Model, inner: dict[str, Any]) -> None:
        raise _Reached(inner)

    try:
        as_the_model_does(model, arguments, stop)
    except _Reached as reached:
        return dict(reached.args[0])
    raise ValueError(f"{type(model).__name__} has a decoding loop of its own; use generate()")


def peft_model_in(wrapper: torch.nn.Module) -> Any:
    return next((one for one in wrapper.modules() if hasattr(type(one), "get_base_model")), None)


def acts_in_generate(peft: Any) -> bool:
    """Tell whether a PEFT model works in its `generate`, so that its layers alone give other answers."""
    return peft is not None and hasattr(type(peft.base_model), "generate")


def as_peft_does(peft: Any, model: Model, arguments: dict[str, Any], answer: Answer) -> Any:
    """Have `answer` answer a call after PEFT has prepared it, whether or not we are registered."""
    thread, original = threading.get_ident(), model.generate

    def ours(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or stock.is_inside.get():
            return original(*args, **kwargs)
        return as_the_model_does(model, kwargs, answer)

    with lock_of(model):
        return with_patches([(vars(model), "generate", ours)], lambda: peft.generate(**arguments))
