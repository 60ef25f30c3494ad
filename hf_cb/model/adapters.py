"""A model's PEFT adapters, and switches between them that leave no lasting change."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable
from inspect import ismethod
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.variant import BASE
from . import compat
from .code import is_users, linear_is_patched, package_of
from .patches import Patch

# The LoRA layers that compute `base_layer(x) + lora_B(lora_A(x)) * scaling`.
_LINEAR = ("Linear", "Linear4bit", "Linear8bitLt", "TorchaoLoraLinear")
_WRAPPERS = ("ModulesToSaveWrapper", "TrainableTokensWrapper")


class Factors(NamedTuple):
    """One LoRA adapter's weights in one linear layer."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]
    scale: float


class Routing(NamedTuple):
    """The `adapter_names` that PEFT's `generate` passes on through a hook on each layer."""

    names: list[str]
    without_hooks: list[Patch]


def names_of(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", None) or ())


def check_name(model: nn.Module, name: object) -> None:
    known = names_of(model)
    if not known:
        raise ValueError(f"there is no adapter {name!r}: the model has no PEFT adapters")
    if not isinstance(name, str) or name not in (*known, BASE):
        listed = ", ".join(map(repr, known))
        raise ValueError(
            f"there is no adapter {name!r}; the model has {listed}, and {BASE!r} stands for none"
        )


def check_switchable(model: Any, layers: Collection[Any], names: Iterable[str]) -> None:
    """Raise unless `activating` gives what PEFT's `set_adapter` would."""
    merged = {name for layer in layers for name in vars(layer).get("merged_adapters", ())}
    for name in names:
        if others := merged - {name}:
            raise ValueError(
                f"the adapter {min(others)!r} is merged into the weights, so no row can choose "
                "another; call unmerge_adapter()"
            )
        if name != BASE and not (
            any(name in _adapters_in(layer) for layer in layers)
            and acts_in_layers(model.peft_config[name])
        ):
            raise ValueError(
                f"the adapter {name!r} acts outside the model's layers, so a row cannot choose it; "
                "call set_adapter()"
            )


def acts_in_layers(config: Any) -> bool:
    """Tell whether an adapter needs nothing of PEFT's own `generate`, as virtual tokens do."""
    return not (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def _adapters_in(layer: Any) -> set[str]:
    if _is_wrapper(layer):
        return set(getattr(layer, compat.WRAPPED_ADAPTERS))
    return {key for name in layer.adapter_layer_names for key in getattr(layer, name, ())}


def is_layer(module: nn.Module) -> bool:
    """Tell whether it is one of PEFT's layers, which choose among adapters by their names."""
    return compat.ACTIVE_ADAPTER in vars(module) or hasattr(type(module), "adapter_layer_names")


def _is_wrapper(layer: nn.Module) -> bool:
    return any(kind.__name__ == "AuxiliaryTrainingWrapper" for kind in type(layer).__mro__)


def outermost_layers(model: nn.Module) -> dict[str, Any]:
    """Find, by their names, the adapter layers that lie inside no other."""
    found: dict[nn.Module, str] = {}
    pending = [("", model)] if names_of(model) else []
    while pending:
        name, module = pending.pop()
        if is_layer(module):
            found.setdefault(module, name)
        else:
            children = module.named_children()
            pending += reversed([(f"{name}.{n}".lstrip("."), one) for n, one in children])
    return {name: layer for layer, name in found.items()}


def activating(layers: Iterable[nn.Module], name: str) -> list[Patch]:
    """Make these adapter layers, and those inside them, use just this adapter."""
    patches: list[Patch] = []
    for layer in (inner for outer in layers for inner in outer.modules() if is_layer(inner)):
        is_off = name == BASE or (_is_wrapper(layer) and name not in _adapters_in(layer))
        patches += [
            (vars(layer), compat.ACTIVE_ADAPTER, [] if is_off else [name]),
            (vars(layer), compat.DISABLED, is_off),
        ]
        # Shadow runs a network of its own, from hooks that ask their object for the adapter.
        tuners = (vars(hook.__self__) for hook in compat.hooks_of(layer) if ismethod(hook))
        patches += ((one, "active_adapter", name) for one in tuners if "active_adapter" in one)
    return patches


def acts_on_each_token(layer: Any) -> bool:
    """Tell whether it is known to be tokenwise under all its adapters. The probe has seen only one."""
    kind = type(layer)
    if package_of(kind) != "peft" or is_users(kind.forward) or "forward" in vars(layer):
        return False
    if kind.__name__ in _WRAPPERS:
        saved = compat.children_of(layer).get("modules_to_save", {})
        return all(map(_is_plain_copy, [layer.original_module, *saved.values()]))
    if not kind.__module__.startswith("peft.tuners.lora."):
        return False
    variants = (type(variant).__name__ for variant in layer.lora_variant.values())
    is_plain = kind.__name__ in (*_LINEAR, "Embedding")
    return is_plain and all(name.startswith("Dora") for name in variants)


def _is_plain_copy(module: nn.Module) -> bool:
    if is_layer(module):  # a later adapter has targeted it
        return acts_on_each_token(module)
    return not (compat.children_of(module) or is_users(type(module).forward))


def factors_of(layer: Any, names: Iterable[str | None]) -> list[Factors | None] | None:
    """Read what each of these adapters adds to a layer's result. None names the active one.

    The result is None if that is more than a product with two plain matrices.
    """
    if type(layer).__name__ not in _LINEAR or layer.lora_variant or layer.merged:
        return None
    enabled = () if layer.disable_adapters else layer.active_adapters
    active = [name for name in enabled if name in layer.lora_A]
    parts = [*layer.lora_A.values(), *layer.lora_B.values()]
    if len(active) > 1 or not all(map(_is_bare_matrix, parts)):
        return None
    if linear_is_patched() or any(compat.hook_tables(None)):
        return None
    if any(map(any, map(compat.hook_tables, layer.lora_dropout.values()))):
        return None
    if len({part.weight.dtype for part in parts}) != 1:
        return None
    own = (next(iter(active), BASE) if name is None else name for name in names)
    return [
        Factors(layer.lora_A[name].weight, layer.lora_B[name].weight, float(layer.scaling[name]))
        if name in layer.lora_A
        else None
        for name in own
    ]


def _is_bare_matrix(part: Any) -> bool:
    if type(part) is not nn.Linear or part.bias is not None or "forward" in vars(part):
        return False
    return type(part.weight) is nn.Parameter and not any(compat.hook_tables(part))


def passing_names(model: Any, names: Iterable[str]) -> list[Patch]:
    """Make a PEFT model hand `adapter_names` on to `generate`, unless it can route the rows itself.

    It would drop them in silence, for most methods and while its adapters are disabled.
    """
    layers = outermost_layers(model).values()
    has_hooks = hasattr(model.base_model, compat.ROUTES_ROWS) and model.has_active_enabled_adapter
    if has_hooks and all(map(_can_route, layers)):
        return []
    check_switchable(model, layers, dict.fromkeys([*names, model.active_adapter]))
    dropped = model.special_peft_forward_args - {"adapter_names"}
    return [(vars(model), "special_peft_forward_args", dropped)]


def _can_route(layer: Any) -> bool:
    if _is_wrapper(layer):
        return isinstance(layer.original_module, nn.Linear | nn.Embedding)
    return not any(vars(layer).get("use_dora", {}).values())


def routing_of(model: nn.Module) -> Routing | None:
    """Read the `adapter_names` of the call of PEFT's `generate` that is under way, if it has any."""
    names: list[str] = []
    patches: list[Patch] = []
    for module in compat.modules_of(model) if names_of(model) else ():
        hooks = compat.hook_tables(module)[0]
        if own := hooks and [key for key, hook in hooks.items() if _routes(hook)]:
            names = list(hooks[own[-1]].keywords["adapter_names"])
            others = OrderedDict((key, hook) for key, hook in hooks.items() if key not in own)
            patches.append((vars(module), compat.PRE_HOOKS, others))
    return Routing(names, patches) if patches else None


def remove_routing(model: nn.Module) -> None:
    """Remove the hooks that PEFT leaves behind if `generate` raises. They would route the next call."""
    for hooks in filter(None, (compat.hook_tables(one)[0] for one in compat.modules_of(model))):
        for key in [key for key, hook in hooks.items() if _routes(hook)]:
            del hooks[key]


def _routes(hook: object) -> bool:
    keywords = getattr(hook, "keywords", ())
    return "adapter_names" in keywords and package_of(getattr(hook, "func", None)) == "peft"
