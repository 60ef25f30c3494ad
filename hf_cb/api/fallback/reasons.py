"""Why a call must go to stock `generate`, as far as its arguments show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...inputs.images import picture_inputs
from ...model import compat
from ...model.code import package_of
from ...model.compat import Model
from ...model.ranks import needs_sync
from ..batch import PROMPT_INPUTS
from ..settings import Settings

_PEFT_INPUTS = {"adapter_names", "alora_offsets"}


def reason_for_stock(settings: Settings) -> str | None:
    model, name = settings.model, type(settings.model).__name__
    if settings.for_stock:
        return f"it sets {quoted(settings.for_stock)}"
    has_encoder = model.config.is_encoder_decoder
    if has_encoder and (obstacle := _encoder_obstacle(settings)):
        return f"{name} is an encoder-decoder model, and {obstacle}"
    if model.main_input_name != "input_ids" and not has_encoder:
        return f"{name} reads `{model.main_input_name}`, not text"
    if compat.has_own_loop(model):
        return f"{name} has a decoding loop of its own"
    if settings.stop_length is not None and settings.config.forced_eos_token_id is not None:
        return "a `MaxLengthCriteria` and `forced_eos_token_id` count to different lengths"
    extra = [name for name, value in settings.model_inputs.items() if matters(name, value, model)]
    pictures = picture_inputs(settings.model_inputs, model)
    if not has_encoder and (extra := [name for name in extra if name not in pictures]):
        return f"it has inputs other than text ({quoted(extra)})"
    return peft_routing(model)


def reason_of_pictures(settings: Settings) -> str | None:
    given = ("inputs_embeds", "position_ids")
    if names := [name for name in given if settings.model_inputs.get(name) is not None]:
        return f"it has images and {quoted(names)}"
    if settings.config.guidance_scale not in (None, 1) and compat.has_own_positions(settings.model):
        return "it has images, whose positions stock also gives to the prompt of `guidance_scale`"
    if needs_sync(settings.model, settings.synced_gpus):
        return "it has images, and all processes must run the sharded vision tower equally often"
    return None


def source_inputs(model: Model) -> set[str]:
    """What a row of an encoder-decoder model may have."""
    decoders = "input_ids", "decoder_input_ids", "decoder_attention_mask"
    return {compat.encoder_input(model), "inputs_embeds", "attention_mask", *decoders}


def _encoder_obstacle(settings: Settings) -> str | None:
    model, config = settings.model, settings.config
    given = {name for name, value in settings.model_inputs.items() if value is not None}
    if extra := given - source_inputs(model):
        return f"the call has {quoted(sorted(extra))}"
    if compat.has_own_encoding(model):
        return "it prepares its inputs in its own way"
    if config.use_cache is False:
        return "the call sets `use_cache=False`"
    if config.guidance_scale not in (None, 1):
        return "the call sets `guidance_scale`"
    return "it is sharded" if needs_sync(model, settings.synced_gpus) else None


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def matters(name: str, value: Any, model: Model) -> bool:
    """Whether a model input is more than a prompt."""
    if value is None or name in PROMPT_INPUTS or (name == "logits_to_keep" and value == 1):
        return False
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    # There, token types mark images, and processors return zeros for plain text.
    return not (is_multimodal and name.endswith("token_type_ids") and not value.any())


def peft_routing(model: Model) -> str | None:
    """PEFT hands what belongs to a row to its layers, in hooks that it makes for the call."""
    for module in model.modules():
        for hook in compat.hook_tables(module)[0].values():
            if names := _PEFT_INPUTS.intersection(getattr(hook, "keywords", ())):
                return f"it has inputs other than text ({quoted(sorted(names))})"
            if package_of(hook) == "peft" and "<locals>" in getattr(hook, "__qualname__", ""):
                return "its adapter routes each row in a hook"
    return None
