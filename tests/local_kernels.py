"""A local kernel in the place of the Hub's, attached by the real `kernels` package.

Like a Triton kernel, it writes its results where no dispatch mode can see it.
"""

import json
import sys

import pytest
from kernels import LocalLayerRepository, Mode, use_kernel_mapping
from transformers.integrations import hub_kernels

BUILD = "local_layers"
SOURCE = """
import ctypes, sys, torch
from torch import nn

layers, launches = sys.modules[__name__], []

def launch(name, like, compute):
    launches.append(name)
    out = torch.empty(like.shape, dtype=like.dtype)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        result = compute().to(out.dtype).reshape(out.shape).contiguous()
        ctypes.memmove(out.data_ptr(), result.data_ptr(), result.nbytes)
    if not torch.is_grad_enabled():
        return out
    return (with_gradient := compute()) - with_gradient.detach() + out

class RMSNorm(nn.Module):
    def forward(self, hidden_states):
        return launch("RMSNorm", hidden_states, lambda: type(self).forward(self, hidden_states))

class SiLU(nn.Module):
    def forward(self, input):
        return launch("SiLU", input, lambda: nn.functional.silu(input))

class rotary_pos_emb(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        def rotated(x):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

        return launch("rope", q, lambda: rotated(q)), launch("rope", k, lambda: rotated(k))

class causal_conv1d_fn(nn.Module):
    def forward(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
        def convolved():
            padded = nn.functional.pad(hidden_states, (weight.shape[-1] - 1, 0))
            result = nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
            return nn.functional.silu(result) if activation else result

        return launch("convolution", hidden_states, convolved)

class Doubled(nn.Module):
    def forward(self, hidden_states):
        return launch("Doubled", hidden_states, lambda: 2 * type(self).forward(self, hidden_states))

class Unrotated(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return launch("Unrotated", q, lambda: q), k
"""


def write_kernel(folder):
    variant = folder / "build" / "torch-cpu"
    variant.mkdir(parents=True)
    metadata = {"id": BUILD, "name": "local-layers", "version": 1, "license": "MIT"}
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    (variant / "metadata.json").write_text(json.dumps(metadata))
    (variant / "__init__.py").write_text(SOURCE)
    return folder


def as_on_a_gpu(folder, monkeypatch):
    """Makes transformers' own mapping list the kernel for a CPU. Within the result, models get it."""
    mapping = {
        name: dict(one) for name, one in hub_kernels.get_kernel_mapping_transformers().items()
    }
    for name in ("RMSNorm", "SiLU", "rotary_pos_emb", "causal_conv1d_fn"):
        modes = [Mode.INFERENCE] if name == "SiLU" else [Mode.INFERENCE, Mode.TRAINING]
        mapping[name]["cpu"] = dict.fromkeys(modes, LocalLayerRepository(folder, layer_name=name))
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping)
    return use_kernel_mapping({})


def launches():
    """The names of the kernels that have run since this was last called."""
    seen = getattr(sys.modules.get(BUILD), "launches", [])
    names = set(seen)
    seen.clear()
    return names


@pytest.fixture(scope="session")
def kernel_folder(tmp_path_factory):
    return write_kernel(tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def hub_kernels_on_the_cpu(kernel_folder, monkeypatch):
    with as_on_a_gpu(kernel_folder, monkeypatch):
        yield
    launches()
