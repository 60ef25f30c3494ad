"""Draws a real run, rows against steps, for docs/how-it-works.md."""

from __future__ import annotations

import argparse
from typing import NamedTuple
from unittest.mock import patch

import torch
from bench.workloads import OWN_PROMPTS
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cb
from hf_cb.core.job import Job
from hf_cb.data import read_rows
from hf_cb.data.job import encode
from hf_cb.scheduling.plan import Plan, StepBudget
from hf_cb.scheduling.scheduler import Scheduler

ROWS = 5


class Step(NamedTuple):
    joining: list[Job]
    front: int
    trimmed: int


def record(model_name: str) -> list[Step]:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    texts = [row["instruction"] for row in read_rows(OWN_PROMPTS, ["instruction"])][7:25]
    generator = hf_cb.ContinuousBatchGenerator(
        model, max_batch_size=ROWS, max_new_tokens=48, drafts=False
    )
    for text in texts:  # this also probes the model, which is not to be drawn
        generator.submit(hf_cb.Request(encode(tokenizer, text, chat=bool(tokenizer.chat_template))))
    steps, make_plan = [], Scheduler.plan

    def recording(scheduler: Scheduler, budget: StepBudget) -> Plan:
        plan = make_plan(scheduler, budget)
        if budget.rows == ROWS and plan.decoding:  # not an accelerator's self-check
            steps.append(Step(list(plan.joining), scheduler.layout.front, scheduler.layout.trimmed))
        return plan

    with patch.object(Scheduler, "plan", recording):
        while generator.step():
            pass
    return steps


def draw(steps: list[Step], path: str) -> None:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    rows, front = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    ends = [0] * ROWS  # a job may move to another row of the strip; its bar stays in one lane
    for step, (joining, column, trimmed) in enumerate(steps):
        for job in joining:
            lane = ends.index(min(ends))
            ends[lane] = step + len(job.tokens)
            kind, colour = ("refill", "#d95f02") if step else ("prefill", "#1b7837")
            rows.barh(lane, len(job.tokens) - 1, left=step, color="#a6c8e8", label="decode")
            rows.barh(lane, 1, left=step, color=colour, label=kind)
            rows.text(
                step + 1.5, lane, f"{job.prompt.width}+{len(job.tokens)}", va="center", fontsize=7
            )
        if trimmed > 0:
            front.plot(step, column, "v", color="#7b3294", label="trim")
    front.plot([step.front for step in steps], color="#444444", label="front", zorder=1)
    rows.set(ylabel="row", title="Each bar is one request: prompt + new tokens")
    rows.invert_yaxis()
    front.set(xlabel="step", ylabel="strip column", ylim=(0, None))
    for axes in (rows, front):
        handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        axes.legend(
            handles.values(), handles, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
        )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="docs/images/schedule.png")
    arguments = parser.parse_args()
    draw(record(arguments.model), arguments.output)
