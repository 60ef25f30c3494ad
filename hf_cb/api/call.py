"""This module answers one `generate(strategy="continuous")` call, from its arguments to its result.

It reads the options and the prompts, makes a job for each row of the result, runs them, and lays
the tokens out as stock does. Any of those steps may return a `Fallback`, and then stock runs the call.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from tqdm.auto import tqdm

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.options import Rules
from ..core.stats import Stats
from ..decoding import NOT_FINITE
from ..decoding.lockstep import Lockstep
from ..decoding.stopping import is_overdue
from ..inputs.model_inputs import image_inputs, quoted
from ..inputs.padding import Batch, RowNames, add_negative_prompts
from ..inputs.reader import read_batch
from ..model import adapters
from ..model.compat import Model
from ..model.host import lock_of
from ..model.patches import with_patches
from .fallback import run_stock
from .fallback.attempt import attempt
from .fallback.reasons import fallback_for_beam_options, fallback_for_images, fallback_for_options
from .images import JobsByPrompt
from .options import is_list, per_prompt, refusal
from .output import build_output, pad_token, repeated_ids
from .own_generate import prepares_calls
from .run import Run, StockCall, start_call
from .seeds import noise_keys, seed_of_call
from .settings import Settings
from .variant_maker import VariantOptions
from .variants import options_by_row

# A call holds the model for so many steps at once, since putting a model that trains into eval mode
# takes a visit to each of its modules. Other threads get their turn in between.
STEPS_IN_A_TURN = 16


def generate(
    model: Model, arguments: dict[str, Any], warns: bool = True, fallback: Fallback | None = None
) -> Any:
    """Answer a call of `generate`.

    Args:
        warns: Whether a fallback is worth a warning. It is not if the caller has given one.
        fallback: If the caller knows of one, stock runs the batch as it came.
    """
    with lock_of(model):
        settings = _settings(model, arguments)
        settings.warns_of_fallback = warns
        if fallback:
            return run_stock(arguments, settings, fallback, must_stay_whole=True)
        # We take over PEFT's `adapter_names`. If stock runs after all, it needs PEFT's hooks again.
        names, without_hooks = adapters.routing_of(model) or (None, [])
        batch = with_patches(without_hooks, partial(_read_call, arguments, settings))
        if isinstance(batch, Fallback):
            return run_stock(arguments, settings, batch, must_stay_whole=False)
        if names and settings.has_beams and "num_beams" in arguments:  # PEFT has repeated them
            names = names[:: settings.config.num_beams]
        variants = settings.variants | ({"adapter_names": names} if names else {})
        answer = partial(_answer, batch, settings, variants, "seed" in arguments)
        output = with_patches(without_hooks, partial(attempt, answer))
        if isinstance(output, Fallback):  # the reason lies in the model or in the user's code
            return run_stock(arguments, settings, output, must_stay_whole=not settings.has_beams)
        return output


def generate_each(
    model: Model, arguments: dict[str, Any], rows: list[dict[str, Any]]
) -> list[Any] | Fallback:
    """Answer one call for each row's inputs, all in one run, as a pipeline needs."""
    with lock_of(model):
        settings = _settings(model, arguments)
        return fallback_for_each(settings) or attempt(
            lambda: _answer_each(rows, settings, "seed" in arguments)
        )


def fallback_for_each(settings: Settings) -> Fallback | None:
    """Say why the rows of one run cannot stand for a call each, if they cannot."""
    if fallback := fallback_for_options(settings):
        return fallback
    of_one_call = settings.callbacks.with_state() + ["streamer"] * bool(settings.streamer)
    if of_one_call := of_one_call + ["max_time"] * (settings.config.max_time is not None):
        return Fallback(f"each prompt has {quoted(of_one_call)} to itself")
    return None


def _settings(model: Model, arguments: dict[str, Any]) -> Settings:
    settings = Settings(model, arguments)
    option = "capture" if settings.variants["capture"] else settings.logprobs_option
    if option == "capture" and prepares_calls(model):
        raise refusal(option, f"{type(model).__name__} has a `generate` of its own; use requests")
    if option and not settings.config.return_dict_in_generate:
        raise ValueError(
            f"`{option}` needs `return_dict_in_generate=True`, or there is nowhere to put them"
        )
    return settings


def _read_call(arguments: dict[str, Any], settings: Settings) -> Batch | Fallback:
    read = partial(_read, arguments, settings.model_inputs, settings)
    # Whether Whisper's processors suit beams depends on the width of the decoder's prompts.
    waits = settings.model.config.is_encoder_decoder
    if fallback := fallback_for_options(settings, judges_beams=not waits):
        return fallback
    batch = attempt(read)
    if waits and isinstance(batch, Batch):
        return fallback_for_beam_options(settings) or batch
    return batch


def _read(
    arguments: dict[str, Any], model_inputs: dict[str, Any], settings: Settings, first: int = 0
) -> Batch | Fallback:
    images = image_inputs(model_inputs, settings.model)
    batch = read_batch(arguments, images, settings.read_options, RowNames(first=first))
    if isinstance(batch, Batch) and settings.model.config.is_encoder_decoder:
        settings.callbacks = settings.callbacks._replace(begin=batch.width)
    return batch


def _answer(batch: Batch, settings: Settings, variants: dict[str, Any], has_own_seed: bool) -> Any:
    seed = seed_of_call(settings, has_own_seed)
    ids, callbacks = repeated_ids(batch, settings), settings.callbacks.with_state()
    if settings.streamer is not None and len(ids) != 1:
        return Fallback("a `streamer` sees all rows at once", "stream with AsyncBatchGenerator")
    lockstep = Lockstep(ids, pad_token(settings) or 0) if callbacks else None
    budgets = _budgets(settings, len(batch.prompts))
    jobs = _jobs_of(batch, settings, settings.rules(lockstep), budgets, seed)
    if isinstance(jobs, Fallback):
        return jobs
    calls_back = bool(callbacks) or settings.streamer is not None
    call = StockCall(_flat(jobs), batch.width, calls_back, _variants(variants, jobs, settings))
    if isinstance(stats := _run(call, jobs, settings, ids), Fallback):
        return stats
    return build_output(batch, call.jobs, settings, stats)


def _answer_each(
    rows: list[dict[str, Any]], settings: Settings, has_own_seed: bool
) -> list[Any] | Fallback:
    batches: list[Batch] = []
    for row in rows:
        if isinstance(batch := _read(row, row, settings, first=len(batches)), Fallback):
            return batch
        batches.append(batch)
    rules, budgets = settings.rules(), _budgets(settings, len(rows))
    if is_list(settings.seed):
        seeds = per_prompt("seed", settings.seed, len(rows), minimum=0)
    else:
        seeds = [seed_of_call(settings, has_own_seed) for _ in rows]
    jobs: JobsByPrompt = {}
    for batch, budget, seed in zip(batches, budgets, seeds, strict=True):
        own = _jobs_of(batch, settings, rules, [budget], seed, first=len(jobs))
        if isinstance(own, Fallback):
            return own
        jobs |= own
    call = StockCall(_flat(jobs), None, variants=_variants(settings.variants, jobs, settings))
    if isinstance(stats := _run(call, jobs, settings), Fallback):
        return stats
    return [build_output(batch, jobs[batch.prompts[0]], settings, stats) for batch in batches]


def _budgets(settings: Settings, count: int) -> Sequence[int | None]:
    if settings.budgets is None:
        return [None] * count
    return per_prompt("max_new_tokens", settings.budgets, count, minimum=1)


def _jobs_of(
    batch: Batch,
    settings: Settings,
    rules: Rules,
    budgets: Sequence[int | None],
    seed: Any,
    first: int = 0,
) -> JobsByPrompt | Fallback:
    """Make the jobs of each prompt. `first` prompts come before this batch."""
    copies = settings.jobs_per_prompt
    keys = noise_keys(seed, len(batch.prompts), copies)
    negative_ids, mask = settings.negative_prompts
    if negative_ids is not None and settings.config.guidance_scale != 1:
        if settings.config.guidance_scale is None:
            raise ValueError("`negative_prompt_ids` needs a `guidance_scale`")
        if fallback := add_negative_prompts(batch.prompts, negative_ids, mask):
            return fallback
    jobs: JobsByPrompt = {}
    for row, (prompt, own) in enumerate(zip(batch.prompts, budgets, strict=True)):
        budget = settings.budget(batch.width, batch.width - batch.ids.shape[1], own)
        options = settings.job_options(min(budget, own or budget), rules)
        jobs[prompt] = [
            Job(first * copies + index, prompt, replace(options, noise_key=keys[index]))
            for index in range(row * copies, (row + 1) * copies)
        ]
    if any(prompt.images for prompt in jobs):
        return fallback_for_images(settings) or jobs
    return jobs


def _variants(
    given: dict[str, Any], jobs: JobsByPrompt, settings: Settings
) -> list[VariantOptions]:
    return options_by_row(given, len(jobs), settings.jobs_per_prompt, settings.keeps_hidden_states)


def _flat(jobs: JobsByPrompt) -> list[Job]:
    return [job for samples in jobs.values() for job in samples]


def _run(
    call: StockCall, by_prompt: JobsByPrompt, settings: Settings, ids: torch.Tensor | None = None
) -> Stats | Fallback:
    """Run the jobs to their end. A streamer gets the prompt's `ids` first, as under stock."""
    if isinstance(run := start_call(call, by_prompt, settings), Fallback):
        return run
    jobs, engine, streamer = call.jobs, run.engine, settings.streamer
    if streamer is not None and ids is not None:
        streamer.put(ids.cpu())
    for job in jobs:
        run.submit(job)
    with tqdm(total=len(jobs), unit="row", disable=not settings.progress_bar) as progress:
        steps = _reported_steps(run, jobs, streamer, progress)
        if streamer is None:
            while engine.host.borrow(lambda: list(islice(steps, STEPS_IN_A_TURN))):
                pass
        else:  # it may wait for another thread, which may need the model
            list(steps)
            streamer.end()
    engine.host.wait_for_ranks()
    engine.stats.add_time(time.perf_counter() - settings.started - engine.stats.seconds)
    return engine.stats


def _reported_steps(run: Run, jobs: list[Job], streamer: Any, progress: tqdm) -> Iterator[None]:
    """Take a step for each item, until no job is left or the time is up."""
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
            return
        yield


def _report(job: Job) -> None:
    """A row that cannot be sampled ends early and spoils no other. One that does not fit is an error of the call."""
    if job.error != NOT_FINITE:
        raise ValueError(f"row {job.id} cannot run: {job.error}")
    warnings.warn(f"row {job.id} ended after {len(job.tokens)} tokens: {job.error}", stacklevel=2)
