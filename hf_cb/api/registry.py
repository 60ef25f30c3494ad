"""Adds `strategy="continuous"` and `cache_implementation="trimmable_static"` to transformers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin
from transformers.generation import configuration_utils

from ..cache import TrimmableStaticCache
from ..model import compat
from ..model.compat import Model
from ..model.host import cache_argument
from .call import generate
from .settings import read_option

CACHE_NAME = "trimmable_static"
_originals: dict[str, Any] = {}


def register() -> None:
    """Make the strategy available on every model, loaded already or later. `import hf_cb` calls this."""
    if _originals:
        return
    for name, wrap in (("generate", _with_strategy), (compat.PREPARE_CACHE, _with_trimmable_cache)):
        _originals[name] = getattr(GenerationMixin, name)
        setattr(GenerationMixin, name, wrap(_originals[name]))
    GenerationMixin.hf_cb_registered = True
    configuration_utils.ALL_CACHE_IMPLEMENTATIONS += (CACHE_NAME,)


def unregister() -> None:
    """Undo `register`. `ContinuousBatchGenerator` and `TrimmableStaticCache` keep working."""
    if not _originals:
        return
    while _originals:
        setattr(GenerationMixin, *_originals.popitem())
    del GenerationMixin.hf_cb_registered
    others = tuple(
        name for name in configuration_utils.ALL_CACHE_IMPLEMENTATIONS if name != CACHE_NAME
    )
    configuration_utils.ALL_CACHE_IMPLEMENTATIONS = others


def _with_strategy(original: Callable[..., Any]) -> Callable[..., Any]:
    positional = [
        p.name
        for p in inspect.signature(original).parameters.values()
        if p.kind is not p.VAR_KEYWORD
    ][1:]

    @functools.wraps(original)
    def wrapper(self: Model, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(positional, args, strict=False))
        if read_option("strategy", self, by_position | kwargs) is None:
            kwargs.pop("strategy", None)
            return original(self, *args, **kwargs)
        return generate(self, dict(**by_position, **kwargs))

    return wrapper


def _with_trimmable_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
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
