"""The ways to run a workload in PyTorch. Each returns its raw new tokens, and what it knows of the work done."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from transformers import ContinuousBatchingConfig, LogitsProcessorList

import hf_cb

from .setups import SETUPS, SetUp
from .timing import Outcome
from .workloads import Workload

DEFAULT_BATCH = 16  # of the stock contenders that take a bounded one


def model_inputs(model: Any, work: Workload, width: int, pad: int = 0) -> dict[str, torch.Tensor]:
    """Make one padded batch: on the left for a decoder, on the right for an encoder."""
    columns = defaultdict(list)
    for prompt, media in zip(work.prompts, work.media or repeat({}), strict=False):
        ids, gap = torch.tensor([prompt]), width - len(prompt)
        sides = (0, gap) if model.config.is_encoder_decoder else (gap, 0)
        for name, x in {**media, "input_ids": ids, "attention_mask": torch.ones_like(ids)}.items():
            value = pad if name == "input_ids" else 0
            columns[name].append(F.pad(x, sides, value=value) if x.shape == ids.shape else x)
    return {name: torch.cat(rows).to(model.device) for name, rows in columns.items()}


def _generate(
    model: Any, tokenizer: Any, work: Workload, width: int = 0, **options: Any
) -> tuple[list[list[int]], Any]:
    width = width or max(map(len, work.prompts))
    pad = getattr(tokenizer, "pad_token_id", None) or 0
    batch = model_inputs(model, work, width, pad)
    options = {"max_new_tokens": max(work.budgets), "pad_token_id": pad, **work.options, **options}
    if "min_new_tokens" in options:
        options["min_new_tokens"] = min(options["min_new_tokens"], max(work.budgets))
    if work.has_callback:
        options["logits_processor"] = LogitsProcessorList([lambda ids, scores: scores])
    output = model.generate(**batch, tokenizer=tokenizer, **options)
    first = 1 if model.config.is_encoder_decoder else width
    return getattr(output, "sequences", output)[:, first:].tolist(), output


def _in_batches(
    model: Any, tokenizer: Any, work: Workload, order: list[int], size: int, **options: Any
) -> Outcome:
    tokens: dict[int, list[int]] = {}
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        tokens.update(
            zip(rows, _generate(model, tokenizer, work.take(rows), **options)[0], strict=True)
        )
    return [tokens[row] for row in sorted(tokens)], {
        "computed_tokens": sum(map(len, tokens.values()))
    }


@torch.inference_mode()
def _forward_passes(model: Any, work: Workload) -> Outcome:
    rows = []
    for context, continuation in zip(work.prompts, work.continuations, strict=True):
        ids = torch.tensor([context + continuation], device=model.device)
        logits = model(ids[:, :-1], use_cache=False).logits[0, len(context) - 1 :]
        rows.append(logits.float().log_softmax(-1).gather(1, ids[0, len(context) :, None])[:, 0])
    return [row.tolist() for row in rows], {"computed_tokens": sum(map(len, rows))}


def alone(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    if work.continuations:
        return _forward_passes(model, work)
    return _in_batches(model, tokenizer, work, list(range(len(work.prompts))), 1)


def padded(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    return _in_batches(model, tokenizer, work, list(range(len(work.prompts))), len(work.prompts))


def by_length(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    order = sorted(range(len(work.prompts)), key=lambda row: -len(work.prompts[row]))
    return _in_batches(model, tokenizer, work, order, size or DEFAULT_BATCH)


def static_cache(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    order, width = list(range(len(work.prompts))), max(map(len, work.prompts))
    return _in_batches(
        model,
        tokenizer,
        work,
        order,
        size or DEFAULT_BATCH,
        width=width,
        cache_implementation="static",
    )


def generate_batch(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    """Run through its manager, which takes a budget for each request. It knows no stop strings.

    On CUDA the manager, with its cache and its graphs, lasts from call to call, as it would for a user.
    """
    if work.has_callback or work.media or model.config.is_encoder_decoder:
        raise ValueError("it takes no callback, image or encoder-decoder model")
    config = copy.deepcopy(model.generation_config)
    config.update(
        max_new_tokens=max(work.budgets),
        **work.options | {"stop_strings": None, "min_new_tokens": None},
    )
    if "min_new_tokens" in work.options:
        config.eos_token_id = -1
    # Left to itself, it takes most of the machine's memory.
    blocks = (
        sum(-(-(len(prompt) + max(work.budgets)) // 256) for prompt in work.prompts) * 5 // 4 + 4
    )
    most = 512 if model.device.type == "cpu" else 4096
    limits = ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=most, max_requests_per_batch=size
    )
    results: dict[str, list[int]] = {}
    with model.continuous_batching_context_manager(
        config, continuous_batching_config=limits, persistent_manager=model.device.type == "cuda"
    ) as manager:
        requests = zip(work.prompts, work.budgets, strict=True)
        ids = [manager.add_request(prompt, max_new_tokens=budget) for prompt, budget in requests]
        while len(results) < len(ids) and (
            (result := manager.get_result(timeout=1)) or manager.is_running()
        ):
            if result and (result.is_finished() or result.error):
                results[result.request_id] = result.generated_tokens
    tokens = [results.get(id, []) for id in ids]
    if not all(tokens):
        raise RuntimeError("generate_batch lost requests")
    return tokens, {"computed_tokens": sum(map(len, tokens))}


def ours(model: Any, tokenizer: Any, work: Workload, size: int | None) -> Outcome:
    rows: list[list[Any]]
    if work.continuations:
        generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=size)
        pairs = list(zip(work.prompts, work.continuations, strict=True))
        rows, stats = [score.logprobs for score in generator.score(pairs)], generator.stats
        computed = sum(map(len, rows))
    else:
        options: dict[str, Any] = {"strategy": "continuous", "return_dict_in_generate": True}
        options |= {"max_new_tokens": work.budgets, "max_batch_size": size}
        if work.replies:
            options["keep_cache"] = True
        rows, output = _generate(model, tokenizer, work, **options)
        stats, computed = output.stats, output.stats.computed_tokens
    return rows, {"computed_tokens": computed, "stats": dataclasses.asdict(stats)}


CONTENDERS: dict[str, Callable[[Any, Any, Workload, int | None], Outcome]] = {
    "alone": alone,
    "padded": padded,
    "sorted": by_length,
    "static-cache": static_cache,
    "generate-batch": generate_batch,
    "hf-cb": ours,
}


def caller(
    name: str, model: Any, tokenizer: Any, size: int | None, setup: str = ""
) -> Callable[[dict[str, Any]], Outcome]:
    """Wrap a contender as `timing.in_calls` takes it. A `setup` changes the model for good."""
    model, options, is_autocast = SETUPS[setup](model) if setup else SetUp(model)

    def call(fields: dict[str, Any]) -> Outcome:
        work = Workload(**fields | {"options": fields["options"] | options(len(fields["prompts"]))})
        with torch.autocast(model.device.type, torch.bfloat16, enabled=is_autocast):
            return CONTENDERS[name](model, tokenizer, work, size)

    return call
