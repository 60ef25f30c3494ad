"""A `device_map` over two devices, on a machine that has one."""

import pytest
import torch
import zoo
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from helpers import alone, assert_as_alone, completions, continuous, make_prompts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.skipif("config.getoption('device') != 'cpu'", reason="a pretence on CPUs")
(PREFIX,) = make_prompts(130, seed=1)
PROMPTS = [*make_prompts(11, 3, 7), [*PREFIX, 5], [*PREFIX, 6, 7]]
FAR = torch.device("meta")


class Far(torch.Tensor):
    """Has values, but says that it is on another device."""

    __module__ = "torch"  # it stands for a plain tensor, and not for code of the user's
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, near):
        layout = near.shape, near.stride(), near.storage_offset()
        far = cls._make_wrapper_subclass(cls, *layout, dtype=near.dtype, device=FAR)
        far.near = near
        return far

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("only under TwoDevices")


class TwoDevices(TorchDispatchMode):
    """As strict as CUDA: only a copy, a scalar or an index from the CPU may cross over."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__.partition(".")[0]
        # `torch.tensor([], device=FAR)` is made behind our back.
        args = tree_map_only(
            torch.Tensor,
            lambda t: Far(torch.empty(0, dtype=t.dtype)) if t.is_meta and t.shape == (0,) else t,
            args,
        )
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_far = any(isinstance(tensor, Far) for tensor in tensors)
        crosses = name == "copy_" or (name in ("index", "index_put_") and isinstance(args[0], Far))
        if is_far and not crosses and any(t.ndim and not isinstance(t, Far) for t in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        if kwargs.get("device") is not None:
            is_far, kwargs["device"] = kwargs["device"] == FAR, torch.device("cpu")
        near_args, near_kwargs = tree_map_only(Far, lambda far: far.near, (args, kwargs))
        result = func(*near_args, **near_kwargs)
        if name.endswith("_") or "out" in kwargs:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, Far, result) if is_far else result


def spread(kind):
    """With the hooks that `device_map` hangs on it, and three of four layers far away."""
    model = zoo.tiny_model(kind).requires_grad_(False)
    for layer in model.model.layers[1:]:
        for module in layer.modules():
            for name, weight in module._parameters.items():
                module._parameters[name] = None if weight is None else weight.to(FAR)
        add_hook_to_module(layer, AlignDevicesHook(FAR, skip_keys=["cache", "past_key_values"]))
    for module in (model.model.layers[0], model.model.norm, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    return model


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_each_layers_cache_and_indices_are_on_its_own_device(kind, either_path):
    expected = alone(zoo.tiny_model(kind), PROMPTS, 12)
    with TwoDevices():
        output = continuous(spread(kind), PROMPTS, max_new_tokens=12)
    assert completions(output) == expected and output.stats.runner == "packed"


def test_the_fullest_device_sets_the_batch_size(monkeypatch):
    def rows(near, far):
        monkeypatch.setattr(
            "hf_cb.engine.workspace.free_bytes", {torch.device("cpu"): near, FAR: far}.get
        )
        with TwoDevices():
            prompts = make_prompts(*[20] * 16)
            output = continuous(spread("llama"), prompts, max_new_tokens=2, max_batch_size=None)
        return output.stats.peak_batch_size

    plenty, little = 10**9, 100_000
    assert rows(plenty, plenty) == 16
    assert 1 < rows(plenty, 3 * little) == rows(little, plenty) < 16


def test_the_heads_index_can_be_used_on_any_device(watch):
    model = zoo.tiny_model("llama")
    add_hook_to_module(model, AlignDevicesHook("cpu:0", io_same_device=True))
    add_hook_to_module(model.model.layers[3], AlignDevicesHook("cpu:1"))
    assert assert_as_alone(model, PROMPTS, 5).stats.runner == "packed"
    passes = watch(model)
    continuous(model, PROMPTS, max_new_tokens=2)
    indices = [one.inputs["logits_to_keep"] for one in passes]
    assert indices and not any(map(torch.is_tensor, indices))  # accelerate would move a tensor
