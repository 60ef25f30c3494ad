"""This module answers `score`: how likely each continuation is after its context."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from ..core.fallback import Fallback
from ..core.request import Score
from ..core.stats import Stats
from ..decoding.scores import Sheet, jobs_for
from ..inputs.jobs import check_job
from ..inputs.pairs import Side, read_pair
from ..model.host import Host, lock_of
from ..model.kept import kept_for
from ..model.patches import Patch
from ..model.ranks import needs_sync
from .fallback.attempt import attempt
from .fallback.notices import fall_back
from .fallback.run import adapter_for_all
from .fallback.uncached import differs_from_a_plain_pass
from .options import top_count
from .own_generate import acts_in_generate
from .run import Run, StockCall
from .settings import Settings
from .variant_maker import VariantMaker
from .variants import activations_of, options_by_row

MAX_PLAIN_ROWS = 256  # of logits, that a plain pass turns into float32 at once


def score(
    settings: Settings, peft: Any, pairs: Iterable[tuple[Side, Side]], top: int
) -> tuple[list[Score], Stats]:
    """Score the pairs in one run if the model allows it. `peft` is the PEFT model around it, if any."""
    model, top = settings.model, top_count(top, settings.model)
    with lock_of(model):
        host = Host(model, needs_sync(model, settings.synced_gpus))
        sides = [
            read_pair(pair, settings.tokenizer, host, f"pair {i}") for i, pair in enumerate(pairs)
        ]
        sheets = [Sheet(*pair, top) for pair in sides]
        jobs, variants = jobs_for(sheets), options_by_row(settings.variants, len(sheets))
        stats = attempt(
            partial(_together, StockCall(jobs, None, variants=variants), sheets, settings, peft)
        )
        if isinstance(stats, Fallback):
            switches = [adapter_for_all([own], settings, stats) for own in variants]
            reason = f"{stats.reason}, so each pair gets a forward pass of its own"
            stats = Stats(runner="stock", prefill_tokens=sum(len(a) + len(b) - 1 for a, b in sides))
            if len(sides) > 1:
                fall_back(stats, Fallback(reason), settings)
            shown = tqdm(sides, unit="pair", disable=not settings.progress_bar)
            sheets = [
                host.borrow(
                    partial(_plainly, host, peft or model, patches, Sheet(context, tokens, top))
                )
                for (context, tokens), patches in zip(shown, switches, strict=True)
            ]
            host.wait_for_ranks()
    stats.generated_tokens = sum(len(sheet.tokens) for sheet in sheets)
    stats.add_time(time.perf_counter() - settings.started - stats.seconds)
    kept_for(model).last_stats = stats
    pairs_done = zip(sheets, map(activations_of, jobs), strict=True)
    return [replace(sheet.score(), activations=own) for sheet, own in pairs_done], stats


def _together(
    call: StockCall, sheets: list[Sheet], settings: Settings, peft: Any
) -> Stats | Fallback:
    if settings.model.config.is_encoder_decoder:
        return Fallback(f"{type(settings.model).__name__} is an encoder-decoder model")
    if acts_in_generate(peft):
        return Fallback("its adapter acts in PEFT's own forward")
    run = Run(settings, call)
    jobs, engine, maker = call.jobs, run.engine, VariantMaker(run.engine)
    if not engine.choice.kind.refills:
        return Fallback(str(engine.choice.why_not_faster))
    if differs_from_a_plain_pass(engine):  # RoBERTa's counts positions from its pad token
        return Fallback("a plain pass of this model differs from the steps of `generate`")
    for job, sheet, options in zip(jobs, sheets, call.variants, strict=True):
        check_job(engine, job, f"pair {job.id}")
        maker.give(job, options, prompt_width=sheet.first + 1)
        if obstacle := maker.obstacle_to_mixing(job):
            return Fallback(obstacle)
    run.announce()
    for job in jobs:
        run.submit(job)
    with tqdm(total=len(jobs), unit="pair", disable=not settings.progress_bar) as progress:
        for ended in run.steps():
            if failed := next((job for job in ended if job.error), None):
                raise ValueError(f"pair {failed.id} cannot be scored: {failed.error}")
            progress.update(len(ended))
    engine.host.wait_for_ranks()
    return engine.stats


def _plainly(host: Host, model: torch.nn.Module, patches: list[Patch], sheet: Sheet) -> Sheet:
    context, tokens = sheet.inputs[: sheet.first + 1], sheet.tokens
    inputs: dict[str, Any] = {"input_ids": host.tensor([list(sheet.inputs)])}
    if host.model.config.is_encoder_decoder:  # it shifts the labels to make the decoder's input
        inputs = {"input_ids": host.tensor([list(context)]), "labels": host.tensor([list(tokens)])}
    elif "logits_to_keep" in host.arguments:
        inputs["logits_to_keep"] = len(tokens)
    output = host.call(partial(model, **inputs), patches)
    for index, logits in enumerate(output.logits[0, -len(tokens) :].split(MAX_PLAIN_ROWS)):
        sheet.mark(sheet.first + index * MAX_PLAIN_ROWS, logits)
    return sheet
