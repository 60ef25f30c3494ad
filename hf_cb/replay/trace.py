"""The trace of a pass: every operation that it runs, on records that stand for its tensors.

The recording, the proof that a model packs, and the check of the user's code are all read from a
trace. Its tokens are made up. Their count is a prime that divides no size in the model, so however
a tensor is reshaped, an axis runs over tokens just if that prime divides its length.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core.window import Window
from ..model import compat
from ..model.patches import with_patches, within
from ..ops.base import Op
from ..ops.pack import Pack, Pattern
from ..ops.views import TensorForm, form_of, replaced

aten = torch.ops.aten
T = TypeVar("T")

# These hand a tensor's numbers to Python, or its address to a kernel, without an operation.
_READS_NUMBERS = frozenset("tolist numpy __array__ __repr__ __format__".split())
_READS_ADDRESS = frozenset("data_ptr __dlpack__ __cuda_array_interface__".split())
_PRODUCTS = (aten.mm.default, aten.addmm.default)


def free_primes(sizes: Iterable[int], wanted: int, least: int = 5) -> list[int]:
    """Pick the smallest primes, from `least` on, that divide none of these sizes."""
    taken = set(filter(None, sizes))
    primes = (n for n in count(least) if all(n % factor for factor in range(2, n)))
    return list(islice((prime for prime in primes if all(size % prime for size in taken)), wanted))


@dataclass(eq=False)
class Storage:
    """The memory of a tensor and of its views."""

    nbytes: int
    is_made: bool = False  # in the pass
    follows_tokens: bool = False  # its numbers depend on the pass's inputs


@dataclass(eq=False)
class TensorRef:
    """A tensor as the trace met it. Its numbers are not kept, since some are as large as weights."""

    storage: Storage
    form: TensorForm
    offset: int
    foreign: Tensor | None = None  # itself, if it is neither the model's nor an operation's

    def __post_init__(self) -> None:
        self.dtype, self.shape = self.form.dtype, self.form.shape
        self.strides = self.form.strides or ()
        self.size = math.prod(self.shape)


class Event(NamedTuple):
    """One call in a pass, with values in the place of its tensors."""

    function: Any  # an ATen operation, one of our ops, or the name of a method that reads
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    inputs: list[TensorRef]
    results: list[TensorRef]
    written: list[TensorRef]  # the inputs that it changes
    is_read: bool  # the numbers of its inputs decide a shape, or leave torch
    author: object  # see `Trace.author`

    @property
    def name(self) -> str:
        """That of its ATen operation, in any overload and in place or not. Otherwise it is empty."""
        return getattr(self.function, "__name__", "").partition(".")[0].strip("_")

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.function, "tags", ())


class Trace:
    """The events of one pass over made-up tokens. Products of the tokens are skipped, and give zeros."""

    def __init__(self, held: list[Tensor], inputs: Iterable[Tensor], device: torch.device) -> None:
        """Start a trace. `held` are the model's tensors, and `inputs` those that stand for the tokens."""
        self.device = device
        self.events: list[Event] = []
        self.subclasses: list[type] = []  # of tensors, which turn an operation into others
        self.is_paused = False
        self._storages: weakref.WeakKeyDictionary[object, Storage] = weakref.WeakKeyDictionary()
        self._values = WeakIdKeyDictionary()
        self.plain = Tensor, compat.tensor_class(device)
        self.held = [self.value_of(tensor, is_known=True) for tensor in held]
        for storage in (self.value_of(tensor, is_known=True).storage for tensor in inputs):
            storage.is_made = storage.follows_tokens = True

    def run(self, forward: Callable[[], T]) -> T:
        return within(_Calls(self), partial(within, _Operations(self), forward))

    def unseen(self, action: Callable[[], T]) -> T:
        """Run an action of ours within the pass, and leave it out."""
        return with_patches([(vars(self), "is_paused", True)], action)

    def value_of(self, tensor: Tensor, is_known: bool = False) -> TensorRef:
        """Return the same value for as long as the tensor keeps its memory and its form."""
        form, old = form_of(tensor), self._values.get(tensor)
        storage, offset = old.storage if old else Storage(0), 0
        if form.strides is not None and not compat.inner_tensors(tensor):
            memory, offset = tensor.untyped_storage(), int(tensor.storage_offset())
            storage = self._storages.setdefault(memory, Storage(memory.nbytes()))
        if not (old and (old.storage, old.form, old.offset) == (storage, form, offset)):
            self._values[tensor] = TensorRef(storage, form, offset, None if is_known else tensor)
        return self._values[tensor]

    def author(self) -> object:
        """Say whose code is running. A subclass may want to know."""
        return None

    def call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of torch's Python functions, which will run any number of operations."""
        if name in _READS_NUMBERS or name in _READS_ADDRESS:
            value = self.unseen(partial(self.value_of, args[0]))
            if name in _READS_NUMBERS or value.storage.follows_tokens:
                self.events.append(Event(name, (value,), {}, [value], [], [], True, self.author()))
        return function(*args, **kwargs)

    def compute(self, event: Event, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the operation of an event that has no results yet."""
        if event.function in _PRODUCTS and event.arguments[-2].storage.follows_tokens:
            return args[-2].new_zeros((len(args[-2]), args[-1].shape[1]))
        if isinstance(event.function, Op):
            return event.function.blank(*args)
        return event.function(*args, **kwargs)

    def add(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation, and note it."""
        arguments, keywords = replaced((tuple(args), kwargs), Tensor, self.value_of)
        inputs = compat.leaves_of(TensorRef, (arguments, keywords))
        is_op = isinstance(function, Op)
        places = () if is_op else compat.writes_to(function)
        changed = (arguments[at] if type(at) is int else keywords[at] for at in places)
        written = [value for one in changed for value in compat.leaves_of(TensorRef, one)]
        is_read = not is_op and compat.reads_data(function, inputs)
        event = Event(function, arguments, keywords, inputs, [], written, is_read, self.author())
        if function is aten.lift_fresh.default:  # a tensor of Python's numbers
            inputs[0].foreign, inputs[0].storage.is_made = args[0].clone(), True
        result = self.compute(event, args, kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        event.results.extend(self.value_of(one, True) for one in parts if isinstance(one, Tensor))
        old, follows = {v.storage for v in inputs}, any(v.storage.follows_tokens for v in inputs)
        for storage in (value.storage for value in event.results + written):
            storage.is_made |= storage not in old
            storage.follows_tokens |= follows
        if any(isinstance(one, int | float | complex) for one in parts) and follows:
            event = event._replace(is_read=True)
        self.events.append(event)
        return result

    def leading_to(self, results: Iterable[TensorRef]) -> list[Event]:
        """List the events that these values depend on, and those that have an effect."""
        wanted, events = {value.storage for value in results}, []
        for event in reversed(self.events):
            has_effect = event.is_read or event.is_random or isinstance(event.function, Op)
            has_effect |= not all(value.storage.is_made for value in event.written)
            if has_effect or any(v.storage in wanted for v in event.results + event.written):
                events.append(event)
                wanted.update(value.storage for value in event.inputs)
        return events[::-1]

    def unseen_launches(self, results: Iterable[TensorRef] = ()) -> Iterator[Event]:
        """Find each `empty` whose tensor is read though no operation has filled it, so a kernel has."""
        unfilled: dict[Storage, Event] = {}
        for event in self.events:
            name = event.name
            for value in event.written:
                unfilled.pop(value.storage, None)
            needs_form = name.startswith("new_") or name.endswith("like")
            if not (needs_form or getattr(event.function, "is_view", False)):
                yield from (unfilled.pop(v.storage) for v in event.inputs if v.storage in unfilled)
            if "empty" in name and event.results[0].size:
                unfilled[event.results[0].storage] = event
        yield from (unfilled[value.storage] for value in results if value.storage in unfilled)


class _Operations(compat.TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self.trace
        if trace.is_paused or func.namespace == "prim":  # those ask for a device or a layout
            return func(*args, **kwargs or {})
        if subclasses := [kind for kind in types if kind not in trace.plain]:
            trace.subclasses += subclasses
            return NotImplemented
        return trace.add(func, args, kwargs or {})


class _Calls(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.trace.is_paused:
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        return self.trace.call(name, func, args, kwargs or {})


class PackedTrace(Trace):
    """The trace of a packed pass, in which each of our ops is one event, and is not run.

    Give the pass this trace's `pack`, `ids`, `positions` and `keep`.
    """

    def __init__(
        self, held: list[Tensor], like: Pack | None = None, device: torch.device | None = None
    ) -> None:
        """Make up a pass that has the windows, the patches and the further inputs of the pack `like`."""
        device = device or (held[0].device if held else torch.device("cpu"))
        self.pack = _TracedPack(self, like)
        further = like.inputs_for(1).values() if like else ()
        sizes = (size for tensor in (*held, *further) for size in tensor.shape)
        # Smaller primes turn up in slices, such as those of a RoPE with several axes.
        self.wanted, self.tokens = free_primes(sizes, 2, least=37)
        self.pack.inputs = like.inputs_for(self.tokens) if like else {}
        self.ids = torch.zeros(1, self.tokens, dtype=torch.long, device=device)
        self.positions = torch.zeros_like(self.ids)
        self.keep = torch.arange(self.wanted, device=device)
        inputs = self.ids, self.positions, self.keep, *self.pack.inputs.values()
        super().__init__(held, inputs, self.ids.device)
        self.quantised = {self.value_of(part) for one in held for part in compat.inner_tensors(one)}

    def compute(self, event: Event, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation. A view that a recording could not describe becomes a copy."""
        result = super().compute(event, args, kwargs)
        is_complex = event.name in ("view_as_complex", "view_as_real")
        return result.clone() if is_complex or self.spreads_constant(event) else result

    def spreads_constant(self, event: Event) -> bool:
        """Tell whether it gives each token the same copy of a tensor, such as a first state."""
        if event.name != "expand" or self.tokens not in event.arguments[1]:
            return False
        source = event.inputs[0]
        return not source.storage.follows_tokens and self.tokens not in source.shape

    def picks_wanted(self, event: Event) -> bool:
        """Tell whether it is the choice of the tokens whose logits are wanted."""
        is_index = event.function is aten.index.Tensor
        return is_index and event.inputs[1:] == [self.value_of(self.keep)]


class _TracedPack(Pack):
    is_live = False

    def __init__(self, trace: Trace, like: Pack | None) -> None:
        self.begin(like.windows if like else [], like)
        self.trace = trace

    def mask(self, pattern: Pattern, read: Callable[[], Window]) -> Window | Pattern:
        return super().mask(pattern, partial(self.trace.unseen, read))

    def apply(self, op: Op, *tensors: Tensor | None) -> Tensor:
        return self.trace.unseen(partial(self.trace.add, op, op.arranged(*tensors), {}))
