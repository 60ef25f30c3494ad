"""A call leaves a model that trains as stock's call does: its weights, its modes and its gradients."""

import pytest
import torch
import zoo
from helpers import make_prompts, pad, snapshot, tensor
from passes import as_a_librarys
from peft import LoraConfig, get_peft_model
from quantising import qlora

pytest_plugins = ["local_kernels"]
pytestmark = pytest.mark.filterwarnings("error:strategy=", "error:the accelerator")
PROMPTS = make_prompts(9, 3, 6)


def with_lora(model, **settings):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(model, config)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def kernelised(model):
    model.set_use_kernels(True)
    return model


class Repacking(torch.nn.Linear):
    """Like a 4-bit layer on some processors, it loses its backward pass once it has run in eval mode."""

    is_repacked = False

    def forward(self, x):
        if not self.training:
            self.is_repacked = True
        result = torch.nn.functional.linear(x, self.weight)
        return result.detach() if self.is_repacked else result


class LibrarysRepacking(torch.nn.Linear):
    __module__, is_repacked, forward = "accelerate.hooks", False, as_a_librarys(Repacking.forward)


def repacking(model, kind):
    model.model.layers[1].mlp.up_proj.__class__ = kind
    return model


KINDS = {
    "all weights": lambda model, _: model,
    "lora": lambda model, _: with_lora(model, lora_dropout=0.2),
    "dora": lambda model, _: with_lora(model, use_dora=True),
    "qlora": lambda model, folder: qlora(folder, width=model.config.intermediate_size),
    "checkpointing": lambda model, _: checkpointed(model),
    "dropout": lambda *_: zoo.tiny_model("gpt2"),
    "hub kernels": lambda model, _: kernelised(model),
    "the user's layer repacks": lambda model, _: repacking(model, Repacking),
    "a library's layer repacks": lambda model, _: repacking(model, LibrarysRepacking),
}


def after_a_call(model, prompts, **flag):
    model.train().generate(**pad(prompts), max_new_tokens=3, **flag)
    left = [(name, names, mode) for name, names, mode, *_ in snapshot(model)[0]]
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    torch.manual_seed(0)
    model(ids := tensor(PROMPTS[:1]), labels=ids).loss.backward()
    gradients = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    assert all(one is not None and one.any() for one in gradients.values())
    return left, weights, gradients


def assert_as_after_stock(build, prompts):
    ours, *tensors = after_a_call(build(), prompts, strategy="continuous")
    stock, *expected = after_a_call(build(), prompts)
    assert ours == stock
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


@pytest.mark.usefixtures("hub_kernels_on_the_cpu")
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_batch(kind, tmp_path, either_path):
    assert_as_after_stock(lambda: KINDS[kind](zoo.tiny_model("llama"), tmp_path), PROMPTS)


@pytest.mark.sample(1)
@pytest.mark.usefixtures("hub_kernels_on_the_cpu")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("dropout", "dora")])
def test_after_a_small_call_on_a_large_model(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "")
    assert_as_after_stock(lambda: KINDS[kind](zoo.large_model(), tmp_path), PROMPTS[:1])
