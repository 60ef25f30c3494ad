"""The user's modules and patched functions are part of the model, and may read or do anything."""

import copy
import itertools
import logging
import os
import pickle
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
import zoo_media
from helpers import alone, assert_as_alone, completions, continuous, make_prompts, pad, snapshot
from test_turns import turn
from transformers.models.llama import modeling_llama

import hf_cb

pytestmark = pytest.mark.filterwarnings("ignore:strategy=")
PROMPTS = make_prompts(30, 3, 14, 7)
V = 3 * torch.randn(64, generator=torch.Generator().manual_seed(0))
STRENGTH = 0.0


class Wrapper(torch.nn.Module):
    def __init__(self, layer, edit, **attributes):
        super().__init__()
        self.layer, self.edit = layer, edit
        vars(self).update(attributes)

    def forward(self, *args, **kwargs):
        return self.edit(self, self.layer(*args, **kwargs))


def wrapped(edit, kind="llama", **attributes):
    model = zoo.tiny_model(kind)
    layer = model.model.layers[1]
    name = "mlp" if hasattr(layer, "mlp") else "feed_forward"
    setattr(layer, name, wrapper := Wrapper(getattr(layer, name), edit, **attributes))
    return model, wrapper


def steer_the_last(self, hidden):
    if self.vector is not None:
        hidden[:, -1] += self.vector
    return hidden


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_module_that_begins_to_steer_the_last_position(kind, either_path):
    model, wrapper = wrapped(steer_the_last, kind, vector=None)
    assert assert_as_alone(model, PROMPTS, 4).stats.fallback_reason is None
    wrapper.vector = V
    assert assert_as_alone(model, PROMPTS, 4).stats.runner == "alone"
    wrapper.vector = None
    assert assert_as_alone(model, PROMPTS, 4).stats.fallback_reason is None


def from_12_on(hidden):
    hidden[:, 12:] += V
    return hidden


def in_heads(hidden):
    rows, width, size = hidden.shape
    heads = hidden.view(rows * width, 4, size // 4)
    return heads.flip(1).reshape(*hidden.shape[:-1], -1) if hidden.shape[-1] > 8 else hidden


BY_PLACE = {
    "from 12 on": from_12_on,
    "narrower than 16": lambda h: h + V if h.shape[1] < 16 else h,
    "wider than 28": lambda h: h + V if h.size(1) > 28 else h,
    "by its elements": lambda h: h + V if h.numel() == 30 * 64 else h,
    "by its length": lambda h: h + V if len(h[0]) == 30 else h,
    "scaled by the width": lambda h: h + V * (h.shape[1] / 30) ** 9,
    "by a value": lambda h: h + V if h.max().item() > 3 else h,
}


@pytest.mark.sample(8)
@pytest.mark.core
@pytest.mark.parametrize("edit", [*BY_PLACE, "only reshaped"])
def test_a_forward_that_is_replaced_on_a_class(edit, monkeypatch, either_path):
    model, own, change = (
        zoo.tiny_model("llama"),
        modeling_llama.LlamaMLP.forward,
        BY_PLACE.get(edit),
    )
    change = change or in_heads
    assert_as_alone(model, PROMPTS, 2)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: change(own(self, x)))
    runner = assert_as_alone(model, PROMPTS, 4).stats.runner
    assert runner == ("alone" if edit in BY_PLACE else "packed")


def keep_the_last(self, hidden):
    self.seen = [hidden]
    return hidden


def keep_all(self, hidden):
    self.seen.append(hidden)
    return hidden


def add_up(self, hidden):
    self.seen[0] += hidden.sum()
    return hidden


def draw_on(self, hidden):
    self.seen[0] = torch.tensor(next(self.counter))
    return hidden


@pytest.mark.parametrize("edit", [keep_the_last, keep_all, add_up, draw_on])
def test_a_module_collects_what_it_collects_under_stock(edit, either_path):
    counters = [{"counter": itertools.count()} if edit is draw_on else {} for _ in "12"]
    (ours, one), (stock, other) = (wrapped(edit, seen=[torch.zeros(())], **c) for c in counters)
    for _ in range(2):
        output = continuous(ours, PROMPTS, max_new_tokens=3)
        assert output.sequences.equal(stock.generate(**pad(PROMPTS), max_new_tokens=3))
        torch.testing.assert_close(one.seen, other.seen, atol=0, rtol=0)


LOGGER = logging.getLogger(__name__)


def append_to_a_file(self, hidden):
    with open(self.path, "a") as file:
        file.write("a pass\n")
    return hidden


def note(path):
    path.write_text(path.read_text() + "a pass\n")


WRITERS = {
    "a file": append_to_a_file,
    "through a function": lambda self, hidden: note(self.path) or hidden,
    "print": lambda self, hidden: print(tuple(hidden.shape)) or hidden,
    "a logger": lambda self, hidden: LOGGER.warning("%s", hidden.shape) or hidden,
    "the root logger": lambda self, hidden: logging.warning("a pass") or hidden,
    "a held method": lambda self, hidden: self.report("a pass") or hidden,
    "torch.save": lambda self, hidden: torch.save(1, self.path.with_suffix(".pt")) or hidden,
}


@pytest.mark.sample(7)
@pytest.mark.parametrize("how", WRITERS)
def test_a_module_writes_what_it_writes_under_stock(how, tmp_path, capsys, caplog, either_path):
    def written(**flag):
        (path := tmp_path / "log").write_text(""), caplog.clear()
        held = {"report": LOGGER.warning} if how == "a held method" else {}
        model, _ = wrapped(WRITERS[how], path=path, **held)
        output = model.generate(**pad(PROMPTS), max_new_tokens=3, **flag)
        return output.tolist(), path.read_text(), capsys.readouterr().out, caplog.messages

    with pytest.warns(UserWarning, match="prints, logs or saves"):
        assert written(strategy="continuous") == written()


class Reporting(torch.nn.Module):
    debug = False

    def forward(self, x):
        return torch.log(x.exp() + 1)

    def report(self):
        print(note(self.path))


def test_a_method_that_no_pass_calls_may_print():
    model = zoo.tiny_model("llama")
    model.model.layers[0].mlp.act_fn = Reporting()
    assert assert_as_alone(model, PROMPTS, 3).stats.runner == "packed"


def by_the_environment(self, hidden):
    return hidden + V * float(os.getenv("STRENGTH", "0"))


SETTINGS = {
    "a namespace": lambda self, hidden: hidden + V * self.options.strength,
    "an array": lambda self, hidden: hidden + V * torch.from_numpy(self.array).float(),
    "a global": lambda self, hidden: hidden + V * STRENGTH,
    "the environment": by_the_environment,
}


def with_a_setting(place, monkeypatch):
    """A model, and a way to change what its layer of the user's reads."""
    options, array = SimpleNamespace(strength=0.0), np.zeros(64)
    model, _ = wrapped(SETTINGS[place], options=options, array=array)
    setters = {
        "a namespace": lambda value: setattr(options, "strength", value),
        "an array": array.fill,
        "a global": lambda value: monkeypatch.setattr(sys.modules[__name__], "STRENGTH", value),
        "the environment": lambda value: monkeypatch.setenv("STRENGTH", str(value)),
    }
    return model, setters[place]


@pytest.mark.sample(2)
@pytest.mark.parametrize("place", SETTINGS)
def test_kept_keys_follow_a_layers_setting(place, monkeypatch, either_path):
    model, set_to = with_a_setting(place, monkeypatch)
    histories, _ = turn(model, PROMPTS[:2])
    histories, stats = turn(model, histories)
    assert stats.reused_tokens and stats.runner == "packed"
    set_to(1.0)
    assert turn(model, histories)[1].reused_tokens == 0


@pytest.mark.sample(3)
@pytest.mark.parametrize("place", SETTINGS)
def test_a_new_request_follows_a_layers_setting(place, monkeypatch, either_path):
    model, set_to = with_a_setting(place, monkeypatch)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    generator.submit(hf_cb.Request([*PROMPTS[0], 5]))
    generator.submit(hf_cb.Request([*PROMPTS[0], 6]))
    generator.step()
    set_to(1.0)
    *_, last = generator.run([hf_cb.Request([*PROMPTS[0], 7])], ordered=True)
    assert [last.tokens] == alone(model, [[*PROMPTS[0], 7]], 6)


def test_a_new_closure_for_each_value(monkeypatch, either_path):
    model, own = zoo.tiny_model("llama"), modeling_llama.apply_rotary_pos_emb

    def scaled(factor):
        return lambda *args, **kwargs: tuple(factor * one for one in own(*args, **kwargs))

    for factor in (0.5, 1.5, 0.25, 2.0):
        with monkeypatch.context() as patch:
            patch.setattr(modeling_llama, "apply_rotary_pos_emb", scaled(factor))
            assert assert_as_alone(model, PROMPTS[1:], 3).stats.runner == "packed"


@pytest.mark.sample(2)
@pytest.mark.core
@pytest.mark.parametrize("place", ["rotate_half", "act_fn", "silu", "linear"])
def test_a_patched_function_that_reads_a_setting(place, monkeypatch, either_path):
    model, setting = zoo.tiny_model("llama"), SimpleNamespace(factor=1.0)

    def scaled(own):
        return lambda *args, **kwargs: own(*args, **kwargs) * setting.factor

    assert_as_alone(model, PROMPTS[1:], 2)
    if place == "act_fn":
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = scaled(torch.tanh)
    else:
        holder = modeling_llama if place == "rotate_half" else F
        monkeypatch.setattr(holder, place, scaled(getattr(holder, place)))
    for setting.factor in (1.0, 0.5, 1.25):
        assert assert_as_alone(model, PROMPTS[1:], 3).stats.runner == "packed"


def test_a_projector_that_subtracts_the_mean_over_its_images(either_path):
    model = zoo_media.tiny_model("llava")
    projector = model.model.multi_modal_projector
    model.model.multi_modal_projector = Wrapper(projector, lambda _, h: h - h.mean(0) / 2)
    draw = torch.Generator().manual_seed(0)
    row = next(row for row in zoo_media.rows(model) if len(row.get("pixel_values", ())) == 1)
    pixels = (torch.randn(row["pixel_values"].shape, generator=draw) for _ in range(3))
    rows = [row | {"pixel_values": one} for one in pixels]
    batch = zoo_media.collate(model, rows)
    output = model.generate(
        **batch, strategy="continuous", max_new_tokens=5, return_dict_in_generate=True
    )
    expected = [model.generate(**row, max_new_tokens=5)[0, -5:].tolist() for row in rows]
    assert completions(output) == expected and "other images" in output.stats.fallback_reason


@pytest.fixture
def in_the_middle_of_a_pass(monkeypatch):
    """Runs an action while another thread is inside one of our passes over the model."""

    def run(model, action):
        from hf_cb.ops.pack import Pack

        is_inside, may_go_on, attend = threading.Event(), threading.Event(), Pack.attend

        def wait(pack, *args):
            if threading.current_thread() is thread:
                is_inside.set()
                assert may_go_on.wait(60)
            return attend(pack, *args)

        # oneDNN's products are patched in, and no pass is replayed.
        monkeypatch.setenv("HF_CB_ACCELERATORS", "always,no-fusion")
        continuous(model, PROMPTS, max_new_tokens=1)
        monkeypatch.setattr(Pack, "attend", wait)
        thread = threading.Thread(target=lambda: continuous(model, PROMPTS, max_new_tokens=2))
        thread.start()
        try:
            assert is_inside.wait(60)
            return action()
        finally:
            may_go_on.set()
            thread.join()

    return run


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_that_is_made_while_another_thread_generates(duplicate, in_the_middle_of_a_pass):
    model = zoo.tiny_model("llama").train()
    twin = in_the_middle_of_a_pass(model, lambda: duplicate(model))
    expected = alone(model, PROMPTS, 4)
    for weight in model.parameters():
        weight.data.zero_()
    assert (
        alone(twin, PROMPTS, 4)
        == expected
        == completions(continuous(twin, PROMPTS, max_new_tokens=4))
    )
    assert all(module.training for module in twin.modules())
    assert type(twin.config._attn_implementation) is str


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_answers_while_another_thread_generates(in_the_middle_of_a_pass):
    import multiprocessing

    model = zoo.tiny_model("llama").train()
    expected, before = alone(model, PROMPTS, 4), snapshot(model)

    def answer():
        torch.set_num_threads(1)  # as a DataLoader's worker does: OpenMP's threads do not survive
        ours = completions(continuous(model, PROMPTS, max_new_tokens=4))
        os._exit(
            int(not (ours == alone(model, PROMPTS, 4) == expected and snapshot(model) == before))
        )

    def fork():
        child = multiprocessing.get_context("fork").Process(target=answer)
        child.start()
        child.join(50)
        child.kill()
        return child.exitcode

    assert in_the_middle_of_a_pass(model, fork) == 0
