"""Off a CPU, no tensor is on the wrong device, and a step has few operations and waits."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

ROWS = 100


def call(name, *arguments):
    return getattr(importlib.import_module("pretend_cases"), name)(*arguments)


@pytest.fixture(scope="module")
def there():
    """Calls a function of pretend_cases.py."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(call, *arguments).result()


def test_the_device_counts_and_refuses(there):
    assert there("wrong_on_purpose") == [(1, 0), (2, 1), (0, 1)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"do_sample": True, "seed": 1, "top_p": 0.9, "no_repeat_ngram_size": 2}),
        ("gemma3_text", {"drafts": True}),
        ("llama", {"num_beams": 3}),
        ("llama", {"adapter_names": ["a", "__base__"] * 2, "capture": ["model.layers.0"]}),
        ("llava", {}),
        ("t5", {}),
        ("bart", {"num_beams": 2}),
        ("qwen3_5_text", {"drafts": True}),
        ("lfm2", {"num_beams": 2}),
        ("bamba", {}),
        ("mixtral", {}),
    ],
    ids=str,
)
@pytest.mark.sample(5)
def test_tokens_are_those_of_the_cpu(kind, options, there):
    expected, found, stats = there("tokens_on_both", kind, options)
    assert found == expected and stats.runner == "packed"
    assert bool(stats.drafted_tokens) <= ("drafts" in options)


def test_the_waits_of_a_step_do_not_depend_on_the_rows(there):
    """One is for the tokens, and one for the check of the weights."""
    equal, own, criterion = (
        there("one_step", name, ROWS) for name in ("equal", "own", "criterion")
    )
    assert (equal[1], own[1], criterion[1]) == (2, 2, 3)
    assert own[0] <= 1.5 * equal[0] and criterion[0] <= equal[0] + 4 * ROWS
    assert there("one_step", "own", 4, True)[1] == 2


def test_the_stops_of_the_harness_cost_no_wait(there):
    operations, waits = there("one_step_of_the_harness", ROWS)
    assert 0 < waits <= 2 and operations <= 1.5 * there("one_step", "equal", ROWS)[0]


def test_long_continuations_are_scored_in_large_passes(there):
    assert there("scoring", 50)[0] <= 2 * there("scoring", 2)[0]


def test_a_lone_short_prompt_takes_stocks_steps(there):
    assert there("runner_of_a_lone_prompt") == "alone"


SAMPLED = {
    "do_sample": True,
    "seed": 1,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "min_new_tokens": 3,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", SAMPLED | {"output_logprobs": True, "return_dict_in_generate": True}),
        ("gemma3_text", {"eos_token_id": list(range(3, 9))}),
        ("lfm2", {"capture": ["model.layers.0"], "return_dict_in_generate": True}),
        ("t5", {}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_the_host_reads_one_burst_while_the_next_runs(kind, options, there):
    expected, found, stats, bursts, waits, stalls = there("in_bursts", kind, options)
    assert found == expected and "bursts" in stats.accelerators
    if "capture" not in options:  # those of prompts are read at once
        assert 0 < waits <= bursts and stalls <= 1  # for the last burst


def test_a_run_checks_the_weights_with_no_wait_of_its_own(there):
    *_, bursts, waits, stalls = there("in_bursts", "llama", {}, True)
    assert 0 < waits <= bursts + 1 and stalls <= 2  # before the first burst, and for the last
