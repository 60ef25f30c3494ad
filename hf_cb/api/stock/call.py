"""A call that stock `generate` runs, group by group."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from ...core.fallback import Fallback
from ...core.job import Job
from ...core.options import JobOptions
from ...core.prompt import Prompt
from ...core.request import FinishReason
from ...core.stats import Stats
from ...model import adapters
from ...model.patches import Patch, with_patches
from ...model.record import record_of
from ...model.stock import stock_generate
from ..fallback import also_unkept, warn_of_no_refill
from ..options import OURS, per_prompt, refusal
from ..output import lay_out
from ..seeds import noise_keys, seed_of_call
from ..settings import Settings
from ..variant_maker import VariantOptions
from ..variants import options_by_row
from .groups import CallTensors, Group
from .loop import StockLoop, is_plain_loop


def run_stock(settings: Settings, fallback: Fallback) -> Any:
    """Answer a call by stock. Its batch may be cut into groups, unless the fallback needs it whole."""
    call, stats = _StockCall(settings, fallback), Stats(runner="stock")
    stats.live_reason = "stock generate runs this call (see `fallback_reason`)"
    notice = f"{fallback.reason}, so stock generate runs {call.inputs.manner(call.groups)}"
    warn_of_no_refill(settings, stats, also_unkept(notice, settings), fallback.cure)
    record_of(settings.model).last_stats = stats
    result = call.run(stats)
    stats.add_time(time.perf_counter() - settings.started)
    return result


def adapter_for_all(
    rows: list[VariantOptions], settings: Settings, fallback: Fallback
) -> list[Patch]:
    """Switch on the adapter that all these rows name. Refuse all else that only our passes can do."""
    why = f"{fallback.reason}, so the model runs as in stock"
    why += f"; {fallback.cure}" if fallback.cure else ""
    if unfit := [name for row in rows for name in row.given if name != "adapter_name"]:
        raise refusal(unfit[0], why)
    name, *others = {row.adapter_name for row in rows} or {None}
    if others:
        raise refusal("adapter_names", why)
    if name is None:
        return []
    adapters.check_name(settings.model, name)
    layers = adapters.outermost_layers(settings.model).values()
    adapters.check_switchable(settings.model, layers, [name])
    return adapters.activating(layers, name)


class _StockCall:
    """The groups of a call, with our options in the form that stock can honour. It refuses others."""

    def __init__(self, settings: Settings, fallback: Fallback) -> None:
        config, inputs = settings.config, CallTensors(settings)
        self.settings, self.inputs, self.copies = settings, inputs, config.num_return_sequences
        variants = options_by_row(settings.variants, inputs.count, self.copies)
        self.patches = adapter_for_all(variants, settings, fallback)
        is_plain = is_plain_loop(settings)
        is_seeded = settings.seed is not None and config.do_sample
        why = f"{fallback.reason}, so stock chooses the tokens"
        if is_seeded and not is_plain:
            raise refusal("seed", f"{why}; use torch.manual_seed")
        if settings.logprobs_option and not is_plain:
            raise refusal(settings.logprobs_option, why)
        self.budgets = self.keys = None
        if settings.budgets is not None:
            self.budgets = per_prompt("max_new_tokens", settings.budgets, inputs.count, minimum=1)
        if is_seeded:
            self.keys = noise_keys(seed_of_call(settings), inputs.count, self.copies)
        can_mix_budgets = is_plain and config.forced_eos_token_id is None
        self.groups = inputs.groups(None if can_mix_budgets else self.budgets, fallback.needs_batch)
        self.is_cut = len(self.groups) > 1 or self.groups[0].columns is not None
        # A model's own `generate` calls us and reads the result, which must then be stock's.
        self.has_fields = config.return_dict_in_generate and not settings.has_own_generate
        self.has_stops = bool(settings.has_stop_strings or settings.callbacks.criteria)
        has_options = self.has_stops or self.budgets or self.keys or settings.logprobs_option
        self.has_loop = is_plain and bool(self.is_cut or self.has_fields or has_options)
        self.arguments = {n: value for n, value in settings.arguments.items() if n not in OURS}
        if is_plain and config.prompt_lookup_num_tokens:  # it changes no token, and takes one row
            self.arguments["prompt_lookup_num_tokens"] = None

    def run(self, stats: Stats) -> Any:
        settings, config, copies = self.settings, self.settings.config, self.copies
        jobs = [_finished_job([], "time") for _ in range(self.inputs.count * copies)]
        beams: dict[int, list[int]] = {}
        for group in tqdm(self.groups, unit="batch", disable=not settings.progress_bar):
            rows = [row * copies + copy for row in group.rows for copy in range(copies)]
            arguments, loop = self._arguments_of(group, rows)
            if config.max_time is not None and group is not self.groups[0]:
                arguments["max_time"] = config.max_time - (time.perf_counter() - settings.started)
                if arguments["max_time"] <= 0:
                    break
            output = None  # the last group's, with its cache
            output = with_patches(
                self.patches, partial(stock_generate, settings.model, **arguments)
            )
            sequences = getattr(output, "sequences", output)
            if not torch.is_tensor(sequences) or sequences.ndim != 2:  # of a custom loop
                return output
            width = loop.width if loop else self.inputs.prompt_width(sequences, group)
            prompts, tokens = sequences[:, :width], sequences[:, width:]
            indices = getattr(output, "beam_indices", None)
            own = self._jobs_of(tokens, width, arguments, loop, indices)
            _count(tokens, own, stats)
            if not self.is_cut:
                if not (loop or self.has_fields):
                    return output
                # Stock pads a row only if there is an EOS token.
                return lay_out(prompts if loop else None, own, settings, stats, output)
            for place, (row, job) in enumerate(zip(rows, own, strict=True)):
                jobs[row] = job
                if indices is not None:
                    path = indices[place, : len(job.tokens)] % config.num_beams
                    beams[row] = (path + row // copies * config.num_beams).tolist()
        paths = [beams.get(row, []) for row in range(len(jobs))]
        fields: dict[str, Any] = {"beam_indices": paths} if beams else {}
        return lay_out(self.inputs.padded_prompts(prompts), jobs, settings, stats, **fields)

    def _arguments_of(
        self, group: Group, rows: list[int]
    ) -> tuple[dict[str, Any], StockLoop | None]:
        """Return the arguments of stock's call for a group, and the loop among them if there is one."""
        inputs, arguments = self.inputs, self.arguments | self.inputs.of(group)
        budgets = self.budgets and [self.budgets[row // self.copies] for row in rows]
        if budgets:
            arguments["max_new_tokens"] = max(budgets)
        elif group.columns:  # `max_length` counts the padding that was taken off
            width = inputs.tensors["attention_mask"].shape[1]
            embedded = width if inputs.ids is None else 0
            arguments["max_new_tokens"] = self.settings.budget(width, embedded)
        if not self.has_loop:
            return arguments, None
        loop = StockLoop(self.settings, budgets, self.keys and [self.keys[row] for row in rows])
        stops = {"stop_strings": None} if self.has_stops else {}
        return arguments | {"custom_generate": loop} | stops, loop

    def _jobs_of(
        self,
        tokens: torch.Tensor,
        width: int,
        arguments: dict[str, Any],
        loop: StockLoop | None,
        beam_indices: torch.Tensor | None,
    ) -> list[Job]:
        """Make a finished job of each row of new tokens."""
        eos, rows, steps = self.settings.eos, tokens.tolist(), tokens.shape[1]
        limits, at_limit = [steps + 1] * len(rows), "length"
        if loop:
            stops, limits = torch.stack(loop.stops[:steps], dim=1).tolist(), loop.budgets or limits
        else:
            stops = [[token in eos for token in row] for row in rows]
            if beam_indices is not None:  # a beam that is short without an EOS has met a criterion
                lengths, at_limit = (beam_indices >= 0).sum(1).tolist(), "stop"
                limits = [length + (length == steps) for length in lengths]
        at_end, jobs = self._why_all_ended(steps, width, arguments), []
        for row, flags, limit in zip(rows, stops, limits, strict=True):
            if True in flags[:limit]:
                row = row[: flags.index(True) + 1]
                jobs.append(_finished_job(row, "eos" if row[-1] in eos else "stop"))
            else:
                jobs.append(_finished_job(row[:limit], at_limit if limit <= steps else at_end))
        if loop:
            loop.add_logprobs(jobs)
        return jobs

    def _why_all_ended(self, steps: int, width: int, arguments: dict[str, Any]) -> FinishReason:
        settings, limit = self.settings, self.settings.config.max_time
        if limit is None and not self.has_stops:
            return "length"
        if steps >= settings.budget(width, own=arguments.get("max_new_tokens")):
            return "length"
        is_late = limit is not None and time.perf_counter() - settings.started > limit
        return "time" if is_late else "stop"


def _finished_job(tokens: list[int], reason: Any) -> Job:
    return Job(None, Prompt("", ()), JobOptions(len(tokens)), tokens, finish_reason=reason)


def _count(tokens: torch.Tensor, jobs: list[Job], stats: Stats) -> None:
    stats.decode_steps += tokens.shape[1]
    stats.computed_tokens += tokens.numel()
    stats.peak_batch_size = max(stats.peak_batch_size, len(tokens))
    stats.generated_tokens += sum(len(job.tokens) for job in jobs)
