"""A hook keeps refill only if it is pure and treats every token alike. Any other gets stock's batch."""

import contextlib
import dataclasses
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

pytestmark = pytest.mark.filterwarnings("ignore:strategy=")
PROMPTS = make_prompts(30, 3, 26, 7)
DRAW = torch.Generator().manual_seed(0)
V, W = 3 * torch.randn(64, generator=DRAW), torch.randn(64, 200, generator=DRAW) / 8

UNIT, LISTED = V / V.norm(), V.tolist()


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
    h.unflatten(-1, (4, 16))[:, :, 2] = 0


@dataclasses.dataclass
class Steering:
    strength: float

    def __call__(self, h):
        return h + self.strength * V.to(h.dtype)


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
    "a transposed view": lambda h: h.reshape(64, -1).flip(0).reshape_as(h),
    "it reads a size": lambda h: (h.reshape(-1, h.shape[-1]) + V).view(h.shape),
    "it reads a value": lambda h: h * 2 if h.sum() != 0.5 else h,
}
EVEN = {
    "a vector": lambda h: h + V,
    "in place": add_at(np.s_[:, :]),
    "a feature": lambda h: h[..., 5].fill_(4.0) is None or None,
    "a made-up vector": lambda h: h + torch.tensor(LISTED).to(h),
    "a projection": lambda h: h - (h @ UNIT)[..., None] * UNIT * 9,
    "einsum": lambda h: h - torch.einsum("btd,d->bt", h, UNIT).unsqueeze(-1) * UNIT * 9,
    "its own norm": lambda h: F.normalize(h + V, dim=-1) * h.norm(dim=-1, keepdim=True),
    "flat": lambda h: (h.flatten(0, 1) + V).view_as(h),
    "a mask": keep_positive,
    "an autoencoder": clamp_a_feature,
    "a head": silence_a_head,
    "a layer": torch.nn.Softsign(),
    "an object": Steering(2.0),
    "a tuple or a tensor": lambda h: (h[0] + V, *h[1:]) if isinstance(h, tuple) else h + V,
}


@pytest.mark.sample(15)
@pytest.mark.parametrize("edit", UNEVEN)
def test_a_hook_that_tells_tokens_apart_gets_stocks_batch(edit):
    stats = assert_as_stock(on_output(UNEVEN[edit]))
    assert stats.runner == "stock" and "model.layers.1" in stats.fallback_reason


@pytest.mark.sample(10)
@pytest.mark.core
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
    monkeypatch.setattr("hf_cb.backends.base.Target.tokens_per_step", 8)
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
        (output if isinstance(output, torch.Tensor) else output.logits)[index] += 9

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

    edit = to_a_copy(add_at(index))

    class Steering(hooks.ModelHook):
        def post_forward(self, module, h):
            return edit(h)

    stats = assert_as_stock(lambda m: hooks.add_hook_to_module(m.model.layers[1], Steering()))
    assert stats.runner == runner


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, h: h + h @ W[:, :64])


def on_dropout(model):
    edit = add_at(...)
    model.transformer.drop.register_forward_hook(lambda _, args, h: edit(h))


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


@pytest.mark.parametrize(("edit", "runner"), [("row 0", "stock"), ("a vector", "packed")])
def test_a_global_hook(edit, runner):
    chosen, edit = [], {**EVEN, **UNEVEN}[edit]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, h: edit(h) if module in chosen else None
    ):
        assert assert_as_stock(lambda model: chosen.append(model.model.layers[1])).runner == runner


def appending(seen):
    return lambda _, args, h: seen.append(h[:, -1])


def by_key(seen):
    def hook(module, args, h):
        seen[len(seen) :] = [h]

    return hook


def by_addition(seen):
    def hook(module, args, h):
        mine = seen
        mine += [h]

    return hook


def into_a_tensor(seen):
    seen.append(total := torch.zeros(64))
    return lambda _, args, h: total.add_(h.sum((0, 1))) is None or None


def into_a_scalar(seen):
    seen.append(count := torch.zeros(()))
    return lambda _, args, h: count.add_(1) is None or None


def on_an_object(seen):
    class Recorder:
        def __call__(self, module, args, h):
            self.keep(h)

        def keep(self, h):
            seen.append(h)

    return Recorder()


def from_a_cycle(seen):
    strengths = itertools.cycle([1.0, -2.0, 0.5])
    return lambda _, args, h: h + V * next(strengths)


def from_a_generator(seen):
    strengths = (seen.append(torch.tensor(n)) or n for n in itertools.count())
    return lambda _, args, h: h + V * next(strengths)


WATCHERS = [appending, by_key, by_addition, into_a_tensor, into_a_scalar, on_an_object]


@pytest.mark.core
@pytest.mark.parametrize("watcher", [*WATCHERS, from_a_cycle, from_a_generator])
def test_a_hook_collects_what_it_collects_under_stock(watcher, either_path):
    runs, prompts = [], make_prompts(*range(3, 19))

    def make(model):
        runs.append([])
        model.model.layers[1].register_forward_hook(watcher(runs[-1]))

    stats = assert_as_stock(make, prompts, changes=False, max_new_tokens=3)
    assert stats.runner == "stock" and "model.layers.1" in stats.fallback_reason
    assert runs[0] or watcher is from_a_cycle
    torch.testing.assert_close(runs[1], runs[0], atol=0, rtol=0)


@pytest.mark.sample(4)
@pytest.mark.parametrize("watcher", WATCHERS)
def test_under_requests_it_collects_what_it_does_on_each_prompt_alone(watcher):
    (ours, stock), runs = (zoo.tiny_model("llama") for _ in "12"), ([], [])
    for model, seen in zip((ours, stock), runs, strict=True):
        model.model.layers[1].register_forward_hook(watcher(seen))
    generator = hf_cb.ContinuousBatchGenerator(ours, max_new_tokens=3)
    answers = [next(generator.run([hf_cb.Request(prompt)])).tokens for prompt in PROMPTS]
    assert answers == alone(stock, PROMPTS, 3)
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-4)  # our products round otherwise


def test_a_hook_that_prints_does_so_once_for_each_of_stocks_passes(capsys):
    model = zoo.tiny_model("llama")
    on_output(lambda h: print(tuple(h.shape[:2])))(model)
    continuous(model, PROMPTS, max_new_tokens=3)
    assert capsys.readouterr().out.splitlines() == ["(4, 30)", "(4, 1)", "(4, 1)"]


def test_a_pre_hook_that_sets_an_attribute_by_the_width(either_path):
    def hook(module, args, kwargs):
        module.scaling = 0.25 if kwargs["hidden_states"].shape[1] > 20 else 2.0

    def make(model):
        model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)

    assert assert_as_stock(make).runner == "stock"


@pytest.mark.core
def test_the_manuals_steering_follows_its_vector(either_path):
    model, direction = zoo.tiny_model("llama"), V.clone()
    with model.model.layers[2].register_forward_hook(lambda _, inputs, hidden: hidden + direction):
        for change in (direction.neg_, lambda: direction.data.mul_(0.1), direction.zero_):
            change()
            assert_as_alone(model, PROMPTS, 4, ours={"allow_fallback": False})
        direction = W[:, 0] * 20
        assert_as_alone(model, PROMPTS, 4, ours={"allow_fallback": False})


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


FOLLOWING = ("hooks", "purity", "users_code", "sizes", "proof", "trace", "made_up", "monitor")


def test_ctrl_c_while_a_hook_is_followed():
    model, (prompt,) = zoo.tiny_model("llama"), make_prompts(9)
    on_output(EVEN["flat"])(model)
    expected, before, lines = alone(model, [prompt], 3), snapshot(model), {}

    def stream(on_line):
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3, allow_fallback=False)
        generator.submit(hf_cb.Request(prompt))
        model.model.norm.variance_epsilon *= 1.0001  # so the step looks at the model anew
        with contextlib.suppress(KeyboardInterrupt):
            traced(generator.step, on_line)
        assert snapshot(model) == before and not torch.overrides.has_torch_function([V])
        assert not torch._C._len_torch_dispatch_stack()
        return [completion.tokens for completion in generator.run([])]

    stream(lambda frame: lines.setdefault((frame.f_code, frame.f_lineno)))
    ours = [line for line in lines if Path(line[0].co_filename).stem in FOLLOWING]
    for line in random.Random(0).sample(ours, 25):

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


def test_requests_stay_refused_until_the_hook_is_gone():
    model = zoo.tiny_model("llama")
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=2, allow_fallback=False)
    generator.submit(hf_cb.Request(PROMPTS[1]))
    with on_output(add_at(np.s_[:, 24:]))(model):
        for _ in range(2):
            with pytest.raises(ValueError, match=r"layers\.1"):
                generator.step()
    assert [done.tokens for done in generator.run([])] == alone(model, PROMPTS[1:2], 2)


def test_requests_refill_again_once_the_hook_is_gone():
    model, seen = zoo.tiny_model("llama"), []
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    for prompt in PROMPTS:
        generator.submit(hf_cb.Request(prompt))
    widths = [len(generator.step())]
    with model.model.layers[1].register_forward_hook(appending(seen)):
        widths.append(len(generator.step()))
    count = len(seen)
    widths.append(len(generator.step()))
    answers = [done.tokens for done in generator.run([], ordered=True)]
    assert widths == [4, 1, 4] and len(seen) == count and answers == alone(model, PROMPTS, 6)
