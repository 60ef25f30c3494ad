"""What the probe's verdict depends on: briefly, for one model in one process; fully, for the disk."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType

import torch
import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import compat
from .hooks.foreign import LIBRARIES, is_foreign, layers_of, package_of
from .host import Host

WINDOW_FIELDS = ("sliding_window", "attention_chunk_size", "layer_types")  # they decide the pools
_PLAIN = (bool, int, float, str, type(None))


def fingerprint(host: Host) -> int:
    """By code, not by object: a trainer wraps and hooks its model anew around every call."""
    parts: list[object] = list(_settings(host))
    for module in host.modules:
        parts += type(module), type(module).forward, compat.execution_device(module)
        parts += _codes(_own_functions(module))
    return hash(tuple(parts))


def description(host: Host) -> str | None:
    """None if that cannot be told from outside: the model runs the user's code, or is sharded."""
    classes = dict.fromkeys(base for module in host.modules for base in type(module).__mro__)
    sources = dict.fromkeys(sys.modules.get(kind.__module__) for kind in classes)
    functions: list[object] = [f for module in host.modules for f in _own_functions(module)]
    functions += [ALL_ATTENTION_FUNCTIONS.get(compat.attention_name(host.text_config))]
    for holder in (*classes, *filter(None, sources)):  # a monkeypatch shows in these
        functions += [value for value in vars(holder).values() if isinstance(value, FunctionType)]
    layers = [layer for function in functions if function for layer in layers_of(function)]
    authors = {package_of(x) for x in (*classes, *layers) if isinstance(x, type | FunctionType)}
    if host.ranks or host.hooks.find.helpers or not all(map(_is_installed, authors)):
        return None
    codes = _codes(layers)
    parts: list[object] = [_installation(), *_settings(host), *classes, vars(host.model.config)]
    parts += [vars(host.text_config), *(f"{c.co_name}:{c.co_firstlineno}" for c in codes)]
    parts += map(_stamp, dict.fromkeys(code.co_filename for code in codes))
    for module in host.modules:
        fields = ((k, v) for k, v in vars(module).items() if type(v) in _PLAIN and k[0] != "_")
        parts += type(module).__name__, compat.execution_device(module), *fields
    weights = list(host.model.parameters())
    parts += [(type(w).__name__, *w.shape, w.dtype, w.device) for w in weights]
    # The probe compares logits, and sees less of a model with degenerate weights.
    matrices = [w for w in weights if type(w) is nn.Parameter and w.ndim == 2 and not w.is_meta]
    parts += [w[-1:, :4].tolist() for w in matrices[:: len(matrices) // 16 + 1]]
    return repr(parts)


def _settings(host: Host) -> Iterator[object]:
    model, kind = host.model, host.device.type
    yield from (model.dtype, host.device, compat.attention_name(host.text_config))
    yield torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    yield kind == "cuda" and torch.backends.cuda.matmul.fp32_precision
    yield from (str(getattr(host.text_config, name, None)) for name in WINDOW_FIELDS)
    # PEFT adds virtual tokens there.
    preparer = getattr(model.prepare_inputs_for_generation, "__self__", model)
    yield from (type(preparer), str(getattr(preparer, "active_adapter", "")))


def _own_functions(module: nn.Module) -> list[object]:
    """What runs in the probe besides its class. Foreign hooks do not; transformers' change nothing."""
    found: list[object] = []
    if forward := vars(module).get("forward"):
        is_own = getattr(forward, "__func__", None) is type(module).forward
        found += [] if is_own else [forward]
    if any(compat.hook_tables(module)):
        hooks = compat.hooks_of(module).values()
        found += [h for h in hooks if not is_foreign(h) and package_of(h) != "transformers"]
    return found


def _codes(functions: list[object]) -> list[CodeType]:
    layers = (layer for function in functions for layer in layers_of(function))
    return list(dict.fromkeys(x.__code__ for x in layers if isinstance(x, FunctionType)))


def _is_installed(package: str) -> bool:
    """Or a checkpoint's own code. The user's may read anything, and act otherwise next time."""
    if package in LIBRARIES or package in sys.stdlib_module_names:
        return True
    place = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "transformers_modules" or "site-packages" in place or "dist-packages" in place


@cache
def _installation() -> list[object]:
    """Our own source, and the files of transformers that every model uses."""
    ours = Path(__file__).parents[1].rglob("*.py")
    theirs = map(Path(transformers.__file__).with_name, ("cache_utils.py", "masking_utils.py"))
    versions = [sys.version, torch.__version__, transformers.__version__]
    return [*versions, *map(_stamp, sorted([*ours, *theirs]))]


def _stamp(path: str | Path) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:  # generated or frozen code
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns
