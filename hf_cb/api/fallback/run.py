"""This module runs a call through stock `generate`, group by group."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from ...core.fallback import Fallback
from ...core.stats import Stats
from ...model import adapters
from ...model.kept import kept_for
from ...model.patches import Patch, with_patches
from ...model.stock import stock_generate
from ..options import OURS, per_prompt, refusal
from ..seeds import noise_keys, seed_of_call
from ..settings import Settings
from ..variant_maker import VariantOptions
from ..variants import options_by_row
from .groups import CallTensors, Group
from .loop import StockLoop, is_plain_loop
from .notices import also_unkept, fall_back
from .result import Part, count_work, finish, read_part


def run_stock(
    arguments: dict[str, Any], settings: Settings, fallback: Fallback, must_stay_whole: bool
) -> Any:
    """Answer a call by stock. Unless it `must_stay_whole`, its batch may be cut into groups."""
    config, stats, inputs = settings.config, Stats(runner="stock"), CallTensors(arguments, settings)
    is_plain, copies = is_plain_loop(settings), config.num_return_sequences
    variants = options_by_row(settings.variants, inputs.count, copies)
    patches = adapter_for_all(variants, settings, fallback)
    is_seeded = settings.seed is not None and config.do_sample
    if not is_plain and (is_seeded or settings.logprobs_option):
        why = f"{fallback.reason}, so stock chooses the tokens"
        if is_seeded:
            raise refusal("seed", f"{why}; use torch.manual_seed")
        raise refusal(str(settings.logprobs_option), why)
    budgets = keys = None
    if settings.budgets is not None:
        budgets = per_prompt("max_new_tokens", settings.budgets, inputs.count, minimum=1)
    if is_seeded:
        keys = noise_keys(seed_of_call(settings, "seed" in arguments), inputs.count, copies)
    can_mix_budgets = is_plain and config.forced_eos_token_id is None
    groups = inputs.groups(None if can_mix_budgets else budgets, must_stay_whole)
    notice = f"{fallback.reason}, so stock generate runs {_manner(groups, inputs)}"
    fall_back(stats, Fallback(also_unkept(notice, settings), fallback.cure), settings)
    kept_for(settings.model).last_stats = stats

    passed = {name: value for name, value in arguments.items() if name not in OURS}
    if is_plain and config.prompt_lookup_num_tokens:  # it changes no token, and takes one row only
        passed["prompt_lookup_num_tokens"] = None
    is_cut = len(groups) > 1 or groups[0].columns is not None
    # A model's own `generate` calls us and reads the result, which must then be stock's.
    is_described = config.return_dict_in_generate and not settings.has_own_generate
    has_stops = settings.has_stop_strings or settings.callbacks.criteria
    is_watched = is_cut or is_described or has_stops or budgets or keys or settings.logprobs_option
    parts: list[Part] = []
    for group in tqdm(groups, unit="batch", disable=not settings.progress_bar):
        own = passed | inputs.of(group)
        if config.max_time is not None and parts:
            own["max_time"] = config.max_time - (time.perf_counter() - settings.started)
            if own["max_time"] <= 0:
                break
        rows = [row * copies + copy for row in group.rows for copy in range(copies)]
        limits = [budgets[row // copies] for row in rows] if budgets else None
        if limits:
            own["max_new_tokens"] = max(limits)
        elif group.columns:  # `max_length` counts the padding that was taken off
            width = inputs.tensors["attention_mask"].shape[1]
            own["max_new_tokens"] = settings.budget(width, width if inputs.ids is None else 0)
        loop = None
        if is_plain and is_watched:
            loop = StockLoop(settings, limits, [keys[row] for row in rows] if keys else None)
            own |= {"custom_generate": loop} | ({"stop_strings": None} if has_stops else {})
        output = with_patches(patches, partial(stock_generate, settings.model, **own))
        part = read_part(output, own, settings, loop)
        if not (part and (loop or is_cut or is_described)):
            count_work([part] if part else [], settings, stats)
            return output
        part.rows = rows
        parts.append(part)
        if is_cut:
            part.output = None  # with its cache
    return finish(parts, inputs, is_cut, settings, stats)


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


def _manner(groups: list[Group], inputs: CallTensors) -> str:
    if groups[0].columns:
        return "the prompts of each width together, as padding would change their answers"
    manner, rows = "it in smaller batches", len(groups[0].rows)
    if len(groups) == 1:
        is_larger = rows > (inputs.settings.max_batch_size or rows)
        manner = "the batch as it came" + ", whatever max_batch_size says" * is_larger
    if inputs.mask is not None:
        manner += "; its padding is kept, and counts wherever it does in a stock batch"
    return manner
