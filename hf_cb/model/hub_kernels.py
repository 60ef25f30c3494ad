"""The Hub kernels that transformers puts into a model as it loads it onto a GPU.

Each stands for the code of its layer's class, but its launches cannot be traced. So a borrowed model
runs the class's code. A kernel that is not of transformers' own mapping is the user's code, and stays.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from types import MethodType

from torch import nn
from transformers.integrations import hub_kernels

from . import compat
from .code import package_of
from .patches import ABSENT, Patch

_BUILD_NAME = re.compile(r"_\w+_(cpu|cuda|rocm|xpu)_[0-9a-z]{7,}")


def without_hub_kernels(holders: Iterable[nn.Module]) -> list[Patch]:
    """Make the patches that leave these modules as they would be on a device without kernels."""
    patches: list[Patch] = []
    known: dict[object, bool] = {}  # layers of one class mostly have one kernel
    for module in (one for one in holders if compat.KERNEL_REPO in vars(one)):
        attributes, name = vars(module), compat.forward_name(module)
        function = getattr(attributes.get(name), "__func__", None)
        key = type(module), id(attributes[compat.KERNEL_REPO]), function
        if key not in known:
            known[key] = has_hub_kernel(module)
        if known[key]:
            own = ABSENT if name == "forward" else MethodType(type(module).forward, module)
            patches += (attributes, name, own), (attributes, compat.KERNEL_REPO, ABSENT)
    return patches


def has_hub_kernel(module: nn.Module) -> bool:
    """Tell whether its forward is a kernel that transformers lists for its class."""
    repo = vars(module).get(compat.KERNEL_REPO)
    forward = vars(module).get(compat.forward_name(module))
    if repo is None or not isinstance(forward, MethodType) or not _is_built(forward.__func__):
        return False
    name = getattr(module, "kernel_layer_name", None)
    by_device = hub_kernels.get_kernel_mapping_transformers().get(name, {}).values()
    return any(repo in one.values() if isinstance(one, dict) else repo == one for one in by_device)


def _is_built(function: object) -> bool:
    """Tell a kernel from a function that the user has since put in its place."""
    package = package_of(function)
    if _BUILD_NAME.fullmatch(package):
        return True
    loaded = sys.modules["kernels"].get_loaded_kernels()
    return any(one.module.__name__ == package for one in loaded)
