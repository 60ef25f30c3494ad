"""When the accelerators come on, and what happens when one is wrong or missing."""

import os
import subprocess
import sys

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, continuous, make_prompts

import hf_cb
from hf_cb.backends import self_check
from hf_cb.backends.cpu import attention, linear, openmp
from hf_cb.backends.cpu.target import CpuTarget

PROMPTS = make_prompts(12, 3, 7)


@pytest.fixture(autouse=True)
def _on(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    torch.manual_seed(0)


@pytest.mark.parametrize("fault", ["attention", "product", "missing"])
def test_a_wrong_or_missing_kernel_gives_way(fault, monkeypatch):
    model = zoo.tiny_model("llama")
    continuous(zoo.tiny_model("llama"), PROMPTS, max_new_tokens=1)
    monkeypatch.setattr(self_check, "_verdicts", {})
    if fault == "attention":
        monkeypatch.setattr(attention, "float_bits", lambda number: 0)
    elif fault == "product":
        right = linear.Stage

        def wrong(kernel, given, *rest):  # every token gets the first one's input
            return right(kernel, (given[0], 0, *given[2:]) if len(given) == 5 else given, *rest)

        monkeypatch.setattr(linear, "Stage", wrong)
    else:  # a PyTorch that was built without OpenMP
        monkeypatch.setattr(openmp, "_library", object)
    with pytest.warns(UserWarning, match="the accelerator .* is off"):
        assert_as_alone(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("off", ""),
        ("", ""),  # the call is too small
        ("always", "numba attention products fusion"),
        ("always,no-numba", "products"),
        ("always, no-attention", "numba products"),
        ("always,no-fusion", "numba attention products"),
        ("always,no-products", "numba attention fusion"),
    ],
)
def test_switches(model, monkeypatch, words, names):
    monkeypatch.setenv("HF_CB_ACCELERATORS", words)
    assert assert_as_alone(model, PROMPTS, 3).stats.accelerators == tuple(names.split())


def test_by_default_they_come_on_by_the_call_alone(monkeypatch):
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    model, everything = zoo.tiny_model("llama"), ("numba", "attention", "products", "fusion")
    model.num_parameters = lambda: 135_000_000  # the work is estimated from this
    for rows, budget, names in [(1, 2, ()), (1, 96, everything), (8, 50, everything), (1, 2, ())]:
        assert assert_as_alone(model, make_prompts(*[9] * rows), budget).stats.accelerators == names


def test_they_come_on_in_the_middle_of_a_run(monkeypatch):
    monkeypatch.delenv("HF_CB_ACCELERATORS")
    model, prompts = zoo.tiny_model("llama"), make_prompts(*range(5, 15))
    model.num_parameters = lambda: 135_000_000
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
    def interrupt(*_):
        raise KeyboardInterrupt

    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3)
    generator.submit(hf_cb.Request(PROMPTS[0]))
    with monkeypatch.context() as once, pytest.raises(KeyboardInterrupt):
        once.setattr(CpuTarget, "start", interrupt)
        generator.step()
    assert [completion.tokens for completion in generator.run([])] == alone(model, PROMPTS[:1], 3)


def test_a_misspelt_switch(model, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "of")
    with pytest.raises(ValueError, match="unknown word 'of'"):
        continuous(model, PROMPTS)


PROGRAM = """
import multiprocessing, sys, torch, transformers, hf_cb
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
model.num_parameters = lambda: 135_000_000
torch.set_num_threads(2)

def call(rows):
    ids = torch.randint(3, 128, (rows, 9), generator=torch.Generator().manual_seed(rows))
    out = model.generate(ids, attention_mask=ids * 0 + 1, strategy="continuous", seed=0, do_sample=True,
        max_new_tokens=2 * rows, output_logprobs=True, return_dict_in_generate=True)
    return rows, out.stats.accelerators, out.sequences.tolist(), out.logprobs.tolist()

sizes = list(map(int, sys.argv[2:]))
results = list(map(call, sizes))
with multiprocessing.get_context("fork").Pool(1) as pool:
    results += pool.map_async(call, sizes[-2:]).get(120)
print(*results, sep="\\n")
"""


@pytest.mark.slow
def test_bfloat16_repeats_after_any_history_a_damaged_cache_and_a_fork(saved_model, tmp_path):
    def run(*sizes):
        command = [sys.executable, "-c", PROGRAM, saved_model, *map(str, sizes)]
        environment = os.environ | {"HF_CB_ACCELERATORS": "", "HF_CB_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "accelerator" not in done.stderr, done.stderr[-2000:]
        return done.stdout.splitlines()

    first, files = run(2, *[16] * 8, 2), sorted(tmp_path.iterdir())
    for path in files[::2]:
        path.write_bytes(path.read_bytes()[:100])
    results = sorted({*first, *run(16, 16, 2)})
    assert len(files) > 5 and ["fusion" in result for result in results] == [True, False]
