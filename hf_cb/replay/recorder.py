"""The recorder, which reads the trace of a packed pass as what its operations do to a single token.

A model that can be packed treats every token alike, except in our ops. So one recording serves
passes of any size. Operations that only reshape leave nothing but the strides of later views.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..cache.memory import is_out_of_memory
from ..model import compat
from ..ops.base import CannotReplay, Op
from ..ops.recording import Gather, Node, Operation, Recording
from ..ops.views import Buffer, Constant, View, replaced
from .trace import Event, PackedTrace, Storage, TensorRef

aten = torch.ops.aten

READS_DATA = "what it computes depends on the values in a tensor, or a kernel of its own reads them"
UNEVEN = "one of its layers sorts or mixes the tokens of a pass"
# These make a tensor of a given shape with one value all over.
_FILLS = dict.fromkeys(["new_ones", "ones"], 1)
_FILLS |= dict.fromkeys(["new_empty", "new_zeros", "empty", "zeros"], 0)


class Recorder(PackedTrace):
    """The trace of a packed pass, with the way from there to a recording."""

    def record(self, forward: Callable[[], torch.Tensor]) -> Recording:
        """Trace a pass that returns its logits. The recording knows the model's tensors by their index."""
        try:
            logits = self.value_of(self.run(forward))
        except Exception as error:
            if isinstance(error, CannotReplay) or is_out_of_memory(error):
                raise
            raise CannotReplay(f"it fails on made-up tokens ({error!r:.80})") from error
        outputs = {name: self.value_of(tensor) for name, tensor in self.pack.outputs.items()}
        if self.subclasses:
            name = self.subclasses[0].__name__
            raise CannotReplay(f"it computes with a tensor of the class `{name}`")
        if any(self.unseen_launches([logits, *outputs.values()])):
            raise CannotReplay("it launches a kernel that is no operation of torch's")

        reader = _Reader(self)
        ids, positions, *further = (
            reader.new(self.value_of(tensor), self.tokens)
            for tensor in (self.ids, self.positions, *self.pack.inputs.values())
        )
        for event in self.leading_to([logits, *outputs.values()]):
            reader.read(event)
        counts = set(map(reader.tokens_of, outputs.values()))
        if reader.tokens_of(logits) != self.wanted or counts - {self.tokens}:
            raise CannotReplay(UNEVEN)
        inputs = dict(zip(self.pack.inputs, further, strict=True))
        results = reader.view(logits), {name: reader.view(one) for name, one in outputs.items()}
        held = [reader.constants[value] for value in self.held]
        return Recording(ids, positions, inputs, reader.operations, *results, held)


class _Allocation(NamedTuple):
    """How a buffer lay in the traced pass."""

    buffer: Buffer
    tokens: int
    step: int  # from one token to the next, along their axis


class _Reader:
    """The operations of a recording so far, with the buffer or the constant of each value."""

    def __init__(self, trace: PackedTrace) -> None:
        self.trace = trace
        self.operations: list[Operation | Node] = []
        self.constants = {one: Constant(i, form=one.form) for i, one in enumerate(trace.held)}
        self._allocations: dict[Storage, _Allocation] = {}

    def read(self, event: Event) -> None:
        trace, function, made = self.trace, event.function, event.results
        if isinstance(function, Op):
            self._add_node(event)
        elif event.is_read:
            raise CannotReplay(READS_DATA)
        elif event.is_random:
            raise CannotReplay("it draws random numbers in each pass")
        elif not trace.quantised.isdisjoint(event.inputs):
            raise CannotReplay("it expands a quantised weight outside of a linear layer")
        elif function is aten.lift_fresh.default:
            (value,) = event.inputs
            assert value.foreign is not None
            self.constants[value] = Constant(value.foreign.clone, form=value.form)
        elif trace.picks_wanted(event):
            source, axis = self.view(event.inputs[0]), len(event.arguments[1]) - 1
            if source.axis != axis or source.rows > 1:
                raise CannotReplay(UNEVEN)
            results = [self.new(made[0], trace.wanted)]
            self.operations.append(Node(Gather(axis), (source,), results))
        elif event.written and not (
            event.written == made == event.inputs[:1] and self.tokens_of(made[0])
        ):
            raise CannotReplay("a pass writes to a tensor that all tokens share")
        elif event.name in _FILLS and (counts := {trace.tokens, trace.wanted} & {*made[0].shape}):
            view = self.new(made[0], max(counts))
            arguments = view, _FILLS[event.name]
            self.operations.append(Operation(aten.fill_.Scalar, arguments, {}, [view]))
        elif trace.spreads_constant(event):
            source, view = self.view(event.inputs[0]), self.new(made[0], trace.tokens)
            self.operations.append(Operation(aten.copy_.default, (view, source), {}, [view]))
        elif not any(map(self.tokens_of, event.inputs)):
            self._add_constants(event)
        elif (event.written and made[0].size) or not all(map(self.tokens_of, made)):
            self._add_operation(event)

    def _add_node(self, event: Event) -> None:
        counts = set(map(self.tokens_of, event.inputs)) - {0}
        arguments = tuple(value and self.view(value) for value in event.arguments)
        if len(counts) != 1 or any(view.rows > 1 for view in arguments if view):
            raise CannotReplay(UNEVEN)
        results = [self.new(event.results[0], tokens := counts.pop())]
        has_all_tokens = tokens == self.trace.tokens
        self.operations.append(Node(event.function, arguments, results, has_all_tokens))

    def _add_constants(self, event: Event) -> None:
        given = event.arguments, event.keywords
        arguments, keywords = replaced(given, TensorRef, self._constant)
        for part, value in enumerate(event.results):
            constant = Constant(event.function, arguments, keywords, part, value.form)
            self.constants.setdefault(value, constant)

    def _add_operation(self, event: Event) -> None:
        function, given = event.function, (event.arguments, event.keywords)
        tokens, *other_counts = set(map(self.tokens_of, event.inputs)) - {0}
        if function is aten.cat.default:  # a RoPE that turns whole heads leaves an empty rest
            given = ([part for part in event.arguments[0] if part.size], *event.arguments[1:]), {}
        arguments, keywords = replaced(given, TensorRef, self.view)
        results = [self.view(v) if event.written else self.new(v, tokens) for v in event.results]
        operation = Operation(function, arguments, keywords, results)
        rows, *other_rows = {v.rows for v in (*operation.inputs, *results) if v.axis is not None}
        sizes = {self.trace.tokens, self.trace.wanted, tokens * rows}
        if other_counts or other_rows or not sizes.isdisjoint(compat.leaves_of(int, given)):
            raise CannotReplay(UNEVEN)
        self.operations.append(operation)

    def tokens_of(self, value: TensorRef) -> int:
        """Count the tokens that it has a part for. A constant has none."""
        allocation = self._allocations.get(value.storage)
        return allocation.tokens if allocation else 0

    def _constant(self, value: TensorRef) -> Constant:
        if value not in self.constants:
            raise CannotReplay("it uses a tensor that the model does not hold")
        return self.constants[value]

    def new(self, value: TensorRef, tokens: int) -> View:
        """Give a buffer to a value that fills its storage."""
        if not 0 < value.size * value.dtype.itemsize == value.storage.nbytes:
            raise CannotReplay(UNEVEN)
        axis = _axis_of(value, tokens)
        step = value.strides[axis] * (value.shape[axis] // tokens)
        buffer = Buffer(value.dtype, value.size // tokens)
        self._allocations[value.storage] = _Allocation(buffer, tokens, step)
        return self.view(value)

    def view(self, value: TensorRef) -> View:
        shape, allocation = list(value.shape), self._allocations.get(value.storage)
        if value.form.device != self.trace.device and (shape or allocation):
            raise CannotReplay("it computes on more than one device")
        if not allocation:
            counts = self.trace.tokens, self.trace.wanted
            if any(size % count == 0 for size in shape for count in counts):
                raise CannotReplay(UNEVEN)  # it depends on the size of the pass
            return View(self._constant(value), value.dtype, value.shape, value.strides)
        buffer, tokens, step = allocation
        shape[axis := _axis_of(value, tokens)] //= tokens
        if value.strides[axis] * shape[axis] != step or (shape[axis] > 1 and step != buffer.size):
            raise CannotReplay(UNEVEN)
        strides = [stride * (size > 1) for size, stride in zip(shape, value.strides, strict=True)]
        # Leave the tokens' axis out of the buffer. What lies inside it must not reach the next token.
        parts = [divmod(number, step * tokens) for number in (*strides, value.offset)]
        extent = sum((size - 1) * low for size, (_, low) in zip([*shape, 2], parts, strict=True))
        if extent >= step or value.dtype is not buffer.dtype:
            raise CannotReplay(UNEVEN)
        *strides, offset = (high * step + low for high, low in parts)
        return View(buffer, value.dtype, tuple(shape), tuple(strides), offset, axis)


def _axis_of(value: TensorRef, tokens: int) -> int:
    """Find the one axis that runs over the tokens. It may have several rows for each."""
    axes = [axis for axis, size in enumerate(value.shape) if size % tokens == 0]
    if len(axes) != 1:
        raise CannotReplay(UNEVEN)
    return axes[0]
