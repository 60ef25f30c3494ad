"""Numbers that go from the host to a device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zoo
from torch.overrides import TorchFunctionMode

from hf_cb.cache import memory
from hf_cb.cache.memory import upload


class Transfers(TorchFunctionMode):
    """Notes whether each transfer is left to finish by itself. It needs no such device."""

    def __init__(self):
        super().__init__()
        self.non_blocking = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.to, torch.Tensor.copy_):
            self.non_blocking.append(kwargs["non_blocking"])
            return args[0]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu", "cpu"])
def test_only_cuda_is_not_waited_for(kind, monkeypatch):
    monkeypatch.setattr(memory, "_pinned_like", lambda tensor: SimpleNamespace(copy_=lambda x: x))
    with Transfers() as transfers:
        upload(np.arange(3), torch.device(kind))
    assert transfers.non_blocking == [kind == "cuda"]


@pytest.mark.parametrize("make", [np.arange, torch.arange])
def test_values_arrive_on_a_device_or_in_a_tensor(make):
    target = torch.zeros(5, dtype=torch.long, device=zoo.DEVICE)
    assert upload(make(3), target.device).tolist() == [0, 1, 2]
    upload(make(3), target[1:4])
    assert target.tolist() == [0, 0, 1, 2, 0]
