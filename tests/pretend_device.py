"""A device that is only pretended: it computes on the CPU, keeps CUDA's rules, and counts.

Importing this module registers the device with torch for good, so only a process of its own does so.
"""

import dataclasses
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
vars(torch.pretend).update(
    get_amp_supported_dtype=lambda: [torch.bfloat16],
    mem_get_info=lambda device: (1 << 35, 1 << 35),
    memory_reserved=lambda device: 0,
    memory_allocated=lambda device: 0,
    current_stream=lambda device: SimpleNamespace(record_event=Event),
)
DEVICE = torch.device("pretend:0")
TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
LAUNCH_NOTHING = ("empty", "new_empty", "detach", "_unsafe_view", "_local_scalar_dense")


@dataclasses.dataclass
class Tally:
    operations: int = 0
    waits: int = 0  # of the host, for the device
    stalls: int = 0  # waits with nothing else in the queue, so that the device stands idle


tally = Tally()
queue = []  # copies that the device has yet to make, each with the count of operations before it


def wait(until=None):
    """The device is as slow as it may be: a copy is made only when the host waits for it."""
    tally.waits += 1
    tally.stalls += until is None or until == tally.operations
    while queue and (until is None or queue[0][0] < until):
        queue.pop(0)[1]()


class Event:
    def __init__(self):
        self.operations = tally.operations

    def query(self):
        return not queue or queue[0][0] >= self.operations

    def synchronize(self):
        wait(self.operations)


def pinned_like(tensor):
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    pinned.is_locked = True
    return pinned


def copy_behind(target, source):
    """Until it is made, a download's target holds nonsense, and an upload's source must not change."""
    on_host, values = target if isinstance(source, OnDevice) else source, fetched(source).clone()
    assert hasattr(on_host, "is_locked"), "a copy that does not wait needs pinned memory"

    def finish():
        if on_host is target:
            target.copy_(values)
        assert on_host.view(-1).view(torch.uint8).equal(values.reshape(-1).view(torch.uint8)), (
            "reused"
        )

    queue.append((tally.operations, finish))
    if on_host is target:
        target.fill_(torch.nan if target.is_floating_point() else -1)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        self = cls._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        self.real_values = real
        return self

    def __repr__(self):
        return repr(self.real_values)

    def tolist(self):
        wait()
        return self.real_values.tolist()

    def data_ptr(self):
        return self.real_values.data_ptr()

    def untyped_storage(self):
        return self.real_values.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def sent(values):
    return tree_map_only(torch.Tensor, OnDevice, values)


def fetched(values):
    return tree_map_only(OnDevice, lambda one: one.real_values, values)


def moved(model):
    twins = {id(one): OnDevice(one.detach()) for one in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        for held in module._parameters, module._buffers:
            held.update({name: twins[id(one)] for name, one in held.items() if one is not None})
    return model


def is_ours(device):
    return device is not None and torch.device(device).type == DEVICE.type


def run(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    given = [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)]
    there = [one for one in given if isinstance(one, OnDevice)]
    here = [one for one in given if one.ndim and not isinstance(one, OnDevice)]
    if not (there or is_ours(kwargs.get("device"))):
        return operation(*args, **kwargs)
    stays = kwargs.get("device") is None or is_ours(kwargs["device"])
    if name in ("_to_copy", "copy_"):
        crosses = len(there) < len(given) or not stays
        waits = crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))
        if crosses and not waits:
            target = args[0] if name == "copy_" else None
            copy_behind(target, given[-1])
            if target is not None and not isinstance(target, OnDevice):
                tally.operations += 1
                return target
    elif name in TAKE_HOST_INDICES and isinstance(args[0], OnDevice):
        assert not any(one is value for one in here for value in args[2:]), "values on the host"
        waits = bool(here) or (name == "index" and any(t.dtype is torch.bool for t in given[1:]))
    else:
        assert not (there and here), f"{name} has tensors on two devices"
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *operation.tags
        }
        waits = bool(reads) and kwargs.get("output_size") is None
    if waits:
        wait()
    tally.operations += not (operation.is_view or name in LAUNCH_NOTHING)
    on_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
    result = operation(*fetched(args), **fetched(kwargs) | on_cpu)
    if not operation._schema.is_mutable:
        return sent(result) if stays else result
    written = kwargs.get("out", args[0])
    if isinstance(written, OnDevice) and written.shape != (real := written.real_values).shape:
        with torch._C._DisableTorchDispatch():
            written.as_strided_(real.shape, real.stride(), real.storage_offset())
    return written


class Factories(TorchDispatchMode):
    """An operation such as `zeros` has no tensor of ours to lead it here."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


class PythonValues(TorchFunctionMode):
    """Torch makes tensors of Python's lists and numbers below the dispatcher. Here they are uploads."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, is_there = kwargs or {}, bool(args) and isinstance(args[0], OnDevice)
        if function is torch.histc and is_there:  # only CUDA's takes integers
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if function is torch.Tensor.new_tensor and is_there:
            function, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": DEVICE} | kwargs
            args = args[1:]
        if function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0]):
            made = function(*fetched(args), **kwargs | {"device": "cpu"})
            return made.to(DEVICE) if is_ours(kwargs.get("device")) else made
        if is_there and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(
                torch.tensor(one).to(DEVICE) if type(one) is list else one for one in index
            )
            values = (torch.as_tensor(v, dtype=args[0].dtype) for v in args[2:])
            args = (
                args[0],
                index,
                *(v if isinstance(v, OnDevice) or v.ndim else OnDevice(v) for v in values),
            )
        if is_there and function is torch.nn.functional.scaled_dot_product_attention:
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
            assert all(isinstance(one, OnDevice) for one in tensors), "attention on two devices"
            tally.operations += 1
            with torch._C._DisableTorchDispatch():
                return OnDevice(function(*fetched(args), **fetched(kwargs)))
        return function(*args, **kwargs)
