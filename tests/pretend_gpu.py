"""What stands in for a GPU: Triton's interpreter with checks of its own, and graphs that replay on a CPU."""

import bisect
import dataclasses
import gc
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from pytest import MonkeyPatch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime import interpreter

from hf_cb.backends import self_check
from hf_cb.backends.cuda import capture, graphs, launches, sampling
from hf_cb.model.compat import reads_data
from hf_cb.ops.base import CannotReplay
from hf_cb.replay import replayer


@contextmanager
def installed():
    """Kernels are checked for their bounds, new memory holds NaN or wild indices, and passes are captured."""
    _quicken()
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    with MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", lambda *a: _check(*a[:2]) or load(*a))
        patch.setattr(builder, "create_masked_store", lambda *a: _check(a[0], a[2]) or store(*a))
        patch.setattr(interpreter.InterpretedFunction, "run", _launch)
        patch.setattr(capture, "capturer_for", lambda _: Capturer())
        patch.setattr(graphs, "MIN_TOKENS", 4)  # the interpreter takes long for padding
        patch.setattr(graphs, "MIN_WANTED", 1)
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


@cache
def _quicken():
    """The interpreter patches all of `triton.language` anew for each call of a helper."""
    patch, done = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang, builder = patch_once, interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


_starts, _storages = [], {}  # of the tensors that kernels may have been given


def _note(tensors):
    for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu):
        if (end := storage.data_ptr() + storage.nbytes()) > (start := storage.data_ptr()):
            _starts[bisect.bisect_left(_starts, start) : bisect.bisect_left(_starts, end)] = [start]
            _storages[start] = end, StorageWeakRef(storage)


def _is_in_one_tensor(first, last):
    start = _starts[bisect.bisect_right(_starts, first) - 1]
    end, storage = _storages[start]
    return start <= first and last < end and not storage.expired()


def _check(pointers, mask):
    """A tensor whose address a kernel has read from a table is found among all that are alive."""
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if used.size and not _is_in_one_tensor(*(span := (int(used.min()), int(used.max())))):
        _note(one for one in gc.get_objects() if type(one) is torch.Tensor)
        assert _is_in_one_tensor(*span), "a kernel reaches out of bounds, or into freed memory"


_run, _tapes = interpreter.InterpretedFunction.run, []


def _launch(kernel, *arguments, **options):
    for tape in _tapes:
        tape.note(partial(_launch, kernel), arguments, options, None, kernel.__name__)
    with _disable_current_modes(), np.errstate(all="ignore"):
        _note(_tensors_in(arguments))
        _run(kernel, *arguments, **options)


class _Outside:
    """A tensor that a graph has not made. The graph knows its address, and does not keep it alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self.form = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        assert storage is not None, "a graph uses memory that was freed"
        return torch.zeros(0, dtype=self.dtype).set_(storage, *self.form)


class Tape(TorchDispatchMode):
    """All launches of some code, be they PyTorch's or Triton's, and its waits for the device."""

    def __init__(self):
        super().__init__()
        self.calls, self.launches, self.waits, self._own = [], [], [], set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if reads_data(function, _tensors_in([arguments, options])):
            self.waits.append(str(function))
        result = function(*arguments, **options or {})
        given = set(map(_memory_of, _tensors_in([arguments, options])))
        made = set(map(_memory_of, _tensors_in(result))) - given
        self._own |= made
        if "empty" in str(function):
            self.calls.append((None, (), {}, result))
        elif made or function._schema.is_mutable:
            self.note(function, arguments, options or {}, result if made else None, str(function))
        return result

    def note(self, function, arguments, options, result, name):
        def kept(one):
            is_outside = isinstance(one, torch.Tensor) and _memory_of(one) not in self._own
            return _Outside(one) if is_outside else one

        self.calls.append((function, *tree_map(kept, (arguments, options)), result))
        self.launches.append(name)

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for function, *given, result in self.calls:
                arguments, options = tree_map(_found, given)
                new = function(*arguments, **options) if function else None
                for target, source in zip(_tensors_in(result), _tensors_in(new), strict=False):
                    target.copy_(source)


def _found(one):
    return one.tensor() if isinstance(one, _Outside) else one


def _memory_of(tensor):
    return tensor.untyped_storage()._cdata


def _tensors_in(things):
    return [one for one in tree_leaves(things) if isinstance(one, torch.Tensor)]


@contextmanager
def taping():
    _tapes.append(tape := Tape())
    try:
        with tape:
            yield tape
    finally:
        _tapes.remove(tape)


class Capturer:
    """As in a CUDA graph, a replay runs no Python of the product's or the model's."""

    def capture(self, function):
        with taping() as tape:
            function()
        if tape.waits:
            raise CannotReplay(capture.WAITS)
        return tape.replay


@contextmanager
def without_kernels():
    """Triton's launches are noted and not run. Results are then nonsense, so every check is taken to pass."""

    def run_and_pass(_, check):
        return check() or True

    with MonkeyPatch.context() as patch:
        patch.setitem(globals(), "_run", lambda *_, **__: None)
        for module in self_check, replayer:
            patch.setattr(module, "passes", run_and_pass)
        patch.setattr(self_check, "_verdicts", {})
        patch.setattr(self_check, "is_close", lambda *_: True)
        patch.setattr(self_check, "logits_agree", lambda *_: True)
        patch.setattr(launches, "INTERPRETS", False)  # which allows bfloat16
        patch.setattr(replayer.Replayer, "replay", lambda _, one, *given: one.run(*given).zero_())
        patch.setattr(sampling.CudaSampler, "_launch", _draw_ones)
        patch.setattr(sampling.CudaSampler, "table", lambda sampler: sampler.results.fill_(1))
        yield


def _draw_ones(sampler, logits, launch=sampling.CudaSampler._launch):
    launch(sampler, logits)
    sampler.all_ids.fill_(1)
