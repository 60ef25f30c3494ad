"""The check of whether the user's hooks, modules and patched functions may run in our passes.

They may if they have no effects, and treat every token alike. A hook must be pure by its code. Then
one pass is traced, and the operations that the user's code asks for are checked. That code may read
anything, so a digest of the trace also stands for its settings in the model's `Identity`.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from ..core.fallback import Fallback
from ..model.checksum import Checksum, can_read
from ..model.code import LIBRARIES
from ..model.hooks import Hook, with_stand_ins
from ..model.host import ChangedByTrial, Host
from ..model.patches import Patch, with_patches
from ..replay.trace import Event, Storage, TensorRef, Trace
from .dummy import BatchTrace
from .proof import TokenAxes
from .sizes import SizeGuard

UNEVEN = "does not treat all rows and positions alike"
HAS_EFFECTS = "changes what it holds in each pass"
IMPURE = (
    "does more than tensor arithmetic: it keeps, counts, prints or sets something, or reads a size "
    "or a value (to keep refill, use `capture` and `steer` in its place)"
)
_OWN_CODE = "its own code"  # the author of what the user's code does outside a hook
# Their frames only pass a call on.
_PASSING = frozenset(["hf_cb", "torch", "einops", *sys.stdlib_module_names])

T = TypeVar("T")


def examine(host: Host) -> Fallback | None:
    """Say why the user's code needs stock's passes, or else complete the model's identity.

    Call it while the model is borrowed.
    """
    identity, model = host.identity, host.model
    if not identity.has_users_code:
        return None
    if hook := identity.impure_hook:
        return Fallback(f"{hook.described(model)} {IMPURE}", needs_batch=True)
    if identity.hooks and model.config.is_encoder_decoder:
        first = identity.hooks[0].described(model)
        return Fallback(f"it has an encoder, and {first}", needs_batch=True)
    if identity.has_iterator and not identity.is_complete:
        reason = "its own code holds an iterator, which our passes would use up"
        return Fallback(reason, needs_batch=True)
    if function := identity.writing_function:
        cure = "take that out, or use `capture`"
        return Fallback(f"its `{function}` prints, logs or saves something", cure, needs_batch=True)
    trace = _UsersTrace(host)
    stand_ins = [(hook, partial(trace.call_hook, hook)) for hook in trace.unseen_hooks]
    try:
        host.trial(partial(with_stand_ins, stand_ins, trace.take))
    except ChangedByTrial:
        return Fallback(f"{_OWN_CODE} {HAS_EFFECTS}", needs_batch=True)
    if not (problems := list(_problems_in(trace))):
        host.identity.note_recording(_digest_of(trace))
        return None
    author, problem = next((one for one in problems if one[1] == HAS_EFFECTS), problems[0])
    who = author.described(model) if isinstance(author, Hook) else author
    return Fallback(f"{who} {problem}", needs_batch=bool(identity.hooks) or problem == HAS_EFFECTS)


class _UsersTrace(BatchTrace):
    """A trace that knows who asks for each operation, and keeps the user's code from writing outside."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.axes = TokenAxes(*self.primes)
        self.unseen_hooks = [hook for hook in host.identity.hooks if hook.module is not None]
        self.size_users: list[object] = []  # the authors who have acted on a size of the pass
        self.guard: SizeGuard
        self.hook: Hook | None = None  # that is running

    def run(self, forward: Callable[[], T]) -> T:
        # Only for now: the guard refers to this trace, and a cycle would keep the model alive.
        guard: Patch = vars(self), "guard", SizeGuard(self.axes, self._note_use_of_size)
        return with_patches([guard], partial(super().run, forward))

    def call_hook(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        self.unseen_hooks = [other for other in self.unseen_hooks if other is not hook]
        outer, self.hook = self.hook, hook
        result = hook.function(*args, **kwargs)
        self.hook = outer
        return result

    def author(self) -> Hook | str | None:
        """Return None if a library's code is running, and not the user's."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not Trace.run.__code__:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _PASSING:
                return None if package in LIBRARIES else self.hook or _OWN_CODE
            frame = frame.f_back
        return None

    def call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        run = partial(super().call, name, function, args, kwargs)
        return self.guard.call(name, args, kwargs, run) if self.author() else run()

    def compute(self, event: Event, args: Any, kwargs: dict[str, Any]) -> Any:
        if event.author and _writes_outside(event):
            return kwargs.get("out", args[0])  # as it was
        return super().compute(event, args, kwargs)

    def _note_use_of_size(self) -> None:
        self.size_users += filter(None, [self.author()])


def _writes_outside(event: Event) -> bool:
    return not all(value.storage.is_made for value in event.written)


def _problems_in(trace: _UsersTrace) -> Iterator[tuple[object, str]]:
    """Find each author whose code could tell our passes from stock's, with the reason."""
    for event in (event for event in trace.events if event.author):
        of_tokens = [value for value in event.inputs if value.storage.follows_tokens]
        # Where no axis shows the tokens, as in one expert's share of them, nothing can be checked.
        is_blind = any(trace.axes.tokens_in(value) == 1 for value in of_tokens)
        if _writes_outside(event):
            yield event.author, HAS_EFFECTS
        elif (of_tokens or not event.is_read) and (is_blind or trace.axes.fault_of(event)):
            yield event.author, UNEVEN
    yield from ((author, UNEVEN) for author in trace.size_users)
    for event in (event for event in trace.unseen_launches() if event.author):
        yield event.author, "launches a kernel that is no operation of torch's"
    if trace.error:
        yield trace.hook or _OWN_CODE, f"fails on a pass of another shape ({trace.error!r:.80})"
    for hook in trace.unseen_hooks:
        yield hook, "does not run in a pass over text, so it cannot be checked"


def _digest_of(trace: Trace) -> bytes:
    """Sum up every operation. A tensor that is neither the model's nor the pass's goes by its content."""
    numbers: dict[Storage, int] = {value.storage: at for at, value in enumerate(trace.held)}

    def described(thing: object) -> object:
        if isinstance(thing, tuple | list):
            return list(map(described, thing))
        if not isinstance(thing, TensorRef):
            return thing
        foreign = thing.foreign
        content = foreign is not None and can_read(foreign) and Checksum([foreign]).digest()
        number = numbers.setdefault(thing.storage, -len(numbers))
        return number, content, thing.dtype, thing.shape, thing.strides, thing.offset

    calls = ((str(e.function), e.arguments, [*e.keywords.items()], e.results) for e in trace.events)
    return hashlib.sha256(repr(list(map(described, calls))).encode()).digest()
