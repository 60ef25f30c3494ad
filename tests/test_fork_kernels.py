"""A child of `fork` computes, whatever the back ends were doing in the parent's other threads."""

import os
import signal
import sys
import threading
import time
from importlib import import_module

import numpy as np
import pytest
import torch
import zoo
from helpers import alone, completions, continuous, make_prompts

import hf_cb
from hf_cb.backends.cpu import compiler
from hf_cb.backends.cpu.language import Pointer, floats
from hf_cb.backends.cpu.program import Program, Stage, kernel
from hf_cb.core.window import FULL
from hf_cb.scheduling import block_table as reach_module

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def succeeds_in_a_child(action):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        signal.alarm(60)  # ends a child that hangs
        os._exit(0 if action() else 1)
    finally:
        os._exit(2)


class Pause:
    """Holds the first thread that calls it, long enough for the test to fork."""

    def __init__(self):
        self.reached = threading.Event()

    def __call__(self):
        if not self.reached.is_set():
            self.reached.set()
            time.sleep(0.3)

    def fork_during(self, action):
        """Whether a child can do what another thread was in the middle of."""
        thread = threading.Thread(target=action)
        thread.start()
        assert self.reached.wait(60)
        try:
            return succeeds_in_a_child(action)
        finally:
            thread.join()


def test_a_child_answers_after_the_parent_has_used_several_threads(either_path):
    if zoo.DEVICE != "cpu":
        pytest.skip("a child of fork cannot use the device")
    model, prompts, threads = zoo.tiny_model("llama"), make_prompts(90, 40), torch.get_num_threads()

    def is_right():
        return completions(continuous(model, prompts, max_new_tokens=3)) == expected

    torch.set_num_threads(2)
    try:
        expected = alone(model, prompts, 3)
        assert is_right() and succeeds_in_a_child(is_right)
    finally:
        torch.set_num_threads(threads)


def store_seven(team, target, *, mark):
    Pointer(target).store(floats(7))


def test_a_fork_while_another_thread_compiles(monkeypatch, tmp_path):
    pause, machine = Pause(), compiler._machine
    monkeypatch.setenv("HF_CB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_machine", lambda: pause() or machine())

    def compile_and_run():
        result = torch.zeros(1)
        Program([Stage(kernel(store_seven, mark=os.getpid()), [result.data_ptr()])]).run({})
        return result.item() == 7

    assert pause.fork_during(compile_and_run)


def test_a_fork_while_another_thread_imports_a_module_of_ours(monkeypatch, tmp_path):
    (tmp_path / "slow.py").write_text("import hf_cb\nhf_cb.pause()\nis_whole = True\n")
    monkeypatch.setattr(hf_cb, "pause", pause := Pause(), raising=False)
    monkeypatch.setattr(hf_cb, "__path__", [*hf_cb.__path__, str(tmp_path)])
    try:
        assert pause.fork_during(lambda: import_module("hf_cb.slow").is_whole)
    finally:
        del sys.modules["hf_cb.slow"], hf_cb.slow


def test_a_fork_while_another_thread_builds_the_tables_of_a_pass(monkeypatch):
    pause, spread = Pause(), reach_module.spread
    monkeypatch.setattr(reach_module, "spread", lambda *a: pause() or spread(*a))

    def build():
        tables = np.array([0, 2]), np.array([0, 1]), np.array([[5, 0, 2]])
        return reach_module.BlockTable(FULL, FULL, 0, *tables, None).slots.tolist() == [5, 6]

    assert pause.fork_during(build)
