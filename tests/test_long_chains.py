"""Prompts that are all starts of one text, so that the tree is a chain with a piece for each."""

import random

import pytest
import zoo
from helpers import assert_as_alone, make_job, make_prompts, traced

from hf_cb.core.window import FULL, Window
from hf_cb.scheduling.plan import Keeping, StepBudget, Traits
from hf_cb.scheduling.scheduler import Scheduler
from hf_cb.scheduling.tree import Sharing

(TEXT,) = make_prompts(1000)


def work_of(count, pool=FULL, keeps=Keeping.NOTHING, waves=1):
    """The lines that the scheduler runs, the extents that the kernels read, and the prefill."""
    traits = Traits({pool: 1}, sharing=Sharing.PREFIXES, keeps=keeps, min_tokens_in_place=16)
    jobs = [make_job(i, tuple(TEXT[: 1000 - i * 900 // count]), 3) for i in range(count)]
    random.Random(0).shuffle(jobs)
    scheduler, work = Scheduler(traits), {"lines": 0, "extents": 0, "prefill": 0}

    def run():
        for arrival in range(waves):
            scheduler.add(jobs[arrival::waves])
        while scheduler:
            plan = scheduler.plan(StepBudget(rows=64, tokens=512))
            work["extents"] += len(plan.block_table(plan.decoding + plan.prompts, pool).extents)
            for segment in plan.prompts:
                segment.pieces[-1].filled = segment.last
                work["prefill"] += segment.last - segment.first
            scheduler.advance(plan)
            for job in plan.starting:
                scheduler.reused(job)
            for job in plan.jobs:
                job.tokens.append(0)
                if len(job.tokens) == job.options.budget:
                    scheduler.retire(job)

    traced(run, lambda _: work.update(lines=work["lines"] + 1))
    return work


def test_nine_times_the_prompts_are_at_most_eleven_times_the_work():
    few, many = work_of(100), work_of(900)
    assert many["lines"] <= 11 * few["lines"] and many["extents"] <= 11 * few["extents"]
    assert many["prefill"] < 1100


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "how", [{"keeps": Keeping.ANSWERS}, {"pool": Window(64)}, {"waves": 4}], ids=str
)
def test_a_prompt_costs_little_also_if_kept_under_a_window_or_late(how):
    """The average chain has 450 pieces."""
    work = work_of(900, **how)
    assert work["lines"] < 900 * 2500 and work["extents"] < 900 * 25 and work["prefill"] < 1100


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_each_is_as_alone_and_the_text_is_prefilled_once(kind, either_path):
    prompts = [TEXT[: 150 - 2 * i] for i in range(16)]
    prompts += [[*TEXT[:141], 5, 6], TEXT[:144]]
    stats = assert_as_alone(zoo.tiny_model(kind), prompts, 3, max_batch_size=12).stats
    assert stats.prefill_tokens < 150 + 16
