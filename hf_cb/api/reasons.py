"""Why a call must go to stock `generate`, as far as its arguments show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..model import compat
from ..model.compat import Model
from .batch import PROMPT_INPUTS
from .settings import Settings

_PEFT_INPUTS = {"adapter_names", "alora_offsets"}
_FRAMEWORKS = ("torch", "transformers", "accelerate", "deepspeed")


def reason_for_stock(settings: Settings) -> str | None:
    model, name = settings.model, type(settings.model).__name__
    if settings.for_stock:
        return f"it sets {quoted(settings.for_stock)}"
    if model.config.is_encoder_decoder:
        return f"{name} is an encoder-decoder model"
    if model.main_input_name != "input_ids":
        return f"{name} reads `{model.main_input_name}`, not text"
    if compat.has_own_loop(model):
        return f"{name} has a decoding loop of its own"
    if settings.stop_length is not None and settings.config.forced_eos_token_id is not None:
        return "a `MaxLengthCriteria` and `forced_eos_token_id` count to different lengths"
    extra = [name for name, value in settings.model_inputs.items() if matters(name, value, model)]
    extra += _peft_inputs_by_row(model)
    return f"it has inputs other than text ({quoted(extra)})" if extra else None


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def matters(name: str, value: Any, model: Model) -> bool:
    """Whether a model input is more than a prompt."""
    if value is None or name in PROMPT_INPUTS or (name == "logits_to_keep" and value == 1):
        return False
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    # There, token types mark images, and processors return zeros for plain text.
    return not (is_multimodal and name.endswith("token_type_ids") and not value.any())


def users_hooks(modules: Iterable[nn.Module]) -> list[str]:
    """The names of the forward hooks, on these modules or on all, that are not a framework's."""
    tables = [compat.global_hooks(), *map(compat.hooks_of, modules)]
    hooks = [getattr(hook, "func", hook) for table in tables for hook in table.values()]
    return [
        getattr(hook, "__qualname__", type(hook).__name__)
        for hook in hooks
        if str(getattr(hook, "__module__", "")).partition(".")[0] not in _FRAMEWORKS
    ]


def _peft_inputs_by_row(model: Model) -> list[str]:
    """PEFT takes these out of the call and hands them to its layers in hooks, which index them by row."""
    hooks = (hook for module in model.modules() for hook in compat.hooks_of(module).values())
    return sorted({name for hook in hooks for name in getattr(hook, "keywords", ())} & _PEFT_INPUTS)
