"""A hook that knows rows, positions or passes gets stock's batch. Any other keeps refill."""

import contextlib
import itertools
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import alone, assert_as_alone, continuous, make_prompts, pad, snapshot, traced

import hf_cb

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:strategy=")]
PROMPTS = make_prompts(30, 3, 26, 7)
DRAW = torch.Generator().manual_seed(0)
V, W = 3 * torch.randn(64, generator=DRAW), torch.randn(64, 200, generator=DRAW) / 8

UNIT = V / V.norm()


def on_output(edit):
    """From `edit(hidden states)`, which may work in place, to a hook on a layer."""
    return lambda model: model.model.layers[1].register_forward_hook(lambda _, a, h: edit(h))


def add_at(index):
    def edit(h):
        h[index] += V

    return edit


def to_a_copy(edit):
    return lambda h: (copy := h.clone(), edit(copy))[0]


def through_numpy(h):
    h.numpy()[:, 24:] += V.numpy()


def through_data(h):
    h.data[0] += V


def assign_rows(h):
    h[torch.tensor([0])] = V


def rarely_in_row_0(h):
    h[0][h[0] > 6] = -9


def keep_positive(h):
    h[h < -1] = 0


def clamp_a_feature(h):
    codes = F.relu(h @ W)
    top = codes.topk(8, dim=-1)
    sparse = torch.zeros_like(codes).scatter_(-1, top.indices, top.values)
    sparse[..., 3] = 5.0
    return h + F.linear(sparse, W)


def silence_a_head(h):
    rows, width, _ = h.shape
    h.view(rows, width, 4, 16)[:, :, 2] = 0


def assert_as_stock(make, prompts=PROMPTS, kind="llama", changes=True, **options):
    """`make(model)` hangs a fresh hook on a fresh model."""
    options = {
        "max_new_tokens": 8,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    plain, stock, ours = (zoo.tiny_model(kind) for _ in range(3))

    def run(model, **flag):
        make(model) if model is not plain else None
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return model.generate(**pad(prompts), **options, **flag)

    expected, output = run(stock), run(ours, strategy="continuous", max_batch_size=2)
    assert output.sequences.equal(expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=0)
    assert not changes or not torch.stack(run(plain).logits).allclose(torch.stack(expected.logits))
    return output.stats


UNEVEN = {
    "row 0": add_at(0),
    "row 3": add_at(3),
    "the last row": add_at(-1),
    "row 0 of a copy": to_a_copy(add_at(0)),
    "row 0 through data": through_data,
    "rows by a tensor": assign_rows,
    "row 0, rarely": rarely_in_row_0,
    "from 24 on": add_at(np.s_[:, 24:]),
    "up to 24": add_at(np.s_[:, :24]),
    "the last position": add_at(np.s_[..., -1, :]),
    "every other position": add_at(np.s_[:, ::2]),
    "through numpy": through_numpy,
    "only prompts": lambda h: h + V if h.shape[1] > 1 else None,
    "only steps": lambda h: h + V if h.size(1) == 1 else h,
    "only this width": lambda h: h + V if h.shape[1] == 30 else None,
    "only several rows": lambda h: h + V if len(h) > 1 else None,
    "by the width": lambda h: h + V / h.shape[1],
    "a ramp": lambda h: h + V * torch.arange(h.shape[1])[:, None] / 9,
    "a vector for each row": lambda h: h + W[:, :4].T[:, None] * 9,
    "the mean of the batch": lambda h: h - h.mean(0) / 2,
    "the norm of the pass": lambda h: h / h.abs().max().item(),
    "a running sum": lambda h: h + h.cumsum(1) / 9,
    "a shift": lambda h: F.pad(h, (0, 0, 1, -1)) + h,
    "torch's noise": lambda h: h + torch.randn_like(h),
    "one draw a pass": lambda h: h + V * torch.rand(()),
    "python's noise": lambda h: h + V * random.random(),
    "numpy's noise": lambda h: h + V * np.random.rand(),
}
EVEN = {
    "a vector": lambda h: h + V,
    "in place": add_at(np.s_[:, :]),
    "a feature": lambda h: h[..., 5].fill_(4.0) is None or None,
    "a made-up vector": lambda h: h + torch.tensor(V.tolist()).to(h),
    "a projection": lambda h: h - (h @ UNIT)[..., None] * UNIT * 9,
    "einsum": lambda h: h - torch.einsum("btd,d->bt", h, UNIT).unsqueeze(-1) * UNIT * 9,
    "its own norm": lambda h: F.normalize(h + V, dim=-1) * h.norm(dim=-1, keepdim=True),
    "flat": lambda h: (h.reshape(-1, h.shape[-1]) + V).view(h.shape),
    "a mask": keep_positive,
    "an autoencoder": clamp_a_feature,
    "a head": silence_a_head,
    "it also looks": lambda h: (h[0, -1].mean().item(), h * 2)[1],
}


@pytest.mark.parametrize("edit", UNEVEN)
def test_a_hook_that_tells_tokens_apart_gets_stocks_batch(edit):
    stats = assert_as_stock(on_output(UNEVEN[edit]))
    assert stats.runner == "stock" and "model.layers.1" in stats.fallback_reason


@pytest.mark.parametrize("edit", EVEN)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_that_treats_tokens_alike_keeps_refill(edit, mode):
    with mode():
        stats = assert_as_stock(on_output(EVEN[edit]))
    assert (stats.runner, stats.fallback_reason, stats.peak_batch_size) == ("packed", None, 2)


@pytest.mark.parametrize(
    "edit", [add_at(np.s_[:, 24:]), lambda h: h + V if h.shape[1] > 24 else None, through_numpy]
)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_hook_that_is_idle_in_all_our_passes(edit, kind, monkeypatch):
    monkeypatch.setattr("hf_cb.backends.portable.Portable.tokens_per_step", 8)
    with torch.inference_mode():
        assert_as_stock(on_output(edit), kind=kind)


def test_only_wide_passes_and_a_prompt_of_513_tokens(either_path):
    assert_as_stock(on_output(UNEVEN["only prompts"]), make_prompts(513))


def counting(when):
    def make(model):
        calls = 0

        def hook(module, args, h):
            nonlocal calls
            calls += 1
            return h + V * when(calls) if when(calls) else None

        model.model.layers[1].register_forward_hook(hook)

    return make


class Tracker:
    """Follows the position from pass to pass."""

    __slots__ = ("seen",)

    def __init__(self, model):
        self.seen = 0
        model.model.layers[1].register_forward_hook(self.steer)

    def steer(self, module, args, h):
        self.seen += h.shape[1]
        return h + V if self.seen == 35 else None


def decaying(model):
    vector = V.clone()
    on_output(lambda h: h + vector.mul_(0.8))(model)


def by_an_iterator(model):
    steps = itertools.count(1)
    on_output(lambda h: h + V / next(steps))(model)


def once(model):
    handle = on_output(lambda h: handle.remove() or h + V)(model)


def on_the_module(model):
    def hook(module, args, h):
        module.calls = getattr(module, "calls", 0) + 1
        return h + V if module.calls == 3 else None

    model.model.layers[1].register_forward_hook(hook)


def one_tells_another(model):
    state = {}
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: state.update(rows=len(args[0]))
    )
    on_output(lambda h: h + V if state["rows"] == 4 else None)(model)


def by_the_cache(model):
    def hook(module, args, kwargs):
        cache = next(value for value in kwargs.values() if hasattr(value, "get_seq_length"))
        return ((args[0] + V,), kwargs) if cache.get_seq_length(1) > 24 else None

    model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)


def by_the_mask(model):
    state = types.SimpleNamespace()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: setattr(state, "mask", kwargs.get("attention_mask")),
        with_kwargs=True,
    )
    on_output(lambda h: None if state.mask is None else h + V * state.mask[:, :1, None])(model)


def wrapped(edit, place="model.layers.1"):
    def make(model):
        module = model.get_submodule(place)
        module.forward = lambda *args, own=module.forward, **kwargs: edit(own(*args, **kwargs))

    return make


def by_a_weight(model):
    scale = model.model.norm.weight.detach().clone()

    def hook(module, args):
        module.weight.data.copy_(-scale if args[0].shape[1] > 24 else scale)

    model.model.norm.register_forward_pre_hook(hook)


def on_logits(place, index):
    def hook(module, args, output):
        getattr(output, "logits", output)[index] += 9

    return lambda model: model.get_submodule(place).register_forward_hook(hook)


def rewritten(model):
    def forward(self, x):
        return type(self).forward(self, x) + V * (x.shape[1] > 1)

    model.model.layers[1].mlp.forward = types.MethodType(forward, model.model.layers[1].mlp)


KINDS = {
    "the first call": counting(lambda calls: calls == 1),
    "from the fifth call on": counting(lambda calls: calls >= 5),
    "more with each call": counting(lambda calls: calls / 4),
    "one position": Tracker,
    "a tensor that decays": decaying,
    "an iterator": by_an_iterator,
    "it removes itself": once,
    "it counts on the module": on_the_module,
    "one tells another": one_tells_another,
    "by the cache": by_the_cache,
    "by the mask": by_the_mask,
    "a pre-hook": lambda model: model.model.norm.register_forward_pre_hook(
        lambda _, args: add_at(1)(args[0])
    ),
    "on the head": lambda model: model.lm_head.register_forward_hook(
        lambda _, args, logits: logits[0, :, 7].add_(9) is None or None
    ),
    "the head's last position": on_logits("lm_head", np.s_[:, -1, 7]),
    "the model's last position": on_logits("", np.s_[:, -1, 7]),
    "by a weight": by_a_weight,
    "a wrapped forward": wrapped(to_a_copy(add_at(np.s_[:, 24:]))),
    "a wrapped forward, only prompts": wrapped(lambda h: h + V if h.shape[1] > 24 else h),
    "a rewritten forward": rewritten,
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_ways_to_know_the_batch(kind):
    assert assert_as_stock(KINDS[kind]).runner == "stock"


@pytest.mark.parametrize("place", ["model.layers.1", "model.layers.2.mlp"])
def test_a_wrapped_forward_that_treats_tokens_alike(place, either_path):
    assert assert_as_stock(wrapped(lambda h: h + V, place)).runner == "packed"


@pytest.mark.parametrize(("index", "runner"), [(np.s_[0, 24:], "stock"), (..., "packed")])
def test_a_hook_of_accelerates_kind(index, runner):
    hooks = pytest.importorskip("accelerate.hooks")

    class Steering(hooks.ModelHook):
        def post_forward(self, module, h):
            return to_a_copy(add_at(index))(h)

    stats = assert_as_stock(lambda m: hooks.add_hook_to_module(m.model.layers[1], Steering()))
    assert stats.runner == runner


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, h: h + h @ W[:, :64])


def on_dropout(model):
    model.transformer.drop.register_forward_hook(lambda _, args, h: add_at(...)(h))


def on_one_head(model):
    def hook(module, args, queries):
        queries[:, :, 2] = 0

    model.model.layers[1].self_attn.q_norm.register_forward_hook(hook)


def by_token(model):
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, h: h + (args[0] > 60)[..., None] * V
    )


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("llama", on_logits("lm_head", np.s_[..., 7])),
        ("llama", on_logits("", np.s_[:, :, 7])),
        ("llama", by_token),
        ("gpt2", on_dropout),
        ("lfm2", on_output(EVEN["a projection"])),
        ("qwen3", on_one_head),
    ],
)
def test_other_places_that_keep_refill(kind, make):
    assert assert_as_stock(make, kind=kind).fallback_reason is None


def test_a_hook_under_autocast_that_the_forward_enters():
    model = zoo.tiny_model("llama")
    under_autocast(model)
    assert continuous(model, PROMPTS, max_new_tokens=2).stats.fallback_reason is None


@pytest.mark.parametrize(("edit", "runner"), [("row 0", "stock"), ("in place", "packed")])
def test_a_global_hook(edit, runner):
    chosen, edit = [], {**EVEN, **UNEVEN}[edit]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, h: edit(h) if module in chosen else None
    ):
        assert assert_as_stock(lambda model: chosen.append(model.model.layers[1])).runner == runner


@pytest.mark.parametrize("kind", ["llama", "lfm2", "mixtral"])
def test_watchers_keep_refill_and_record_only_real_passes(kind):
    model, tokens, means, total = zoo.tiny_model(kind), [], {}, torch.zeros(64)

    def watch(module, args, h):
        tokens.append(h.shape[0] * h.shape[1])
        means[len(means)] = h[:, -1].detach().cpu().numpy().mean()
        total.add_(torch.ones_like(h).sum((0, 1)))

    model.model.layers[1].register_forward_hook(watch)
    for module in model.modules():
        module.register_forward_pre_hook(lambda _, args, kw: None, with_kwargs=True)
    before = snapshot(model)
    stats = continuous(model, PROMPTS, max_new_tokens=5, allow_fallback=False).stats
    assert sum(tokens) == total[0] == stats.prefill_tokens + 4 * len(PROMPTS)
    assert len(means) == len(tokens) and snapshot(model) == before


def test_a_watcher_that_reads_no_size_is_called_once_a_pass(capsys):
    model = zoo.tiny_model("llama")
    on_output(lambda h: print("pass", end=" "))(model)
    on_output(EVEN["a vector"])(model)
    stats = continuous(model, PROMPTS, max_new_tokens=5).stats
    assert capsys.readouterr().out.split() == ["pass"] * stats.decode_steps


def test_a_watcher_has_seen_only_stocks_passes_after_a_fallback():
    model, shapes = zoo.tiny_model("llama"), []
    on_output(lambda h: shapes.append(h.shape[:2]))(model)
    counting(lambda calls: calls == 3)(model)
    continuous(model, PROMPTS, max_new_tokens=3)
    assert shapes == [(4, 30), (4, 1), (4, 1)]


def test_a_hook_that_changes_between_calls():
    model, steering = zoo.tiny_model("llama"), {"edit": lambda h: None}
    on_output(lambda h: steering["edit"](h))(model)
    assert assert_as_alone(model, PROMPTS, 4).stats.runner == "packed"
    steering["edit"] = add_at(0)
    expected = model.generate(**pad(PROMPTS), max_new_tokens=4)
    assert continuous(model, PROMPTS, max_new_tokens=4).sequences.equal(expected)
    with pytest.raises(ValueError, match=r"allow_fallback=False.*layers\.1"):
        continuous(model, PROMPTS, max_new_tokens=4, allow_fallback=False)


def test_steering_that_the_caller_turns_between_steps_keeps_refill():
    model, strength = zoo.tiny_model("llama"), [0.0]
    on_output(lambda h: h + strength[0] * V)(model)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6, allow_fallback=False)
    generator.submit(hf_cb.Request(PROMPTS[0]))
    generator.step()
    strength[0] = 1.0
    *_, late = generator.run([hf_cb.Request(PROMPTS[1])], ordered=True)
    assert [late.tokens] == alone(model, PROMPTS[1:2], 6) and generator.stats.runner == "packed"


def test_ctrl_c_while_a_hook_is_followed():
    model, (prompt,) = zoo.tiny_model("llama"), make_prompts(9)
    on_output(EVEN["flat"])(model)
    expected, before, lines = alone(model, [prompt], 3), snapshot(model), {}

    def stream(on_line):
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3, allow_fallback=False)
        generator.submit(hf_cb.Request(prompt))
        with contextlib.suppress(KeyboardInterrupt):
            traced(generator.step, on_line)
        assert snapshot(model) == before and not torch.overrides.has_torch_function([V])
        assert not torch._C._len_torch_dispatch_stack()
        return [completion.tokens for completion in generator.run([])]

    stream(lambda frame: lines.setdefault((frame.f_code, frame.f_lineno)))
    ours = [line for line in lines if "hooks" in Path(line[0].co_filename).parts]
    for line in random.Random(0).sample(ours, 100):

        def interrupt(frame, line=line):
            if (frame.f_code, frame.f_lineno) == line:
                raise KeyboardInterrupt

        assert stream(interrupt) == expected, line


def test_a_hook_that_refuses_our_shapes_gets_stocks():
    def edit(h):
        if len(h) != len(PROMPTS):
            raise ValueError("one vector for each row")
        return h + V

    assert assert_as_stock(on_output(edit)).runner == "stock"


def test_requests_stay_refused_after_the_first_error():
    model = zoo.tiny_model("llama")
    on_output(add_at(np.s_[:, 24:]))(model)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=1, allow_fallback=False)
    generator.submit(hf_cb.Request(PROMPTS[1]))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"layers\.1"):
            generator.step()
