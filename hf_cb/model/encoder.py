"""The encoder of the user's model, called as stock calls it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from ..core.lazy import cached_property
from . import compat
from .host import Host
from .patches import Patch, patch_stack, undoing

T = TypeVar("T")


class Encoder:
    """The encoder on its own, with its width and its longest input."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.module: nn.Module = host.model.get_encoder()
        self.has_rebuilt_itself = False

    @cached_property
    def width(self) -> int:
        """The hidden size of its output."""
        config = getattr(self.module, "config", self.host.model.config)
        return int(getattr(config, "hidden_size", None) or config.get_text_config().hidden_size)

    @cached_property
    def max_positions(self) -> int | None:
        table = position_embedding_of(self.module)
        if not isinstance(table, nn.Embedding) or hasattr(table, compat.GROWS_TABLE):
            return None
        return table.num_embeddings - getattr(table, "offset", 0)

    def run(self, inputs: dict[str, torch.Tensor], patches: list[Patch]) -> ModelOutput:
        inputs = {name: tensor.to(self.host.device) for name, tensor in inputs.items()}
        forward = partial(self.module, **inputs, return_dict=True)
        return self.as_found(lambda: self.host.call(forward, patches))

    def as_found(self, action: Callable[[], T]) -> T:
        """Run an action, and undo any swap of layers. BigBird swaps its own when it meets a short input."""
        patch_stack().lift()
        modules = list(self.module.modules())
        children = [(table, dict(table)) for table in map(compat.children_of, modules)]
        attributes = [(table, dict(table)) for table in map(vars, modules)]

        def undo() -> None:
            if any(table != before for table, before in children):
                self.has_rebuilt_itself = True
                for table, before in attributes + children:
                    table.update(before)

        return undoing(action, undo)


def as_output(states: torch.Tensor) -> BaseModelOutput:
    output = BaseModelOutput(last_hidden_state=states)
    vars(output)["attention_mask"] = None  # an encoder that shortens its input may pass one on
    return output


def position_embedding_of(stack: nn.Module) -> nn.Module | None:
    """Find the layer that embeds positions, if it counts them on from the length of the cache."""
    layers = (module for module in stack.modules() if module is not stack)
    return next((layer for layer in layers if _takes_cache_length(type(layer).forward)), None)


@cache
def _takes_cache_length(forward: Callable[..., object]) -> bool:
    arguments = inspect.signature(forward).parameters
    return "cache_length" in arguments or "past_key_values_length" in arguments
