"""The borrowed model. Every forward pass goes through its `Host`, which leaves it as it was."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import GenerationMixin
from transformers.utils import ModelOutput

from ..cache.memory import upload
from ..core.fallback import Fallback
from ..core.lazy import cached_property
from . import compat
from .adapters import acts_in_layers
from .compat import Model
from .hooks import with_stand_ins
from .hub_kernels import without_hub_kernels
from .identity import Identity
from .limits import input_vocabulary
from .modes import in_eval_mode
from .patches import ABSENT, Patch, owner, patch_stack, undoing
from .ranks import Ranks
from .rope import LengthDependentRope

# By config, not by model: the attention implementation is set there, and two models may share one.
_locks: dict[int, threading.RLock] = {}
_STANCE = 0  # the lock of torch.compile's stance, which belongs to the whole process

if hasattr(os, "register_at_fork"):  # a thread that held a lock is gone in the child
    os.register_at_fork(after_in_child=_locks.clear)

T = TypeVar("T")


class ChangedByTrial(Fallback):
    """A change to the model, or to its own variables, that the user's code made in a pass of ours."""


def lock_of(model: Model) -> threading.RLock:
    key = id(model.config)
    if key not in _locks:
        weakref.finalize(model.config, _locks.pop, key, None)
        _locks.setdefault(key, threading.RLock())
    return _locks[key]


def cache_argument(model: Model) -> str:
    """Name the argument by which the model's `forward` takes a cache. It is empty if there is none."""
    arguments = inspect.signature(type(model).forward).parameters
    names = "cache", "past_key_values", "cache_params"
    return next((name for name in names if name in arguments), "")


class Host:
    """What one run knows of the user's model, and its one way to call it."""

    def __init__(self, model: Model, synced: bool = False) -> None:
        """Read the model's layers. With `synced`, each pass waits for the other processes that share the model."""
        self.model = model
        self.is_undisturbed = True  # no code of the user's runs between passes, so nothing changes
        self.is_borrowed = False
        self.hub_kernels: list[Patch] = []  # while it is borrowed, these put them back for a pass
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self._evaluating: tuple[list[torch.nn.Module], list[Patch]] = [], []
        self._look_at_layers()
        self.ranks = Ranks(self.device) if synced else None

    def _look_at_layers(self) -> None:
        model = self.model
        self._modules: list[torch.nn.Module] = compat.modules_of(model)
        self.text_config = model.config.get_text_config(decoder=True)
        self.device = _input_device(model)
        self.arguments = set(inspect.signature(type(model).forward).parameters)
        if "position_ids" in inspect.signature(model.get_decoder().forward).parameters:
            self.arguments.add("position_ids")
        self.cache_argument = cache_argument(model)
        # A model with several axes of positions leaves those of its last batch there.
        self._no_deltas: list[Patch] = [
            (vars(one), "rope_deltas", None) for one in self._modules if "rope_deltas" in vars(one)
        ]
        self._kernelised = compat.kernel_holders(self._modules)
        with lock_of(model):
            self.rope = LengthDependentRope(model, self.modules)
            self._is_compiled = any(map(compat.is_compiled, self.modules))

    @property
    def modules(self) -> list[torch.nn.Module]:
        """All modules of the model, without the patches of the last pass."""
        patch_stack().lift()
        return self._modules

    @cached_property
    def identity(self) -> Identity:
        """The model as it was when this was first asked for, or last refreshed."""
        return self.borrow(lambda: Identity(self.model, self.device, not self.is_undisturbed))

    def refreshed_identity(self) -> Identity:
        """Read the model again, if it may have changed. Call it while the model is borrowed."""
        if not self.identity.is_current():
            self._look_at_layers()
            self._prepare_modules()  # there may be new ones, or a new mode
            for name in ("vocabulary", "weights", "is_spread", "max_positions"):
                vars(self).pop(name, None)
            self.identity = Identity(self.model, self.device, is_watched=True)
        return self.identity

    @property
    def has_unchecked_code(self) -> bool:
        """Whether the user's code may lie in a vision tower or an encoder, which no recording covers."""
        config = self.model.config
        has_encoder = config.is_encoder_decoder and compat.encoder_input(self.model) != "input_ids"
        return not self.identity.is_complete and (has_encoder or hasattr(config, "vision_config"))

    @cached_property
    def vocabulary(self) -> int:
        """The number of token ids that the decoder takes."""
        return input_vocabulary(self.model)

    @cached_property
    def weights(self) -> int:
        return int(self.model.num_parameters())

    @cached_property
    def is_spread(self) -> bool:
        """Whether its layers compute on several devices."""
        return len(set(map(compat.execution_device, self.modules)) - {None}) > 1

    @cached_property
    def max_positions(self) -> int | None:
        """The limit of a model that looks positions up in a table. Rotary ones have none."""
        config, model = self.text_config, self.model
        if hasattr(model.base_model, "build_mpt_alibi_tensor"):  # a table, built anew in each pass
            return int(config.max_seq_len)
        limit = getattr(config, "max_position_embeddings", None)
        limit = limit or getattr(config, "max_target_positions", None)
        if not isinstance(limit, int) or getattr(config, "rope_parameters", None):
            return None
        words = model.get_input_embeddings()
        tables = [m for m in self.modules if isinstance(m, torch.nn.Embedding) and m is not words]
        sizes = [table.num_embeddings for table in tables]
        fixed = [m for m in self.modules if not hasattr(m, compat.GROWS_TABLE)]
        sizes += [len(buffer) for m in fixed for buffer in m.buffers(False) if buffer.ndim == 2]
        return limit if any(0 <= size - limit <= 2 for size in sizes) else None  # some skip two

    def borrow(self, action: Callable[[], T]) -> T:
        """Run an action with the model locked, without gradients, dropout or Hub kernels, and restore all that.

        Within another borrow it visits no module.
        """
        with lock_of(self.model):
            has_grad = torch.is_grad_enabled()
            if self.is_borrowed and not (has_grad or self._no_deltas):
                return action()
            # The cache outlives a step, and only the mode that made it may write to it.
            if torch.is_inference_mode_enabled() != self._in_inference_mode:
                action = torch.inference_mode(self._in_inference_mode)(torch.no_grad()(action))
            has_cudnn = self.device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled()
            give_back = partial(_give_back, patch_stack().depth, has_grad, has_cudnn)
            try:
                torch.set_grad_enabled(False)
                if has_cudnn:  # it plans anew for each shape, and ours keep changing
                    torch.backends.cuda.enable_cudnn_sdp(False)
                if not self.is_borrowed:
                    self._prepare_modules()
                patch_stack().push([*self._no_deltas, (vars(self), "is_borrowed", True)])
                result = action()
                give_back()
            except BaseException:
                give_back()
                raise
            return result

    def _prepare_modules(self) -> None:
        """Turn dropout and Hub kernels off, until the borrow that is under way ends."""
        training = [module for module in self.modules if module.training]
        if training != self._evaluating[0]:  # mostly they are those of the last step
            self._evaluating = training, in_eval_mode(training)
        plain = without_hub_kernels(self._kernelised)
        kernels = [(table, name, table.get(name, ABSENT)) for table, name, _ in plain]
        noted: Patch = vars(self), "hub_kernels", self.hub_kernels + kernels
        patch_stack().push([*self._evaluating[1], *plain, noted])

    def trial(self, action: Callable[[], T], has_hooks: bool = True) -> T:
        """Run passes that the user has not asked for, such as the probe's, so that they leave no trace.

        Without `has_hooks`, the user's hooks are left out. If other code of the user's changes an
        attribute or a variable, that is put back, and `ChangedByTrial` is raised.
        """
        identity = self.identity
        muted = [] if has_hooks else [(hook, hook.neutral) for hook in identity.hooks]
        cuda = [self.device] if self.device.type == "cuda" else []

        def run() -> T:
            with torch.random.fork_rng(devices=cuda), torch.inference_mode(False), torch.no_grad():
                return with_stand_ins(muted, action)

        def check() -> None:
            if not (identity.is_complete or self.ranks) and identity.attributes_have_changed():
                identity.restore_attributes()
                raise ChangedByTrial("its own code changes what it holds in each pass")

        return self.borrow(partial(undoing, run, check))

    def forward(
        self, patches: list[Patch], horizons: list[int] | None = None, **inputs: Any
    ) -> ModelOutput:
        """Run one pass of the model, with those of the `inputs` that it takes, as `call` does."""
        for optional in ("position_ids", "logits_to_keep", "attention_mask"):
            if optional not in self.arguments:
                inputs.pop(optional, None)
        inputs[self.cache_argument] = inputs.pop("cache")
        if self.is_spread and torch.is_tensor(keep := inputs.get("logits_to_keep")):
            inputs["logits_to_keep"] = keep.tolist()  # accelerate would put it on the first device
        forward = partial(self.model, **inputs, use_cache=True, return_dict=True)
        return self.call(forward, patches, horizons)

    def call(
        self, forward: Callable[[], T], patches: list[Patch], horizons: list[int] | None = None
    ) -> T:
        """Run a pass of the model, or of a part of it, under these patches.

        While no code of the user's can run, replaced forwards stay in place for a next pass that has
        the same patch objects. For `horizons`, see `LengthDependentRope`.
        """
        if self.ranks:
            self.ranks.announce_pass()
        if self._is_compiled:
            forward = partial(_eagerly, forward)
        brief = [*self.rope.patches(horizons), (vars(owner), "active", True)]
        stack = patch_stack()
        depth = stack.depth
        try:
            stack.push_pass(patches, brief)
            result = forward()
            stack.unwind(depth + (self.is_borrowed and self.is_undisturbed))
        except BaseException:
            stack.unwind(depth)
            raise
        return result

    def tensor(self, values: list[int] | list[list[int]] | np.ndarray) -> torch.Tensor:
        return upload(np.array(values, np.int64), self.device)

    def wait_for_ranks(self) -> None:
        """Run idle passes until every process is done: a sharded model needs all of them in each pass."""

        def idle() -> None:
            while self.ranks and self.ranks.needs_idle_pass():
                self.model(input_ids=self.tensor([[0]]), use_cache=False)

        if self.ranks:
            self.borrow(idle)


def _give_back(depth: int, has_grad: bool, has_cudnn: bool) -> None:
    patch_stack().unwind(depth)
    torch.set_grad_enabled(has_grad)
    if has_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _input_device(model: Model) -> torch.device:
    """Find where the ids go. Offloaded weights lie elsewhere, but accelerate's hooks know."""
    for module in (model, model.get_input_embeddings()):
        if device := compat.execution_device(module):
            return device
    is_offloaded = model.device.type == "meta" and hasattr(model, "hf_device_map")
    return torch.device("cpu") if is_offloaded else model.device


def _eagerly(forward: Callable[[], T]) -> T:
    """Skip the compiler: our shapes change with every step, and each would recompile."""
    with _locks.setdefault(_STANCE, threading.RLock()), torch.compiler.set_stance("force_eager"):
        return forward()


def unwrap(model: Any) -> Model:
    """Find the transformers model inside torch.compile, DDP or PEFT. Adapters live in its layers, and stay."""
    while not isinstance(model, GenerationMixin):
        if (inner := compat.inside_compiled(model)) is not None:
            model = inner
        elif isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif hasattr(model, "get_base_model"):
            if not acts_in_layers(model.active_peft_config):
                raise ValueError(
                    "this adapter acts in PEFT's own generate; call model.generate(strategy='continuous')"
                )
            model = model.get_base_model()
        else:
            raise ValueError(
                f"`model` must be a transformers model that can generate, not a {type(model).__name__}"
            )
    return model
