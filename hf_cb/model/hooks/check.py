"""Lets foreign hooks run in our passes for as long as they do there what they would do in stock's.

Every real call is followed by a spy. A hook that only watches is left at that. One that edits must do
so by one formula in all calls, and must pass `tokenwise.py`. One that has looked at a size or a value
may be idle only because our passes differ, so it is also rehearsed on stock's shapes. What hooks
remember of a rehearsal is taken back, and so is the whole run if it has to go to stock.
"""

from __future__ import annotations

import contextlib
import dis
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from ...cache.memory import is_out_of_memory
from ..compat import Model
from ..patches import undoing, with_patches, within
from ..stock import NeedsStock
from .calls import Call, Sample, Shape, inner_places
from .foreign import Finder, Hook, with_stand_ins
from .snapshot import Place, Snapshot
from .spy import UNEVEN, Formula, Journal, Spy, leaves, take_back
from .tokenwise import TokenSpy, primes_for

MAX_REHEARSED_TOKENS = 1 << 14  # a larger pass is rehearsed with fewer rows
MAX_REHEARSED_STEPS = 512  # in a run, beyond the first of each call
_MISFITS = (LookupError, TypeError, AttributeError, ValueError, RuntimeError, AssertionError)
_everywhere = threading.RLock()  # the tables of global hooks belong to the whole process

# In passes of our own making, as the probe's; in a run's passes; in passes that are just stock's.
Mode = Literal["muted", "checked", "live"]
T = TypeVar("T")


class HookCheck:
    """Of one run."""

    def __init__(self, model: Model, modules: list[nn.Module]) -> None:
        self.model, self.find = model, Finder(modules)
        self.mode: Mode = "muted"
        self.begin()

    def begin(self) -> None:
        """Forget all. From here on, the run can be taken back."""
        self._can_take_back = True
        self._start: Snapshot | None = None
        self._start_hooks: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._journal: Journal = {}
        self._paused: Snapshot | None = None
        self._expected: dict[Shape, int] = {}  # stock's first passes, and the steps after each
        self._steps_left = MAX_REHEARSED_STEPS
        self._forget_hooks()

    def _forget_hooks(self) -> None:
        self._hooks: list[Hook] = []
        self._inner: dict[Hashable, list[Place]] = {}
        self._samples: dict[Hashable, Sample] = {}  # for each hook on each module
        self._formulas: dict[Hashable, list[Formula]] = {}
        self._unproven: set[Hashable] = set()  # they edit, and have not been through `tokenwise`
        self._curious: set[Hashable] = set()
        self._unseen = list(self._expected)
        self._problem: str | None = None
        self._spy: Spy | None = None

    def expect(self, rows: int, width: int, chunk_size: int | None, budget: int) -> None:
        """Stock would run such a batch."""
        chunk = min(chunk_size or width, width)
        past = (width - 1) // chunk * chunk
        first, last = Shape(rows, chunk), Shape(rows, width - past, past)
        for shape, steps in {first: 0, last: budget - 1}.items():
            if self._expected.get(shape, -1) < steps:
                self._unseen.append(shape)
                self._expected[shape] = steps

    def pause(self) -> None:
        """The caller has the tokens so far, and may now change a hook on purpose."""
        self._can_take_back, self._start, self._journal = False, None, {}
        self._paused = self._snapshot(self._hooks) if self._hooks else None

    def resume(self) -> bool:
        """Whether the caller has changed a hook."""
        if has_changed := bool(self._paused and self._paused.has_changed()):
            self._forget_hooks()
        self._paused = None
        return has_changed

    @property
    def have_edited(self) -> bool:
        return any(self._formulas.values())

    def in_mode(self, mode: Mode, action: Callable[[], T]) -> T:
        return with_patches([(vars(self), "mode", mode)], action)

    def run(self, forward: Callable[[], T], width: int | None) -> T:
        """One pass."""
        if self.mode == "checked":
            return self._run_checked(forward, width)
        return self._run_muted(forward) if self.mode == "muted" else forward()

    def _run_muted(self, action: Callable[[], T]) -> T:
        """A replaced `forward` cannot be left out, so it is made to forget the pass."""
        hooks, thread = self.find(), threading.get_ident()
        if not hooks:
            return action()

        def silent(hook: Hook, *args: Any) -> Any:
            return None if threading.get_ident() == thread else hook.function(*args)

        stand_ins: list[tuple[Hook, Callable[..., Any]]] = [
            (hook, partial(silent, hook)) for hook in hooks if hook.kind != "forward"
        ]
        before = self._snapshot([hook for hook in hooks if hook.kind == "forward"])
        return undoing(partial(_with_stand_ins, stand_ins, action), before.restore)

    def _run_checked(self, forward: Callable[[], T], width: int | None) -> T:
        """`NeedsStock` comes only once the pass is over: other processes may be in it too."""
        hooks = self.find()
        if [hook.identity for hook in hooks] != [hook.identity for hook in self._hooks]:
            self._forget_hooks()
            self._hooks, self._inner = hooks, {h.identity: inner_places(h) for h in hooks}
        if not hooks:
            return forward()
        is_first = self._start is None and self._can_take_back
        if is_first:
            self._start = self._snapshot(hooks)
            self._start_hooks = [(h.table, dict(h.table)) for h in hooks if h.kind != "forward"]
        self._width, self._thread = width, threading.get_ident()
        try:
            result = _with_stand_ins([(hook, partial(self._call, hook)) for hook in hooks], forward)
        except Exception as error:
            if self._problem:  # no wonder, then
                raise NeedsStock(self._problem) from error
            raise
        self._check_that_they_stay()
        if self._problem is None and self._is_rehearsal_due():
            self._rehearse(self._start if is_first else None)
        if self._problem:
            raise NeedsStock(self._problem)
        return result

    def _snapshot(self, hooks: list[Hook]) -> Snapshot:
        hosts = [hook.module for hook in hooks if hook.module is not None]
        helpers = [helper for module in hosts for helper in self.find.helpers.get(module, ())]
        noise = torch.default_generator, *torch.cuda.default_generators
        return Snapshot([*(hook.function for hook in hooks), *hosts, *helpers, *noise])

    def take_back(self) -> None:
        """Let the hooks forget the run, unless the caller has had tokens of it."""
        if self._start:
            self._start.restore()
            take_back(self._journal)
            for table, hooks in self._start_hooks:
                table.clear()
                table.update(hooks)
            self._start = None

    def _object(self, call: Call | None, what: str) -> None:
        if self._problem is None:
            names = {module: name for name, module in self.model.named_modules()}
            kind = "replaced forward of" if call and call.hook.kind == "forward" else "hook on"
            who = f"the {kind} `{names.get(call.module) or 'the model'}`" if call else "a hook"
            self._problem = f"{who} {what}"

    # Real calls

    def _call(self, hook: Hook, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a hook."""
        is_nested = self._spy is not None and not self._spy.is_paused
        if is_nested or threading.get_ident() != self._thread:
            return hook.function(*args, **kwargs)
        if hook.module is not None and hook.kind == "forward":
            call = Call(hook, hook.module, args, kwargs)
        else:
            call = Call(hook, args[0], args[1:])
        outer, spy = self._spy, Spy(self._journal if self._start else None)
        key = hook.identity, id(call.module)
        try:
            self._spy = spy
            result = call.make(spy, self._inner[hook.identity])
        except _MISFITS as error:
            refuses_shape = isinstance(error, AssertionError) or (
                spy.is_curious and key not in self._samples
            )
            if (
                spy.is_in_original
                or is_out_of_memory(error)
                or (_is_deliberate(error) and not refuses_shape)
            ):
                raise
            self._object(call, f"fails on our passes ({type(error).__name__}: {str(error)[:80]})")
            if hook.kind == "forward":
                raise
            return None
        finally:
            self._spy = outer
        if key not in self._samples:
            is_head = call.module is self.model.get_output_embeddings()
            self._formulas[key] = spy.edits
            self._unproven |= {key} if spy.edits else set()
            self._samples[key] = Sample(call, self._width, is_head, call.module is self.model)
        if (spy.is_curious or call.takes_keywords) and key not in self._curious:
            self._unseen = list(self._expected)
            self._curious.add(key)
        self._compare(key, call, spy, "does not do the same in every pass")
        return None if self._problem and hook.kind != "forward" else result

    def _compare(self, key: Hashable, call: Call, spy: Spy, otherwise: str) -> None:
        if any(leaf is UNEVEN for _, leaf in leaves(spy.edits)):
            self._object(call, "does not treat all rows and positions alike")
        elif spy.edits != self._formulas[key]:
            self._object(call, otherwise)

    def _check_that_they_stay(self) -> None:
        """Our passes do not cover the tokens that stock's of the same number do."""
        before, now = ({hook.identity for hook in some} for some in (self._hooks, self.find()))
        editing = {s.call.hook.identity for key, s in self._samples.items() if self._formulas[key]}
        if now - before or editing - now:
            self._object(None, "adds or removes hooks")

    # Rehearsals

    def _is_rehearsal_due(self) -> bool:
        return bool(self._unproven or (self._curious and self._unseen))

    def _rehearse(self, start: Snapshot | None) -> None:
        """From the `start` of the run, if nothing has come since but its first pass."""
        now = self._snapshot(self._hooks)
        tables = [(h.table, dict(h.table)) for h in self._hooks if h.kind != "forward"]
        journal: Journal = {}

        def play() -> None:
            if self._curious:  # all take part, since one may tell another what it has seen
                for shape in self._unseen:
                    (start or now).restore()
                    self._play_call(shape, start or now, journal)
                self._unseen = []
            if self._unproven:
                (start or now).restore()
                primes = primes_for({n for sample in self._samples.values() for n in sample.sizes})
                cast = [key for key in self._samples if self._curious or key in self._unproven]
                self._play(cast, Shape(*primes), partial(TokenSpy, journal, primes))
                self._unproven = set()

        def forget() -> None:
            take_back(journal)
            now.restore()
            for table, hooks in tables:
                table.update(hooks)

        undoing(play, forget)

    def _play_call(self, first: Shape, before: Snapshot, journal: Journal) -> None:
        """Stock's prefill and a step; all its steps if a hook counts, as it may count positions."""
        rows = min(first.rows, max(MAX_REHEARSED_TOKENS // first.width, 2))
        self._play(self._samples, first._replace(rows=rows), partial(Spy, journal))
        for step in range(min(self._expected[first], 1 + self._steps_left)):
            if step == 1 and not before.has_counted():
                break
            self._steps_left -= step > 0
            shape = Shape(first.rows, 1, first.past + first.width + step)
            self._play(self._samples, shape, partial(Spy, journal))

    def _play(self, cast: Iterable[Hashable], shape: Shape, new_spy: Callable[[], Spy]) -> None:
        for key in cast:
            if self._problem:
                return
            sample, spy = self._samples[key], new_spy()
            call = sample.call_for(shape, is_stocks=not isinstance(spy, TokenSpy))
            try:
                inner = self._inner[call.hook.identity]
                within(sample.autocast(), partial(call.make, spy, inner, is_rehearsal=True))
            except (Exception, KeyboardInterrupt) as error:
                is_staged = _is_deliberate(error) and not self._formulas[key]
                if isinstance(error, KeyboardInterrupt) and not is_staged:
                    raise
                # What a watcher means to raise can wait for a real pass.
                has_tripped = isinstance(error, _MISFITS) and not _is_deliberate(error)
                if self._formulas[key] or (has_tripped and not is_out_of_memory(error)):
                    self._object(call, "depends on the shape of a pass")
            else:
                self._compare(key, call, spy, "depends on the shape of a pass, or on its number")


def _with_stand_ins(stand_ins: list[tuple[Hook, Callable[..., Any]]], action: Callable[[], T]) -> T:
    is_global = any(hook.module is None for hook, _ in stand_ins)
    with _everywhere if is_global else contextlib.nullcontext():
        return with_stand_ins(stand_ins, action)


def _is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise`, and not from tripping over a value."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
