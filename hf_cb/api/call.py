"""One call of `generate(strategy="continuous")`, from its arguments to its result.

It reads the options and the prompts, makes a job for each row of the result, runs them, and lays
the tokens out as stock does. Any of those steps may raise a `Fallback`, and then stock runs the call.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from ..engine import Pace
from ..inputs.model_inputs import quoted
from ..inputs.padding import Batch, RowNames, add_negative_prompts
from ..inputs.reader import read_batch
from ..model import adapters
from ..model.compat import Model
from ..model.host import lock_of
from ..model.patches import with_patches
from .admission import admit
from .fallback import Attempt
from .options import is_list, per_prompt, refusal
from .output import build_output, pad_token, repeated_ids
from .own_generate import prepares_calls
from .reasons import check_options
from .run import Run
from .seeds import noise_keys, seed_of_call
from .settings import Settings
from .stock import run_stock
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
        fallback: If the caller knows of one, stock runs the call.
    """
    with lock_of(model):
        settings = _settings(model, arguments)
        settings.warns_of_fallback = warns
        if fallback:
            return run_stock(settings, fallback)
        with Attempt() as attempt:
            # We take over PEFT's `adapter_names`. If stock runs after all, it needs PEFT's hooks.
            if routing := adapters.routing_of(model):
                return with_patches(
                    routing.without_hooks, partial(_answer, settings, routing.names)
                )
            return _answer(settings)
        return run_stock(settings, attempt.fallback)


def generate_each(model: Model, arguments: dict[str, Any], rows: list[dict[str, Any]]) -> list[Any]:
    """Answer one call for each row's inputs, all in one run, as a pipeline needs; or raise a `Fallback`."""
    with lock_of(model):
        settings = _settings(model, arguments)
        check_calls_can_join(settings)
        batches = [_read(row, row, settings, first) for first, row in enumerate(rows)]
        if is_list(settings.seed):
            seeds = per_prompt("seed", settings.seed, len(rows), minimum=0)
        else:
            seeds = [seed_of_call(settings) for _ in rows]
        rules, budgets, jobs = settings.rules(), _budgets(settings, len(rows)), list[Job]()
        for batch, budget, seed in zip(batches, budgets, seeds, strict=True):
            jobs += _jobs_of(batch, settings, rules, [budget], seed, first=len(jobs))
        stats, copies = run_to_end(Run(settings), jobs, len(rows)), settings.jobs_per_prompt
        return [
            build_output(batch, jobs[row * copies : (row + 1) * copies], settings, stats)
            for row, batch in enumerate(batches)
        ]


def check_calls_can_join(settings: Settings) -> None:
    """Raise a `Fallback` unless the rows of one run can stand for a call each."""
    check_options(settings)
    if names := settings.watchers + ["max_time"] * (settings.config.max_time is not None):
        raise Fallback(f"each prompt has {quoted(names)} to itself")


def run_to_end(run: Run, jobs: list[Job], prompts: int, **variants: Any) -> Stats:
    """Admit a call's jobs, of which each of the `prompts` has equally many, and run them all.

    `variants` replace those of the run's settings.
    """
    settings, host, is_scored = run.settings, run.host, bool(jobs and jobs[0].options.rules.scorer)
    wants_states = settings.keeps_hidden_states and not is_scored
    copies = len(jobs) // max(prompts, 1)
    by_row = options_by_row(settings.variants | variants, prompts, copies, wants_states)
    try:
        admit(run, jobs, settings, by_row)
    except Fallback:
        if host.ranks:
            host.ranks.call_all_to_stock()
        raise
    for job in jobs:
        run.submit(job)
    unit = "pair" if is_scored else "row"
    with tqdm(total=len(jobs), unit=unit, disable=not settings.progress_bar) as progress:
        if settings.streamer is not None and run.batch:
            _stream(run, jobs[0], repeated_ids(run.batch, settings), progress)
        else:
            while host.borrow(partial(_take_steps, run, STEPS_IN_A_TURN, progress)):
                pass
    host.wait_for_ranks()
    stats = run.engine.stats
    stats.add_time(time.perf_counter() - settings.started - stats.seconds)
    return stats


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


def _answer(settings: Settings, adapter_names: list[str] | None = None) -> Any:
    check_options(settings)
    batch = _read(settings.arguments, settings.model_inputs, settings)
    seed, count = seed_of_call(settings), len(batch.prompts)
    if settings.streamer is not None and count * settings.config.num_return_sequences != 1:
        raise Fallback("a `streamer` sees all rows at once", "stream with AsyncBatchGenerator")
    lockstep = None
    if settings.callbacks.with_state():
        lockstep = Lockstep(repeated_ids(batch, settings), pad_token(settings) or 0)
    jobs = _jobs_of(batch, settings, settings.rules(lockstep), _budgets(settings, count), seed)
    named = {"adapter_names": _by_prompt(adapter_names, count, settings)} if adapter_names else {}
    stats = run_to_end(Run(settings, batch=batch), jobs, count, **named)
    return build_output(batch, jobs, settings, stats)


def _read(
    arguments: dict[str, Any], inputs: dict[str, Any], settings: Settings, first: int = 0
) -> Batch:
    batch = read_batch(arguments, inputs, settings.read_options, RowNames(first=first))
    if settings.model.config.is_encoder_decoder:
        settings.callbacks = settings.callbacks._replace(begin=batch.width)
    return batch


def _by_prompt(names: list[str], prompts: int, settings: Settings) -> list[str]:
    """Undo PEFT's repeating of `adapter_names` for each beam, which it does in a decoder only."""
    beams = settings.config.num_beams if settings.has_beams else 1
    is_repeated = names == [name for name in names[: prompts * beams : beams] for _ in range(beams)]
    return names[::beams] if is_repeated and len(names) != prompts else names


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
) -> list[Job]:
    """Make the jobs of each prompt in turn, and number them from `first` on."""
    copies = settings.jobs_per_prompt
    keys = noise_keys(seed, len(batch.prompts), copies)
    negative_ids, mask = settings.negative_prompts
    if negative_ids is not None and settings.config.guidance_scale != 1:
        if settings.config.guidance_scale is None:
            raise ValueError("`negative_prompt_ids` needs a `guidance_scale`")
        add_negative_prompts(batch.prompts, negative_ids, mask)
    jobs = []
    for row, (prompt, own) in enumerate(zip(batch.prompts, budgets, strict=True)):
        budget = settings.budget(batch.width, batch.width - batch.ids.shape[1], own)
        options = settings.job_options(min(budget, own or budget), rules)
        for index in range(row * copies, (row + 1) * copies):
            jobs.append(Job(first + index, prompt, replace(options, noise_key=keys[index])))
    return jobs


def _stream(run: Run, job: Job, prompt: torch.Tensor, progress: tqdm) -> None:
    """Feed the streamer as stock does. It may wait for another thread, so the model is not held."""
    streamer, sent, goes_on = run.settings.streamer, 0, True
    streamer.put(prompt.cpu())
    while goes_on:
        goes_on = _take_steps(run, 1, progress)
        for token in job.tokens[sent:]:
            streamer.put(torch.tensor([token], device="cpu"))
        sent = len(job.tokens)
    streamer.end()


def _take_steps(run: Run, count: int, progress: tqdm) -> bool:
    """Take at most so many steps. Return False once no job is left, or the time is up."""
    pace = Pace.BY_HAND if run.settings.watchers else Pace.BATCH
    for _ in range(count):
        if not (news := run.step(pace)):
            return False
        run.acknowledge(news)
        if ended := [job for job in news if job.finish_reason]:
            progress.update(len(ended))
            _report_errors(ended)
        if news[0].options.rules.max_time is not None and is_overdue((run.jobs() or news)[0]):
            for job in run.jobs():
                job.finish_reason = "time"
            return False
    return True


def _report_errors(jobs: list[Job]) -> None:
    """Warn of a row that cannot be sampled, which spoils no other. Any other error is the call's."""
    for job in (job for job in jobs if job.error):
        if job.options.rules.scorer:
            raise ValueError(f"pair {job.id} cannot be scored: {job.error}")
        if job.error != NOT_FINITE:
            raise ValueError(f"row {job.id} cannot run: {job.error}")
        notice = f"row {job.id} ended after {len(job.tokens)} tokens: {job.error}"
        warnings.warn(notice, stacklevel=2)
