"""Watches the passes that hf-cb makes of a model, and injects faults into them.

A hook cannot do that: one that counts or raises gets stock's passes. So this patches our own
classes, and the model looks untouched whenever hf-cb examines it.
"""

import copy
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FunctionType

import numpy as np
import torch

from hf_cb.backends.cpu.playback import CpuPlayback
from hf_cb.backends.cpu.program import Program
from hf_cb.model.host import Host, unwrap
from hf_cb.replay.replayer import Replayer


@dataclass
class Pass:
    number: int  # from 1
    inputs: dict  # as the model's `forward` takes them
    is_replayed: bool

    @property
    def tokens(self):
        """How many go in, with padding."""
        return self.inputs["input_ids"].numel()


class Passes(list):
    """Grows by a `Pass` for each pass of the model, be it live, replayed on a CPU, or a graph.

    `before` and `halfway` are called with each. Recording a pass does not count, nor does stock's
    own `generate`. The passes of `Host.trial`, such as the probe's, count only with `trials`.
    """

    def __init__(self, model, monkeypatch, trials=False):
        self.model = unwrap(model)
        self.before = self.halfway = lambda _: None
        self.failed = []  # the passes in which `fail` has raised
        self.hooks = {}  # a forward hook for each module, which sees the live passes alone
        self._thread = threading.local()

        def wrap(owner, name, wrapper):
            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, **k: wrapper(original, *a, **k))

        wrap(Host, "call", self._live)
        wrap(Replayer, "_look_up", self._unwatched)
        wrap(Replayer, "replay", self._replayed)
        wrap(CpuPlayback, "_programs", self._cut_in_two)
        if not trials:
            wrap(Host, "trial", self._unwatched)

    def fail(self, error, when, where="halfway"):
        """Raise the error, "before" or "halfway" through each pass for which `when(pass)`."""

        def check(one):
            if when(one):
                self.failed.append(one)
                raise error

        setattr(self, where, check)
        return self

    def fail_next(self, error):
        number = len(self) + 1
        return self.fail(error, lambda one: one.number == number)

    def _begin(self, inputs, is_replayed):
        self.append(Pass(len(self) + 1, inputs, is_replayed))
        self.before(self[-1])

    def _begin_replay(self, pack):
        ids, positions, keep = pack.tensors(self.model.device)
        keep = keep[: len(pack.wanted)]
        self._begin(ids | {"position_ids": positions, "logits_to_keep": keep}, True)

    @property
    def _state(self):
        return getattr(self._thread, "state", None)

    @contextmanager
    def _in_state(self, state):
        outer, self._thread.state = self._state, state
        try:
            yield
        finally:
            self._thread.state = outer

    def _is_watched(self, host):
        return host.model is self.model and self._state is None

    def _unwatched(self, original, *args, **kwargs):
        with self._in_state("unwatched"):
            return original(*args, **kwargs)

    def _live(self, call, host, *args, **kwargs):
        """The hooks are there only during our pass, and do nothing in another thread's."""
        if not self._is_watched(host):
            return call(host, *args, **kwargs)

        def begin(_, __, inputs):
            if self._state == "live":
                self._begin(inputs, False)

        def halfway(*_):
            if self._state == "live":
                self.halfway(self[-1])

        decoder = self.model.get_decoder()
        layers = next(one for one in decoder.modules() if isinstance(one, torch.nn.ModuleList))
        with self._in_state("live"), ExitStack() as hooks:
            hooks.enter_context(self.model.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(layers[len(layers) // 2].register_forward_hook(halfway))
            for module, hook in self.hooks.items():
                hooks.enter_context(module.register_forward_hook(hook))
            return call(host, *args, **kwargs)

    def _replayed(self, replay, replayer, playback, pack, forward):
        """Nothing can stop a graph, so there "halfway" is after it, and before its logits are used."""
        if not self._is_watched(replayer.host):
            return replay(replayer, playback, pack, forward)
        is_graph = not isinstance(playback, CpuPlayback)
        if not is_graph:
            self._begin_replay(pack)
        with self._in_state("replayed"):
            logits = replay(replayer, playback, pack, forward)
        if is_graph:
            self._begin_replay(pack)
            self.halfway(self[-1])
        return logits

    def _cut_in_two(self, programs, playback):
        """The longest program holds all layers. It stops after half of its kernels."""
        parts = programs(playback)
        longest = max(parts, key=lambda p: len(p._numbers) if isinstance(p, Program) else 0)
        for part in parts:
            if part is longest and self._state == "replayed":
                first, second = _halves(part)
                yield first
                self.halfway(self[-1])
                yield second
            else:
                yield part


def _halves(program):
    """A program's numbers are three addresses, stages that each begin with their length, and 0."""
    numbers, starts = program._numbers, [3]
    while numbers[starts[-1]]:
        starts.append(starts[-1] + numbers[starts[-1]])
    middle, end = starts[len(starts) // 2], starts[-1]
    for kept in np.r_[:middle, end], np.r_[:3, middle : end + 1]:
        half = copy.copy(program)
        half._numbers, half._places = numbers[kept], program._places[kept]
        yield half


def as_a_librarys(hook):
    """The same function, which now counts as accelerate's.

    On any module, it then sees all passes, with the probe's and stock's. None is replayed.
    """
    scope = hook.__globals__ | {"__name__": "accelerate.hooks"}
    return FunctionType(hook.__code__, scope, None, hook.__defaults__, hook.__closure__)
