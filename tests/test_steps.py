"""A step is short, is all or nothing, and costs the same however many requests wait."""

import itertools
import random
from collections import defaultdict

import pytest
import torch
import zoo
from helpers import alone, make_prompts, shared_model, snapshot, traced

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.core.job import Job


@pytest.mark.sample(1)
@pytest.mark.core
@pytest.mark.parametrize("kind", ["llama", "lfm2", "jamba"])
def test_a_running_row_gets_a_token_every_two_passes_whatever_arrives(kind, watch):
    model = shared_model(kind)
    passes = watch(model)
    generator = ContinuousBatchGenerator(
        model, max_new_tokens=3, prefill_chunk_size=64, drafts=False
    )
    generator.submit(Request([5, 6], id="running", max_new_tokens=70))
    generator.step()
    (prefix,), done = make_prompts(100), {}
    prompts = make_prompts(700, *[9] * 12, seed=1) + [
        prefix + own for own in make_prompts(3, 4, 5, seed=2)
    ]
    ids = [generator.submit(Request(prompt)) for prompt in prompts]
    while "running" not in done:
        passes.clear()
        updates = generator.step()
        assert 1 <= len(passes) <= 2 and any(update.id == "running" for update in updates)
        done |= {update.id: update.completion.tokens for update in updates if update.completion}
    assert [done[id] for id in ids] == alone(model, prompts, 3)


def test_a_step_is_never_empty_while_a_long_prompt_is_prefilled(model):
    generator = ContinuousBatchGenerator(model, max_new_tokens=2, prefill_chunk_size=8)
    generator.submit(Request(make_prompts(100)[0]))
    assert [len(generator.step()) for _ in range(3)] == [1, 1, 0]


class Counting:
    """A processor and a criterion that count their calls, so a second call in one step would show."""

    def __init__(self):
        self.steps, self.checks = itertools.count(), itertools.count()

    def process(self, ids, scores):
        return scores.roll(next(self.steps), 1)

    def stop(self, ids, scores):
        return next(self.checks) == 4


def varied_requests():
    (prefix,), counting = make_prompts(20), Counting()
    prompts = [prefix + own for own in make_prompts(2, 3, seed=1)] + make_prompts(
        9, 4, 4, 30, 1, seed=2
    )
    own = [
        {"do_sample": True, "seed": 1},
        {"max_new_tokens": 14},
        {"logits_processor": [counting.process], "stopping_criteria": [counting.stop]},
        {"guidance_scale": 1.5, "max_new_tokens": 4},
        {"repetition_penalty": 1.5, "max_new_tokens": 1},
        {},
        {"max_new_tokens": 9},
    ]
    return [Request(prompt, **options) for prompt, options in zip(prompts, own, strict=True)]


def stream(model, step):
    """Each request's tokens and completions, as `step(generator)` reported them."""
    generator = ContinuousBatchGenerator(model, max_batch_size=3, max_new_tokens=6)
    for request in varied_requests():
        generator.submit(request)
    generator.cancel(generator.submit(Request([7])))
    tokens, ends = defaultdict(list), defaultdict(list)
    while updates := step(generator):
        for update in updates:
            tokens[update.id] += [update.token] * (update.token is not None)
            if end := update.completion:
                ends[update.id].append((end.tokens, end.finish_reason, len(end.logprobs)))
    return dict(tokens), dict(ends)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("kind", "points"), [("llama", None), ("lfm2", 150), ("bart", 40)])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_ctrl_c_anywhere_in_a_step_changes_nothing(kind, points, monkeypatch):
    """For the packed runner, before every line that a step runs; for the others, a seeded sample."""
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 8)
    model, draw, visits = zoo.tiny_model(kind), random.Random(0), defaultdict(int)
    before = snapshot(model.train())
    stream(model, ContinuousBatchGenerator.step)

    def count(frame):
        visits[frame.f_code, frame.f_lineno] += 1

    expected = stream(model, lambda generator: traced(generator.step, count))
    lines = draw.sample(list(visits), points or len(visits))
    interruptions = 0
    while lines:
        # Each of these lines raises once, at a seeded visit.
        due = {line: draw.randint(1, visits[line]) for line in lines[:12]}
        del lines[:12]

        def interrupt(frame, due=due):
            if (line := (frame.f_code, frame.f_lineno)) in due:
                due[line] -= 1
                if not due[line]:
                    raise KeyboardInterrupt

        def step(generator, interrupt=interrupt):
            nonlocal interruptions
            while True:
                try:
                    return traced(generator.step, interrupt)
                except KeyboardInterrupt:
                    interruptions += 1
                    assert torch.is_grad_enabled() and snapshot(model) == before

        assert stream(model, step) == expected
    assert interruptions > 0.6 * (points or len(visits)) and len(visits) > 300


@pytest.mark.parametrize("has_stepped", [False, True])
def test_cancel_and_step_cost_the_same_however_many_wait(has_stepped, monkeypatch):
    work = []

    def cost(waiting):
        generator = ContinuousBatchGenerator(
            shared_model("llama"), max_batch_size=2, max_new_tokens=9
        )
        ids = [generator.submit(Request([5] * 20 + [6])) for _ in range(waiting)]
        if has_stepped:
            generator.step()
        work.clear()
        assert traced(lambda: generator.cancel(ids[-1]), lambda _: work.append(1))
        if has_stepped:
            traced(generator.step, lambda _: work.append(1))
        return len(work)

    monkeypatch.setattr(
        Job, "__eq__", lambda a, b: work.append(1) or a is b
    )  # a search would compare
    cost(20)
    assert cost(2000) == cost(100)  # drafts read up to 64 samples of a prompt


def test_a_change_of_autocast_between_steps_is_an_error_and_loses_nothing(model, either_path):
    generator, (prompt,) = ContinuousBatchGenerator(model, max_new_tokens=4), make_prompts(9)
    generator.submit(Request(prompt))
    generator.step()
    with torch.autocast(zoo.DEVICE, torch.bfloat16), pytest.raises(ValueError, match="autocast"):
        generator.step()
    assert [completion.tokens for completion in generator.run([])] == alone(model, [prompt], 4)


@pytest.mark.sample(6)
@pytest.mark.parametrize("kind", ["llama", "lfm2", "bart"])
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("is_submitted_in_it", [False, True])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_inference_mode_around_one_step_of_several(kind, at, is_submitted_in_it):
    model, prompts, done = shared_model(kind), make_prompts(9, 3, 14, 5), {}
    generator = ContinuousBatchGenerator(model, max_batch_size=2, repetition_penalty=1.3)
    with torch.inference_mode(is_submitted_in_it):
        for row, prompt in enumerate(prompts):
            generator.submit(Request(prompt, max_new_tokens=3 + row))
    for step in itertools.count():
        with torch.inference_mode(step == at):
            updates = generator.step()
        if not updates:
            break
        done |= {update.id: update.completion.tokens for update in updates if update.completion}
    assert done == dict(enumerate(alone(model, prompts, [3, 4, 5, 6], repetition_penalty=1.3)))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
