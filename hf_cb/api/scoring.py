"""A call of `score`: how likely each continuation is after its context."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.stats import Stats
from ..decoding.scores import Scorer, scorer_of
from ..model.host import Host, lock_of
from ..model.patches import Patch
from ..model.record import record_of
from .call import run_to_end
from .fallback import Attempt, warn_of_no_refill
from .own_generate import acts_in_generate
from .run import Run
from .settings import Settings
from .stock import adapter_for_all
from .variants import options_by_row

MAX_PLAIN_ROWS = 256  # of logits, that a plain pass turns into float32 at once


def score(settings: Settings, peft: Any, jobs: list[Job]) -> Stats:
    """Run scoring jobs, together if the model allows it. `peft` is the PEFT model around it, if any."""
    with lock_of(settings.model):
        stats = _score(Run(settings), peft, jobs)
    stats.generated_tokens = sum(len(scorer_of(job).tokens) for job in jobs)
    stats.add_time(time.perf_counter() - settings.started - stats.seconds)
    record_of(settings.model).last_stats = stats
    return stats


def _score(run: Run, peft: Any, jobs: list[Job]) -> Stats:
    settings, host = run.settings, run.host
    with Attempt() as attempt:
        if acts_in_generate(peft):
            raise Fallback("its adapter acts in PEFT's own forward")
        return run_to_end(run, jobs, len(jobs))

    variants, scorers = options_by_row(settings.variants, len(jobs)), list(map(scorer_of, jobs))
    switches = [adapter_for_all([own], settings, attempt.fallback) for own in variants]
    stats = Stats(runner="stock", prefill_tokens=sum(len(scorer.inputs) for scorer in scorers))
    if len(jobs) > 1:
        reason = f"{attempt.fallback.reason}, so each pair gets a forward pass of its own"
        warn_of_no_refill(settings, stats, reason)
    shown = tqdm(scorers, unit="pair", disable=not settings.progress_bar)
    for scorer, patches in zip(shown, switches, strict=True):
        host.borrow(partial(_plain_pass, host, peft or settings.model, patches, scorer))
    host.wait_for_ranks()
    return stats


def _plain_pass(host: Host, model: torch.nn.Module, patches: list[Patch], scorer: Scorer) -> None:
    context, tokens = list(scorer.context), list(scorer.tokens)
    inputs: dict[str, Any] = {"input_ids": host.tensor([list(scorer.inputs)])}
    if host.model.config.is_encoder_decoder:  # it shifts the labels to make the decoder's input
        inputs = {"input_ids": host.tensor([context]), "labels": host.tensor([tokens])}
    elif "logits_to_keep" in host.arguments:
        inputs["logits_to_keep"] = len(tokens)
    output = host.call(partial(model, **inputs), patches)
    for index, logits in enumerate(output.logits[0, -len(tokens) :].split(MAX_PLAIN_ROWS)):
        scorer.add(scorer.first + index * MAX_PLAIN_ROWS, logits)
