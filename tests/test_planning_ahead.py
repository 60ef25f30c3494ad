"""The next step is planned while the device runs this one. Here the portable back end stands in for that."""

import random

import pytest
import torch
import zoo
from helpers import alone, assert_as_alone, completions, continuous, make_prompts, shared_model

from hf_cb.engine import workspace
from hf_cb.runners.accelerators import Accelerators
from hf_cb.runners.packed import PackedRunner
from hf_cb.scheduling.scheduler import Scheduler

EOS = list(range(3, 13))


@pytest.fixture(autouse=True)
def _ahead(monkeypatch):
    monkeypatch.setattr(Accelerators, "runs_behind", True)


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(30))
def test_tokens_are_those_of_each_prompt_alone(seed, monkeypatch):
    draw = random.Random(seed)
    model, (prefix,) = shared_model(draw.choice(["llama", "gemma2"])), make_prompts(140)
    prompts = make_prompts(*(draw.randint(1, 30) for _ in range(7)), seed=seed)
    prompts = [draw.choice([[], prefix]) + prompt for prompt in prompts] + prompts[:1]
    budgets, rows = [draw.randint(1, 30) for _ in prompts], draw.randint(1, 6)
    options = {"eos_token_id": EOS, "repetition_penalty": 1.2}
    options["prefill_chunk_size"] = draw.choice([None, 16])
    expected = alone(model, prompts, budgets, **options | {"prefill_chunk_size": None})
    continuous(model, prompts[:1], max_new_tokens=1)  # the probe
    if seed % 3 == 1:  # rows have to wait
        monkeypatch.setattr(workspace, "free_bytes", lambda device: 400_000)
    elif seed % 3 == 2:
        name = draw.choice(["run", "follow", "prepare"])
        calls, original = iter(range(10**6)), getattr(PackedRunner, name)

        def failing(*arguments):
            if next(calls) in (seed // 3, seed + 4):
                raise torch.OutOfMemoryError
            return original(*arguments)

        monkeypatch.setattr(PackedRunner, name, failing)
    output = continuous(model, prompts, max_new_tokens=budgets, max_batch_size=rows, **options)
    assert completions(output) == expected and output.stats.generated_tokens == sum(output.lengths)
    assert output.finish_reasons == ["eos" if row[-1] in EOS else "length" for row in expected]


def test_all_plans_but_the_first_are_made_before_the_tokens_are_read(model, monkeypatch):
    prompts, early, plan = make_prompts(*[5] * 12), [], Scheduler.plan
    continuous(model, prompts[:1], max_new_tokens=1)

    def noting(self, allowance):
        early.append(not self.running or any(job.awaited for job in self.running))
        return plan(self, allowance)

    monkeypatch.setattr(Scheduler, "plan", noting)
    output = assert_as_alone(model, prompts, 12, max_batch_size=12, eos_token_id=EOS)
    stats = output.stats
    assert all(early) and stats.decode_steps == len(early)
    assert 0 < stats.computed_tokens - stats.generated_tokens <= output.finish_reasons.count("eos")


def test_no_row_rides_past_the_last_position_or_without_a_token():
    model, prompts = zoo.tiny_model("gpt2"), make_prompts(254, 3)
    with pytest.warns(UserWarning, match="cut short"):
        output = continuous(model, prompts, max_new_tokens=8, eos_token_id=zoo.VOCAB)
    assert completions(output) == alone(model, prompts, [3, 8])
    model.transformer.wpe.weight.data[254] = torch.nan
    with pytest.warns(UserWarning, match="NaN"):
        output = continuous(model, prompts, max_new_tokens=[3, 8], do_sample=True, top_k=1)
    assert output.lengths == [1, 8]
