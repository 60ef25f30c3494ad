"""Borrowing and patching: what they cost, and that Ctrl-C at any line leaves the model as it was."""

import contextlib
import inspect
import itertools
from functools import partial

import pytest
import torch
import zoo
from helpers import PACKAGE, snapshot, tensor, traced

from hf_cb.model.host import Host
from hf_cb.model.patches import owner, patch_stack, replace_forward


def doubling(model):
    layers = (one for one in model.modules() if isinstance(one, torch.nn.Linear))
    return [replace_forward(one, lambda x, own=one.forward: 2 * own(x)) for one in layers]


def logits(host, patches):
    brief = [(vars(owner), "pack", object())]
    return host.forward([*patches, *brief], input_ids=tensor([[5, 6]]), cache=None).logits


def lines_of(action):
    lines = []
    traced(action, lines.append)
    return len(lines)


def test_a_nested_borrow_and_a_repeated_pass_do_nothing_for_each_module():
    def cost(layers):
        host = Host(zoo.tiny_model("llama", num_hidden_layers=layers).train())
        one_pass = partial(logits, host, doubling(host.model))
        return host.borrow(lambda: (one_pass(), lines_of(partial(host.borrow, one_pass)))[1])

    assert cost(1) - cost(2) == cost(2) - cost(3) == -7  # a line in each call of a replacement


def test_few_of_our_frames_lie_above_the_models_forward():
    host, seen = Host(zoo.tiny_model("llama").train()), []

    def note(*_):
        seen.extend(one.function for one in inspect.stack(0) if one.filename.startswith(PACKAGE))

    host.model.register_forward_pre_hook(note)
    host.borrow(partial(host.borrow, partial(logits, host, [])))
    assert seen == ["call", "forward", "borrow", "borrow"]


@pytest.mark.parametrize("is_undisturbed", [True, False])
def test_each_pass_has_just_its_own_patches(is_undisturbed):
    host = Host(model := zoo.tiny_model("llama"))
    host.is_undisturbed, patches = is_undisturbed, doubling(model)
    lists = [patches, patches, [], patches[:-1], patches[1:], patches]
    expected, before = [logits(host, one) for one in lists], snapshot(model)

    def passes():
        for one, true in zip(lists, expected, strict=True):
            assert logits(host, one).equal(true)
            assert model(tensor([[5, 6]])).logits.equal(expected[2]) and owner.pack is None
            assert (snapshot(model) == before) == (not one or not is_undisturbed)
        assert host.identity.is_current() and snapshot(model) == before

    host.borrow(lambda: (host.refreshed_identity(), passes()))
    assert not expected[0].equal(expected[2])


@pytest.mark.sample(1)
@pytest.mark.parametrize("first", range(5))
def test_ctrl_c_at_any_line(first):
    model = zoo.tiny_model("llama", num_hidden_layers=1).train()
    host, patches, before = Host(model), doubling(model)[:2], snapshot(model)
    expected = logits(host, patches)

    def passes():
        for one in (patches, patches, patches[:1]):
            with contextlib.suppress(KeyboardInterrupt):  # as a caller may, who then goes on
                host.borrow(partial(logits, host, one))
        assert logits(host, patches).equal(expected)

    for at in range(first, lines_of(partial(host.borrow, passes)), 5):
        count = itertools.count()

        def interrupt(_, at=at, count=count):
            if next(count) == at:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            traced(partial(host.borrow, passes), interrupt)
        assert snapshot(model) == before and torch.is_grad_enabled(), at
        assert not (host.is_borrowed or owner.active or patch_stack().depth)
