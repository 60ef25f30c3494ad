"""This module decides whether the user's hooks, modules and patched functions may run in our passes.

They may if they have no effects, and treat every token alike. A hook must be pure by its code. Then
one pass is recorded, in which the operations that the user's code asks for are checked. That code
may read anything, so the recording also stands for its settings in the model's `Identity`.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ..cache.memory import is_out_of_memory
from ..core.fallback import Fallback
from ..model import compat, patches
from ..model.checksum import Checksum, can_read
from ..model.code import LIBRARIES
from ..model.encoder import Encoder, as_output
from ..model.hooks import Hook, with_stand_ins
from ..model.host import ChangedByTrial, Host
from ..model.patches import within
from . import tokenwise
from .sizes import SizeGuard
from .tokenwise import TokenAxes, free_primes

UNEVEN = "does not treat all rows and positions alike"
HAS_EFFECTS = "changes what it holds in each pass"
IMPURE = (
    "does more than tensor arithmetic: it keeps, counts, prints or sets something, or reads a size "
    "or a value (to keep refill, use `capture` and `steer` in its place)"
)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def examine(host: Host) -> Fallback | None:
    """Also completes the model's identity. Call it while the model is borrowed."""
    identity, model = host.identity, host.model
    if not identity.has_users_code:
        return None
    if hook := identity.impure_hook:
        return Fallback(f"{hook.described(model)} {IMPURE}", needs_batch=True)
    if identity.hooks and model.config.is_encoder_decoder:
        return Fallback(
            f"it has an encoder, and {identity.hooks[0].described(model)}", needs_batch=True
        )
    if identity.has_iterator and not identity.is_complete:
        return Fallback(
            "its own code holds an iterator, which our passes would use up", needs_batch=True
        )
    primes = free_primes(host, 2)
    recorder = _Recorder(host, TokenAxes(primes))
    try:
        host.trial(partial(recorder.record, *primes))
    except ChangedByTrial:
        return Fallback(f"its own code {HAS_EFFECTS}", needs_batch=True)
    except Fallback:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        recorder.note(f"fails on a pass of another shape ({error!r:.80})")
    if not recorder.objection:
        host.identity.note_recording(recorder.digest.digest())
    return recorder.objection


class _Recorder(compat.TorchDispatchMode):
    """Sums up every operation of a pass in a digest, and checks those that the user's code asks for."""

    def __init__(self, host: Host, axes: TokenAxes) -> None:
        super().__init__()
        self.host, self.axes = host, axes
        self.digest = hashlib.sha256()
        self.objection: Fallback | None = None
        self._hook: Hook | None = None  # that is running
        self._unseen = {id(hook): hook for hook in host.identity.hooks if hook.module is not None}
        self._steps = 0
        # For each storage, its place among the model's tensors, or the operation that filled it.
        self._names: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[object] = weakref.WeakSet()  # in this pass
        self._of_tokens: weakref.WeakSet[object] = weakref.WeakSet()  # they follow from the ids
        for index, tensor in enumerate(host.identity.tensors):
            if not compat.inner_tensors(tensor) and can_read(tensor):
                self._names[tensor.untyped_storage()] = f"tensor {index}"

    def record(self, rows: int, width: int) -> None:
        inputs = _inputs(self.host, rows, width)
        for tensor in compat.tensors_in(inputs):
            self._made.add(tensor.untyped_storage())
            self._of_tokens.add(tensor.untyped_storage())
        guard = SizeGuard(
            self.axes, is_users_turn, self._follows_tokens, partial(self.note, UNEVEN)
        )
        forward: Callable[[], object] = partial(self.host.model, **inputs, use_cache=False)
        forward = partial(within, guard, partial(within, self, forward))
        stand_ins: list[tuple[Hook, Callable[..., Any]]] = [
            (hook, partial(self.call_hook, hook)) for hook in self._unseen.values()
        ]
        self.host.call(partial(with_stand_ins, stand_ins, forward), [])
        for hook in self._unseen.values():
            self._hook = hook
            self.note("does not run in a pass over text, so it cannot be checked")

    def note(self, problem: str) -> None:
        """The pass goes on, since other processes may be in it too."""
        hook = self._hook
        who = hook.described(self.host.model) if hook else "its own code"
        needs_batch = bool(self.host.identity.hooks) or problem == HAS_EFFECTS
        if not self.objection or needs_batch > self.objection.needs_batch:
            self.objection = Fallback(f"{who} {problem}", needs_batch=needs_batch)

    def call_hook(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        self._unseen.pop(id(hook), None)
        outer, self._hook = self._hook, hook
        result = hook.function(*args, **kwargs)
        self._hook = outer
        return result

    def _follows_tokens(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and tensor.untyped_storage() in self._of_tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a quantised weight turns it into operations on plain tensors
        kwargs, is_users = kwargs or {}, is_users_turn()
        given = compat.tensors_in([args, kwargs])
        written = [args[at] if type(at) is int else kwargs[at] for at in compat.writes_to(func)]
        if is_users and any(
            t.untyped_storage() not in self._made for t in compat.tensors_in(written)
        ):
            self.note(HAS_EFFECTS)
            return written[0]  # as it was
        leaves = compat.tree_leaves([args, kwargs])
        self.digest.update(repr([str(func), *map(self._describe, leaves)]).encode())
        result = self.axes.run(func, args, kwargs)
        of_tokens = list(filter(self._follows_tokens, given))
        if is_users and self._is_uneven(func, args, kwargs, result, of_tokens):
            self.note(UNEVEN)
        self._steps += 1
        old = [tensor.untyped_storage() for tensor in given]
        for storage in (tensor.untyped_storage() for tensor in compat.tensors_in(result)):
            if func is torch.ops.aten.lift_fresh.default or not any(storage is one for one in old):
                self._names[storage] = f"step {self._steps}"
                self._made.add(storage)
            if of_tokens:
                self._of_tokens.add(storage)
        return result

    def _is_uneven(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: object, of_tokens: list[Tensor]
    ) -> bool:
        is_lookup = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype is not torch.bool for index in args[1]
        )
        if of_tokens and not is_lookup and not _READS.isdisjoint(func.tags):
            return True
        # Where no axis shows the tokens, as in one expert's share of them, nothing can be checked.
        is_blind = any(self.axes.tokens_in(tensor) == 1 for tensor in of_tokens)
        return is_blind or bool(self.axes.fault_of(func, args, kwargs, result))

    def _describe(self, leaf: object) -> object:
        """A tensor that is neither the model's nor the pass's is known by its content."""
        if not isinstance(leaf, Tensor):
            return leaf
        name = self._names.get(leaf.untyped_storage())
        if name is None and can_read(leaf):
            name = Checksum([leaf]).digest()
        return name, leaf.dtype, leaf.shape, leaf.stride(), leaf.storage_offset()


def _inputs(host: Host, rows: int, width: int) -> dict[str, Any]:
    ids = host.tensor([[host.vocabulary // 4] * width] * rows)
    if not host.model.config.is_encoder_decoder:
        positions = {"position_ids": host.tensor([list(range(width))] * rows)}
        return {"input_ids": ids} | (positions if "position_ids" in host.arguments else {})
    if compat.encoder_input(host.model) == "input_ids":
        return {"input_ids": torch.zeros_like(ids), "decoder_input_ids": ids}
    shape = rows, width, Encoder(host).width
    states = torch.zeros(shape, dtype=host.model.dtype, device=host.device)
    return {"encoder_outputs": as_output(states), "decoder_input_ids": ids}


def is_users_turn() -> bool:
    """Whether the operation in progress was asked for by the user's code, and not by a library's."""
    frame: FrameType | None = inspect.currentframe()
    while frame:
        author = _author(frame.f_code, frame.f_globals.get("__name__", ""))
        if author is not None:
            return author
        frame = frame.f_back
    return False


@cache
def _author(code: CodeType, file: str) -> bool | None:
    """True for the user, and None for code that only passes a call on."""
    package = file.partition(".")[0]
    is_ours = file in (SizeGuard.__module__, tokenwise.__name__, patches.__name__)
    if package in ("torch", "einops", *sys.stdlib_module_names) or is_ours:
        return None
    if file == __name__:
        return False if code.co_name in ("call_hook", "record") else None
    return package not in LIBRARIES
