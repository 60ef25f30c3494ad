"""Whatever happens to a model between calls and steps, each new request equals stock alone."""

import random
from contextlib import ExitStack

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, make_prompts, tensor
from peft import LoraConfig, get_peft_model
from transformers.models.llama import modeling_llama

import hf_cb

pytestmark = pytest.mark.filterwarnings("ignore:strategy=", "ignore:`keep_cache`")
STARTS = make_prompts(24, 18)
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.3),
    lambda weights: torch.optim.AdamW(weights, 0.02, fused=True),
    lambda weights: torch.optim.AdamW(weights, 0.02, foreach=True),
    lambda weights: torch.optim.Adafactor(weights, 0.1),
]


class Life:
    """A model with an adapter, and the things that its owner does to it."""

    def __init__(self, draw, monkeypatch):
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        self.model = get_peft_model(zoo.tiny_model("llama").bfloat16().float(), config)
        self.layers = self.model.base_model.model.model.layers
        self.draw, self.monkeypatch = draw, monkeypatch
        self.adapter_off, self.hooks = ExitStack(), ExitStack()
        self.rotate = modeling_llama.rotate_half

    def optimize(self):
        self.adapter_off.close()
        weights = [
            w for name, w in self.model.named_parameters() if "lora" in name or "norm" in name
        ]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        self.draw.choice(OPTIMIZERS)(weights).step()

    def write(self):
        weight = self.draw.choice(self.layers).self_attn.k_proj.weight.data
        index = self.draw.choice([..., 3, (2, 5)])
        weight[index] = weight[index] * -2 + (index is not ...) * 4

    def switch_adapter(self):
        self.adapter_off.close()
        if self.draw.random() < 0.5:
            self.adapter_off.enter_context(self.model.disable_adapter())

    def set_attribute(self):
        attention = self.draw.choice(self.layers).self_attn
        attention.scaling = self.draw.uniform(0.1, 0.5)
        attention.v_proj.scaling["default"] = self.draw.uniform(0, 3)

    def patch(self):
        factor, rotate = self.draw.uniform(-1, 1), self.rotate
        patched = self.draw.choice([rotate, lambda x: rotate(x) * factor])
        self.monkeypatch.setattr(modeling_llama, "rotate_half", patched)

    def quantize(self):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        mlp = self.draw.choice(self.layers).mlp
        if type(mlp.up_proj.weight) is torch.nn.Parameter:
            quantize_(mlp, Int8WeightOnlyConfig(version=2))
        else:
            mlp.up_proj.weight.qdata.data.neg_()

    def hook(self):
        self.hooks.close()
        vector, seen = torch.randn(zoo.HIDDEN), []
        hooks = [
            lambda _, args, hidden: hidden + vector,
            lambda _, args, hidden: hidden + vector * (hidden.shape[1] > 1),
            lambda _, args, hidden: seen.append(hidden),
        ]
        for hook in self.draw.sample(hooks, self.draw.randrange(2)):
            self.hooks.enter_context(self.draw.choice(self.layers).register_forward_hook(hook))

    def change(self):
        changes = "optimize write switch_adapter set_attribute patch quantize hook".split()
        getattr(self, self.draw.choice(changes))()

    def prompt(self):
        return self.draw.choice(STARTS) + make_prompts(3, seed=self.draw.random())[0]


def assert_greedy(model, prompt, tokens):
    """As stock alone, but for a near-tie."""
    (expected,) = alone(model, [prompt], len(tokens))
    if tokens != expected:
        step = next(i for i, token in enumerate(tokens) if token != expected[i])
        logits = model(tensor([prompt + tokens[:step]])).logits[0, -1]
        assert logits[expected[step]] - logits[tokens[step]] < 1e-4


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_life(seed, monkeypatch, either_path):
    draw = random.Random(f"{seed} {either_path}")
    torch.manual_seed(seed)
    life, keeps = Life(draw, monkeypatch), bool(seed % 2)
    generator = hf_cb.ContinuousBatchGenerator(life.model, keep_cache=keeps, max_batch_size=4)
    for number in range(10):
        for _ in range(draw.randrange(3)):
            life.change()
        if draw.random() < 0.25:  # of one width, since some hooks send the batch to stock
            prompts = [STARTS[0] + [token] for token in (5, 6, 7)]
            assert_as_alone(life.model, prompts, 3, ours={"keep_cache": keeps})
            continue
        prompt, done = life.prompt(), None
        generator.submit(hf_cb.Request(prompt, id=number, max_new_tokens=4))
        generator.submit(hf_cb.Request(life.prompt(), id=-1 - number, max_new_tokens=7))
        while not done:
            done = next((one.completion for one in generator.step() if one.id == number), None)
        assert_greedy(life.model, prompt, done.tokens)
