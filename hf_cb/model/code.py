"""This module tells the user's code from that of the libraries which make up a model.

A library's layers keep their settings in attributes, and have no effects outside the model. The
user's code may read anything and do anything, so every shortcut must allow for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType

# `transformers_modules` holds the code that comes with a checkpoint.
LIBRARIES = frozenset(
    """hf_cb torch torchao torchvision transformers transformers_modules huggingface_hub accelerate
    peft trl deepspeed bitsandbytes compressed_tensors kernels liger_kernel unsloth unsloth_zoo
    triton flash_attn causal_conv1d mamba_ssm fla einops timm numpy scipy safetensors
    typing_extensions""".split()
)


def is_users(code: object) -> bool:
    """Whether a function or a class, or anything that it wraps, comes from outside the libraries."""
    layers = (layer for layer in layers_of(code) if not isinstance(layer, partial | MethodType))
    return any(package_of(layer) not in LIBRARIES for layer in layers)


def package_of(thing: object) -> str:
    """The package that holds its code. A wrapper's `__module__` would name that of what it wraps."""
    if isinstance(thing, FunctionType):
        name = thing.__globals__.get("__name__", "")
    elif isinstance(thing, type | BuiltinFunctionType):
        name = thing.__module__
    else:
        name = getattr(thing, "__objclass__", type(thing)).__module__
    return str(name).partition(".")[0]


def layers_of(function: object) -> Iterator[object]:
    """The function, and then each one that it wraps."""
    yield function
    if isinstance(function, MethodType):
        yield from layers_of(function.__func__)
        return
    if isinstance(function, partial):
        yield from layers_of(function.func)
    if wrapped := getattr(function, "__dict__", {}).get("__wrapped__"):
        yield from layers_of(wrapped)


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code names, with those of the functions inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for one in inner for name in names_in(one))]
