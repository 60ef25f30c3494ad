"""The recorder writes down the operations of one pass as what they do to a single token.

A model that can be packed treats every token alike, except in our ops. So one recording serves
passes of any size. Operations that only reshape leave no trace but the strides of later views.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count, islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core.window import Window
from ..model import compat
from ..ops.base import Op
from ..ops.errors import CannotReplay
from ..ops.pack import Pack
from ..ops.recording import Gather, Node, Operation, Recording
from ..ops.views import Buffer, Constant, View, form_of

aten = torch.ops.aten

READS_DATA = "what it computes depends on the values in a tensor"
UNEVEN = "one of its layers sorts or mixes the tokens of a pass"
# These make a tensor of a given shape with one value all over.
_UNIFORM = dict.fromkeys([aten.new_ones.default, aten.ones.default], 1) | dict.fromkeys(
    [aten.new_empty.default, aten.new_zeros.default, aten.empty.memory_format, aten.zeros.default],
    0,
)


class Recorder(compat.TorchDispatchMode):
    """A recorder follows one pass over made-up tokens, which takes its `ids`, `positions` and `keep`.

    The pass must give its ops to the recorder's `pack`.
    """

    def __init__(self, held: list[torch.Tensor], like: Pack | None = None) -> None:
        """`held` are the model's tensors, which the recording knows only by their index.

        The pass has the windows, the patches and the further inputs of `like`.
        """
        super().__init__()
        self.operations: list[Operation | Node] = []
        self.pack = _RecordingPack(self, like.windows if like else [], like)
        further = like.inputs_for(1).values() if like else ()
        self.wanted, self.tokens = _telling_counts([*held, *further])
        self.pack.inputs = like.inputs_for(self.tokens) if like else {}
        self.ids, self.positions = (
            torch.zeros(1, self.tokens, dtype=torch.long, device="cpu") for _ in "12"
        )
        self.keep = torch.arange(self.wanted, device="cpu")
        self._alive: list[object] = []  # the buffers' tensors, so that no address is used twice
        self._constants = WeakIdKeyDictionary()  # by tensor; they may be as large as weights
        self._constants.update((t, Constant(i, form=form_of(t))) for i, t in enumerate(held))
        self._held = [self._constants[tensor] for tensor in held]
        self._quantised = {id(part) for tensor in held for part in compat.inner_tensors(tensor)}
        self._buffers: dict[int, tuple[Buffer, int, int]] = {}  # with the tokens' count and stride
        self.is_paused = False
        self._given = self._new(self.ids, self.tokens), self._new(self.positions, self.tokens)
        self._inputs = {name: self._new(t, self.tokens) for name, t in self.pack.inputs.items()}

    def record(self, forward: Callable[[], torch.Tensor]) -> Recording:
        with _NoReading(self), self:
            logits = forward()
        counts = set(map(self._tokens_of, self.pack.outputs.values()))
        if self._tokens_of(logits) != self.wanted or counts - {self.tokens}:
            raise CannotReplay(UNEVEN)
        outputs = {name: self._view(tensor) for name, tensor in self.pack.outputs.items()}
        results = self._view(logits), outputs
        return Recording(*self._given, self._inputs, self.operations, *results, self._held)

    def apply(self, op: Op, *tensors: torch.Tensor | None) -> torch.Tensor:
        """Write down an op as one node, without running it."""
        tensors = op.arranged(*tensors)
        counts = {self._tokens_of(tensor) for tensor in tensors if tensor is not None} - {None}
        if len(counts) != 1:
            raise CannotReplay(UNEVEN)
        arguments = tuple(None if tensor is None else self._view(tensor) for tensor in tensors)
        if any(view.rows > 1 for view in arguments if view):
            raise CannotReplay(UNEVEN)
        self.is_paused = True
        result = op.blank(*tensors)
        self.is_paused = False
        tokens = self.tokens if self.tokens in counts else self.wanted
        results = [self._new(result, tokens)]
        self.operations.append(Node(op, arguments, results, tokens == self.tokens))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # a tensor of Python's numbers
            self._constants[args[0]] = Constant(args[0].clone().clone, form=form_of(args[0]))
        if func is aten.index.Tensor and args[1][-1] is self.keep:
            return self._keep_wanted(func(*args), args[0], len(args[1]) - 1)
        given = compat.tensors_in([args, kwargs])
        if odd := [kind.__name__ for kind in types if kind is not torch.Tensor]:
            raise CannotReplay(f"it computes with a tensor of the class `{odd[0]}`")
        if not self._quantised.isdisjoint(map(id, given)):
            raise CannotReplay("it expands a quantised weight outside of a linear layer")
        if compat.reads_data(func, given):
            raise CannotReplay(READS_DATA)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise CannotReplay("it draws random numbers in each pass")
        if func in (aten.mm.default, aten.addmm.default):  # the numbers do not matter here
            result = given[-2].new_zeros((len(given[-2]), given[-1].shape[1]))
        else:
            result = func(*args, **kwargs)
        made = compat.tree_leaves(result)
        if func in _UNIFORM and (counts := {self.tokens, self.wanted} & {*result.shape}):
            view, value = self._new(result, max(counts)), _UNIFORM[func]
            self.operations.append(Operation(aten.fill_.Scalar, (view, value), {}, [view]))
        elif all(isinstance(tensor, torch.Tensor) for tensor in made):
            self._note(func, args, kwargs, given, made)
        elif func.namespace != "prim":  # those ask for a device or a layout
            raise CannotReplay(READS_DATA)
        return result

    def _note(
        self, func: Any, args: Any, kwargs: Any, given: list[torch.Tensor], made: list[torch.Tensor]
    ) -> None:
        counts = set(filter(None, map(self._tokens_of, given)))
        changed = compat.writes_to(func)
        if changed and (changed != [0] or not self._tokens_of(given[0])):
            raise CannotReplay("a pass writes to a tensor that all tokens share")
        if not counts:
            arguments, keywords = compat.tree_map_only(torch.Tensor, self._constant, (args, kwargs))
            for part, tensor in enumerate(made):
                constant = Constant(func, arguments, keywords, part, form_of(tensor))
                self._constants.setdefault(tensor, constant)
        elif (changed and made[0].numel()) or not all(map(self._tokens_of, made)):
            numbers = compat.leaves_of(int, [args, kwargs])
            if len(counts) > 1:
                raise CannotReplay(UNEVEN)
            arguments, keywords = compat.tree_map_only(torch.Tensor, self._view, (args, kwargs))
            results = [self._view(t) if changed else self._new(t, max(counts)) for t in made]
            operation = Operation(func, arguments, keywords, results)
            rows, *others = {v.rows for v in (*operation.inputs, *results) if v.axis is not None}
            sizes = {self.tokens, self.wanted, max(counts) * rows}
            if others or not sizes.isdisjoint(numbers):
                raise CannotReplay(UNEVEN)
            self.operations.append(operation)

    def _keep_wanted(self, result: torch.Tensor, whole: torch.Tensor, axis: int) -> torch.Tensor:
        source = self._view(whole)
        if source.axis != axis or source.rows > 1:
            raise CannotReplay(UNEVEN)
        results = [self._new(result, self.wanted)]
        self.operations.append(Node(Gather(axis), (source,), results))
        return result

    def _tokens_of(self, tensor: torch.Tensor) -> int | None:
        found = self._buffers.get(tensor.untyped_storage().data_ptr())
        return found and found[1]

    def _constant(self, tensor: torch.Tensor) -> Constant:
        if tensor not in self._constants or not tensor.is_cpu:
            raise CannotReplay("it uses a tensor that the model does not hold on the CPU")
        constant: Constant = self._constants[tensor]
        return constant

    def _new(self, tensor: torch.Tensor, tokens: int) -> View:
        storage = tensor.untyped_storage()
        if not 0 < tensor.nbytes == storage.nbytes():
            raise CannotReplay(UNEVEN)
        axis = _axis_of(tensor, tokens)
        stride = tensor.stride(axis) * (tensor.shape[axis] // tokens)
        buffer = Buffer(tensor.dtype, tensor.numel() // tokens)
        self._buffers[storage.data_ptr()] = buffer, tokens, stride
        self._alive.append(tensor)
        return self._view(tensor)

    def _view(self, tensor: torch.Tensor) -> View:
        shape, found = list(tensor.shape), self._buffers.get(tensor.untyped_storage().data_ptr())
        if not found:
            if any(size % count == 0 for size in shape for count in (self.tokens, self.wanted)):
                raise CannotReplay(UNEVEN)  # it depends on the size of the pass
            return View(self._constant(tensor), tensor.dtype, tuple(shape), tensor.stride())
        buffer, tokens, step = found
        shape[axis := _axis_of(tensor, tokens)] //= tokens
        if tensor.stride(axis) * shape[axis] != step or (shape[axis] > 1 and step != buffer.size):
            raise CannotReplay(UNEVEN)
        strides = [stride * (size > 1) for size, stride in zip(shape, tensor.stride(), strict=True)]
        # Leave the tokens' axis out of the buffer. What lies inside it must not reach the next token.
        parts = [
            divmod(number, step * tokens) for number in (*strides, int(tensor.storage_offset()))
        ]
        extent = sum((size - 1) * low for size, (_, low) in zip([*shape, 2], parts, strict=True))
        if extent >= step or tensor.dtype is not buffer.dtype:
            raise CannotReplay(UNEVEN)
        *strides, offset = (high * step + low for high, low in parts)
        return View(buffer, tensor.dtype, tuple(shape), tuple(strides), offset, axis)


def _axis_of(tensor: torch.Tensor, tokens: int) -> int:
    """Find the one axis that runs over the tokens. It may have several rows for each."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size % tokens == 0]
    if len(axes) != 1:
        raise CannotReplay(UNEVEN)
    return axes[0]


def _telling_counts(tensors: list[torch.Tensor]) -> list[int]:
    """Pick two primes that divide no size of these, so that the tokens' axis is known by its size.

    Smaller ones turn up in slices, such as those of a RoPE with several axes.
    """
    sizes = {size for tensor in tensors for size in tensor.shape if size}
    primes = (n for n in count(37) if all(n % factor for factor in range(2, n)))
    return list(islice((prime for prime in primes if all(size % prime for size in sizes)), 2))


class _RecordingPack(Pack):
    is_live = False

    def __init__(self, recorder: Recorder, windows: list[Window], like: Pack | None) -> None:
        self.begin(windows, like)
        self.recorder = recorder

    def apply(self, op: Op, *tensors: torch.Tensor | None) -> torch.Tensor:
        return self.recorder.apply(op, *tensors)


class _NoReading(TorchFunctionMode):
    """This mode stops the functions that hand a tensor's numbers to Python without an operation."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_export = func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
        if is_export and not self.recorder.is_paused:
            raise CannotReplay(READS_DATA)
        return func(*args, **kwargs or {})
