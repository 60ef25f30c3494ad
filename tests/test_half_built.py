"""A fault at any call of a step leaves nothing half built, for the next steps or for a later call."""

import sys
from collections import Counter
from contextlib import suppress

import pytest
import torch
import zoo
from helpers import PACKAGE, alone, completions, continuous, make_prompts
from test_mixed_adapters import adapted, using

import hf_cb

PROMPTS, LAYER, PARTS = make_prompts(9, 3, 5), "model.layers.0", 48
MAX_FAULTS = {KeyboardInterrupt: 6, torch.OutOfMemoryError: 1}  # in one step
OPTIONS = [
    {"adapter_name": "b", "steer": {LAYER: torch.ones(zoo.HIDDEN)}},
    {"adapter_name": "b", "num_beams": 2},
    {},
]


@pytest.fixture(scope="module")
def model_and_answers():
    model = zoo.tiny_model("llama", num_hidden_layers=2)
    model = adapted(model, a={"target_modules": ["v_proj"]}, b={"target_modules": ["up_proj"]})
    with using(model, "b"):
        with model.model.model.layers[0].register_forward_hook(lambda *given: given[2] + 1):
            steered = alone(model, PROMPTS[:1], 5)
        searched = alone(model, PROMPTS[1:2], 5, num_beams=2)
    return model, steered + searched + alone(model, PROMPTS[2:], 5)


def profiled(action, on_call):
    """Call `on_call(site)` as each function of ours begins. A site is a function and the line that calls it."""

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            is_generator = (
                frame.f_code.co_flags & 0x20
            )  # Python ignores a fault while it closes one
            if not is_generator and frame.f_code.co_name != "__del__":
                on_call((frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno))

    sys.setprofile(profile)
    try:
        return action()
    finally:
        sys.setprofile(None)


def answers(model, at_step, on_call):
    """Those of a generator, whose step of this number is tried until it ends; and those of a later call."""
    hf_cb.release(model)
    generator, done, steps = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5), {}, 0
    for prompt, options in zip(PROMPTS, OPTIONS, strict=True):
        generator.submit(hf_cb.Request(prompt, **options))
    while len(done) < len(PROMPTS):
        with suppress(KeyboardInterrupt, torch.OutOfMemoryError):
            updates = profiled(generator.step, on_call) if steps == at_step else generator.step()
            done |= {one.id: one.completion.tokens for one in updates if one.completion}
            steps += 1
    later = [
        completions(continuous(model, [prompt], max_new_tokens=5, **options))[0]
        for prompt, options in zip(PROMPTS, OPTIONS, strict=True)
    ]
    return [done[id] for id in sorted(done)], later


@pytest.mark.sample(3)
@pytest.mark.filterwarnings("error:the accelerator")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("at_step", [0, 2])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_fault_at_each_call_of_a_step(error, at_step, part, model_and_answers, either_path):
    (model, expected), visits = model_and_answers, Counter()
    assert answers(model, at_step, lambda site: visits.update([site])) == (expected, expected)
    due = {site: min(visits[site], 2) for site in list(visits)[part::PARTS]}  # halfway, in a loop
    faults = []

    def fail(site):
        if site in due and len(faults) < MAX_FAULTS[error]:
            due[site] -= 1
            if not due[site]:
                del due[site]
                faults.append(site)
                raise error("out of memory")

    count = len(due)
    while due:
        faults.clear()
        assert answers(model, at_step, fail) == (expected, expected), faults
        if not faults:  # the rest are visited only once in a process
            break
    assert len(due) < count
