"""The options and inputs that only stock can run. Each check raises a `Fallback`, and runs no pass."""

from __future__ import annotations

from ..core.fallback import Fallback
from ..inputs.model_inputs import image_inputs, is_extra, quoted, source_inputs
from ..model import compat
from ..model.code import package_of
from ..model.compat import Model
from ..model.ranks import needs_sync
from .options import switched_off
from .settings import Settings

_PEFT_INPUTS = {"adapter_names", "alora_offsets"}
ONE_BEAM, USE_CACHE = "pass `num_beams=1`", "pass `use_cache=True`"


def check_options(settings: Settings) -> None:
    """Check all that can be told before the prompts are read. A second call costs nothing."""
    if settings.is_checked:
        return
    model, config, name = settings.model, settings.config, type(settings.model).__name__
    if settings.for_stock:
        cure = f"pass {quoted(map(switched_off, settings.for_stock))}"
        raise Fallback(f"it sets {quoted(settings.for_stock)}", cure)
    if config.use_cache is not False and not config.use_cache:
        reason = f"under `use_cache={config.use_cache!r}` stock feeds its cache the whole row again"
        raise Fallback(reason, USE_CACHE, needs_batch=True)
    if model.config.is_encoder_decoder:
        _check_encoder_options(settings)
    else:
        _check_text_inputs(settings)
    if compat.has_own_loop(model):
        raise Fallback(f"{name} has a decoding loop of its own")
    if settings.keeps_hidden_states:
        _check_hidden_states(settings)
    if settings.stop_length is not None and config.forced_eos_token_id is not None:
        reason = "a `MaxLengthCriteria` and `forced_eos_token_id` count to different lengths"
        raise Fallback(reason, "pass `max_length` in place of the criterion")
    if routing := peft_routing(model):
        raise Fallback(routing)
    settings.is_checked = True


def check_beam_options(settings: Settings, own: list[str]) -> None:
    """Check that nothing follows a row, since beams change rows in every step.

    `own` names the options of the jobs themselves that would.
    """
    names = settings.watchers + ["output_hidden_states"] * settings.keeps_hidden_states + own
    if names:
        other = quoted(names)
    elif settings.stop_length is not None:
        other = "a `MaxLengthCriteria`"
    elif settings.processors_keep_state:
        other = "a logits processor that keeps state"
    else:
        return
    raise Fallback(f"it sets `num_beams` together with {other}", ONE_BEAM)


def check_image_options(settings: Settings) -> None:
    given = ("inputs_embeds", "position_ids")
    if names := [name for name in given if settings.model_inputs.get(name) is not None]:
        raise Fallback(f"it has images and {quoted(names)}", "pass the processor's output as it is")
    if settings.has_guidance and compat.has_own_positions(settings.model):
        reason = "it has images, whose positions stock also gives to the prompt of `guidance_scale`"
        raise Fallback(reason, "pass `guidance_scale=1`")
    if needs_sync(settings.model, settings.synced_gpus):
        raise Fallback(
            "it has images, and all processes must run the sharded vision tower equally often"
        )


def encoder_fallback(model: Model, reason: str, cure: str | None = None) -> Fallback:
    return Fallback(f"{type(model).__name__} is an encoder-decoder model, and {reason}", cure)


def peft_routing(model: Model) -> str | None:
    """Say how PEFT treats rows differently, if it does. It uses hooks that it makes for the call."""
    for module in model.modules():
        for hook in compat.hook_tables(module)[0].values():
            if names := _PEFT_INPUTS.intersection(getattr(hook, "keywords", ())):
                return f"it has inputs other than text ({quoted(sorted(names))})"
            if package_of(hook) == "peft" and "<locals>" in getattr(hook, "__qualname__", ""):
                return "its adapter routes each row in a hook"
    return None


def _check_text_inputs(settings: Settings) -> None:
    model, inputs = settings.model, settings.model_inputs
    if model.main_input_name != "input_ids":
        raise Fallback(f"{type(model).__name__} reads `{model.main_input_name}`, not text")
    if extra := _extra_inputs(settings, set(image_inputs(inputs, model))):
        raise Fallback(f"it has inputs other than text ({quoted(extra)})")


def _check_encoder_options(settings: Settings) -> None:
    model = settings.model
    extra = _extra_inputs(settings, source_inputs(model))
    if extra := extra + ["position_ids"] * (settings.model_inputs.get("position_ids") is not None):
        raise encoder_fallback(model, f"the call has {quoted(sorted(extra))}")
    if compat.has_own_encoding(model):
        raise encoder_fallback(model, "it prepares its inputs in its own way")
    if settings.config.use_cache is False:
        raise encoder_fallback(model, "the call sets `use_cache=False`", USE_CACHE)
    if settings.has_guidance:
        raise encoder_fallback(model, "the call sets `guidance_scale`", "pass `guidance_scale=1`")
    if needs_sync(model, settings.synced_gpus):
        raise encoder_fallback(model, "it is sharded")


def _check_hidden_states(settings: Settings) -> None:
    if settings.model.config.is_encoder_decoder or settings.config.output_hidden_states is not True:
        reason = (
            "it sets `output_hidden_states` on a model with an encoder, or for some layers only"
        )
        raise Fallback(reason, "use `capture` in its place")
    if settings.config.use_cache is False:
        reason = (
            "under `use_cache=False`, each step has the `output_hidden_states` of the whole row"
        )
        raise Fallback(reason, USE_CACHE)


def _extra_inputs(settings: Settings, known: set[str]) -> list[str]:
    inputs = settings.model_inputs.items()
    return [n for n, value in inputs if n not in known and is_extra(n, value, settings.model)]
