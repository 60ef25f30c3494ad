"""These functions say why a call must go to stock `generate`, as far as its arguments show."""

from __future__ import annotations

from ...core.fallback import Fallback
from ...engine import Engine
from ...inputs.model_inputs import image_inputs, is_extra, quoted, source_inputs
from ...model import compat
from ...model.code import package_of
from ...model.compat import Model
from ...model.ranks import needs_sync
from ..options import switched_off
from ..settings import Settings

_PEFT_INPUTS = {"adapter_names", "alora_offsets"}


def fallback_for_options(settings: Settings, judges_beams: bool = True) -> Fallback | None:
    """Say why only stock can run this model with these options, if that is so."""
    model, name = settings.model, type(settings.model).__name__
    if settings.for_stock:
        cure = f"pass {quoted(map(switched_off, settings.for_stock))}"
        return Fallback(f"it sets {quoted(settings.for_stock)}", cure)
    if judges_beams and (fallback := fallback_for_beam_options(settings)):
        return fallback
    has_encoder = model.config.is_encoder_decoder
    if has_encoder and (own := _fallback_for_encoder(settings)):
        return Fallback(f"{name} is an encoder-decoder model, and {own.reason}", own.cure)
    if model.main_input_name != "input_ids" and not has_encoder:
        return Fallback(f"{name} reads `{model.main_input_name}`, not text")
    if compat.has_own_loop(model):
        return Fallback(f"{name} has a decoding loop of its own")
    if settings.keeps_hidden_states and (
        has_encoder or settings.config.output_hidden_states is not True
    ):
        reason = (
            "it sets `output_hidden_states` on a model with an encoder, or for some layers only"
        )
        return Fallback(reason, "use `capture` in its place")
    if settings.stop_length is not None and settings.config.forced_eos_token_id is not None:
        reason = "a `MaxLengthCriteria` and `forced_eos_token_id` count to different lengths"
        return Fallback(reason, "pass `max_length` in place of the criterion")
    extra = [name for name, value in settings.model_inputs.items() if is_extra(name, value, model)]
    images = image_inputs(settings.model_inputs, model)
    if not has_encoder and (extra := [name for name in extra if name not in images]):
        return Fallback(f"it has inputs other than text ({quoted(extra)})")
    return Fallback(routing) if (routing := peft_routing(model)) else None


def fallback_for_beam_options(settings: Settings) -> Fallback | None:
    """Say which option cannot go with our beams, if the call has both."""
    if settings.has_beams and (obstacle := _obstacle_to_beams(settings)):
        return Fallback(f"it sets `num_beams` together with {obstacle}", "pass `num_beams=1`")
    return None


def _obstacle_to_beams(settings: Settings) -> str | None:
    """Beams change rows in every step, so nothing may follow a row."""
    names = settings.callbacks.with_state() + ["streamer"] * (settings.streamer is not None)
    names += ["output_hidden_states"] * settings.keeps_hidden_states
    if names := names + ["capture"] * bool(settings.variants["capture"]):
        return quoted(names)
    if settings.stop_length is not None:
        return "a `MaxLengthCriteria`"
    return "a logits processor that keeps state" if settings.processors_keep_state else None


def fallback_for_beams(engine: Engine) -> Fallback | None:
    """Say why the model's beams cannot run side by side, if they cannot."""
    if not engine.choice.kind.refills:
        return Fallback(f"it sets `num_beams`, and {engine.choice.why_not_faster}")
    if engine.host.rope.refill_length:
        return Fallback(
            "it sets `num_beams`, and the model drops its cache at one length", "pass `num_beams=1`"
        )
    return None


def fallback_for_images(settings: Settings) -> Fallback | None:
    """Say why only stock can run images with these options, if that is so."""
    given = ("inputs_embeds", "position_ids")
    if names := [name for name in given if settings.model_inputs.get(name) is not None]:
        cure = "pass the processor's output as it is"
        return Fallback(f"it has images and {quoted(names)}", cure)
    if settings.config.guidance_scale not in (None, 1) and compat.has_own_positions(settings.model):
        reason = "it has images, whose positions stock also gives to the prompt of `guidance_scale`"
        return Fallback(reason, "pass `guidance_scale=1`")
    if needs_sync(settings.model, settings.synced_gpus):
        return Fallback(
            "it has images, and all processes must run the sharded vision tower equally often"
        )
    return None


def fallback_for_variants(settings: Settings) -> Fallback | None:
    """Say why adapters, steering and captures cannot go with these options, if that is so."""
    if settings.config.guidance_scale not in (None, 1):
        return Fallback("`guidance_scale` runs passes of its own", "pass `guidance_scale=1`")
    return None


def _fallback_for_encoder(settings: Settings) -> Fallback | None:
    model, config = settings.model, settings.config
    given = {name for name, value in settings.model_inputs.items() if value is not None}
    if extra := given - source_inputs(model):
        return Fallback(f"the call has {quoted(sorted(extra))}")
    if compat.has_own_encoding(model):
        return Fallback("it prepares its inputs in its own way")
    if config.use_cache is False:
        return Fallback("the call sets `use_cache=False`", "pass `use_cache=True`")
    if config.guidance_scale not in (None, 1):
        return Fallback("the call sets `guidance_scale`", "pass `guidance_scale=1`")
    return Fallback("it is sharded") if needs_sync(model, settings.synced_gpus) else None


def peft_routing(model: Model) -> str | None:
    """Say how PEFT treats rows differently, if it does. It uses hooks that it makes for the call."""
    for module in model.modules():
        for hook in compat.hook_tables(module)[0].values():
            if names := _PEFT_INPUTS.intersection(getattr(hook, "keywords", ())):
                return f"it has inputs other than text ({quoted(sorted(names))})"
            if package_of(hook) == "peft" and "<locals>" in getattr(hook, "__qualname__", ""):
                return "its adapter routes each row in a hook"
    return None
