"""Which tokens are useful, and whether they are the reference's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import StopStringCriteria

from .contenders import model_inputs
from .workloads import Workload

NEAR_TIE = 1e-3  # float32 logits of a deep model differ by about 1e-4 between batch shapes


def useful_tokens(
    raw: list[list[int]], work: Workload, eos: set[int], tokenizer: Any
) -> list[list[int]]:
    """Each row up to its EOS, stop string or budget."""
    if work.continuations or work.replies:  # scores have no end, and each turn was cut as it came
        return raw
    stops = (
        StopStringCriteria(tokenizer, work.options["stop_strings"])
        if "stop_strings" in work.options
        else None
    )
    rows = []
    for prompt, tokens, budget in zip(work.prompts, raw, work.budgets, strict=True):
        for length, token in enumerate(tokens[:budget], 1):
            is_eos = token in eos and length > work.options.get("min_new_tokens", 0)
            if is_eos or (stops and stops(torch.tensor([prompt + tokens[:length]]), None)):
                budget = length
                break
        rows.append(tokens[:budget])
    return rows


def agreement(
    rows: list[list[int]], reference: list[list[int]], work: Workload, model: Callable[[], Any]
) -> dict[str, int]:
    """A row that differs is a near-tie if, where they part, the reference scores the two tokens almost alike."""
    equal_rows = near_ties = equal_tokens = 0
    tolerance = NEAR_TIE if work.continuations else 0  # such rows are log-probabilities
    for row, (ours, true) in enumerate(zip(rows, reference, strict=True)):
        matches = [abs(a - b) <= tolerance for a, b in zip(ours, true, strict=False)]
        same = [*matches, False].index(False)
        equal_tokens += same
        if same == len(ours) == len(true):
            equal_rows += 1
        elif same < len(matches) and not work.continuations and model().dtype is torch.float32:
            logits = _next_logits(model(), work.take([row]), true[:same])
            near_ties += bool((logits[true[same]] - logits[ours[same]]).abs() < NEAR_TIE)
    counts = {"rows": len(rows), "equal_rows": equal_rows, "near_ties": near_ties}
    return counts | {"tokens": sum(map(len, reference)), "equal_tokens": equal_tokens}


@torch.no_grad()
def _next_logits(model: Any, row: Workload, answer: list[int]) -> torch.Tensor:
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        said = {"decoder_input_ids": torch.tensor([[start, *answer]], device=model.device)}
    else:
        row, said = replace(row, prompts=[row.prompts[0] + answer]), {}
    return model(**model_inputs(model, row, len(row.prompts[0])), **said).logits[0, -1]
