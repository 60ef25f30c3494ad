"""One `generate(strategy="continuous")` call, from its arguments to its result."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ..core.job import Job
from ..core.rules import Rules
from ..decoding import NOT_FINITE, noise_key
from ..decoding.lockstep import Lockstep
from ..decoding.stopping import is_overdue
from ..engine import Engine
from ..model.compat import Model
from ..model.host import lock_of
from ..model.stock import NeedsStock
from .batch import Batch, read_batch, read_mask
from .checks import check_job
from .fallback import reason_for_stock, run_stock
from .notices import fall_back
from .options import is_list, per_prompt, refusal
from .output import build_output, pad_token
from .seeds import seed_of_call
from .settings import Settings
from .start import start_engine


def generate(model: Model, arguments: dict[str, Any]) -> Any:
    with lock_of(model):
        started = time.perf_counter()
        settings = Settings(
            model, {name: value for name, value in arguments.items() if name != "inputs"}
        )
        if settings.output_logprobs and not settings.config.return_dict_in_generate:
            raise ValueError(
                "`output_logprobs` needs `return_dict_in_generate=True`, or there is nowhere to put them"
            )
        if reason := reason_for_stock(settings):
            return run_stock(arguments, settings, reason)
        state = torch.get_rng_state()
        try:
            return _refill(arguments, settings, started)
        except NeedsStock as need:
            reason = str(need)
        torch.set_rng_state(state)
        return run_stock(arguments, settings, reason, whole=True)


def _refill(arguments: dict[str, Any], settings: Settings, started: float) -> Any:
    batch = read_batch(arguments.get("inputs"), settings)
    prompts = batch.ids.long().repeat_interleave(settings.config.num_return_sequences, dim=0)
    lockstep = (
        Lockstep(prompts, pad_token(settings) or 0) if settings.callbacks.with_state() else None
    )
    seed = seed_of_call(settings, is_keyword="seed" in arguments)
    jobs = _make_jobs(batch, settings, settings.rules(lockstep), seed)
    if settings.streamer is not None and len(jobs) != 1:
        raise refusal(
            "streamer",
            f"it takes one row, not {len(jobs)}; ContinuousBatchGenerator.step streams many",
        )

    engine = start_engine(settings)
    for row, job in enumerate(jobs[:: settings.config.num_return_sequences]):
        check_job(engine, job, f"row {row}")
    _show_callbacks_the_batch(engine, settings, prompts)
    _run(engine, jobs, settings, prompts)
    engine.host.wait_for_ranks()
    engine.stats.add_time(time.perf_counter() - started - engine.stats.seconds)
    return build_output(prompts, jobs, settings, engine.stats)


def _make_jobs(batch: Batch, settings: Settings, rules: Rules, seed: Any) -> list[Job]:
    """One job for each row of the result, which is also its id."""
    count, copies = len(batch.spans), settings.config.num_return_sequences
    if settings.budgets is None:
        budgets = [settings.budget(batch.width)] * count
    else:
        budgets = per_prompt("max_new_tokens", settings.budgets, count, minimum=1)
    if is_list(seed):
        seeds = [(one, 0) for one in per_prompt("seed", seed, count, minimum=0)]
    else:
        seeds = [(seed, row) for row in range(count)]
    negatives = _negative_prompts(settings, count)
    jobs: list[Job] = []
    for row, (ids, span) in enumerate(zip(batch.ids.tolist(), batch.spans, strict=True)):
        prompt = tuple(ids[span])
        embeds = None if batch.embeds is None else batch.embeds[row, span].detach()
        for copy in range(copies):
            key = noise_key(*seeds[row], copy)
            jobs.append(Job(len(jobs), prompt, budgets[row], rules, key, embeds, negatives[row]))
    return jobs


def _negative_prompts(settings: Settings, count: int) -> Sequence[tuple[int, ...] | None]:
    ids, mask = settings.negative_prompts
    if ids is None:
        return [None] * count
    if settings.config.guidance_scale in (None, 1):
        raise ValueError("`negative_prompt_ids` needs a `guidance_scale` other than 1")
    if len(ids) not in (1, count):
        raise ValueError(
            f"`negative_prompt_ids` has {len(ids)} rows for {count} prompts; pass one for each"
        )
    spans = read_mask(
        "negative_prompt_attention_mask", torch.ones_like(ids) if mask is None else mask, ids.shape
    )
    return [tuple(row[span].tolist()) for row, span in zip(ids, spans, strict=True)] * (
        count // len(ids)
    )


def _show_callbacks_the_batch(engine: Engine, settings: Settings, prompts: torch.Tensor) -> None:
    callbacks = " and ".join(f"`{name}`" for name in settings.callbacks.with_state())
    if callbacks and len(prompts) > 1:
        if engine.runner.max_rows == 1:
            raise ValueError(
                f"{callbacks} must see all rows at once, but {engine.stats.fallback_reason}; pass one prompt"
            )
        reason = (
            f"{callbacks} may keep state by row, so all rows run in lockstep, whatever max_batch_size says "
            "(give each hf_cb.Request its own to keep refill)"
        )
        fall_back(engine.stats, reason, settings.allow_fallback)
        engine.max_rows = len(prompts)


def _run(engine: Engine, jobs: list[Job], settings: Settings, prompts: torch.Tensor) -> None:
    streamer = settings.streamer
    if streamer is not None:
        streamer.put(prompts.cpu())
    for job in jobs:
        engine.submit(job)
    with tqdm(total=len(jobs), unit="row", disable=not settings.progress_bar) as progress:
        for news in engine.steps():
            for job in news:
                if job.error:
                    _report(job)
                elif streamer is not None:
                    streamer.put(torch.tensor(job.tokens[-1:], device="cpu"))
                progress.update(job.finish_reason is not None)
            if is_overdue(jobs[0]):
                for job in engine.reported:
                    job.finish_reason = "time"
                break
    if streamer is not None:
        streamer.end()


def _report(job: Job) -> None:
    """A row that cannot be sampled ends early and spoils no other. One that does not fit is an error of the call."""
    if job.error != NOT_FINITE:
        raise ValueError(f"row {job.id} cannot run: {job.error}")
    warnings.warn(f"row {job.id} ended after {len(job.tokens)} tokens: {job.error}", stacklevel=2)
