"""This module wraps PEFT's `generate`, for calls that have both our flag and `adapter_names`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..api.settings import read_option
from ..model import adapters
from ..model.host import lock_of
from ..model.patches import undoing

MODULE = "peft.peft_model"
CLASSES = ("PeftModel", "PeftModelForCausalLM", "PeftModelForSeq2SeqLM")


def with_checked_names(original: Callable[..., Any]) -> Callable[..., Any]:
    """Name the known adapters in the error for an unknown one, and leave none of PEFT's hooks behind."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        names, call = kwargs.get("adapter_names"), partial(original, self, *args, **kwargs)
        if names is None or read_option("strategy", self, kwargs) is None:
            return call()
        if not isinstance(names, list | tuple):
            raise ValueError(f"`adapter_names` must be a list, not a {type(names).__name__}")
        for name in names:
            adapters.check_name(self, name)
        with lock_of(self):
            return undoing(call, partial(adapters.remove_routing, self))

    return wrapper
