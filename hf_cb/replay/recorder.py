"""Records the operations of one pass as what they do to a single token.

A model that can be packed treats every token alike, except in attention. So one recording serves
passes of any size. Operations that only reshape leave no trace but the strides of later views.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..backends.base import Call, is_regular
from ..backends.cpu.attention import heads_of
from ..backends.cpu.tables import Heads
from ..backends.traces import CannotReplay, leaves, reads_data, replaced
from ..core.source import Visibility
from ..model import compat
from .forms import TensorForm, form_of

aten = torch.ops.aten
TOKENS, WANTED = 13, 11  # of the pass to record: primes, by which the tokens' axis is known


@dataclass(eq=False)
class Buffer:
    """So many elements for each token."""

    dtype: torch.dtype
    size: int


@dataclass(eq=False)
class Constant:
    """A tensor that is the same for all tokens: the model's own of that index, or made from others."""

    source: int | Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    part: int = 0  # of the function's results
    form: TensorForm | None = None  # as it was recorded; None if it follows from the arguments'


@dataclass(frozen=True)
class View:
    """The `axis` of tokens has size 1 here. Strides count within one token's elements."""

    base: Buffer | Constant
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    axis: int | None = None


class Operation(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]  # with views for tensors
    keywords: dict[str, Any]
    results: list[View]

    @property
    def inputs(self) -> list[View]:
        return [leaf for leaf in leaves([self.arguments, self.keywords]) if isinstance(leaf, View)]


class Attention(NamedTuple):
    layer: int
    window: Visibility
    heads: Heads
    scale: float
    softcap: float | None
    inputs: list[View]  # query, key, value, and perhaps sinks
    results: list[View]
    bias: Constant | None


class Recording(NamedTuple):
    ids: View
    positions: View
    operations: list[Operation | Attention]
    logits: View
    held: list[Constant]  # for each of the model's tensors; one that came twice has one constant


class Recorder(compat.TorchDispatchMode):
    def __init__(self, held: list[torch.Tensor]) -> None:
        """`held` are the model's tensors. The recording knows them only by their index."""
        super().__init__()
        self.operations: list[Operation | Attention] = []
        self.ids, self.positions = (
            torch.zeros(1, TOKENS, dtype=torch.long, device="cpu") for _ in "12"
        )
        self.keep = torch.arange(WANTED, device="cpu")
        self._alive: list[object] = []  # so that no address or id is used twice
        self._constants = {id(t): Constant(index, form=form_of(t)) for index, t in enumerate(held)}
        self._held = [self._constants[id(tensor)] for tensor in held]
        self._buffers: dict[int, tuple[Buffer, int, int]] = {}  # with the tokens' count and stride
        self._is_paused = False
        self._inputs = self._new(self.ids, TOKENS), self._new(self.positions, TOKENS)

    def record(self, forward: Callable[[], torch.Tensor]) -> Recording:
        """`forward` takes our `ids`, `positions` and `keep`, and calls `attend` for its attention."""
        with _NoReading(), self:
            logits = forward()
        if self._tokens_of(logits) != WANTED:
            raise CannotReplay
        return Recording(*self._inputs, self.operations, self._view(logits), self._held)

    def attend(self, layer: int, call: Call, window: Visibility) -> torch.Tensor:
        if not is_regular(call):
            raise CannotReplay
        tensors = [t if t.stride(3) == 1 else t.contiguous() for t in call[:3]]
        tensors += [] if call.sinks is None else [call.sinks.float().contiguous()]
        inputs, heads = list(map(self._view, tensors)), heads_of(call)
        if not heads or [view.axis for view in inputs] != [2, 2, 2, None][: len(inputs)]:
            raise CannotReplay
        self._is_paused = True
        output = call.value.new_zeros((1, TOKENS, heads.shared * heads.group, heads.value_dim))
        self._is_paused = False
        results = [self._new(output, TOKENS)]
        bias = None if call.bias is None else self._constant(call.bias)
        numbers = call.scale, call.softcap
        self.operations.append(Attention(layer, window, heads, *numbers, inputs, results, bias))
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # a tensor of Python's numbers
            self._constants[id(args[0])] = Constant(args[0].clone().clone, form=form_of(args[0]))
            self._alive.append(args[0])
        if func is aten.index.Tensor and args[1][-1] is self.keep:
            return self._keep_wanted(func(*args), args[0], len(args[1]) - 1)
        given = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        is_odd = any(kind is not torch.Tensor for kind in types)
        if is_odd or reads_data(func, given) or torch.Tag.nondeterministic_seeded in func.tags:
            raise CannotReplay
        if func in (aten.mm.default, aten.addmm.default):  # the numbers do not matter here
            result = given[-2].new_zeros((len(given[-2]), given[-1].shape[1]))
        else:
            result = func(*args, **kwargs)
        made = list(leaves(result))
        self._alive.append(made)
        if all(isinstance(tensor, torch.Tensor) for tensor in made):
            self._note(func, args, kwargs, given, made)
        elif func.namespace != "prim":  # those ask for a device or a layout
            raise CannotReplay
        return result

    def _note(
        self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor], made: list[torch.Tensor]
    ) -> None:
        counts = set(filter(None, map(self._tokens_of, given)))
        changed = compat.writes_to(func)
        if changed and (changed != [0] or not self._tokens_of(given[0])):
            raise CannotReplay
        if not counts:
            arguments, keywords = replaced((args, kwargs), torch.Tensor, self._constant)
            for part, tensor in enumerate(made):
                constant = Constant(func, arguments, keywords, part, form_of(tensor))
                self._constants.setdefault(id(tensor), constant)
        elif changed or not all(map(self._tokens_of, made)):
            numbers = [leaf for leaf in leaves([args, kwargs]) if type(leaf) is int]
            if len(counts) > 1 or TOKENS in numbers or WANTED in numbers:
                raise CannotReplay
            arguments, keywords = replaced((args, kwargs), torch.Tensor, self._view)
            results = [self._view(t) if changed else self._new(t, max(counts)) for t in made]
            self.operations.append(Operation(func, arguments, keywords, results))

    def _keep_wanted(self, result: torch.Tensor, whole: torch.Tensor, axis: int) -> torch.Tensor:
        """A replay puts the wanted tokens first, so this is a copy of the first few."""
        source = self._view(whole)
        if source.axis != axis:
            raise CannotReplay
        results = [self._new(result, WANTED)]
        self.operations.append(Operation(aten.clone.default, (source,), {}, results))
        return result

    def _tokens_of(self, tensor: torch.Tensor) -> int | None:
        found = self._buffers.get(tensor.untyped_storage().data_ptr())
        return found and found[1]

    def _constant(self, tensor: torch.Tensor) -> Constant:
        if id(tensor) not in self._constants or not tensor.is_cpu:
            raise CannotReplay
        return self._constants[id(tensor)]

    def _new(self, tensor: torch.Tensor, tokens: int) -> View:
        storage = tensor.untyped_storage()
        if tensor.shape.count(tokens) != 1 or not 0 < tensor.nbytes == storage.nbytes():
            raise CannotReplay
        stride = tensor.stride(tensor.shape.index(tokens))
        buffer = Buffer(tensor.dtype, tensor.numel() // tokens)
        self._buffers[storage.data_ptr()] = buffer, tokens, stride
        self._alive.append(tensor)
        return self._view(tensor)

    def _view(self, tensor: torch.Tensor) -> View:
        shape, found = list(tensor.shape), self._buffers.get(tensor.untyped_storage().data_ptr())
        if not found:
            if TOKENS in shape or WANTED in shape:  # it depends on the size of the pass
                raise CannotReplay
            return View(self._constant(tensor), tensor.dtype, tuple(shape), tensor.stride())
        buffer, tokens, step = found
        if shape.count(tokens) != 1 or tensor.stride(axis := shape.index(tokens)) != step:
            raise CannotReplay
        shape[axis] = 1
        strides = [stride * (size > 1) for size, stride in zip(shape, tensor.stride(), strict=True)]
        # Leave the tokens' axis out of the buffer. What lies inside it must not reach the next token.
        parts = [
            divmod(number, step * tokens) for number in (*strides, int(tensor.storage_offset()))
        ]
        extent = sum((size - 1) * low for size, (_, low) in zip([*shape, 2], parts, strict=True))
        if extent >= step or tensor.dtype is not buffer.dtype:
            raise CannotReplay
        *strides, offset = (high * step + low for high, low in parts)
        return View(buffer, tensor.dtype, tuple(shape), tuple(strides), offset, axis)


class _NoReading(TorchFunctionMode):
    """These read a tensor without an operation, so Python could act on its numbers unseen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise CannotReplay
        return func(*args, **kwargs or {})
