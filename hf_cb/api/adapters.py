"""PEFT's own `generate`, for the request interface, which holds the model inside it."""

from __future__ import annotations

import threading
from typing import Any

from torch import nn

from ..model import stock
from ..model.compat import Model
from ..model.host import lock_of
from ..model.patches import with_patches
from .call import generate
from .own_generate import as_the_model_does


def peft_model_in(wrapper: nn.Module) -> Any:
    return next((one for one in wrapper.modules() if hasattr(type(one), "get_base_model")), None)


def acts_in_generate(peft: Any) -> bool:
    """Whether its layers alone do not give its answers."""
    return peft is not None and hasattr(type(peft.base_model), "generate")


def generate_through(peft: Any, model: Model, arguments: dict[str, Any]) -> Any:
    """PEFT prepares the call, and then calls the model, where we answer, registered or not."""
    thread, original = threading.get_ident(), model.generate

    def ours(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or stock.is_inside.get():
            return original(*args, **kwargs)
        return as_the_model_does(model, kwargs, generate)

    with lock_of(model):
        return with_patches([(vars(model), "generate", ours)], lambda: peft.generate(**arguments))
