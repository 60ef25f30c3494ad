"""The patches that add `strategy="continuous"` and the cache "trimmable_static" to transformers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from transformers import GenerationMixin
from transformers.generation import configuration_utils

from ..api.call import generate
from ..api.own_generate import KEYWORD
from ..api.settings import read_option
from ..cache import TrimmableStaticCache
from ..model import adapters, compat, stock
from ..model.compat import Model
from ..model.host import cache_argument, lock_of
from ..model.patches import undoing, with_patches
from . import pipeline, speech, speech_rows
from .imports import WhenImported
from .speech_pipeline import ClipsAhead

CACHE_NAME = "trimmable_static"
Method = Callable[..., Any]
_PIPELINES = [
    ("text_generation", "TextGenerationPipeline", pipeline.ReadAhead),
    ("image_text_to_text", "ImageTextToTextPipeline", pipeline.ImagesAhead),
    ("automatic_speech_recognition", "AutomaticSpeechRecognitionPipeline", ClipsAhead),
]
_undo: list[Callable[[], object]] = []


def register() -> None:
    """Make the strategy available on every model, loaded already or later. `import hf_cb` calls this."""
    if _undo:
        return
    stock.beneath.append(GenerationMixin.generate)
    _undo.append(stock.beneath.clear)
    _wrap(GenerationMixin, "generate", _with_strategy)
    _wrap(GenerationMixin, compat.PREPARE_CACHE, _with_trimmable_cache)
    _undo.append(pipeline.wrapped_generates.clear)
    _undo.append(WhenImported(speech.MODULE, _wrap_speech).cancel)
    _undo.append(WhenImported("peft.peft_model", _wrap_peft).cancel)
    for module, name, reader in _PIPELINES:
        wrap = functools.partial(_wrap_pipeline, name, reader)
        _undo.append(WhenImported(f"transformers.pipelines.{module}", wrap).cancel)
    configuration_utils.ALL_CACHE_IMPLEMENTATIONS += (CACHE_NAME,)


def unregister() -> None:
    """Undo `register`. `ContinuousBatchGenerator` and `TrimmableStaticCache` keep working."""
    while _undo:
        _undo.pop()()
    others = tuple(
        name for name in configuration_utils.ALL_CACHE_IMPLEMENTATIONS if name != CACHE_NAME
    )
    configuration_utils.ALL_CACHE_IMPLEMENTATIONS = others


def _wrap(owner: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """Wrap a method. If another library wraps ours in turn, undoing leaves ours in place, idle."""
    original, is_inherited = getattr(owner, name), name not in vars(owner)
    current, found = wrap(original), inspect.getattr_static(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return current(*args, **kwargs)

    ours = staticmethod(wrapper) if isinstance(found, staticmethod) else wrapper

    def undo() -> None:
        nonlocal current
        current = original
        if vars(owner).get(name) is ours:
            delattr(owner, name) if is_inherited else setattr(owner, name, found)

    setattr(owner, name, ours)
    _undo.append(undo)


def _with_strategy(original: Method, is_speech: bool = False) -> Method:
    positional = [
        p.name
        for p in inspect.signature(original).parameters.values()
        if p.kind is not p.VAR_KEYWORD
    ][1:]

    def wrapper(self: Model, *args: Any, **kwargs: Any) -> Any:
        ahead = kwargs.pop(KEYWORD, None)
        by_position = dict(zip(positional, args, strict=False))
        if "strategy" in kwargs and kwargs["strategy"] is None:
            del kwargs["strategy"]
            return stock.as_stock(original, self, *args, **kwargs)
        is_asked = read_option("strategy", self, by_position | kwargs) is not None
        if not is_asked or ("strategy" not in kwargs and stock.is_inside.get()):
            return original(self, *args, **kwargs)
        arguments = dict(**by_position, **kwargs)
        answer = ahead.answer if ahead is not None else generate
        if is_speech and not isinstance(ahead, ClipsAhead):
            return speech.transcribe(original, self, arguments, answer)
        return answer(self, arguments)

    return wrapper


def _wrap_speech(module: ModuleType) -> None:
    kind = getattr(module, speech.CLASS)
    _wrap(kind, "generate", functools.partial(_with_strategy, is_speech=True))
    _wrap(kind, "detect_language", speech.in_small_batches)
    _wrap(kind, compat.PREPARE_PROMPTS, speech_rows.with_own_prompts)
    _wrap(kind, "generate_with_fallback", speech_rows.with_own_retries)
    _wrap(kind, compat.NEEDS_RETRY, speech_rows.noting_retries)
    pipeline.wrapped_generates.append(kind.generate)


def _wrap_peft(module: ModuleType) -> None:
    for name in ("PeftModel", "PeftModelForCausalLM", "PeftModelForSeq2SeqLM"):
        _wrap(getattr(module, name), "generate", _with_checked_names)


def _with_checked_names(original: Method) -> Method:
    """Name the known adapters in the error for an unknown one, and leave none of PEFT's hooks behind."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = kwargs.get("adapter_names")
        call = functools.partial(original, self, *args, **kwargs)
        if names is None or read_option("strategy", self, kwargs) is None:
            return call()
        if not isinstance(names, list | tuple):
            raise ValueError(f"`adapter_names` must be a list, not a {type(names).__name__}")
        for name in names:
            adapters.check_name(self, name)
        with lock_of(self):
            call = functools.partial(with_patches, adapters.passing_names(self, names), call)
            return undoing(call, functools.partial(adapters.remove_routing, self))

    return wrapper


def _wrap_pipeline(name: str, reader: type[pipeline.ReadAhead], module: ModuleType) -> None:
    kind = getattr(module, name)

    def with_read_ahead(original: Method) -> Method:
        def wrapper(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            results = original(self, inputs, *args, **kwargs)
            pipeline.read_ahead(self, kind, inputs, results, reader)
            return results

        return wrapper

    _wrap(kind, "get_iterator", with_read_ahead)


def _with_trimmable_cache(original: Method) -> Method:
    signature = inspect.signature(original)

    def wrapper(
        self: Model, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = original(self, generation_config, model_kwargs, *args, **kwargs)
        name = cache_argument(self) if generation_config.cache_implementation == CACHE_NAME else ""
        if model_kwargs.get(name) is not None:  # stock has made its default cache, so one is wanted
            if self.config.is_encoder_decoder:
                raise ValueError(f"cache_implementation={CACHE_NAME!r} needs a decoder-only model")
            given = signature.bind(self, generation_config, model_kwargs, *args, **kwargs).arguments
            # Speculative decoding writes its guesses beyond the last token that it keeps.
            guesses = generation_config.prompt_lookup_num_tokens or 0
            model_kwargs[name] = TrimmableStaticCache(
                self.config, given["max_cache_length"] + guesses
            )
        return result

    return wrapper
