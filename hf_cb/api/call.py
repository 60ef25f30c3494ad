"""One `generate(strategy="continuous")` call, from its arguments to its result."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from tqdm.auto import tqdm

from ..core.job import Job
from ..core.rules import Rules
from ..core.stats import Stats
from ..decoding import NOT_FINITE
from ..decoding.lockstep import Lockstep
from ..decoding.stopping import is_overdue
from ..inputs.images import Pictured, Row, picture_inputs
from ..model.compat import Model
from ..model.host import lock_of
from ..model.stock import NeedsStock
from .batch import Batch, read_batch, read_mask
from .fallback import run_stock
from .fallback.reasons import quoted, reason_for_stock, reason_of_pictures
from .options import is_list, per_prompt
from .output import build_output, pad_token
from .run import StockCall, start_call
from .seeds import noise_keys, seed_of_call, unused_on_fallback
from .settings import Settings
from .sources import read_sources


def generate(
    model: Model, arguments: dict[str, Any], warns: bool = True, reason: str | None = None
) -> Any:
    """With a `reason`, stock runs the batch as it came."""
    with lock_of(model):
        settings = _settings(model, arguments)
        settings.warns_of_fallback = warns
        reason, must_stay_whole = reason or reason_for_stock(settings), bool(reason)
        if not reason:
            try:
                batch = _read(arguments, settings)
                must_stay_whole = True  # from here on, a reason is the model's or the user's code's
                with unused_on_fallback():
                    return _refill(batch, settings, seed_of_call(settings, "seed" in arguments))
            except NeedsStock as need:
                reason = str(need)
        return run_stock(arguments, settings, reason, must_stay_whole)


def generate_each(model: Model, arguments: dict[str, Any], rows: list[dict[str, Any]]) -> list[Any]:
    """The results of one call for each row's inputs, from one run. Or it raises `NeedsStock`."""
    with lock_of(model), unused_on_fallback():
        settings = _settings(model, arguments)
        require_own_calls(settings)
        batches, rules = [_read(row, settings) for row in rows], settings.rules()
        budgets = _budgets(settings, len(rows))
        if is_list(settings.seed):
            seeds = per_prompt("seed", settings.seed, len(rows), minimum=0)
        else:
            seeds = [seed_of_call(settings, "seed" in arguments) for _ in rows]
        jobs: list[Job] = []
        copies = settings.config.num_return_sequences
        pictured: list[Pictured] = []
        for row, batch, budget, seed in zip(rows, batches, budgets, seeds, strict=True):
            jobs += _make_jobs(batch, settings, rules, [budget], seed, first=len(jobs))
            pictured += _pictured(row, batch, jobs[-copies:], settings)
        stats = _run(StockCall(jobs, width=None), settings, pictured)
        return [
            build_output(_prompts(batch, settings), jobs[i : i + copies], settings, stats)
            for batch, i in zip(batches, range(0, len(jobs), copies), strict=True)
        ]


def require_own_calls(settings: Settings) -> None:
    """Raises `NeedsStock` unless the rows of one run can stand for a call each."""
    if reason := reason_for_stock(settings):
        raise NeedsStock(reason)
    of_one_call = settings.callbacks.with_state() + ["streamer"] * bool(settings.streamer)
    if of_one_call := of_one_call + ["max_time"] * (settings.config.max_time is not None):
        raise NeedsStock(f"each prompt has {quoted(of_one_call)} to itself")


def _read(arguments: dict[str, Any], settings: Settings) -> Batch:
    read = read_sources if settings.model.config.is_encoder_decoder else read_batch
    return read(arguments, settings)


def _settings(model: Model, arguments: dict[str, Any]) -> Settings:
    settings = Settings(model, arguments)
    if (option := settings.logprobs_option) and not settings.config.return_dict_in_generate:
        raise ValueError(
            f"`{option}` needs `return_dict_in_generate=True`, or there is nowhere to put them"
        )
    return settings


def _refill(batch: Batch, settings: Settings, seed: Any) -> Any:
    prompts, callbacks = _prompts(batch, settings), settings.callbacks.with_state()
    if settings.streamer is not None and len(prompts) != 1:
        raise NeedsStock("a `streamer` sees all rows at once")
    lockstep = Lockstep(prompts, pad_token(settings) or 0) if callbacks else None
    budgets = _budgets(settings, len(batch.spans))
    jobs = _make_jobs(batch, settings, settings.rules(lockstep), budgets, seed)
    calls_back = bool(callbacks) or settings.streamer is not None
    pictured = _pictured(settings.model_inputs, batch, jobs, settings)
    stats = _run(StockCall(jobs, batch.width, calls_back), settings, pictured, prompts)
    return build_output(prompts, jobs, settings, stats)


def _pictured(
    inputs: dict[str, Any], batch: Batch, jobs: list[Job], settings: Settings
) -> list[Pictured]:
    """The batch, if it has images."""
    if not (tensors := picture_inputs(inputs, settings.model)):
        return []
    if reason := reason_of_pictures(settings):
        raise NeedsStock(reason)
    copies = settings.config.num_return_sequences
    samples = (jobs[first : first + copies] for first in range(0, len(jobs), copies))
    rows = [
        Row(f"row {cast(int, own[0].id) // copies}", own, span)
        for own, span in zip(samples, batch.spans, strict=True)
    ]
    return [Pictured(rows, tensors)]


def _prompts(batch: Batch, settings: Settings) -> torch.Tensor:
    return batch.ids.long().repeat_interleave(settings.config.num_return_sequences, dim=0)


def _budgets(settings: Settings, count: int) -> Sequence[int | None]:
    if settings.budgets is None:
        return [None] * count
    return per_prompt("max_new_tokens", settings.budgets, count, minimum=1)


def _make_jobs(
    batch: Batch,
    settings: Settings,
    rules: Rules,
    budgets: Sequence[int | None],
    seed: Any,
    first: int = 0,
) -> list[Job]:
    """One job for each row of the result. Their ids count from `first`."""
    count, copies = len(batch.spans), settings.config.num_return_sequences
    keys, negatives = noise_keys(seed, count, copies), _negative_prompts(settings, count)
    jobs: list[Job] = []
    for row, (ids, span) in enumerate(zip(batch.ids.tolist(), batch.spans, strict=True)):
        prompt, source = batch.sourced[row] if batch.sourced else (tuple(ids[span]), None)
        own = budgets[row]
        embeds = None if batch.embeds is None else batch.embeds[row, span].detach()
        budget = settings.budget(batch.width, batch.width - len(ids), own)
        budget = min(budget, own or budget)
        for key in keys[row * copies : (row + 1) * copies]:
            inputs = embeds, negatives[row], source
            jobs.append(Job(first + len(jobs), prompt, budget, rules, key, *inputs))
            jobs[-1].stop_strings = settings.stop_strings
    return jobs


def _negative_prompts(settings: Settings, count: int) -> Sequence[tuple[int, ...] | None]:
    ids, mask = settings.negative_prompts
    if ids is None or settings.config.guidance_scale == 1:
        return [None] * count
    if settings.config.guidance_scale is None:
        raise ValueError("`negative_prompt_ids` needs a `guidance_scale`")
    if len(ids) not in (1, count):
        raise ValueError(
            f"`negative_prompt_ids` has {len(ids)} rows for {count} prompts; pass one for each"
        )
    mask = torch.ones_like(ids) if mask is None else mask
    spans = read_mask("negative_prompt_attention_mask", mask, ids.shape)
    prompts = [tuple(row[span].tolist()) for row, span in zip(ids, spans, strict=True)]
    return prompts * (count // len(ids))


def _run(
    call: StockCall,
    settings: Settings,
    pictured: list[Pictured],
    prompts: torch.Tensor | None = None,
) -> Stats:
    """`prompts` are for the streamer."""
    jobs, run, streamer = call.jobs, start_call(call, settings, pictured), settings.streamer
    engine = run.engine
    if streamer is not None and prompts is not None:
        streamer.put(prompts.cpu())
    for job in jobs:
        run.submit(job)
    with tqdm(total=len(jobs), unit="row", disable=not settings.progress_bar) as progress:
        for news in run.steps():
            for job in news:
                if job.error:
                    _report(job)
                elif streamer is not None:
                    streamer.put(torch.tensor(job.tokens[-1:], device="cpu"))
                progress.update(job.finish_reason is not None)
            if is_overdue(jobs[0]):
                for job in run.jobs():
                    job.finish_reason = "time"
                break
    if streamer is not None:
        streamer.end()
    engine.host.wait_for_ranks()
    engine.stats.add_time(time.perf_counter() - settings.started - engine.stats.seconds)
    return engine.stats


def _report(job: Job) -> None:
    """A row that cannot be sampled ends early and spoils no other. One that does not fit is an error of the call."""
    if job.error != NOT_FINITE:
        raise ValueError(f"row {job.id} cannot run: {job.error}")
    warnings.warn(f"row {job.id} ended after {len(job.tokens)} tokens: {job.error}", stacklevel=2)
