"""Each fast kernel against plain PyTorch, and what happens when one is wrong, missing or not worth it."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import alone, assert_as_alone, continuous, make_prompts
from transformers.models.cohere.modeling_cohere import apply_rotary_pos_emb as interleaved_rope
from transformers.models.llama.modeling_llama import LlamaMLP, apply_rotary_pos_emb

import hf_cb
from hf_cb.backends import accelerators, checks, payoff
from hf_cb.backends.cpu import elementwise, fusion, products
from hf_cb.backends.cpu.attention import CpuBackend
from hf_cb.backends.cpu.product import PanelProduct
from hf_cb.core.job import Job

PROMPTS = make_prompts(12, 3, 7)


@pytest.fixture(autouse=True)
def _on(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    torch.manual_seed(0)


@pytest.mark.parametrize("method", [PanelProduct, products.onednn, products.swapped])
@pytest.mark.parametrize("seed", range(12))
def test_products(method, seed):
    draw = random.Random(seed)
    depth, rows = draw.randint(1, 150), draw.randint(1, 40)
    weights = [torch.randn(draw.randint(1, 200), depth) for _ in range(draw.randint(1, 3))]
    weights = [w.bfloat16().float() if seed % 2 else w for w in weights]
    weights = [w.T.contiguous().T if seed % 3 == 0 else w for w in weights]
    biases, x = (
        [draw.choice([None, torch.randn(len(w))]) for w in weights],
        torch.randn(1, rows, depth),
    )
    for ours, weight, bias in zip(method(weights, biases)(x), weights, biases, strict=True):
        torch.testing.assert_close(ours, F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("rows", [1, 12, 13, 96, 97, 301])
def test_plain_and_gated_products_in_blocks_of_rows(rows, threads):
    weights = [
        torch.randn(128, 37).bfloat16().float() if rows % 2 else torch.randn(128, 37)
        for _ in range(2)
    ]
    biases, x = [torch.randn(128), torch.randn(128)], torch.randn(rows, 37)
    product = PanelProduct(weights, biases)
    product.threads = threads
    gate, up = products.plain(weights, biases)(x)
    torch.testing.assert_close(tuple(product(x)), (gate, up), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(product.gated(x), F.silu(gate) * up, atol=1e-3, rtol=1e-5)
    assert (
        product.can_gate
        and not PanelProduct([weight[:120] for weight in weights], [None, None]).can_gate
    )


def test_weights_are_halved_only_if_no_bit_is_lost():
    weight = torch.randn(130, 40).bfloat16().float()
    assert PanelProduct([weight], [None]).panels.dtype is torch.bfloat16
    weight[129, 39] = torch.nextafter(weight[129, 39], torch.tensor(9.0))
    product = PanelProduct([weight], [None])
    assert product.panels.dtype is torch.float32 and product(torch.eye(40))[0].T.equal(weight)


def test_gate_over_the_whole_range():
    gate = torch.cat([torch.linspace(-120, 120, 4092), torch.tensor([0, -1e30, 1e30, torch.nan])])[
        None
    ]
    torch.testing.assert_close(
        elementwise.silu_gate(gate, torch.ones_like(gate)),
        F.silu(gate),
        atol=1e-30,
        rtol=1e-6,
        equal_nan=True,
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.filterwarnings("error:the accelerator")
def test_fused_kernels_really_run(kind, monkeypatch):
    monkeypatch.setitem(zoo.OVERRIDES, kind, {"head_dim": 32})
    model, ran = zoo.tiny_model(kind), set()
    monkeypatch.setenv(
        "HF_CB_ACCELERATORS", "always,no-products"
    )  # our product would take over the gate
    continuous(model, PROMPTS, max_new_tokens=1)  # the self-checks call them too
    for name in ("rms_norm", "rotate", "silu_gate"):
        monkeypatch.setattr(
            fusion, name, lambda *a, name=name: ran.add(name) or getattr(elementwise, name)(*a)
        )
    assert_as_alone(model, PROMPTS, 5)
    assert ran == {"rms_norm", "rotate"} | ({"silu_gate"} if "gemma" not in kind else set())


@pytest.mark.filterwarnings("error:the accelerator")
def test_our_product_takes_over_the_gate(monkeypatch):
    monkeypatch.setitem(zoo.OVERRIDES, "llama", {"intermediate_size": 128, "mlp_bias": True})
    monkeypatch.setattr(products, "choose", lambda *_, **__: PanelProduct)
    rows, gated = [], PanelProduct.gated
    monkeypatch.setattr(
        PanelProduct, "gated", lambda self, x: rows.append(x.shape[1]) or gated(self, x)
    )
    assert (
        assert_as_alone(zoo.tiny_model("llama"), PROMPTS, 5).stats.accelerators and 12 + 7 in rows
    )


class RarelyClamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e6)) * self.up_proj(x))


class Scaled(LlamaMLP):
    def forward(self, x):
        return super().forward(x) * 1.01


@torch.no_grad()
def test_lookalikes_are_not_fused(model):
    assert fusion.gated_mlp_layers(LlamaMLP(model.config))
    assert not fusion.gated_mlp_layers(RarelyClamped(model.config)) and not fusion.gated_mlp_layers(
        Scaled(model.config)
    )
    assert not fusion.fuse_norm(torch.nn.LayerNorm(64, bias=False))
    inputs = (
        torch.randn(1, 2, 3, 32),
        torch.randn(1, 2, 3, 32),
        torch.randn(1, 3, 32),
        torch.randn(1, 3, 32),
    )
    assert checks.does_the_same(apply_rotary_pos_emb, elementwise.rotate, inputs, "mul add neg cat")
    assert not checks.does_the_same(
        interleaved_rope, elementwise.rotate, inputs, "mul add neg cat stack"
    )


@pytest.mark.parametrize("fault", ["attention", "product", "missing"])
def test_a_wrong_or_missing_kernel_gives_way(fault, monkeypatch):
    model = zoo.tiny_model("llama")
    continuous(zoo.tiny_model("llama"), PROMPTS, max_new_tokens=1)
    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr(products, "_choices", {})
    if fault == "attention":
        monkeypatch.setattr(CpuBackend, "attend", lambda self, call, *_: call.query.transpose(1, 2))
    elif fault == "product":
        right = PanelProduct.__call__
        monkeypatch.setattr(PanelProduct, "__call__", lambda self, x: right(self, x * 1.01))
    else:
        monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.warns(UserWarning, match="the accelerator .* is off"):
        assert_as_alone(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("off", ""),
        ("", ""),  # the call is too small
        ("always", "numba attention products fusion"),
        ("always,no-numba", "products"),
        ("always, no-attention, no-fusion", "numba products"),
        ("always,no-products", "numba attention fusion"),
    ],
)
def test_switches(model, monkeypatch, words, names):
    monkeypatch.setenv("HF_CB_ACCELERATORS", words)
    assert assert_as_alone(model, PROMPTS, 3).stats.accelerators == tuple(names.split())


def test_by_default_they_come_on_as_the_work_grows(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    model, everything = zoo.tiny_model("llama"), ("numba", "attention", "products", "fusion")
    model.num_parameters = lambda: 135_000_000  # the work is estimated from this

    def in_a_new_process(rows, budget):
        monkeypatch.setattr(payoff.Work, "in_process", 0.0)
        return assert_as_alone(model, make_prompts(*[9] * rows), budget).stats.accelerators

    assert in_a_new_process(1, 2) == () and in_a_new_process(1, 40) == ("products",)
    assert in_a_new_process(8, 50) == everything
    assert (
        in_a_new_process(1, 40) == everything and in_a_new_process(1, 2) == ()
    )  # now they are on disk


def test_they_come_on_in_the_middle_of_a_run(monkeypatch):
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    model, prompts = zoo.tiny_model("llama"), make_prompts(*range(5, 15))
    model.num_parameters = lambda: 135_000_000
    monkeypatch.setattr(payoff.Work, "in_process", 100.0)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5, max_batch_size=4)
    generator.submit(hf_cb.Request(prompts[0]))
    assert generator.step() and generator.step() and not generator.stats.accelerators
    done = generator.run(map(hf_cb.Request, prompts[1:]), ordered=True)
    assert [c.tokens for c in done] == alone(
        model, prompts, 5
    ) and "attention" in generator.stats.accelerators


@pytest.mark.filterwarnings("error:the accelerator")
def test_they_are_checked_against_todays_weights(monkeypatch):
    model = zoo.tiny_model("llama")
    with monkeypatch.context() as small_call:
        small_call.setenv("HF_CB_ACCELERATORS", "off")
        continuous(model, PROMPTS, max_new_tokens=1)
    model.lm_head.weight.data.neg_()
    assert assert_as_alone(model, PROMPTS, 3).stats.accelerators


def test_an_interrupt_while_compiling_loses_no_request(model, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(accelerators, "_start_numba", interrupt)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3)
    generator.submit(hf_cb.Request(PROMPTS[0]))
    with pytest.raises(KeyboardInterrupt):
        generator.step()
    assert [completion.tokens for completion in generator.run([])] == alone(model, PROMPTS[:1], 3)


def test_a_misspelt_switch(model, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "of")
    with pytest.raises(ValueError, match="unknown word 'of'"):
        continuous(model, PROMPTS)


def test_a_small_call_does_not_compile_but_loads_what_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(payoff.Work, "in_process", 0.0)
    work = payoff.Work(weights=135_000_000)
    work.add([Job(0, (1,) * 30, 2)], rows=64)
    assert not work.repays_packing
    work.add([Job(0, (1,) * 30, 64)], rows=64)
    assert work.repays_packing and not work.repays_numba("shapes")
    payoff.note_compiled("shapes")
    assert work.repays_numba("shapes") and not work.repays_numba("other shapes")
    work.add([Job(0, (1,) * 30, 256)] * 16, rows=64)
    assert work.repays_numba("other shapes")
