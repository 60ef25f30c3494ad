"""The user's model, borrowed. Every forward pass goes through here, and leaves the model as it was."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import GenerationMixin

from . import compat
from .compat import Model
from .patches import Patch, applied, owner
from .ranks import Ranks
from .rope import LengthDependentRope

# By config, not by model: the attention implementation is set there, and two models may share one.
_locks: dict[int, Any] = {}
_stance_lock = threading.RLock()  # torch.compile's stance belongs to the whole process


def lock_of(model: Model) -> Any:
    key = id(model.config)
    if key not in _locks:
        weakref.finalize(model.config, _locks.pop, key, None)
    return _locks.setdefault(key, threading.RLock())


def cache_argument(model: Model) -> str:
    """Its name depends on the model and on the version of transformers. Empty if there is none."""
    arguments = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in arguments), "")


class Host:
    def __init__(self, model: Model, synced: bool = False) -> None:
        self.model = model
        self.modules: list[torch.nn.Module] = list(model.modules())
        self.text_config = model.config.get_text_config(decoder=True)
        self.device = _input_device(model)
        self.lock = lock_of(model)
        self.arguments = set(inspect.signature(type(model).forward).parameters)
        self.arguments |= {"position_ids"} & set(inspect.signature(model.get_decoder().forward).parameters)
        self.cache_argument = cache_argument(model)
        self.ranks = Ranks(self.device) if synced else None
        with self.lock:
            self.rope = LengthDependentRope(model, self.modules)
            self._is_compiled = any(map(compat.is_compiled, self.modules))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Ours alone, without gradients, and in eval mode, which also turns gradient checkpointing off."""
        with self.lock, torch.no_grad(), applied([(vars(m), "training", False) for m in self.modules if m.training]):
            yield

    def forward(self, patches: list[Patch], horizons: list[int] | None = None, **inputs: Any) -> Any:
        """One pass, with those of our `inputs` that the model takes. For `horizons`, see `LengthDependentRope`."""
        for optional in ("position_ids", "logits_to_keep", "attention_mask"):
            if optional not in self.arguments:
                inputs.pop(optional, None)
        inputs[self.cache_argument] = inputs.pop("cache")
        return self.call(lambda: self.model(**inputs, use_cache=True, return_dict=True), patches, horizons)

    def call(self, forward: Callable[[], Any], patches: list[Patch], horizons: list[int] | None = None) -> Any:
        if self.ranks:
            self.ranks.announce_pass()
        eager = _uncompiled() if self._is_compiled else nullcontext()
        with eager, applied([*patches, *self.rope.patches(horizons), (vars(owner), "active", True)]):
            return forward()

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device="cpu").to(self.device, non_blocking=True)

    def wait_for_ranks(self) -> None:
        """Run idle passes until every process is done: a sharded model needs all of them in each pass."""
        if self.ranks:
            with self.borrowed():
                while self.ranks.others_are_busy():
                    self.model(input_ids=self.tensor([[0]]), use_cache=False)


def _input_device(model: Model) -> torch.device:
    """With offloading, weights are on "meta" or the CPU, and accelerate's hooks know where the work is done."""
    for module in (model, model.get_input_embeddings()):
        if device := compat.execution_device(module):
            return device
    return torch.device("cpu") if model.device.type == "meta" and hasattr(model, "hf_device_map") else model.device


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Run the user's compiled modules eagerly: our shapes change with every step, and each would recompile them."""
    with _stance_lock, torch.compiler.set_stance("force_eager"):
        yield


def unwrap(model: Any) -> Model:
    """The transformers model inside torch.compile, DDP or PEFT. Adapters stay active: they live in its layers."""
    while not isinstance(model, GenerationMixin):
        if (inner := compat.inside_compiled(model)) is not None:
            model = inner
        elif isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif hasattr(model, "get_base_model"):
            config = model.active_peft_config
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError("this adapter acts in PEFT's own generate; call model.generate(strategy='continuous')")
            model = model.get_base_model()
        else:
            raise ValueError(f"`model` must be a transformers model that can generate, not a {type(model).__name__}")
    return model
